"""Modified Bessel functions of the first kind, of orders 0 and 1."""

from __future__ import annotations

import math
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING

from hybrid.ops.pointwise import where
from hybrid.ops.promotion import rounded_once
from hybrid.ops.slopes import elementwise, polynomial

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_FAR = 18.0


def _scaled(x: Tensor, order: int) -> Tensor:
    """exp(-|x|) times the function: its power series near 0, and its asymptotic one beyond."""
    size = x.abs()
    rising = accumulate(((_FAR / 2) ** 2 / (k * (k + order)) for k in range(1, 36)), mul, initial=1.0)
    falling = accumulate((((2 * k - 1) ** 2 - 4 * order) / (8 * k * _FAR) for k in range(1, 26)), mul, initial=1.0)
    near = polynomial((size / _FAR).square(), list(rising)) * (-size).exp()
    far = polynomial(_FAR / size, list(falling)) / (2 * math.pi * size).sqrt()
    return where(size < _FAR, near * x / 2, far * x.sign()) if order else where(size < _FAR, near, far)


def _i1e_slope(x: Tensor) -> Tensor:
    safe = where(x == 0, 1, x)
    return where(x == 0, 0.5, i0e(safe) - i1e(safe) * (safe.sign() + 1 / safe))


_i0e = elementwise("i0e", lambda x: _scaled(x, 0), lambda x: i1e(x) - x.sign() * i0e(x))
_i1e = elementwise("i1e", lambda x: _scaled(x, 1), _i1e_slope)


def i0e(input: Tensor) -> Tensor:
    """`exp(-|x|) * i0(x)`."""
    return _i0e(input)


def i1e(input: Tensor) -> Tensor:
    """`exp(-|x|) * i1(x)`."""
    return _i1e(input)


def i0(input: Tensor) -> Tensor:
    """The modified Bessel function of order 0."""
    return rounded_once(lambda x: i0e(x) * x.abs().exp(), input)


def i1(input: Tensor) -> Tensor:
    """The modified Bessel function of order 1."""
    return rounded_once(lambda x: i1e(x) * x.abs().exp(), input)
