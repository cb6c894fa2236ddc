"""The rarer element-wise functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import bool_, float32, int32, int64
from hybrid.ir.base.errors import DTypeError
from hybrid.ops import creation, pointwise, trigonometry
from hybrid.ops.pointwise import maximum, minimum, where
from hybrid.ops.promotion import Operand, converted, finfo, promoted, rounded_once, widened
from hybrid.ops.slopes import elementwise

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class MantissaAndExponent(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


def _angle(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    acute = where(rise == 0, run.clamp(max=0), where(rise == run, math.pi / 4, (rise / run).atan()))
    return copysign(where(signbit(x), math.pi - acute, acute), y)


def _over_squares(top: Tensor, y: Tensor, x: Tensor) -> Tensor:
    squares = x * x + y * y
    return top / where(squares == 0, 1, squares)


def _length(a: Tensor, b: Tensor) -> Tensor:
    long, short = maximum(a.abs(), b.abs()), minimum(a.abs(), b.abs())
    return where(a.isinf() | b.isinf(), math.inf, long * (1 + (short / where(long == 0, 1, long)).square()).sqrt())


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, but 0 between equal infinities."""
    return where((a == b) & a.isinf(), 0, a - b)


def _log_sum(a: Tensor, b: Tensor) -> Tensor:
    return maximum(a, b) + (-_gap(a, b).abs()).exp().log1p()


def _share(a: Tensor, b: Tensor) -> Tensor:
    return _gap(a, b).sigmoid()


def _times_log(x: Tensor, logarithm: Tensor, y: Tensor) -> Tensor:
    return where((x == 0) & ~y.isnan(), 0, x * logarithm)


def _sinc(x: Tensor) -> Tensor:
    angle = math.pi * where(x == 0, 1, x)
    return where(x == 0, 1 - (math.pi * x).square() / 6, angle.sin() / angle)


_asin = elementwise("asin", trigonometry.asin, lambda x: ((1 - x) * (1 + x)).rsqrt())
_acos = elementwise("acos", trigonometry.acos, lambda x: -((1 - x) * (1 + x)).rsqrt())
_sinh = elementwise("sinh", trigonometry.sinh, lambda x: cosh(x))
_cosh = elementwise("cosh", trigonometry.cosh, lambda x: sinh(x))
_asinh = elementwise("asinh", trigonometry.asinh, lambda x: (x * x + 1).rsqrt())
_acosh = elementwise("acosh", trigonometry.acosh, lambda x: ((x - 1) * (x + 1)).rsqrt())
_atanh = elementwise("atanh", trigonometry.atanh, lambda x: 1 / ((1 - x) * (1 + x)))
_atan2 = elementwise("atan2", _angle, lambda y, x: _over_squares(x, y, x), lambda y, x: _over_squares(-y, y, x))
_hypot = elementwise("hypot", _length, lambda a, b: a / hypot(a, b), lambda a, b: b / hypot(a, b))
_logaddexp = elementwise("logaddexp", _log_sum, _share, lambda a, b: _share(b, a))
_xlogy = elementwise(
    "xlogy", lambda x, y: _times_log(x, y.log(), y), lambda x, y: where((x == 0) & (y <= 0), 0, y.log()), pointwise.div
)
_xlog1py = elementwise(
    "xlog1py",
    lambda x, y: _times_log(x, y.log1p(), y),
    lambda x, y: where((x == 0) & (y <= -1), 0, y.log1p()),
    lambda x, y: x / (1 + y),
)
_logit = elementwise("logit", lambda x: (x / (1 - x)).log(), lambda x: 1 / (x * (1 - x)))
_entr = elementwise("entr", lambda x: where(x < 0, -math.inf, _times_log(x, -x.log(), x)), lambda x: -1 - x.log())


def asin(input: Tensor) -> Tensor:
    """The inverse sine."""
    return _asin(input)


def acos(input: Tensor) -> Tensor:
    """The inverse cosine."""
    return _acos(input)


def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return _sinh(input)


def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _cosh(input)


def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return _asinh(input)


def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return _acosh(input)


def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return _atanh(input)


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point at x = `other`, y = `input`."""
    return _atan2(input, other)


def hypot(input: Tensor, other: Tensor) -> Tensor:
    """The root of the sum of two squares, without overflow."""
    return _hypot(input, other)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    return _logaddexp(input, other)


def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`logaddexp` in base 2."""
    return rounded_once(lambda a, b: _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2), input, other)


def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, and 0 where `input` is."""
    return _xlogy(input, other)


def xlog1py(input: Operand, other: Operand) -> Tensor:
    """`input * log1p(other)`, and 0 where `input` is."""
    return _xlog1py(input, other)


def entr(input: Tensor) -> Tensor:
    """`-x * log(x)`: 0 at 0, and minus infinity below."""
    return _entr(input)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    return _logit(input if eps is None else input.clamp(eps, 1 - eps))


def sinc(input: Tensor) -> Tensor:
    """`sin(pi x) / (pi x)`."""
    return rounded_once(_sinc, input)


def exp2(input: Tensor) -> Tensor:
    """2 to the power of each element."""
    return pointwise.pow(2.0, input)


def times_power_of_2(x: Tensor, exponent: Tensor) -> Tensor:
    """In three steps, since the power may overflow though the result does not."""
    reach = int(2.5 * math.log2(finfo(x.dtype).max))  # this takes every number to 0 or to infinity
    exponent = exponent.clamp(-reach, reach)
    third = (exponent / 3).round()
    factor = exp2(third)
    return x * factor * factor * exp2(exponent - 2 * third)


def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`."""
    return rounded_once(times_power_of_2, input, other)


def float_power(input: Operand, exponent: Operand) -> Tensor:
    """`pow` in float64."""
    return pointwise.pow(*(x.double() if dispatch.is_tensor(x) else x for x in (input, exponent)))


def frac(input: Tensor) -> Tensor:
    """What lies after the point, with the element's sign."""
    return input - input.detach().trunc()


def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return input * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return input * (180 / math.pi)


def signbit(input: Tensor) -> Tensor:
    """Where the sign is negative, as that of -0.0 is."""
    if not input.dtype.is_floating_point:
        return input < 0
    x = widened(input.detach())
    return dispatch.apply("bitcast", x, dtype=int32 if x.dtype is float32 else int64) < 0


def copysign(input: Tensor, other: Operand) -> Tensor:
    """The magnitudes of `input` with the signs of `other`."""
    x, signs = promoted(input, other, floating=True)
    return where(signbit(signs), -x.abs(), x.abs())


def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below 0, 1 above it, and `values` at it."""
    return where(input == 0, values.detach(), converted(input > 0, input.dtype))


def fmax(input: Tensor, other: Tensor) -> Tensor:
    """`maximum`, but a NaN yields to a number."""
    return where((input >= other) | other.isnan(), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    """`minimum`, but a NaN yields to a number."""
    return where((input <= other) | other.isnan(), input, other)


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp` from below."""
    return pointwise.clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp` from above."""
    return pointwise.clamp(input, max=max)


def rsub(input: Tensor, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`other - alpha * input`."""
    return pointwise.sub(other, input, alpha=alpha)


def true_divide(input: Operand, other: Operand) -> Tensor:
    """`input / other`."""
    return pointwise.div(input, other)


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Where just one of the two is not 0."""
    return converted(input, bool_) ^ converted(other, bool_)


def isposinf(input: Tensor) -> Tensor:
    """Where the element is plus infinity."""
    return input == math.inf


def isneginf(input: Tensor) -> Tensor:
    """Where the element is minus infinity."""
    return input == -math.inf


def isreal(input: Tensor) -> Tensor:
    """True throughout, for a tensor that is not complex."""
    return creation.ones_like(input, dtype=bool_)


def real(input: Tensor) -> Tensor:
    """The real parts of a complex tensor, and any other tensor itself."""
    return input.real  # type: ignore[no-any-return]


def conj(input: Tensor) -> Tensor:
    """The conjugates of a complex tensor, and any other tensor itself."""
    return input if dispatch.is_tensor(input) else input.conj()  # type: ignore[attr-defined]


def frexp(input: Tensor) -> MantissaAndExponent:
    """A mantissa whose size is from 0.5 to below 1, and the power of 2 that scales it to the input."""
    size = input.detach().abs()
    usual = (size > 0) & size.isfinite()
    rough = where(usual, size.log2().floor(), 0)
    scaled = times_power_of_2(size, -rough)
    exponent = where(usual, rough + (scaled >= 1).to(input.dtype) + (scaled >= 2).to(input.dtype), 0)
    return MantissaAndExponent(times_power_of_2(input, -exponent), exponent.int())


def gcd(input: Tensor, other: Tensor) -> Tensor:
    """The greatest common divisor."""
    a, b = (each.abs() for each in promoted(input, other))
    if not a.dtype.is_integer:
        raise DTypeError(f"gcd: expected integers, got {a.dtype}")
    for _ in range(12 * a.dtype.itemsize + 1):  # Euclid's method takes under 1.5 steps for each bit
        a, b = where(b == 0, a, b), dispatch.apply("fmod", a, where(b == 0, 1, b))
    return a


def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple."""
    return (input // gcd(input, other).clamp(min=1) * other).abs()
