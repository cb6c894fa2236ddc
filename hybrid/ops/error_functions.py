"""The error function's relatives, accurate far into their tails."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hybrid.ir.base.dtypes import float64
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import rounded_once
from hybrid.ops.slopes import elementwise

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_PEAK = 2 / math.sqrt(math.pi)  # the slope of erf at 0
_ROOT_2 = math.sqrt(2)


def _scaled_tail(x: Tensor) -> Tensor:
    """erfcx for x >= 0: the midpoint rule on its integral, plus the residue at the integrand's pole."""
    step, count = (0.5, 13) if x.dtype is float64 else (0.7, 6)
    total = where(x < math.pi / step, 2 / ((-x * x).exp() + (x * (2 * math.pi / step - x)).exp()), 0)
    for node in ((n + 0.5) * step for n in range(count)):
        total = total + 2 * step / math.pi * math.exp(-node * node) / (x + node * node / x)
    return total


def _complement(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs()) * (-x * x).exp()
    return where(x < 0, 2 - tail, tail)


def _scaled_complement(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return where(x < 0, 2 * (x * x).exp() - tail, tail)


def _inverse(y: Tensor, rest: Tensor) -> Tensor:
    """erfinv(y), given 1 - |y| without its rounding. Newton's method: on erf in the middle, and else on log(erfc)."""
    goal, log_gap = rest.log(), (rest * (2 - rest)).log()
    centre = 2 / (math.pi * 0.147) + log_gap / 2  # Winitzki's approximation
    far = ((centre * centre - log_gap / 0.147).sqrt() - centre).sqrt()
    near = y / _PEAK * (1 + math.pi / 12 * y * y)
    for _ in range(3 if y.dtype is float64 else 2):
        tail = _scaled_tail(far)
        far = far + (tail.log() - far * far - goal) * tail / _PEAK
        near = near - (near.erf() - y) * (near * near).exp() / _PEAK
    far = where(rest == 0, math.inf, far)
    return where(y.abs() < 0.5, near, where(y < 0, -far, far))


def _log_probability(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs() / _ROOT_2) / 2
    return where(x < 0, tail.log() - x * x / 2, (-tail * (-x * x / 2).exp()).log1p())


def _log_probability_slope(x: Tensor) -> Tensor:
    return _PEAK / _ROOT_2 / erfcx(-x / _ROOT_2)


def _inverse_slope(x: Tensor) -> Tensor:
    """The slope of erfinv where it gives `x`."""
    return (x * x).exp() / _PEAK


def _quantile(p: Tensor) -> Tensor:
    return _ROOT_2 * _inverse(2 * p - 1, 2 * p.minimum(1 - p))


def _quantile_slope(p: Tensor) -> Tensor:
    return 2 * _ROOT_2 * _inverse_slope(ndtri(p) / _ROOT_2)


_erfc = elementwise("erfc", _complement, lambda x: -_PEAK * (-x * x).exp())
_erfcx = elementwise("erfcx", _scaled_complement, lambda x: 2 * x * erfcx(x) - _PEAK)
_erfinv = elementwise("erfinv", lambda y: _inverse(y, 1 - y.abs()), lambda y: _inverse_slope(erfinv(y)))
_ndtri = elementwise("ndtri", _quantile, _quantile_slope)
_log_ndtr = elementwise("log_ndtr", _log_probability, _log_probability_slope)


def erfc(input: Tensor) -> Tensor:
    """`1 - erf(x)`."""
    return _erfc(input)


def erfcx(input: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`."""
    return _erfcx(input)


def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return _erfinv(input)


def ndtr(input: Tensor) -> Tensor:
    """The standard normal distribution function."""
    return rounded_once(lambda x: erfc(x / -_ROOT_2) / 2, input)


def ndtri(input: Tensor) -> Tensor:
    """The inverse of `ndtr`."""
    return _ndtri(input)


def log_ndtr(input: Tensor) -> Tensor:
    """The logarithm of `ndtr`."""
    return _log_ndtr(input)
