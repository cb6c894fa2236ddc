"""What a tensor stands on: a storage, and the steps that view it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hybrid.ir.sizes import Shape, Size, product
from hybrid.ir.types import TensorType, replaced, with_rank

if TYPE_CHECKING:
    from hybrid.core.capture import Trace
    from hybrid.core.tensor import Tensor


class Storage:
    """A host array, an array on the GPU, or a node of the trace `owner`. Every write raises `version`.

    A `placeless` one is made from numbers alone, inside some operation, and so may meet tensors of any device.
    """

    __slots__ = ("data", "owner", "placeless", "type", "version")

    def __init__(self, data: Any, type: TensorType, owner: Trace | None = None, placeless: bool = False) -> None:
        self.data, self.type, self.owner, self.version, self.placeless = data, type, owner, 0, placeless


@dataclass(slots=True, eq=False)
class ViewStep:
    """One view primitive, applied to a tensor of type `source` that `previous` leads to."""

    previous: ViewStep | None
    op: str
    attrs: Mapping[str, Any]
    source: TensorType
    indices: tuple[Tensor, ...] = ()  # in a trace, `x[i]` with a 0-d `i` is a step of "take"
    strides: Shape | None = None  # filled in by `strides_after`


def steps_between(first: ViewStep | None, last: ViewStep | None) -> list[ViewStep]:
    """The steps after `first`, up to `last`, in order."""
    steps = []
    while last is not None and last is not first:
        steps.append(last)
        last = last.previous
    return steps[::-1]


def row_major_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_after(storage: Storage, last: ViewStep | None) -> Shape:
    """The element strides of a view, for storages that have no layout of their own and count as row-major."""
    known = last
    while known is not None and known.strides is None:
        known = known.previous
    strides = row_major_strides(storage.type.shape) if known is None else known.strides or ()
    for step in steps_between(known, last):
        strides = step.strides = _stepped(step, strides)
    return strides


def _stepped(step: ViewStep, strides: Shape) -> Shape:
    attrs, shape = step.attrs, step.source.shape
    match step.op:
        case "permute":
            return tuple(strides[axis] for axis in attrs["order"])
        case "slice":
            return tuple(stride * by for stride, by in zip(strides, attrs["steps"], strict=True))
        case "broadcast":
            rank = len(attrs["shape"])
            pairs = zip(with_rank(shape, rank), with_rank(strides, rank), strict=True)
            return tuple(0 if size == 1 else stride for size, stride in pairs)
        case "take":
            return replaced(strides, attrs["axis"])
        case "window":
            stride = strides[attrs["axis"]]
            return replaced(strides, attrs["axis"], stride * attrs["stride"], stride * attrs["dilation"])
    return reshaped_strides(shape, strides, attrs["shape"]) or row_major_strides(attrs["shape"])


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides of a reshape that moves no element, or None if it needs a copy."""
    runs: list[tuple[Size, Size]] = []  # (length, stride) of each evenly spaced stretch, innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    result: list[Size] = []
    covered: Size = 1
    for size in reversed(new_shape):
        length, stride = runs[0] if runs else (1, 1)
        result.append(stride * covered)
        covered *= size
        if runs and covered == length:
            runs, covered = runs[1:], 1
    return None if runs else tuple(reversed(result))
