"""The common exponential, logarithmic and trigonometric functions, element by element."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hybrid.ops import pointwise
from hybrid.ops.pointwise import in_one_pass, laid_out_like, on_floats, where
from hybrid.ops.promotion import promoted

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def exp(input: Tensor) -> Tensor:
    """e to the power of each element."""
    return on_floats("exp", input)


def expm1(input: Tensor) -> Tensor:
    """`exp(x) - 1`, without losing the digits of a small `x`."""
    (x,) = promoted(input, floating=True)
    half = tanh(pointwise.clamp(x, -1, 1) / 2)
    return where(pointwise.abs(x) < 1, 2 * half / (1 - half), exp(x) - 1)


def log(input: Tensor) -> Tensor:
    """The natural logarithm: minus infinity at 0, and NaN below."""
    return on_floats("log", input)


def log1p(input: Tensor) -> Tensor:
    """`log(1 + x)`, without losing the digits of a small `x`."""
    (x,) = promoted(input, floating=True)
    grown = x + 1
    # What rounding took from 1 + x, put back to first order.
    lost = ((x - (grown - 1)) / grown).detach()
    return log(grown) + where(pointwise.isnan(lost), 0, lost)


def _logarithm(input: Tensor, base: float) -> Tensor:
    """Whole at the powers of the base, since scripts take the floor or the ceiling of it."""
    result = log(input) / math.log(base)
    rough = result.detach()
    whole = pointwise.round(rough)
    return result + where(pointwise.isfinite(rough) & (pointwise.pow(base, whole) == input), whole - rough, 0)


def log2(input: Tensor) -> Tensor:
    """The logarithm in base 2, exact at the powers of 2."""
    return _logarithm(input, 2.0)


def log10(input: Tensor) -> Tensor:
    """The logarithm in base 10, exact at the powers of 10."""
    return _logarithm(input, 10.0)


def sin(input: Tensor) -> Tensor:
    """The sine of angles in radians."""
    return on_floats("sin", input)


def cos(input: Tensor) -> Tensor:
    """The cosine of angles in radians."""
    return on_floats("cos", input)


def tan(input: Tensor) -> Tensor:
    """The tangent of angles in radians."""
    return sin(input) / cos(input)


def atan(input: Tensor) -> Tensor:
    """The inverse tangent, in radians."""
    return on_floats("atan", input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent, which lies between -1 and 1."""
    return on_floats("tanh", input)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`, which lies between 0 and 1."""
    return laid_out_like(on_floats("sigmoid", input), input)


def erf(input: Tensor) -> Tensor:
    """The error function, which rises from -1 to 1."""
    return in_one_pass(promoted(input, floating=True)[0], "erf")
