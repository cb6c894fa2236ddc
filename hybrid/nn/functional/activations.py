"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hybrid.core import dispatch, fused, layout
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ops import activations
from hybrid.ops.indexing import positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import finfo
from hybrid.ops.sampling import rand_like
from hybrid.tensors import Tensor

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def applied(function: Callable[..., Tensor], input: Tensor, *settings: Any, inplace: bool) -> Tensor:
    """`function(input, *settings)`, written over the input if `inplace`."""
    if not inplace:
        return function(input, *settings)
    x = input.clone() if input.requires_grad else input  # the tape may save it, and must not see the write
    return input.copy_(function(x, *settings))


@fused.fused(fused.all_axes, fused.many_passes, lambda x, *_: layout.elementwise(x))
def _activation(x: Tensor, formula: Callable[..., Tensor], *settings: Any) -> Tensor:
    return formula(x.float(), *settings).to(x.dtype) if x.dtype.is_half else formula(x, *settings)


def _activated(input: Tensor, formula: Callable[..., Tensor], *settings: Any, inplace: bool = False) -> Tensor:
    operands = (each if isinstance(each, str) else _setting(each, input) for each in settings)
    return applied(_activation, input, formula, *operands, inplace=inplace)


def _setting(number: Any, input: Tensor) -> Tensor:
    return fused.setting(float(number) if dispatch.is_tensor(number) else number, input)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`"""
    return applied(Tensor.relu, input, inplace=inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` above 0, and else `negative_slope * x`."""
    return _activated(input, activations.leaky_relu, negative_slope, inplace=inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Keeps each element from `min_val` to `max_val`."""
    if min_val > max_val:
        raise ArgumentError(f"hardtanh: expected min_val <= max_val, got {min_val} and {max_val}")
    if input.dtype.is_floating_point:
        return _activated(input, activations.hardtanh, min_val, max_val, inplace=inplace)
    if not input.dtype.is_integer:
        raise DTypeError(f"hardtanh: expected a tensor of numbers, got {input.dtype}")
    lowest, highest = input.dtype.limits
    bounds = (dispatch.scalar_tensor(int(each), input.dtype) for each in (max(min_val, lowest), min(max_val, highest)))
    return applied(_activation, input, activations.hardtanh, *bounds, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Keeps each element from 0 to 6."""
    return hardtanh(input, 0.0, 6.0, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above 0, and else `alpha * (exp(x) - 1)`."""
    return _activated(input, activations.elu, alpha, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's share below `x`, exactly or through `tanh`."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: expected approximate='none' or 'tanh', got {approximate!r}")
    return _activated(input, activations.gelu, approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`"""
    return _activated(input, activations.silu, inplace=inplace)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return dispatch.laid_out(_activated(input, activations.logsigmoid), None)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` passes `threshold`."""
    return _activated(input, activations.softplus, beta, threshold)


def relu_(input: Tensor) -> Tensor:
    """`relu` in place."""
    return relu(input, True)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu` in place."""
    return leaky_relu(input, negative_slope, True)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`elu` in place."""
    return elu(input, alpha, True)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`hardtanh` in place."""
    return hardtanh(input, min_val, max_val, True)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return _activated(input, activations.selu, SELU_ALPHA, SELU_SCALE, inplace=inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above 0, and else `alpha * (exp(x / alpha) - 1)`."""
    if alpha == 0:
        raise ArgumentError("celu: alpha must not be 0")
    return _activated(input, activations.celu, alpha, inplace=inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with slopes that are trained: one, or one for each channel."""
    if weight.ndim > 1 or (weight.numel() != 1 and weight._type.shape != input._type.shape[1:2]):
        raise ShapeError(f"prelu: {list(weight.shape)} slopes do not fit an input of shape {list(input.shape)}")
    slopes = weight.view(()) if weight.numel() == 1 else weight.view(-1, *[1] * (input.ndim - 2))
    return _activation(input, activations.leaky_relu, slopes)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with random slopes in training, and else with their mean."""
    if lower > upper:
        raise ArgumentError(f"rrelu: expected lower <= upper, got {lower} and {upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    return applied(activations.leaky_relu, input, rand_like(input) * (upper - lower) + lower, inplace=inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`value` in place of each element that is at most `threshold`."""
    return applied(lambda x: x.masked_fill(x <= threshold, value), input, inplace=inplace)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 in place of each element within `lambd` of 0."""
    return input.masked_fill(input.abs() <= lambd, 0)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Moves each element towards 0 by up to `lambd`."""
    if lambd < 0:
        raise ArgumentError(f"softshrink: expected lambd >= 0, got {lambd}")
    return (input - input.sign() * lambd).masked_fill(input.abs() <= lambd, 0)


def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`"""
    return input - input.tanh()


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`"""
    return _activated(input, activations.softsign)


def _hardsigmoid(x: Tensor) -> Tensor:
    return where(x <= -3, 0, where(x >= 3, 1, x / 6 + 0.5))  # selecting leaves no slope at the corners


def _hardswish(x: Tensor) -> Tensor:
    return x * _hardsigmoid(x)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`"""
    return _activated(input, _hardsigmoid, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`"""
    return _activated(input, _hardswish, inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`"""
    return _activated(input, activations.mish, inplace=inplace)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if input.size(dim) % 2:
        raise ShapeError(f"glu: expected an even size along axis {dim}, got shape {list(input.shape)}")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def _softmax_axis(input: Tensor, dim: int | None) -> int:
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """Exponentials that add up to 1. Without `dim`, it is 0 for one or three axes and else 1, as in PyTorch."""
    return input.softmax(_softmax_axis(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`."""
    return input.log_softmax(_softmax_axis(input, dim), dtype)


def softmin(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """`softmax(-x)`"""
    return softmax(-input, dim, dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A relaxed draw of one class. With `hard` it is one-hot, with the soft gradient. As in PyTorch, `eps` is idle."""
    uniform = rand_like(logits).clamp(min=finfo(logits.dtype).tiny)
    soft = ((logits - (-uniform.log()).log()) / tau).softmax(dim)
    if not hard:
        return soft
    chosen = soft.argmax(dim, True) == positions(soft._type.shape, dim % soft.ndim)
    return chosen.to(soft.dtype) + (soft - soft.detach())
