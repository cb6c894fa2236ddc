"""The inverse and hyperbolic functions, from the primitives, for tensors of float32 or float64."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hybrid.ops.pointwise import where

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _signed_like(x: Tensor, magnitude: Tensor) -> Tensor:
    """An odd function from its value at |x|. Zeros keep their sign."""
    return where(x < 0, -magnitude, where(x == 0, x, magnitude))


def _half_exp(x: Tensor) -> Tensor:
    """exp(x) / 2, also where exp(x) itself would overflow."""
    root = (x / 2).exp()
    return root / 2 * root


def sinh(x: Tensor) -> Tensor:
    grown = x.abs().expm1()
    return _signed_like(x, where(x.abs() < 20, (grown + grown / (grown + 1)) / 2, _half_exp(x.abs())))


def cosh(x: Tensor) -> Tensor:
    return _half_exp(x) + _half_exp(-x)


def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    moderate = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return _signed_like(x, where(size < 1e9, moderate, size.log() + math.log(2)))


def acosh(x: Tensor) -> Tensor:
    return where(x < 1e9, (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p(), x.log() + math.log(2))


def atanh(x: Tensor) -> Tensor:
    return _signed_like(x, (2 * x.abs() / (1 - x.abs())).log1p() / 2)


def asin(x: Tensor) -> Tensor:
    return (x / ((1 - x) * (1 + x)).sqrt()).atan()


def acos(x: Tensor) -> Tensor:
    return 2 * ((1 - x) / (1 + x)).sqrt().atan()
