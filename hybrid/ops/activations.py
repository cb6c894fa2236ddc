"""The formulas of activation functions, behind the layers and the importers alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hybrid.core import dispatch
from hybrid.ops.pointwise import where

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def leaky_relu(x: Tensor, slope: Tensor | float) -> Tensor:
    return where(x > 0, x, x * slope)


def hardtanh(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return where(x <= low, low, where(x >= high, high, x))


def elu(x: Tensor, alpha: Tensor | float) -> Tensor:
    return where(x > 0, x, where(x > 0, 0, x).expm1() * alpha)


def selu(x: Tensor, alpha: float, scale: float) -> Tensor:
    return scale * elu(x, alpha)


def celu(x: Tensor, alpha: Tensor | float) -> Tensor:
    return where(x > 0, x, (where(x > 0, 0, x) / alpha).expm1() * alpha)  # an overflow would spoil the gradient


def threshold(x: Tensor, limit: float, value: float) -> Tensor:
    return where(x > limit, x, value)


def shrink(x: Tensor, limit: float, by: float) -> Tensor:
    """`hardshrink` shrinks by 0, and `softshrink` by its limit."""
    return where(x < -limit, x + by, where(x > limit, x - by, 0))


def gelu(x: Tensor, approximate: str) -> Tensor:
    return dispatch.apply("gelu", x, approximate=approximate)


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def logsigmoid(x: Tensor) -> Tensor:
    negative = x < 0  # selecting, unlike abs, keeps the slope of 1/2 at 0
    return where(negative, x, 0) - where(negative, x, -x).exp().log1p()


def softplus(x: Tensor, beta: Tensor, threshold: Tensor) -> Tensor:
    return where(x * beta > threshold, x, logsigmoid(x * -beta) / -beta)


def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


def hardsigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    return (x * slope + offset).maximum(0).minimum(1)


def hardswish(x: Tensor) -> Tensor:
    return x * hardsigmoid(x, 1 / 6, 0.5)


def mish(x: Tensor) -> Tensor:
    return x * (-logsigmoid(-x)).tanh()
