"""Resize and Upsample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import cast

import numpy as np

from hybrid.core.dispatch import scalar_tensor
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.ir.base.sizes import Shape, Size
from hybrid.ir.base.types import replaced
from hybrid.onnx.known import Fixed, fixed_size, floats_of, shape_of, sizes_of
from hybrid.onnx.limits import MAX_ELEMENTS
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.operators.shapes import axes_of
from hybrid.onnx.run_time_sizes import Counts, counts_of, reals_of
from hybrid.ops import pointwise
from hybrid.ops.control import cond
from hybrid.ops.promotion import converted
from hybrid.ops.resizing import LINEAR, Stretch, cubic, folded, interpolated, picked, scaled_size
from hybrid.ops.selection import size_of
from hybrid.ops.shapes import repeated, strided, view
from hybrid.tensors import Tensor

_ROUNDINGS = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": pointwise.floor,
    "ceil": pointwise.ceil,
}
_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_CENTRED = _TRANSFORMATIONS[:3]


def _scaled(axis: int, size: Size, scale: float | Tensor) -> Stretch:
    """The new size is rounded in float32, by the program itself if no formula gives the same."""
    if not isinstance(scale, Tensor):
        if not 0 < scale < MAX_ELEMENTS:
            raise FormatError(f"expected a positive scale, got {scale}")
        if isinstance(size, int):
            return Stretch(axis, size, math.floor(np.float32(size) * np.float32(scale)), scale)
        with suppress(UnsupportedError):
            return Stretch(axis, size, scaled_size(size, scale), scale)
    return Stretch(axis, size, size_of(scalar_tensor(size, float32) * scale), scale)


def _stretches(
    x: Tensor, axes: list[int], factors: Sequence[float | Tensor], targets: Shape, policy: str
) -> list[Stretch]:
    old = [shape_of(x)[axis] for axis in axes]
    if sorted((len(factors), len(targets))) != [0, len(axes)]:
        raise FormatError(f"expected {len(axes)} scales or as many sizes, got {len(factors)} and {len(targets)}")
    if factors:
        return [_scaled(*each) for each in zip(axes, old, factors, strict=True)]
    if policy == "stretch":
        return [Stretch(*each, None) for each in zip(axes, old, targets, strict=True)]
    before, after = ([fixed_size(size, "a size whose ratio is kept") for size in each] for each in (old, targets))
    pick = chosen("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    scale = pick(new / size for size, new in zip(before, after, strict=True))
    return [Stretch(axis, n, math.floor(n * scale + 0.5), scale) for axis, n in zip(axes, before, strict=True)]


@operator("Resize", widened=True, limits="antialiasing needs fixed sizes, and it and cropping need known `scales`")
def resize(
    x: Tensor,
    roi: Fixed | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Counts | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    transformation, along = coordinate_transformation_mode, axes_of(axes, x.ndim)
    if opset < 11:
        scales, transformation = cast(Tensor, roi), "asymmetric"
    one_of("coordinate_transformation_mode", transformation, *_TRANSFORMATIONS)
    one_of("mode", mode, "nearest", "linear", "cubic")
    cropping = transformation == "tf_crop_and_resize"
    region = floats_of(roi) if cropping and roi is not None else [0.0] * len(along) + [1.0] * len(along)
    y = converted(x, float32) if x.dtype.is_integer and mode != "nearest" else x
    read = counts_of if keep_aspect_ratio_policy == "stretch" and not antialias else sizes_of
    targets = () if sizes is None else read(sizes)
    at_run_time = isinstance(scales, Tensor) and not (antialias or cropping)
    factors = [] if scales is None else reals_of(cast(Tensor, scales)) if at_run_time else floats_of(scales)
    beyond: list[Tensor] = []

    def resized(stretch: Stretch, crop: tuple[float, float], y: Tensor) -> Tensor:
        repeats = (
            opset < 11 or nearest_mode == "floor"
            if transformation == "asymmetric"
            else transformation in _CENTRED and "round" in nearest_mode
        )
        if mode == "nearest" and repeats and (factor := stretch.whole_factor):
            return repeated(y, stretch.axis, factor)
        coordinates = stretch.coordinates(transformation, *crop, rounded=mode == "nearest")
        if cropping:
            outside = folded((coordinates < 0) | (coordinates > stretch.old - 1))
            beyond.append(view(outside, replaced((1,) * x.ndim, stretch.axis, stretch.new)))
        if mode != "nearest":
            kernel = cubic(cubic_coeff_a) if mode == "cubic" else LINEAR
            return interpolated(y, stretch, coordinates, kernel, bool(antialias), bool(exclude_outside))
        if opset >= 11:
            return picked(y, stretch, chosen("nearest_mode", nearest_mode, _ROUNDINGS)(coordinates))
        shrinks = stretch.scale is not None and stretch.scale < 1
        return picked(y, stretch, cond(shrinks, pointwise.ceil, pointwise.floor, (coordinates,)))

    for number, stretch in enumerate(_stretches(x, along, factors, targets, keep_aspect_ratio_policy)):
        crop = region[number], region[number + len(along)]
        if isinstance(stretch.scale, Tensor) and mode != "nearest":  # a tap of weight 0 would still spread a NaN
            kept = partial(strided, axis=stretch.axis, start=0, count=stretch.new)
            y = cond(stretch.scale == 1, kept, partial(resized, stretch, crop), (y,))
        elif stretch.whole_factor != 1 or crop != (0, 1):
            y = resized(stretch, crop, y)
    if beyond:
        y = pointwise.masked_fill(y, reduce(pointwise.bitwise_or, beyond), extrapolation_value)
    return y if y.dtype is x.dtype else converted(y.round().clamp(*x.dtype.limits), x.dtype)


@operator("Upsample", widened=True)
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, mode=mode, opset=10)
