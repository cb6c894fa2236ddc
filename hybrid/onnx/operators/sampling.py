"""Reading an image between its pixels: at the points of a grid, of regions, or of a deformed kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from hybrid.core.dispatch import apply
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size, maximum, product
from hybrid.ir.base.types import require_equal
from hybrid.onnx.known import Fixed, shape_of, sizes_of
from hybrid.onnx.operators.normalization import per_channel
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.operators.resize import clamped, cubic_weight
from hybrid.onnx.operators.spatial import Integers, kernel_of, sliding
from hybrid.ops import pointwise
from hybrid.ops.indexing import as_index, positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import movedim, unbind, view
from hybrid.tensors import Tensor

_MAX_TAPS = 256


class Tap(NamedTuple):
    """A whole position along one axis, which may lie outside the image, and its share of the result."""

    position: Tensor
    weight: Tensor | float


Taps: TypeAlias = list[Tap]


def _nearest(coordinate: Tensor) -> Taps:
    return [Tap(coordinate.round(), 1.0)]


def _linear(coordinate: Tensor) -> Taps:
    low = coordinate.floor()
    return [Tap(low, 1 - (coordinate - low)), Tap(low + 1, coordinate - low)]


def _cubic(coordinate: Tensor) -> Taps:
    low = coordinate.floor()
    return [Tap(low + step, cubic_weight((low + step - coordinate).abs(), -0.75)) for step in range(-1, 3)]


def _terms(x: Tensor, image: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """The weighted pixels of `x[image]` for each choice of one tap per axis: [*points, channels], 0 outside."""
    count, channels, *extents = shape_of(x)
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
        terms.append(pixel * converted(share, x.dtype).unsqueeze(-1) if isinstance(share, Tensor) else pixel)
    return terms


def _reflected(coordinate: Tensor, extent: Size, align_corners: int) -> Tensor:
    low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
    folded = -((coordinate - low).abs().fmod(2 * span) - span).abs() + span + low
    return where(folded.isnan(), 0, folded)  # a span of 0


@operator("AffineGrid", widened=True)
def affine_grid(theta: Tensor, size: Fixed, *, align_corners: int = 0) -> Tensor:
    """The standard's own body squeezes all axes of size 1, so it cannot serve a dynamic batch."""
    count, _, *extents = sizes_of(size)
    rank = len(extents)
    for actual, wanted in zip(shape_of(theta), (count, rank, rank + 1), strict=True):
        require_equal(actual, wanted, lambda: f"theta of shape {list(shape_of(theta))} does not fit the size")
    *factors, grid = unbind(view(theta, count, *(1,) * rank, rank, rank + 1), -1)
    for axis, (extent, factor) in enumerate(zip(extents, reversed(factors), strict=True)):
        doubled = converted(2 * positions((*extents, 1), axis) - (extent - 1), theta.dtype)
        grid = grid + doubled / (maximum(extent - 1, 1) if align_corners else extent) * factor
    return grid


@operator("GridSample", widened=True)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    modes = {"nearest": _nearest, "linear": _linear, "bilinear": _linear, "cubic": _cubic, "bicubic": _cubic}
    taps_of = chosen("mode", mode, modes)
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    require_equal(shape_of(x)[0], shape_of(grid)[0], lambda: "the image and the grid differ in their batch size")

    def moved_inside(coordinate: Tensor, extent: Size) -> Tensor:
        if padding_mode == "reflection":
            coordinate = _reflected(coordinate, extent, align_corners)
        return coordinate if padding_mode == "zeros" else coordinate.maximum(0).minimum(extent - 1)

    taps = []
    units = unbind(view(grid, *shape_of(grid)[:-1], x.ndim - 2), -1)[::-1]
    for unit, extent in zip(units, shape_of(x)[2:], strict=True):
        coordinate = (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
        around = taps_of(coordinate if taps_of is _cubic else moved_inside(coordinate, extent))
        taps.append([Tap(moved_inside(position, extent), weight) for position, weight in around])
    terms = _terms(
        x if x.dtype.is_floating_point else converted(x, grid.dtype), positions(shape_of(grid)[:-1], 0), taps
    )
    return converted(movedim(reduce(pointwise.add, terms), -1, 1), x.dtype)


@operator("RoiAlign", widened=True, limits="`sampling_ratio` above 0")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    if sampling_ratio <= 0:
        raise UnsupportedError("with a sampling_ratio of 0 the number of samples depends on the data")
    one_of("mode", mode, "avg", "max")
    transformation = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    shift = chosen("coordinate_transformation_mode", transformation, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    count = shape_of(rois)[0]
    points = (count, output_height, output_width, sampling_ratio, sampling_ratio)
    left, top, right, bottom = unbind(view(rois, count, 1, 1, 1, 1, 4) * spatial_scale - shift, -1)
    taps = []
    for axis, (start, end), extent in zip((1, 2), ((top, bottom), (left, right)), shape_of(x)[2:], strict=True):
        cell = (end - start if shift else (end - start).maximum(1)) / points[axis]
        step, substep = (converted(positions(points, each), x.dtype) for each in (axis, axis + 2))
        coordinate = start + step * cell + (substep + 0.5) * cell / sampling_ratio
        near = (coordinate >= -1) & (coordinate <= extent)
        taps.append(_linear(where(near, coordinate.maximum(0).minimum(extent - 1), -2)))
    image = view(apply("bounded", as_index(batch_indices), limit=shape_of(x)[0]), count, 1, 1, 1, 1)
    terms = _terms(x, image, taps)
    pooled = (
        reduce(pointwise.add, terms).mean((3, 4)) if mode == "avg" else reduce(pointwise.maximum, terms).amax((3, 4))
    )
    return movedim(pooled, -1, 1)


@operator("DeformConv", widened=True)
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    offset_group: int = 1,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    (batch, channels, *extents), kernel, places = shape_of(x), kernel_of(weight, kernel_shape), shape_of(offset)[2:]
    steps, margins, gaps = sliding(extents, kernel, strides, pads, dilations, "NOTSET")
    rank, images, filters = len(kernel), batch * offset_group, shape_of(weight)[0]
    points = (images, *kernel, *places)
    taps = []
    for axis, moved in enumerate(unbind(view(offset, images, *kernel, rank, *places), rank + 1)):
        regular = positions(points, 1 + rank + axis) * steps[axis] + positions(points, 1 + axis) * gaps[axis]
        taps.append(_linear(moved + (regular - margins[axis][0])))
    grouped = view(x, images, channels // offset_group, *extents)
    samples = movedim(reduce(pointwise.add, _terms(grouped, positions(points, 0), taps)), -1, 1)
    if mask is not None:
        samples = samples * view(mask, images, 1, *kernel, *places)
    depth = channels // group * math.prod(kernel)
    y = view(weight, group, filters // group, depth) @ view(samples, batch, group, depth, product(places))
    y = view(y, batch, filters, *places)
    return y if bias is None else y + per_channel(bias, y)
