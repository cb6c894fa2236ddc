"""Adding up the parts of a gradient, without ever adding a tensor of zeros."""

from __future__ import annotations

import itertools
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch
from hybrid.core.tape import Part, Patch, Spare, grad_mode
from hybrid.ir.base.sizes import Size
from hybrid.ir.base.types import TensorType, with_rank
from hybrid.ir.graph.recipes import QUIET

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def zeros(like: TensorType) -> Tensor:
    return dispatch.apply("broadcast", dispatch.scalar_tensor(0, like.dtype), shape=like.shape)


def sum_of_two(a: Part, b: Part) -> Part | None:
    """None unless both are dense. The sum takes the memory of one that is spare."""
    if isinstance(b, Spare):
        a, b = b, a
    x, y = (each.values if isinstance(each, Spare) else each for each in (a, b))
    if not (dispatch.is_tensor(x) and dispatch.is_tensor(y)):
        return None
    if not (isinstance(a, Spare) and x._step is None and _can_edit([x, y])):
        return dispatch.apply("add", x, y)
    QUIET.copy().run(np.add, total := dispatch.value_of(x), dispatch.value_of(y), out=total)
    x._storage.version += 1
    return a


def total_of(parts: list[Any]) -> Tensor:
    dense = [part.values if isinstance(part, Spare) else part for part in parts if not isinstance(part, Patch)]
    patches = [part for part in parts if isinstance(part, Patch)]
    if patches and (joined := _tiled(patches)) is not None:
        dense, patches = [*dense, joined], []
    if len(patches) > 1 and _can_edit(parts):
        return private_total(parts)
    spread = (dispatch.apply("place", zeros(p.whole), p.values, starts=p.starts, steps=p.steps) for p in patches)
    return reduce(lambda a, b: dispatch.apply("add", a, b), itertools.chain(dense, spread))


def _can_edit(parts: list[Any]) -> bool:
    return not grad_mode.get() and all(dispatch.on_host(each[0] if isinstance(each, tuple) else each) for each in parts)


def private_total(parts: list[Any]) -> Tensor:
    """A total that nothing else refers to. On the host, each patch costs only its own elements."""
    if not _can_edit(parts):
        return dispatch.apply("copy", total_of(parts))
    first, *rest = sorted(parts, key=lambda part: (not isinstance(part, Spare), isinstance(part, Patch)))
    if isinstance(first, Patch):
        first, rest = zeros(first.whole), parts
    total = first.values if isinstance(first, Spare) else dispatch.apply("copy", first)
    for part in rest:
        if isinstance(part, Patch):
            shape = part.values._type.shape
            dispatch.apply("slice", total, starts=part.starts, steps=part.steps, shape=shape).add_(part.values)
        else:
            total.add_(part.values if isinstance(part, Spare) else part)
    return total


def _tiled(patches: list[Patch]) -> Tensor | None:
    """The patches side by side, if they cover one axis exactly and all the others in full."""
    shape = patches[0].whole.shape
    cut = {axis for patch in patches for axis, size in enumerate(patch.values._type.shape) if size != shape[axis]}
    if len(cut) != 1 or any(set(patch.steps) != {1} for patch in patches):
        return None
    axis, ordered = cut.pop(), []
    by_start = {patch.starts[axis]: patch.values for patch in patches}
    reached: Size = 0
    while reached in by_start:
        ordered.append(by_start.pop(reached))
        reached += ordered[-1]._type.shape[axis]
    complete = len(ordered) == len(patches) and reached == shape[axis]
    return dispatch.apply("concat", *ordered, axis=axis) if complete else None


def unbroadcast(gradient: Tensor, operand: TensorType) -> Tensor:
    shape = gradient._type.shape
    if shape == operand.shape:
        return gradient
    axes = tuple(axis for axis, size in enumerate(with_rank(operand.shape, len(shape))) if size == 1 != shape[axis])
    return dispatch.apply("reshape", dispatch.apply("sum", gradient, axes=axes), shape=operand.shape)
