"""Activation functions, and dropout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hybrid.core import dispatch, fused, layout
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Shape
from hybrid.ops import activations
from hybrid.ops.sampling import rand
from hybrid.tensors import Tensor


def _applied(function: Callable[..., Tensor], input: Tensor, *settings: Any, inplace: bool) -> Tensor:
    if not inplace:
        return function(input, *settings)
    x = input.clone() if input.requires_grad else input  # the tape may save it, and must not see the write
    return input.copy_(function(x, *settings))


@fused.fused(fused.all_axes, fused.many_passes, lambda x, *_: layout.elementwise(x))
def _activation(x: Tensor, formula: Callable[..., Tensor], *settings: Any) -> Tensor:
    return formula(x.float(), *settings).to(x.dtype) if x.dtype.is_half else formula(x, *settings)


def _activated(input: Tensor, formula: Callable[..., Tensor], *settings: Any, inplace: bool = False) -> Tensor:
    operands = (each if isinstance(each, str) else _setting(each, input) for each in settings)
    return _applied(_activation, input, formula, *operands, inplace=inplace)


def _setting(number: Any, input: Tensor) -> Tensor:
    return fused.setting(float(number) if dispatch.is_tensor(number) else number, input)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _applied(Tensor.relu, input, inplace=inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activated(input, activations.leaky_relu, negative_slope, inplace=inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ArgumentError(f"hardtanh: expected min_val <= max_val, got {min_val} and {max_val}")
    if input.dtype.is_floating_point:
        return _activated(input, activations.hardtanh, min_val, max_val, inplace=inplace)
    if not input.dtype.is_integer:
        raise DTypeError(f"hardtanh: expected a tensor of numbers, got {input.dtype}")
    lowest, highest = input.dtype.limits
    bounds = (dispatch.scalar_tensor(int(each), input.dtype) for each in (max(min_val, lowest), min(max_val, highest)))
    return _applied(_activation, input, activations.hardtanh, *bounds, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activated(input, activations.elu, alpha, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: expected approximate='none' or 'tanh', got {approximate!r}")
    return _activated(input, activations.gelu, approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated(input, activations.silu, inplace=inplace)


def logsigmoid(input: Tensor) -> Tensor:
    return dispatch.laid_out(_activated(input, activations.logsigmoid), None)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _activated(input, activations.softplus, beta, threshold)


@fused.fused(fused.all_axes, order=layout.preserved)
def _thinned(x: Tensor, noise: Tensor, p: Tensor, scale: Tensor) -> Tensor:
    return x * ((noise >= p).to(x.dtype) * scale)


def _dropped(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout: expected a probability from 0 to 1, got {p}")
    if not training or p == 0:
        return input
    if not input.is_floating_point():
        raise DTypeError(f"dropout: expected a floating-point tensor, got {input.dtype}")
    noise = rand(mask_shape, dtype=float32, device=input.device)
    # As tensors, the numbers are no part of the program, so a rate that is scheduled compiles nothing.
    numbers = dispatch.scalar_tensor(p, float32), dispatch.scalar_tensor(1 / (1 - p) if p < 1 else 0, input.dtype)
    return _applied(_thinned, input, noise, *numbers, inplace=inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _dropped(input, input._type.shape, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels."""
    if input.ndim != 4:
        raise ShapeError(f"dropout2d: expected [batch, channels, height, width], got shape {list(input.shape)}")
    return _dropped(input, (*input._type.shape[:2], 1, 1), p, training, inplace)
