"""Resizing, one axis after another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base.dtypes import float32, float64, int64
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.ir.base.sizes import Size, maximum, minimum
from hybrid.ir.base.types import replaced
from hybrid.onnx.known import Fixed, fixed_size, floats_of, folded, shape_of, sizes_of
from hybrid.onnx.limits import MAX_ELEMENTS
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.operators.shapes import axes_of, repeated
from hybrid.ops import pointwise
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import unbind, view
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
_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class _Stretch:
    """One axis. `scale` is None where it is just `new / old`."""

    axis: int
    old: Size
    new: Size
    scale: float | None

    @property
    def whole_factor(self) -> int | None:
        factor = self.new // self.old if self.old != 0 else 1
        exact = isinstance(factor, int) and factor * self.old == self.new and self.scale in (None, factor)
        return factor if exact else None  # type: ignore[return-value]

    def coordinates(self, transformation: str, start: float, end: float) -> Tensor:
        """Where in the input each output position lies. Fixed sizes fold to constants, so those can be float64."""
        dtype = float64 if isinstance(self.old, int) and isinstance(self.new, int) else float32
        position = converted(apply("iota", length=self.new), dtype)
        old, new, gaps = self.old, self.new, maximum(self.new - 1, 1)

        def unscaled(x: Tensor) -> Tensor:
            return x * old / new if self.scale is None else x / self.scale

        match transformation:
            case "asymmetric":
                return unscaled(position)
            case "tf_half_pixel_for_nn":
                return unscaled(position + 0.5)
            case "align_corners":
                return position * (old - 1) / gaps
            case "tf_crop_and_resize":
                alone = scalar_tensor(1 - minimum(new - 1, 1), dtype)
                return (start + (position / gaps + alone / 2) * (end - start)) * (old - 1)
            case "pytorch_half_pixel":
                return (unscaled(position + 0.5) - 0.5) * minimum(new - 1, 1)
            case "half_pixel_symmetric":
                return unscaled(position + 0.5) - 0.5 - (unscaled(scalar_tensor(new, dtype)) - old) / 2
        return unscaled(position + 0.5) - 0.5


def _scaled_size(size: Size, scale: float) -> Size:
    if not 0 < scale < MAX_ELEMENTS:
        raise FormatError(f"expected a positive scale, got {scale}")
    if isinstance(size, int):
        return math.floor(np.float32(size) * np.float32(scale))
    numerator, denominator = scale.as_integer_ratio()
    if denominator > 256:
        raise UnsupportedError(f"how {size} times {scale} rounds is not known at import; `sizes` fixes a dimension")
    return size * numerator // denominator


def _stretches(x: Tensor, axes: list[int], scales: Fixed | None, sizes: Fixed | None, policy: str) -> list[_Stretch]:
    old = [shape_of(x)[axis] for axis in axes]
    factors, targets = [] if scales is None else floats_of(scales), () if sizes is None else sizes_of(sizes)
    if sorted((len(factors), len(targets))) != [0, len(axes)]:
        raise FormatError(f"expected either scales or sizes for {len(axes)} axes, got {factors} and {list(targets)}")
    if factors:
        return [_Stretch(axis, n, _scaled_size(n, f), f) for axis, n, f in zip(axes, old, factors, strict=True)]
    if policy == "stretch":
        return [_Stretch(*each, None) for each in zip(axes, old, targets, strict=True)]
    before, after = ([fixed_size(size, "a size whose ratio is kept") for size in each] for each in (old, targets))
    pick = chosen("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    scale = pick(new / size for size, new in zip(before, after, strict=True))
    return [_Stretch(axis, n, math.floor(n * scale + 0.5), scale) for axis, n in zip(axes, before, strict=True)]


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return pointwise.where(distance <= 1, near, pointwise.where(distance < 2, far, 0))


def clamped(position: Tensor, size: Size) -> Tensor:
    return converted(pointwise.minimum(pointwise.maximum(position, 0), size - 1), int64)


def _interpolated(
    x: Tensor, stretch: _Stretch, coordinates: Tensor, cubic_a: float | None, antialias: bool, exclude_outside: bool
) -> Tensor:
    axis, squeeze = stretch.axis, 1.0
    if antialias:
        old, new = (fixed_size(size, "a size that is antialiased") for size in (stretch.old, stretch.new))
        squeeze = min(stretch.scale or new / old or 1, 1)
    reach = math.ceil((1 if cubic_a is None else 2) / squeeze)
    centres = coordinates.unsqueeze(1)
    taps = centres.floor() + (apply("iota", length=2 * reach) - (reach - 1))
    distance = (taps - centres).abs() * squeeze
    weights = pointwise.maximum(1 - distance, 0) if cubic_a is None else cubic_weight(distance, cubic_a)
    if exclude_outside:
        weights = pointwise.where((taps >= 0) & (taps < stretch.old), weights, 0)
    if exclude_outside or antialias:
        weights = weights / weights.sum(1, keepdim=True)
    index = folded(clamped(taps, stretch.old))
    weights = view(folded(converted(weights, x.dtype)), shape_of(weights) + (1,) * (x.ndim - 1 - axis))
    if 2 * reach > _UNROLLED_TAPS:
        return (apply("take", x, index, axis=axis) * weights).sum(axis + 1)
    pairs = zip(unbind(index, 1), unbind(weights, 1), strict=True)
    return reduce(pointwise.add, (apply("take", x, tap, axis=axis) * weight for tap, weight in pairs))


@operator(
    "Resize", widened=True, limits="a dynamic size takes a scale that is a multiple of 1/256, and no antialiasing"
)
def resize(
    x: Tensor,
    roi: Fixed | None = None,
    scales: Fixed | None = None,
    sizes: Fixed | None = None,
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
    beyond: list[Tensor] = []
    for number, stretch in enumerate(_stretches(x, along, scales, sizes, keep_aspect_ratio_policy)):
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
            y = apply("take", y, folded(clamped(nearest, stretch.old)), axis=axis)
        else:
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            y = _interpolated(y, stretch, coordinates, cubic_a, bool(antialias), bool(exclude_outside))
        if cropping:
            outside = folded((coordinates < 0) | (coordinates > stretch.old - 1))
            beyond.append(view(outside, replaced((1,) * x.ndim, axis, stretch.new)))
    if beyond:
        y = pointwise.masked_fill(y, reduce(pointwise.bitwise_or, beyond), extrapolation_value)
    return y if y.dtype is x.dtype else converted(y.round().clamp(*x.dtype.limits), x.dtype)


@operator("Upsample", widened=True)
def upsample(x: Tensor, scales: Fixed, *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, mode=mode, opset=10)
