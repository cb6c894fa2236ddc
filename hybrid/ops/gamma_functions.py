"""The gamma function's relatives. Each moves its argument up by recurrence, to where Stirling's series serves."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.ir.base.dtypes import float64, is_integer
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops import creation
from hybrid.ops.pointwise import add, mul, neg, where
from hybrid.ops.promotion import Operand
from hybrid.ops.slopes import elementwise, polynomial

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_SERIES_BELOW, _SERIES_TERMS = 2.0, 26


def _shift(x: Tensor) -> int:
    """A longer shift makes the series more exact, and loses more to rounding."""
    return 10 if x.dtype is float64 else 4


def _turn(x: Tensor) -> Tensor:
    """pi * x, less whole multiples of pi, taken off before they round."""
    return math.pi * (x - x.round())


def _log_gamma(x: Tensor) -> Tensor:
    mirrored, shift = where(x < 0, 1 - x, x), _shift(x)
    is_low = mirrored < shift
    z = where(is_low, mirrored + shift, mirrored)
    series = polynomial(1 / (z * z), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / z
    passed = where(is_low, reduce(mul, (mirrored + n for n in range(shift))), 1)
    value = (z - 0.5) * (z.log() - 1) - passed.log() + (series + (math.log(2 * math.pi) - 1) / 2)
    value = where(x < 0, math.log(math.pi) - _turn(x).sin().abs().log() - value, value)
    return where((x == 1) | (x == 2), 0, where(x.isinf(), math.inf, value))


def _psi(x: Tensor) -> Tensor:
    mirrored, shift = where(x < 0, 1 - x, x), _shift(x)
    z = mirrored + shift
    series = polynomial(1 / (z * z), [0, *(b / n for n, b in _BERNOULLI.items())])
    value = z.log() - 0.5 / z - series - reduce(add, (1 / (mirrored - n) for n in range(1 - shift, 1)))
    return where(x < 0, where(x == x.round(), math.nan, value - math.pi / _turn(x).tan()), value)


def _hurwitz(s: Any, q: Tensor) -> Tensor:
    """The sum of (q + n) ** -s over n >= 0, for q > 0, by the Euler-Maclaurin formula."""
    z = q + 12
    total, factor = z ** (1 - s) / (s - 1) + z**-s / 2, s * z ** (-s - 1)
    for n, b in _BERNOULLI.items():
        total = total + factor * (b / math.factorial(n))
        factor = factor * ((s + n - 1) * (s + n)) / (z * z)
    return add(total, reduce(add, ((q + n) ** -s for n in reversed(range(12)))))


@cache
def _polygamma(order: int) -> Callable[..., Tensor]:
    of_cotangent = np.polynomial.Polynomial([0, 1])  # each derivative of the cotangent is a polynomial in it
    for _ in range(order):
        of_cotangent = of_cotangent.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])

    def formula(x: Tensor) -> Tensor:
        size = float(math.factorial(order)) * _hurwitz(order + 1.0, where(x < 0, 1 - x, x))
        poles = math.pi * polynomial(1 / _turn(x).tan(), of_cotangent.coef.tolist())
        return where(x < 0, -size - poles, size if order % 2 else -size)

    return elementwise("polygamma", formula if order else _psi, lambda x: polygamma(order + 1, x))


def _tail(a: Tensor, x: Tensor, upward: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes u and weights, along a new last axis, for integrals of the gamma density over t = x * exp(u) beyond x.

    The weights are relative to x times the density at x. The rule is double-exponential.
    """
    steps = np.arange(-36, 42) / 9
    nodes = np.exp(steps - np.exp(-steps))
    scale = (1 / ((a - x).abs() + x.sqrt())).unsqueeze(-1)
    u = where(upward.unsqueeze(-1), scale, -scale) * creation.tensor(nodes, device=x.device)
    widths = scale * creation.tensor(nodes * (1 + np.exp(-steps)) / 9, device=x.device)
    return u, widths * (a.unsqueeze(-1) * u - x.unsqueeze(-1) * u.expm1()).exp()


def _log_height(a: Tensor, x: Tensor) -> Tensor:
    """The logarithm of x times the density. For a large order its terms would cancel, so Stirling's series serves."""
    gap = (x - a) / a
    series = a * (gap.log1p() - gap) + (a / (2 * math.pi)).log() / 2 - 1 / (12 * a)
    return where(a > 1e4, series, a * x.log() - x - lgamma(a))


def _incomplete(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    dtype, a, x = x.dtype, a.double(), x.double()
    term = total = 1 / a
    for n in range(1, _SERIES_TERMS):
        term = term * x / (a + n)
        total = total + term
    upward = (x > a) & (x >= _SERIES_BELOW)
    part = where(x < _SERIES_BELOW, total, _tail(a, x, upward)[1].sum(-1)) * _log_height(a, x).exp()
    part = where(
        (a.maximum(x) == math.inf) & (a != x) & (x >= 0), 0, where((a == 0) & (x > 0), (~upward).double(), part)
    )
    return where(a < 0, math.nan, where(upward == upper, part, 1 - part)).to(dtype)


def _density(a: Tensor, x: Tensor) -> Tensor:
    return ((a - 1) * x.log() - x - lgamma(a)).exp()


def draw_slope(concentration: Tensor, draw: Tensor) -> Tensor:
    """How a draw from a gamma distribution moves with the concentration, while its quantile stays."""
    a, x = concentration.double(), draw.double()
    offset = x.log() - digamma(a)
    term, gap = 1 / a, offset - 1 / a
    total = term * gap
    for n in range(1, _SERIES_TERMS):
        term, gap = term * x / (a + n), gap - 1 / (a + n)
        total = total + term * gap
    u, weights = _tail(a, x, offset > 0)
    beyond = ((offset.unsqueeze(-1) + u).abs() * weights).sum(-1)
    return (x * where(x < _SERIES_BELOW, -total, beyond)).to(draw.dtype)


_lgamma = elementwise("lgamma", _log_gamma, lambda x: digamma(x))
_igamma = elementwise("igamma", lambda a, x: _incomplete(a, x, False), None, _density)
_igammac = elementwise("igammac", lambda a, x: _incomplete(a, x, True), None, lambda a, x: neg(_density(a, x)))


def lgamma(input: Tensor) -> Tensor:
    """The logarithm of the gamma function's magnitude."""
    return _lgamma(input)


def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    return _polygamma(0)(input)


def polygamma(n: int, input: Tensor) -> Tensor:
    """The nth derivative of `digamma`, for n up to 20."""
    if not is_integer(n) or not 0 <= n <= 20:
        raise ArgumentError(f"polygamma: expected an order from 0 to 20, got {n!r}")
    return _polygamma(n)(input)


def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""
    if p < 1:
        raise ArgumentError(f"mvlgamma: expected p >= 1, got {p}")
    return reduce(add, (lgamma(input - n / 2) for n in range(p))) + p * (p - 1) / 4 * math.log(math.pi)


def igamma(input: Operand, other: Operand) -> Tensor:
    """The regularised lower incomplete gamma function of order `input`, at `other`."""
    return _igamma(input, other)


def igammac(input: Operand, other: Operand) -> Tensor:
    """`1 - igamma(input, other)`."""
    return _igammac(input, other)
