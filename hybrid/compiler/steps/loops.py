"""Functions with loops, such as a recurrent layer. A sketch holds only the call, and the step's graph the loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hybrid.core import casting, dispatch, tape
from hybrid.core.capture import Trace, outside_trace
from hybrid.ir.base.types import Condition, Several, TensorType
from hybrid.ir.graph.nodes import Node


def settings_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments, with `...` for each tensor."""
    return tuple(... if dispatch.is_tensor(each) else each for each in arguments)


def traced(operands: Sequence[Node], function: Callable[..., Any], settings: tuple[Any, ...]) -> list[Node]:
    """The call's results in the active trace for inference."""
    tensors = map(dispatch.from_node, operands)
    with tape.recording(False), casting.using(None):
        return list(map(dispatch.value_of, function(*[next(tensors) if each is ... else each for each in settings])))


@functools.lru_cache(maxsize=1024)
def inferred(
    types: tuple[TensorType, ...], function: Callable[..., Any], settings: tuple[Any, ...]
) -> tuple[Several, tuple[Condition, ...]]:
    """The type of a call, and what it requires of its operands' sizes."""
    trace = Trace()
    with outside_trace(), trace.active():
        operands = [trace.builder.parameter(f"x{number}", each) for number, each in enumerate(types)]
        return Several(each.type for each in traced(operands, function, settings)), tuple(trace.builder.conditions)
