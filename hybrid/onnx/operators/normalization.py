"""The norms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hybrid.core.dispatch import apply, from_array
from hybrid.ir.base.dtypes import float32, float64
from hybrid.ir.base.sizes import product
from hybrid.onnx.element_types import dtype_of
from hybrid.onnx.half_precision import unrounded
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.reductions import mean, total
from hybrid.onnx.operators.registry import one_of, operator
from hybrid.onnx.operators.shapes import axes_of
from hybrid.ops import spatial
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, view
from hybrid.tensors import Tensor


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter that starts at axis 1 of `x`, shaped to broadcast."""
    return view(converted(parameter, x.dtype), shape_of(parameter) + (1,) * (x.ndim - 1 - parameter.ndim))


def _widened(x: Tensor, stash_type: int) -> Tensor:
    """At least as precise as both the operand and the type asked for."""
    return converted(unrounded(x), float64 if float64 in (x.dtype, dtype_of(stash_type or 1)) else float32)


@operator("ImageScaler", widened=True)
def image_scaler(x: Tensor, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> Tensor:
    """It has left the standard, but early image models begin with it."""
    return x * scale + per_channel(from_array(np.array(bias, np.float32)), x)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    wide, axes = _widened(x, stash_type), tuple(range(axis_of(axis, x.ndim), x.ndim))
    y = apply("standardize", wide, axes=axes, eps=epsilon) * converted(scale, wide.dtype)
    y = converted(y if bias is None else y + converted(bias, wide.dtype), x.dtype)
    if outputs == 1:
        return (y,)
    centre = mean(wide, axes)
    inverse_deviation = (mean((wide - centre).square(), axes) + epsilon).rsqrt()
    return y, converted(centre, dtype_of(stash_type)), converted(inverse_deviation, dtype_of(stash_type))


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide, axes = _widened(x, stash_type), tuple(range(axis_of(axis, x.ndim), x.ndim))
    return converted(apply("rms_normalize", wide, axes=axes, eps=epsilon) * converted(scale, wide.dtype), scale.dtype)


@operator("InstanceNormalization", widened=True)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    standard = apply("standardize", x, axes=tuple(range(2, x.ndim)), eps=epsilon)
    return standard * per_channel(scale, x) + per_channel(bias, x)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    batch, channels, *rest = shape_of(x)
    groups = view(_widened(x, stash_type), batch, num_groups, channels // num_groups, product(rest))
    y = apply("standardize", groups, axes=(2, 3), eps=epsilon)
    if opset >= 21:  # before, there was a scale and a bias for each group, not for each channel
        y = view(y, shape_of(x))
    return converted(view(y * per_channel(scale, y) + per_channel(bias, y), shape_of(x)), x.dtype)


@operator("BatchNormalization", limits="training mode from opset 14")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Without `spatial`, the parameters have a value for each position too, which their shape already says."""
    wide = unrounded(x)
    gain, shift, centre, variance = (per_channel(each, wide) for each in (scale, bias, running_mean, running_variance))
    if not training_mode:
        factor = gain / (variance + epsilon).sqrt()
        return (converted(wide * factor + (shift - centre * factor), x.dtype),)
    axes = (0, *range(2, x.ndim))
    batch_centre = mean(wide, axes)
    batch_variance = mean((wide - batch_centre).square(), axes)
    updated = (
        converted(view(old * momentum + new * (1 - momentum), shape_of(running_mean)), running_mean.dtype)
        for old, new in ((centre, batch_centre), (variance, batch_variance))
    )
    return converted(apply("standardize", wide, axes=axes, eps=epsilon) * gain + shift, x.dtype), *updated


@operator("MeanVarianceNormalization", widened=True)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    """The standard's older function bodies subtract the squared mean from the mean square, which cancels to nothing."""
    along = tuple(sorted(axes_of(axes or None, x.ndim)))
    centred = x - mean(x, along)
    return centred / (mean(centred.square(), along).sqrt() + epsilon)


@operator("LpNormalization", widened=True)
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, 1, 2)
    axes = (axis_of(axis, x.ndim),)
    norm = total(x.abs(), axes) if p == 1 else total(x * x, axes).sqrt()
    return where(norm == 0, 0, x / norm)


@operator("LRN", widened=True)
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    return spatial.local_response_norm(x, ((size - 1) // 2, size // 2), alpha, beta, bias)
