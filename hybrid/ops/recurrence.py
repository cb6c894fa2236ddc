"""A loop along a sequence, as recurrent layers need."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from hybrid.ops.control import scan

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def recur(step: Callable[[Tensor, Tensor], Tensor], state: Tensor, items: Tensor) -> Tensor:
    """Runs `state = step(state, item)` along the first axis of `items`, and stacks the states."""
    return scan(lambda *pair: ([step(*pair)],) * 2, [state], [items])[1][0]
