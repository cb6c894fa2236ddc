"""Reading an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from hybrid.core.dispatch import apply
from hybrid.ir.base.errors import ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Shape, Size, maximum, product
from hybrid.ir.base.types import listed
from hybrid.ops import pointwise
from hybrid.ops.indexing import positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.resizing import clamped, cubic_weight
from hybrid.ops.shapes import movedim, require_shape, unbind, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_MAX_TAPS = 256


class Tap(NamedTuple):
    """A whole position along one axis, which may lie outside the image, and its share of the result."""

    position: Tensor
    weight: Tensor | float


Taps: TypeAlias = list[Tap]


def _nearest(coordinate: Tensor) -> Taps:
    return [Tap(coordinate.round(), 1.0)]


def linear_taps(coordinate: Tensor) -> Taps:
    low = coordinate.floor()
    return [Tap(low, 1 - (coordinate - low)), Tap(low + 1, coordinate - low)]


def _cubic(coordinate: Tensor) -> Taps:
    low = coordinate.floor()
    return [Tap(low + step, cubic_weight((low + step - coordinate).abs(), -0.75)) for step in range(-1, 3)]


def weighted_pixels(x: Tensor, image: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """The weighted pixels of `x[image]` for each choice of one tap per axis: [*points, channels], 0 outside."""
    count, channels, *extents = x._type.shape
    if math.prod(map(len, taps)) > _MAX_TAPS:
        raise UnsupportedError(f"interpolating over {len(taps)} axes is past the limit of {_MAX_TAPS} taps")
    pixels, terms = view(movedim(x, 1, -1), count * product(extents), channels), []
    for choice in itertools.product(*taps):
        offset, share, insides = image, 1.0, []
        for (position, weight), extent in zip(choice, extents, strict=True):
            insides.append((position >= 0) & (position < extent))
            offset, share = offset * extent + clamped(where(insides[-1], position, 0), extent), share * weight  # type: ignore[assignment]
        inside = reduce(pointwise.bitwise_and, insides)
        pixel = where(inside.unsqueeze(-1), apply("take", pixels, offset, axis=0), 0)
        terms.append(pixel if isinstance(share, float) else pixel * converted(share, x.dtype).unsqueeze(-1))
    return terms


def _reflected(coordinate: Tensor, extent: Size, align_corners: bool) -> Tensor:
    low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
    folded = -((coordinate - low).abs().fmod(2 * span) - span).abs() + span + low
    return where(folded.isnan(), 0, folded)  # a span of 0


MODES = {"nearest": _nearest, "bilinear": linear_taps, "bicubic": _cubic}
PADDINGS = ("zeros", "border", "reflection")


def affine_grid(theta: Tensor, shape: Shape, align_corners: bool) -> Tensor:
    """Where `theta` sends each pixel of an image of `shape`, from -1 to 1 and with the last axis first."""
    count, _, *extents = shape
    rank = len(extents)
    require_shape("theta", theta, (count, rank, rank + 1))
    *factors, grid = unbind(view(theta, count, *(1,) * rank, rank, rank + 1), -1)
    for axis, (extent, factor) in enumerate(zip(extents, reversed(factors), strict=True)):
        doubled = converted(2 * positions((*extents, 1), axis) - (extent - 1), theta.dtype)
        grid = grid + doubled / (maximum(extent - 1, 1) if align_corners else extent) * factor
    return grid


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """The image at the points of a grid such as `affine_grid` gives."""
    (count, _, *extents), points = x._type.shape, grid._type.shape[:-1]
    if grid.ndim != x.ndim:
        raise ShapeError(f"expected an image and a grid of equally many axes, got {listed([x.shape, grid.shape])}")
    require_shape("the grid", grid, (count, *points[1:], len(extents)))

    def moved_inside(coordinate: Tensor, extent: Size) -> Tensor:
        if padding == "zeros":
            return coordinate
        if padding == "reflection":
            coordinate = _reflected(coordinate, extent, align_corners)
        return where(coordinate <= 0, 0, where(coordinate >= extent - 1, extent - 1, coordinate))  # flat at the edges

    taps = []
    for unit, extent in zip(unbind(grid, -1)[::-1], extents, strict=True):
        coordinate = (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
        around = MODES[mode](coordinate if mode == "bicubic" else moved_inside(coordinate, extent))
        taps.append([Tap(moved_inside(position, extent), weight) for position, weight in around])
    terms = weighted_pixels(x if x.dtype.is_floating_point else converted(x, grid.dtype), positions(points, 0), taps)
    return converted(movedim(reduce(pointwise.add, terms), -1, 1), x.dtype)
