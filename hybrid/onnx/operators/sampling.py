"""Reading an image between its pixels: at the points of a grid, of regions, or of a deformed kernel."""

from __future__ import annotations

import math
from functools import reduce

from hybrid.core.dispatch import apply
from hybrid.ir.base.sizes import Size, product
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.normalization import per_channel
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.operators.spatial import Integers, kernel_of, sliding
from hybrid.onnx.run_time_sizes import Counts, counts_of
from hybrid.ops import grids, pointwise
from hybrid.ops.indexing import as_index, positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.selection import size_of
from hybrid.ops.shapes import movedim, unbind, view
from hybrid.tensors import Tensor


@operator("AffineGrid", widened=True)
def affine_grid(theta: Tensor, size: Counts, *, align_corners: int = 0) -> Tensor:
    """The standard's own body squeezes all axes of size 1, so it cannot serve a dynamic batch."""
    return grids.affine_grid(theta, counts_of(size), bool(align_corners))


@operator("GridSample", widened=True)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    one_of("mode", mode, *grids.MODES)
    one_of("padding_mode", padding_mode, *grids.PADDINGS)
    return grids.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _most(samples: Tensor | int) -> Size:
    if isinstance(samples, int):
        return samples
    return size_of(apply("max", samples, axes=(0,)).maximum(1))


@operator("RoiAlign", widened=True)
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
    """Without a `sampling_ratio`, all regions visit as many points as the largest needs, and each counts its own."""
    one_of("mode", mode, "avg", "max")
    transformation = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    shift = chosen("coordinate_transformation_mode", transformation, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    count = shape_of(rois)[0]
    left, top, right, bottom = unbind(view(rois, count, 1, 1, 1, 1, 4) * spatial_scale - shift, -1)
    spans = (bottom - top, output_height), (right - left, output_width)
    cells = [(span if shift else span.maximum(1)) / parts for span, parts in spans]
    samples = [sampling_ratio if sampling_ratio > 0 else cell.ceil().maximum(0) for cell in cells]
    points = (count, output_height, output_width, *map(_most, samples))
    taps, counted = [], []
    for axis, start, cell, own, extent in zip((1, 2), (top, left), cells, samples, shape_of(x)[2:], strict=True):
        step, substep = (converted(positions(points, each), x.dtype) for each in (axis, axis + 2))
        coordinate = start + step * cell + (substep + 0.5) * cell / own
        counted.append(substep < own)
        near = (coordinate >= -1) & (coordinate <= extent)
        taps.append(grids.linear_taps(where(near, coordinate.maximum(0).minimum(extent - 1), -2)))
    image = view(apply("bounded", as_index(batch_indices), limit=shape_of(x)[0]), count, 1, 1, 1, 1)
    terms = grids.weighted_pixels(x, image, taps)
    counts = counted[0] & counted[1]
    number = converted(counts, x.dtype).sum((3, 4))[..., None]
    if mode == "avg":
        pooled = where(counts[..., None], reduce(pointwise.add, terms), 0).sum((3, 4)) / number
    else:
        pooled = where(counts[..., None], reduce(pointwise.maximum, terms), -math.inf).amax((3, 4))
    return movedim(where(number > 0, pooled, 0), -1, 1)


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
        taps.append(grids.linear_taps(moved + (regular - margins[axis][0])))
    grouped = view(x, images, channels // offset_group, *extents)
    samples = movedim(reduce(pointwise.add, grids.weighted_pixels(grouped, positions(points, 0), taps)), -1, 1)
    if mask is not None:
        samples = samples * view(mask, images, 1, *kernel, *places)
    depth = channels // group * math.prod(kernel)
    y = view(weight, group, filters // group, depth) @ view(samples, batch, group, depth, product(places))
    y = view(y, batch, filters, *places)
    return y if bias is None else y + per_channel(bias, y)
