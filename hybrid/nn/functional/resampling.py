"""Resizing and grid sampling, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hybrid.core import dispatch, fused, layout, tape
from hybrid.core.traced_size import as_shape
from hybrid.ir.base.dtypes import float32, is_number
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.types import require_at_least
from hybrid.nn.functional.pooling import adaptive_avg_pool
from hybrid.ops import grids, resizing
from hybrid.ops.promotion import widened
from hybrid.ops.resizing import Stretch
from hybrid.ops.shapes import repeated
from hybrid.tensors import Tensor

_SMOOTH = {"linear": 3, "bilinear": 4, "bicubic": 4, "lanczos": 4, "trilinear": 5}  # and how many axes each takes


def _choose(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ArgumentError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def _require_floats(name: str, x: Tensor) -> None:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{name}: expected a floating-point tensor, got {x.dtype}")


def _stretches(x: Tensor, size: Any, scale_factor: Any, keep_scales: bool) -> tuple[Stretch, ...]:
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate: expected either size or scale_factor")
    old, given = x._type.shape[2:], scale_factor if size is None else size
    values = tuple(given) if isinstance(given, tuple | list) else (given,) * len(old)
    if len(values) != len(old):
        raise ArgumentError(f"interpolate: expected one size or scale, or {len(old)}, got {given!r}")
    if size is None and not all(is_number(each) and 0 < each < math.inf for each in values):
        raise ArgumentError(f"interpolate: expected positive numbers as scale_factor, got {given!r}")
    new = as_shape(values) if size is not None else tuple(map(resizing.scaled_size, old, map(float, values)))
    for each in (*old, *new):
        require_at_least(each, 1, lambda: f"interpolate: cannot resize {list(old)} to {list(new)}")
    scales = [float(each) if size is None and keep_scales else None for each in values]
    return tuple(map(Stretch, range(2, x.ndim), old, new, scales))


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the axes after batch and channels, to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "lanczos" or "trilinear".

    >>> F.interpolate(hy.tensor([[[1.0, 2.0]]]), scale_factor=2)
    tensor([[[1., 1., 2., 2.]]])
    """
    _choose("mode", mode, "nearest", "nearest-exact", "area", *_SMOOTH)
    if input.ndim not in ((_SMOOTH[mode],) if mode in _SMOOTH else (3, 4, 5)):
        expected = _SMOOTH.get(mode, "3 to 5")
        raise ShapeError(f"interpolate: {mode!r} expects {expected} axes, got shape {list(input.shape)}")
    if align_corners is not None and mode not in _SMOOTH:
        raise ArgumentError(f"interpolate: align_corners has no meaning for {mode!r}")
    if antialias and _SMOOTH.get(mode) != 4:
        raise ArgumentError(f"interpolate: antialias needs 'bilinear', 'bicubic' or 'lanczos', got {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ArgumentError("interpolate: 'lanczos' needs antialias, and cannot align corners")
    if recompute_scale_factor and size is not None:
        raise ArgumentError("interpolate: recompute_scale_factor has no meaning with a size")
    if not mode.startswith("nearest"):
        _require_floats("interpolate", input)
    stretches = _stretches(input, size, scale_factor, not recompute_scale_factor)
    if mode == "area":
        return adaptive_avg_pool(input, [each.new for each in stretches])
    return _resized(input, stretches, mode, bool(align_corners), bool(antialias))


def _batch(position: int, rank: int) -> Sequence[int]:
    return (0,)


def _training_work(*arguments: Any) -> float:
    """A program serves one image size. That pays in training, but not for pictures that each have their own."""
    learning = any(dispatch.is_tensor(each) and each.requires_grad for each in arguments)
    return fused.many_passes(*arguments) if learning and tape.grad_mode.get() else 0


@fused.fused(_batch, _training_work, layout.like_image)
def _resized(x: Tensor, stretches: tuple[Stretch, ...], mode: str, align_corners: bool, antialias: bool) -> Tensor:
    y = widened(x) if mode in _SMOOTH else x
    for stretch in reversed(stretches):
        if mode not in _SMOOTH:
            y = _nearest(y, stretch, 0.5 if mode == "nearest-exact" else 0)
        elif stretch.old != stretch.new or (mode == "bicubic" and not antialias and stretch.whole_factor != 1):
            y = _smooth(y, stretch, mode, align_corners, antialias)
    return y.to(x.dtype).clone()


def _nearest(x: Tensor, stretch: Stretch, offset: float) -> Tensor:
    """Positions round in float32, as PyTorch's do."""
    if factor := stretch.whole_factor:
        return repeated(x, stretch.axis, factor)
    positions = dispatch.apply("iota", length=stretch.new).float() + offset
    step = 1 / stretch.scale if stretch.scale else dispatch.scalar_tensor(stretch.old, float32) / stretch.new
    return resizing.picked(x, stretch, (positions * step).floor())


def _smooth(x: Tensor, stretch: Stretch, mode: str, align_corners: bool, antialias: bool) -> Tensor:
    old, new = stretch.old, stretch.new
    if antialias and align_corners and isinstance(old, int) and isinstance(new, int):
        # PyTorch then takes its scale from the corners, and its positions from the centres.
        stretch = Stretch(stretch.axis, old, new, (new - 1) / (old - 1) if min(old, new) > 1 else math.inf)
    coordinates = stretch.coordinates("align_corners" if align_corners and not antialias else "half_pixel")
    kernels = {"bicubic": resizing.cubic(-0.5 if antialias else -0.75), "lanczos": resizing.LANCZOS}
    kernel = kernels.get(mode, resizing.LINEAR)
    return resizing.interpolated(x, stretch, coordinates, kernel, antialias, exclude_outside=antialias)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Reads an image or a volume at the points of `grid`, which run from -1 to 1 and name the last axis first.

    >>> image, centre = hy.tensor([[[[0.0, 2.0], [4.0, 6.0]]]]), hy.zeros(1, 1, 1, 2)
    >>> F.grid_sample(image, centre, align_corners=False).item()
    3.0
    """
    _choose("mode", mode, *grids.MODES)
    _choose("padding_mode", padding_mode, *grids.PADDINGS)
    _require_floats("grid_sample", input)
    if grid.dtype is not input.dtype:
        raise DTypeError(f"grid_sample: expected a grid of {input.dtype}, got {grid.dtype}")
    if input.ndim not in (4, 5):
        raise ShapeError(f"grid_sample: expected 4 or 5 axes, got shape {list(input.shape)}")
    for extent in input._type.shape[2:]:
        require_at_least(extent, 1, lambda: f"grid_sample: there are no pixels in shape {list(input.shape)}")
    return _sampled(input, grid, mode, padding_mode, bool(align_corners))


@fused.fused(_batch, _training_work)
def _sampled(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    return grids.grid_sample(widened(x), widened(grid), mode, padding, align_corners).to(x.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that applies the matrices `theta`, [batch, 2, 3] or [batch, 3, 4], at `size`."""
    _require_floats("affine_grid", theta)
    shape = as_shape([size])
    if len(shape) not in (4, 5):
        raise ShapeError(f"affine_grid: expected the size of an image or a volume, got {list(shape)}")
    for extent in shape[2:]:
        require_at_least(extent, 1, lambda: f"affine_grid: expected positive sizes, got {list(shape)}")
    return dispatch.laid_out(grids.affine_grid(widened(theta), shape, bool(align_corners)).to(theta.dtype), None)


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    """An older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """`interpolate` with the nearest element."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """Bilinear `interpolate`, with the corners aligned."""
    return interpolate(input, size, scale_factor, "bilinear", True)
