"""Activation functions, and dropout."""

from __future__ import annotations

from hybrid import random
from hybrid.core import dispatch, fused
from hybrid.core.tensor import Tensor
from hybrid.ir.dtypes import float32
from hybrid.ir.errors import ArgumentError, ShapeError
from hybrid.ir.sizes import Shape
from hybrid.ops.pointwise import where


def _operand(input: Tensor, inplace: bool) -> Tensor:
    """The tape may save what an activation reads, and must not see it overwritten."""
    return input.clone() if inplace and input.requires_grad else input


def _result(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return input.copy_(result) if inplace else result


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _result(input, input.relu(), inplace)


@fused.fused(fused.all_axes)
def _leaky_relu(x: Tensor, slope: float) -> Tensor:
    return where(x > 0, x, x * slope)


@fused.fused(fused.all_axes, fused.many_passes)
def _gelu(x: Tensor, approximate: str) -> Tensor:
    return dispatch.apply("gelu", x, approximate=approximate)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _result(input, _leaky_relu(_operand(input, inplace), negative_slope), inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ArgumentError(f"hardtanh: expected min_val <= max_val, got {min_val} and {max_val}")
    return _result(input, where(input <= min_val, min_val, where(input >= max_val, max_val, input)), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _result(input, where(input > 0, input, input.clamp(max=0).expm1() * alpha), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: expected approximate='none' or 'tanh', got {approximate!r}")
    return _gelu(input, approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    x = _operand(input, inplace)
    return _result(input, x * x.sigmoid(), inplace)


def logsigmoid(input: Tensor) -> Tensor:
    # Selecting, unlike abs, keeps the slope of 1/2 at 0.
    negative = input < 0
    return where(negative, input, 0) - where(negative, input, -input).exp().log1p()


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = input * beta
    return where(scaled > threshold, input, logsigmoid(-scaled) / -beta)


def _dropped(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout: expected a probability from 0 to 1, got {p}")
    if not training or p == 0:
        return input
    kept = random.rand(mask_shape, dtype=float32, device=input.device) >= p
    return _result(input, input * (kept.to(input.dtype) * (1 / (1 - p) if p < 1 else 0.0)), inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _dropped(input, input._type.shape, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels."""
    if input.ndim != 4:
        raise ShapeError(f"dropout2d: expected [batch, channels, height, width], got shape {list(input.shape)}")
    return _dropped(input, (*input._type.shape[:2], 1, 1), p, training, inplace)
