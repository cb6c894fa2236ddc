"""Padding and cropping, with a value or with a tensor's own elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from hybrid.core import dispatch
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import Number
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import Size
from hybrid.ir.base.types import require_at_least
from hybrid.ops import shapes

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Pads: TypeAlias = Sequence[tuple[Size, Size]]


def pad(x: Tensor, pads: Pads, value: Number | Tensor = 0) -> Tensor:
    """Adds (before, after) elements to each axis. A negative count crops."""
    for axis, (before, after) in enumerate(pads):
        start, end = sizes.maximum(-before, 0), sizes.maximum(-after, 0)
        if (start, end) != (0, 0):
            x = shapes.strided(x, axis, start, x._type.shape[axis] - start - end)
    pads = [(sizes.maximum(before, 0), sizes.maximum(after, 0)) for before, after in pads]
    if all(pair == (0, 0) for pair in pads):
        return x
    fill = value if dispatch.is_tensor(value) else dispatch.scalar_tensor(value, x.dtype)  # type: ignore[arg-type]
    canvas = shapes.expand(fill, [size + sum(pair) for size, pair in zip(x._type.shape, pads, strict=True)])
    return dispatch.apply("place", canvas, x, starts=tuple(before for before, _ in pads), steps=(1,) * x.ndim)


def extended(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """Pads one axis with its own elements: as a "replicate" of the edge, "circular", or to "reflect" at the edges."""
    if (before, after) == (0, 0):
        return x
    size = x._type.shape[axis]
    index = dispatch.apply("iota", length=before + size + after) - before
    if mode == "replicate":
        index = index.maximum(0).minimum(size - 1)
    elif mode == "circular":
        index = index % size
    else:
        index = -((index.abs().fmod(sizes.maximum(2 * size - 2, 1)) - (size - 1)).abs() - (size - 1))
    return dispatch.apply("take", x, index, axis=axis)


def padded_with_own(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """`extended`, within the limits that PyTorch sets."""
    if mode not in ("reflect", "replicate", "circular"):
        raise ArgumentError(f"pad: expected the mode 'reflect', 'replicate' or 'circular', got {mode!r}")
    if mode == "circular":  # it wraps round what is left after cropping
        x = pad(x, [*[(0, 0)] * axis, (sizes.minimum(before, 0), sizes.minimum(after, 0))])
        before, after = sizes.maximum(before, 0), sizes.maximum(after, 0)
    size = x._type.shape[axis]
    room = {"reflect": size - 1, "circular": size}.get(mode)
    for count in (before, after) if room is not None else ():
        require_at_least(room or 0, count, lambda: f"pad: cannot {mode}-pad a size of {size} by {before} and {after}")
    return extended(x, axis, before, after, mode)
