"""Operators that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hybrid.core.stops import with_own_gradient
from hybrid.ir.base.dtypes import float32, float64, is_number
from hybrid.nn import functional as F
from hybrid.ops import activations, elementary, error_functions, gamma_functions, pointwise, transcendental
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.pytorch.operators.registry import operator, operators
from hybrid.tensors import Tensor

_SAME_NAME = """
    abs add addcdiv addcmul bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil
    div eq floor floor_divide fmod ge gt isclose isfinite isinf isnan le lerp logical_and logical_not logical_or lt
    masked_fill maximum minimum mul ne neg pow reciprocal relu remainder rsqrt sign sqrt square sub trunc
"""
_TRANSCENDENTAL = "atan cos erf exp expm1 log log10 log1p log2 sigmoid sin tan tanh"
_ELEMENTARY = "acos acosh asin asinh atanh cosh sinh atan2 exp2 logical_xor hypot copysign fmax fmin signbit"


def widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Computed in float32 at least."""

    def compute(x: Tensor, *settings: Any, **options: Any) -> Tensor:
        return function(x if x.dtype is float64 else converted(x, float32), *settings, **options)

    return compute


operators({name: getattr(pointwise, name) for name in _SAME_NAME.split()})
operators({name: getattr(transcendental, name) for name in _TRANSCENDENTAL.split()})
operators({name: getattr(elementary, name) for name in _ELEMENTARY.split()})
operators({name: getattr(gamma_functions, name) for name in ("lgamma", "digamma")})
operators({name: getattr(error_functions, name) for name in ("erfc", "erfinv")})
operators(
    {
        "__and__": pointwise.bitwise_and,
        "__or__": pointwise.bitwise_or,
        "__xor__": pointwise.bitwise_xor,
        "__lshift__": pointwise.bitwise_left_shift,
        "__rshift__": pointwise.bitwise_right_shift,
        "add.Scalar": lambda x, other, alpha: pointwise.add(x, other, alpha=alpha),
        "sub.Scalar": lambda x, other, alpha: pointwise.sub(x, other, alpha=alpha),
        "rsub": lambda x, other, alpha=1: pointwise.sub(other, x, alpha=alpha),
        "true_divide": pointwise.div,
        "max.other": pointwise.maximum,
        "min.other": pointwise.minimum,
        "round.default": pointwise.round,
        "round.decimals": widened(lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals),
        "where.self where.ScalarSelf where.ScalarOther where.Scalar": where,
        "nan_to_num": lambda x, nan, high, low: pointwise.nan_to_num(x, nan or 0.0, high, low),
        "gelu": F.gelu,
        "silu": F.silu,
        "leaky_relu": widened(activations.leaky_relu),
        "softplus": F.softplus,
        "log_sigmoid": F.logsigmoid,
        "hardsigmoid": widened(lambda x: activations.hardsigmoid(x, 1 / 6, 0.5)),
        "hardswish": widened(activations.hardswish),
        "mish": widened(activations.mish),
        "elu": widened(lambda x, alpha, scale, inner: where(x > 0, x, activations.elu(x * inner, alpha)) * scale),
        "prelu": lambda x, slope: activations.leaky_relu(x, slope.view((-1, *[1] * (x.ndim - 2))[: x.ndim])),
    }
)


@operator("clamp clip")
@with_own_gradient
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    if x.requires_grad:  # `maximum` would halve the gradient at a bound
        return pointwise.clamp(x, low, high)
    x = x if low is None else pointwise.maximum(x, low)
    return x if high is None else pointwise.minimum(x, high)


@operator("hardtanh")
@with_own_gradient
def _hardtanh(x: Tensor, low: Any, high: Any) -> Tensor:
    is_plain = x.dtype.is_floating_point and not x.requires_grad
    return _clamp(x, low, high) if is_plain or not is_number(low) else F.hardtanh(x, low, high)


operators(
    {
        "clamp_min": lambda x, low: _clamp(x, low, None),
        "clamp_max": lambda x, high: _clamp(x, None, high),
        "relu6": lambda x: _hardtanh(x, 0, 6),
    }
)
