"""exp, log, tanh, erf, sin and cos on whole vectors. LLVM's own would call libm lane by lane.

docs/compiling.md states their errors, and tests/compiler/test_functions.py measures them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybrid.codegen.cpu.llvm.emitter import Value
from hybrid.codegen.cpu.targets import Target


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # the first part has trailing zeros, so that its multiples are exact
    expm1_series: Sequence[float]  # (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
    log_terms: int


# The float32 coefficients here are minimax fits of the relative error, by reweighted least squares.
_FORMATS = {
    "float": _Format(
        "i32",
        23,
        127,
        (355 / 512, math.log(2) - 355 / 512),
        (0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.0013814613),
        4,
    ),
    "double": _Format(
        "i64",
        52,
        1023,
        (0.6931471803691238, 1.9082149292705877e-10),
        [1 / math.factorial(n) for n in range(2, 14)],
        10,
    ),
}
_EXP2_SERIES = (1.0, 0.6931513, 0.24016444, 0.05579992, 0.009017021, 0.0018671341)  # 2**x from 0 to 1
_CENTRED_EXP2_SERIES = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)  # from -1/2 to 1/2
_PI_HEAD = math.floor(math.pi * 2**25) / 2**25  # its multiples are exact up to the largest angle
_PI = _PI_HEAD, math.pi - _PI_HEAD + math.sin(math.pi)  # the last term is what a double leaves out
_LARGEST_ANGLE = 2.0**24
_WAVE_SERIES = [[(-1) ** (n // 2) / math.factorial(n) for n in range(first, 11, 2)] for first in (0, 1)]
# x * P(x**2) / Q(x**2), up to the argument where the function rounds to 1.
_TANH_RATIONAL = (
    (1.0, 0.13379718, 0.0034940357, 2.0583497e-05, 1.3319092e-08),
    (1.0, 0.46713033, 0.025871078, 0.00032830946, 7.762028e-07),
    9.02,
)
_ERF_RATIONAL = (
    (1.1283791, 0.19040711, 0.05274881, 0.0037656457, 0.00028488357, 2.0500852e-06),
    (1.0, 0.5020766, 0.11410938, 0.0149692735, 0.0011625428, 3.8091737e-05),
    3.92,
)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.function.constant(coefficients[-1], x.element)
    for coefficient in reversed(coefficients[:-1]):
        total = x.function.fma(total, x, coefficient)
    return total


def _clamped(x: Value, low: float, high: float) -> Value:
    """Keeps NaN."""
    f = x.function
    x = f.select(x < low, low, x)
    return f.select(x > high, high, x)


def round_to_even(x: Value) -> Value:
    """Adding a number too large to hold a fraction rounds, on every target."""
    f, large = x.function, 2.0 ** _FORMATS[x.element].fraction_bits
    magnitude = f.intrinsic("fabs", x)
    return f.select(magnitude < large, f.intrinsic("copysign", magnitude + large - large, x), x)


def floor(x: Value) -> Value:
    nearest = round_to_even(x)
    return x.function.select(nearest > x, nearest - 1, nearest)


def _reduce_exponent(x: Value) -> tuple[Value, Value, Value]:
    """`x = n ln 2 + r`. Gives n as a float, n as an integer, and r."""
    f, form = x.function, _FORMATS[x.element]
    shifter = 1.5 * 2.0**form.fraction_bits
    shifted = f.fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    whole = shifted.convert("bitcast", form.integer) - f.constant(shifter, x.element).convert("bitcast", form.integer)
    return n, whole, f.fma(n, -form.ln2[1], f.fma(n, -form.ln2[0], x))


def _power_of_two(n: Value, element: str) -> Value:
    form = _FORMATS[element]
    return ((n + form.bias) << form.fraction_bits).convert("bitcast", element)


def _avx512(instruction: str, x: Value, operand: Value) -> Value:
    f, name = x.function, f"llvm.x86.avx512.mask.{instruction}.{'ps' if x.element == 'float' else 'pd'}.512"
    arguments = [x, operand, x, f.constant(-1, f"i{x.lanes}"), f.constant(4, "i32")]  # all lanes, the usual rounding
    return f.instruction(name, x.element, x.lanes, *arguments)


def softmax_exp(x: Value, target: Target) -> Value:
    """exp of a value less its row's peak. That difference was rounded, so one more such rounding costs nothing."""
    if target.isa != "avx512" or x.type != "<16 x float>":
        return exp(x, target)
    power = x * (1 / math.log(2))
    above_floor = _avx512("reduce", power, x.function.constant(9, "i32"))  # 0 for an infinity
    return _avx512("scalef", _polynomial(above_floor, _EXP2_SERIES), power)


def attention_exp(x: Value, target: Target) -> Value:
    """As `softmax_exp`, for a weight that only meets larger ones in a sum, so that it may be 0 for a denormal."""
    if target.isa == "avx512" or x.element != "float":
        return softmax_exp(x, target)
    f, form = x.function, _FORMATS[x.element]
    power = x * (1 / math.log(2))
    power = f.select(power < -form.bias, -form.bias, power)
    shifter = 1.5 * 2.0**form.fraction_bits + form.bias  # the sum's low bits are the exponent field
    shifted = power + shifter
    scale = (shifted.convert("bitcast", form.integer) << form.fraction_bits).convert("bitcast", x.element)
    return _polynomial(power - (shifted - shifter), _CENTRED_EXP2_SERIES) * scale


def exp(x: Value, target: Target) -> Value:
    form = _FORMATS[x.element]
    lowest = -(form.bias + form.fraction_bits + 2) * math.log(2)
    n, whole, r = _reduce_exponent(_clamped(x, lowest, (form.bias + 2) * math.log(2)))
    fraction = _polynomial(r, [1, 1, *form.expm1_series])
    if target.isa == "avx512" and x.type in ("<16 x float>", "<8 x double>"):
        return _avx512("scalef", fraction, n)
    fraction = x.function.select(x < lowest, 0, fraction)  # a product that underflows is slow, and masks make many
    half = whole >> 1  # two factors reach the denormals and infinity, which one exponent field cannot
    return fraction * _power_of_two(half, x.element) * _power_of_two(whole - half, x.element)


def log(x: Value) -> Value:
    f, form = x.function, _FORMATS[x.element]
    denormal = x < 2.0 ** (1 - form.bias)
    bits = f.select(denormal, x * 2.0**form.fraction_bits, x).convert("bitcast", form.integer)
    # x = m * 2**n with m between sqrt(1/2) and sqrt(2); then log(m) = 2 atanh(s) with s = (m - 1) / (m + 1).
    whole = (bits - f.constant(math.sqrt(0.5), x.element).convert("bitcast", form.integer)) >> form.fraction_bits
    excess = (bits - (whole << form.fraction_bits)).convert("bitcast", x.element) - 1
    n = whole.convert("trunc", "i32").convert("sitofp", x.element)
    n = f.select(denormal, n - form.fraction_bits, n)
    s = excess / (excess + 2)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    result = f.fma(n, form.ln2[0], f.fma(n, form.ln2[1], s * (tail - excess)) + excess)
    special = f.select(x.eq(0), -math.inf, f.select(x < 0, math.nan, x))
    return f.select((x > 0) & (x < math.inf), result, special)


def wave(name: str, x: Value) -> Value:
    """sin or cos. In float32, whole quarter turns are taken off in doubles, which leaves a small angle."""
    f = x.function
    if x.element != "float":
        return f.intrinsic(name, x)
    wide, shifter = x.convert("fpext", "double"), 1.5 * 2.0**52
    shifted = f.fma(wide, 2 / math.pi, shifter)
    halves = (shifted - shifter) * 0.5
    angle = f.fma(halves, -_PI[1], f.fma(halves, -_PI[0], wide)).convert("fptrunc", "float")
    quarter = shifted.convert("bitcast", "i64").convert("trunc", "i32") + int(name == "cos")
    cosine, sine = (_polynomial(angle * angle, series) for series in _WAVE_SERIES)
    value = f.select((quarter & 1).eq(0), angle * sine, cosine)
    result = f.variable(f.select((quarter & 2).eq(0), value, -value), "float", x.lanes)
    huge = f.intrinsic("fabs", x) > _LARGEST_ANGLE
    with f.when(f.any(huge), [result]):
        result.value = f.select(huge, f.intrinsic(name, x, hoisted=False), result.value)
    return result.value


def _saturating_rational(x: Value, above: Sequence[float], below: Sequence[float], end: float) -> Value:
    f = x.function
    square = x * x
    value = _clamped(x * _polynomial(square, above) / _polynomial(square, below), -1, 1)
    return f.select(square > end * end, f.intrinsic("copysign", 1, x), value)


def tanh(x: Value) -> Value:
    if x.element == "float":
        return _saturating_rational(x, *_TANH_RATIONAL)
    f = x.function
    _, whole, r = _reduce_exponent(_clamped(f.intrinsic("fabs", x), 0, 20) * 2)
    scale = _power_of_two(whole, x.element)
    expm1 = f.fma(f.fma(r * r, _polynomial(r, _FORMATS[x.element].expm1_series), r), scale, scale - 1)
    return f.intrinsic("copysign", expm1 / (expm1 + 2), x)


def _scaled_erfc(u: float) -> float:
    """erfc(x) exp(x**2), with u from -1 to 1 standing for x from 6 to 1."""
    x = 48 / (5 * u + 11) - 2
    return math.erfc(x) * math.exp(x * x)


def erf(x: Value, target: Target) -> Value:
    if x.element == "float":
        return _saturating_rational(x, *_ERF_RATIONAL)
    f = x.function
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(19)]
    chebyshev = np.polynomial.chebyshev
    fit = chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(_scaled_erfc), 15)).tolist()
    magnitude = _clamped(f.intrinsic("fabs", x), 0, 6)
    tail = exp(-(magnitude * magnitude), target) * _polynomial(f.constant(9.6, x.element) / (magnitude + 2) - 2.2, fit)
    return f.select(magnitude < 1, x * _polynomial(x * x, taylor), f.intrinsic("copysign", 1 - tail, x))
