"""Work that waits until a backward pass has filled in every `grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from hybrid.core import dispatch, tape
from hybrid.ir.base.dtypes import float32

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class Finale(tape.Leaf):
    """A leaf that has an action in place of a `grad`."""

    __slots__ = ("action",)

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__(dispatch.scalar_tensor(0, float32))  # which is gone at once
        self.action = action

    def following(self, tensor: Tensor) -> Tensor:
        """A copy of the tensor. A backward pass through it ends with the action."""
        if (record := dispatch.record_of(tensor)) is None:
            return tensor
        result = tensor.detach().clone()
        result._record = _Fork("finale", [record, self])
        return result


class _Fork(tape.Record):
    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
        return [gradient, dispatch.scalar_tensor(0, float32)]


def run(reached: Iterable[tape.Record]) -> None:
    for each in reached:
        if isinstance(each, Finale):
            each.action()
