"""Resize and Upsample."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.sizes import Shape, Size
from hybrid.ir.base.types import replaced
from hybrid.onnx.known import Fixed, fixed_size, floats_of, shape_of, sizes_of
from hybrid.onnx.limits import MAX_ELEMENTS
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.operators.shapes import axes_of
from hybrid.onnx.run_time_sizes import Counts, counts_of
from hybrid.ops import pointwise
from hybrid.ops.promotion import converted
from hybrid.ops.resizing import LINEAR, Stretch, cubic, folded, interpolated, picked, scaled_size
from hybrid.ops.shapes import repeated, view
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


def _scaled_size(size: Size, scale: float) -> Size:
    if not 0 < scale < MAX_ELEMENTS:
        raise FormatError(f"expected a positive scale, got {scale}")
    return math.floor(np.float32(size) * np.float32(scale)) if isinstance(size, int) else scaled_size(size, scale)


def _stretches(x: Tensor, axes: list[int], scales: Fixed | None, targets: Shape, policy: str) -> list[Stretch]:
    old = [shape_of(x)[axis] for axis in axes]
    factors = [] if scales is None else floats_of(scales)
    if sorted((len(factors), len(targets))) != [0, len(axes)]:
        raise FormatError(f"expected either scales or sizes for {len(axes)} axes, got {factors} and {list(targets)}")
    if factors:
        return [Stretch(axis, n, _scaled_size(n, f), f) for axis, n, f in zip(axes, old, factors, strict=True)]
    if policy == "stretch":
        return [Stretch(*each, None) for each in zip(axes, old, targets, strict=True)]
    before, after = ([fixed_size(size, "a size whose ratio is kept") for size in each] for each in (old, targets))
    pick = chosen("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    scale = pick(new / size for size, new in zip(before, after, strict=True))
    return [Stretch(axis, n, math.floor(n * scale + 0.5), scale) for axis, n in zip(axes, before, strict=True)]


@operator(
    "Resize", widened=True, limits="a dynamic size takes a scale that is a multiple of 1/256, and no antialiasing"
)
def resize(
    x: Tensor,
    roi: Fixed | None = None,
    scales: Fixed | None = None,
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
        scales, transformation = roi, "asymmetric"
    one_of("coordinate_transformation_mode", transformation, *_TRANSFORMATIONS)
    one_of("mode", mode, "nearest", "linear", "cubic")
    cropping = transformation == "tf_crop_and_resize"
    region = floats_of(roi) if cropping and roi is not None else [0.0] * len(along) + [1.0] * len(along)
    y = converted(x, float32) if x.dtype.is_integer and mode != "nearest" else x
    read = counts_of if keep_aspect_ratio_policy == "stretch" and not antialias else sizes_of
    targets = () if sizes is None else read(sizes)
    beyond: list[Tensor] = []
    for number, stretch in enumerate(_stretches(x, along, scales, targets, keep_aspect_ratio_policy)):
        axis, factor, crop = stretch.axis, stretch.whole_factor, (region[number], region[number + len(along)])
        rounding = nearest_mode if opset >= 11 else "ceil" if (stretch.scale or 1) < 1 else "floor"
        if factor == 1 and crop == (0, 1):
            continue
        repeats = (
            rounding == "floor"
            if transformation == "asymmetric"
            else transformation in _CENTRED and "round" in rounding
        )
        if mode == "nearest" and factor and repeats:
            y = repeated(y, axis, factor)
            continue
        coordinates = stretch.coordinates(transformation, *crop)
        if mode == "nearest":
            nearest = chosen("nearest_mode", rounding, _ROUNDINGS)(coordinates)
            y = picked(y, stretch, nearest)
        else:
            kernel = cubic(cubic_coeff_a) if mode == "cubic" else LINEAR
            y = interpolated(y, stretch, coordinates, kernel, bool(antialias), bool(exclude_outside))
        if cropping:
            outside = folded((coordinates < 0) | (coordinates > stretch.old - 1))
            beyond.append(view(outside, replaced((1,) * x.ndim, axis, stretch.new)))
    if beyond:
        y = pointwise.masked_fill(y, reduce(pointwise.bitwise_or, beyond), extrapolation_value)
    return y if y.dtype is x.dtype else converted(y.round().clamp(*x.dtype.limits), x.dtype)


@operator("Upsample", widened=True)
def upsample(x: Tensor, scales: Fixed, *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, mode=mode, opset=10)
