"""Resizing, one axis after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

from hybrid.core.capture import active_trace
from hybrid.core.dispatch import apply, from_array, known_array, scalar_tensor
from hybrid.ir.base.dtypes import float32, float64, int64
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size, maximum, minimum
from hybrid.ops import pointwise
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import unbind, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_UNROLLED_TAPS = 4
_MAX_DENOMINATOR = 256  # of a scale by which a dynamic size is multiplied exactly


@dataclass(frozen=True)
class Stretch:
    """One axis. `scale` is None where it is just `new / old`."""

    axis: int
    old: Size
    new: Size
    scale: float | Tensor | None

    @property
    def whole_factor(self) -> int | None:
        factor = self.new // self.old if self.old != 0 else 1
        is_whole = self.scale is None or (isinstance(self.scale, float) and self.scale == factor)
        exact = isinstance(factor, int) and factor * self.old == self.new and is_whole
        return factor if exact else None  # type: ignore[return-value]

    def coordinates(self, transformation: str, start: float = 0, end: float = 1, rounded: bool = False) -> Tensor:
        """Where each output position lies, by ONNX's names. Fixed sizes fold to constants, so those can be float64.

        A scale such as 4/3 in float32 gives whole positions only if the quotient is `rounded` to float32 too.
        """
        is_fixed = isinstance(self.old, int) and isinstance(self.new, int)
        dtype = float64 if is_fixed and not (rounded and self.scale is not None) else float32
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


def scaled_size(size: Size, scale: float) -> Size:
    """`floor(size * scale)`."""
    if isinstance(size, int):
        return math.floor(size * scale)
    numerator, denominator = scale.as_integer_ratio()
    if denominator > _MAX_DENOMINATOR:
        raise UnsupportedError(f"how {size} times {scale} rounds is not known until that dimension is fixed")
    return size * numerator // denominator


def folded(x: Tensor) -> Tensor:
    """`x` as one constant, if a trace knows it, so that no device meets the float64 that it came from."""
    array = known_array(x) if active_trace.get() else None
    return x if array is None else from_array(array)


class Filter(NamedTuple):
    """The weight of a tap by its distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[Tensor], Tensor]


def _lanczos_weight(distance: Tensor) -> Tensor:
    angle = distance * math.pi
    windowed_sinc = 3 * angle.sin() * (angle / 3).sin() / (angle * angle)
    return pointwise.where(distance < 1e-6, 1, pointwise.where(distance < 3, windowed_sinc, 0))


LINEAR = Filter(1, lambda distance: pointwise.maximum(pointwise.sub(1, distance), 0))
LANCZOS = Filter(3, _lanczos_weight)


def cubic(a: float) -> Filter:
    return Filter(2, partial(cubic_weight, a=a))


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return pointwise.where(distance <= 1, near, pointwise.where(distance < 2, far, 0))


def clamped(position: Tensor, size: Size) -> Tensor:
    return converted(pointwise.minimum(pointwise.maximum(position, 0), size - 1), int64)


def picked(x: Tensor, stretch: Stretch, positions: Tensor) -> Tensor:
    """The elements at whole positions, or at the nearest edge."""
    return apply("take", x, folded(clamped(positions, stretch.old)), axis=stretch.axis)


def interpolated(
    x: Tensor, stretch: Stretch, coordinates: Tensor, kernel: Filter, antialias: bool, exclude_outside: bool
) -> Tensor:
    """Taps outside read the edge, unless they are excluded."""
    axis, old, new, squeeze = stretch.axis, stretch.old, stretch.new, 1.0
    if antialias:
        if not (isinstance(old, int) and isinstance(new, int)):
            raise UnsupportedError(f"a size that is antialiased must be fixed, but goes from {old} to {new}")
        squeeze = min(float(stretch.scale or new / old or 1), 1)
    reach = math.ceil(kernel.radius / squeeze)
    centres = coordinates.unsqueeze(1)
    taps = centres.floor() + (apply("iota", length=2 * reach) - (reach - 1))
    distance = (taps - centres).abs() * squeeze
    weights = kernel.weight(distance)
    if exclude_outside:
        weights = pointwise.where((taps >= 0) & (taps < old), weights, 0)
    if exclude_outside or antialias:
        weights = weights / weights.sum(1, keepdim=True)
    index = folded(clamped(taps, old))
    weights = view(folded(converted(weights, x.dtype)), weights._type.shape + (1,) * (x.ndim - 1 - axis))
    if 2 * reach > _UNROLLED_TAPS:
        return (apply("take", x, index, axis=axis) * weights).sum(axis + 1)
    pairs = zip(unbind(index, 1), unbind(weights, 1), strict=True)
    return reduce(pointwise.add, (apply("take", x, tap, axis=axis) * weight for tap, weight in pairs))
