"""Arithmetic, products and elementary functions of complex tensors."""

from __future__ import annotations

import functools
import operator
import string
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybrid.complex_numbers.pairs import ComplexTensor, as_complex, complex128, polar
from hybrid.core import dispatch
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ops import einsum as real_einsum
from hybrid.ops import elementary, pointwise, products, reductions, shapes
from hybrid.ops.promotion import promote_types

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def pair(a: Any, b: Any) -> tuple[ComplexTensor, ComplexTensor]:
    """Both as complex tensors. A number takes the other's type."""
    if dispatch.is_tensor(b) or isinstance(b, ComplexTensor):
        b = as_complex(b, a.dtype if isinstance(a, ComplexTensor) else None)
        return as_complex(a, b.dtype), b
    return (a := as_complex(a)), as_complex(b, a.dtype)


def _is_real(value: Any) -> bool:
    return dispatch.is_tensor(value) or isinstance(value, int | float)


def _bilinear(product: Callable[[Any, Any], Tensor], input: Any, other: Any) -> ComplexTensor:
    if isinstance(input, ComplexTensor) and _is_real(other):
        return input.each(lambda x: product(x, other))
    if isinstance(other, ComplexTensor) and _is_real(input):
        return other.each(lambda x: product(input, x))
    a, b = pair(input, other)
    real = product(a.real, b.real) - product(a.imag, b.imag)
    return ComplexTensor(real, product(a.real, b.imag) + product(a.imag, b.real))


def add(input: Any, other: Any, *, alpha: Any = 1) -> ComplexTensor:
    a, b = pair(input, other)
    b = b if isinstance(alpha, int) and alpha == 1 else mul(b, alpha)
    return ComplexTensor(a.real + b.real, a.imag + b.imag)


def mul(input: Any, other: Any) -> ComplexTensor:
    return _bilinear(operator.mul, input, other)


def div(input: Any, other: Any) -> ComplexTensor:
    a, b = pair(input, other)
    if _is_real(other):
        return a.each(lambda x: x / other)
    scale = b.real.abs().maximum(b.imag.abs()).detach()  # so that no square overflows
    b = b.each(lambda x: x / scale)
    return mul(a, conj(b)).each(lambda x: x / (b.real.square() + b.imag.square()) / scale)


def conj(input: ComplexTensor) -> ComplexTensor:
    return ComplexTensor(input.real.clone(), -input.imag)


def _off_the_origin(z: ComplexTensor) -> tuple[Tensor, Tensor]:
    """Where z is 0, and its real part with 1 there, so that the gradient is 0 and not NaN."""
    origin = (z.real == 0) & (z.imag == 0)
    return origin, pointwise.where(origin, 1, z.real)


def abs(input: ComplexTensor) -> Tensor:
    origin, real = _off_the_origin(input)
    return pointwise.where(origin, 0, elementary.hypot(real, input.imag))


def angle(input: Any) -> Tensor:
    """The angle of each number from the positive real axis, in radians from -pi to pi."""
    z = as_complex(input)
    origin, real = _off_the_origin(z)
    angles = pointwise.where(origin, 0, elementary.atan2(z.imag, real))
    return angles.to(input.dtype) if dispatch.is_tensor(input) and input.dtype.is_half else angles


def exp(input: ComplexTensor) -> ComplexTensor:
    return polar(input.real.exp(), input.imag)


def log(input: ComplexTensor) -> ComplexTensor:
    return ComplexTensor(abs(input).log(), angle(input))


def pow(input: Any, exponent: Any) -> ComplexTensor:
    if isinstance(exponent, int | float) and exponent == 2:
        return mul(input, input)
    base, power = pair(input, exponent)
    if _is_real(exponent):
        return polar(abs(base) ** exponent, angle(base) * exponent)
    origin, real = _off_the_origin(base)  # 0 has no logarithm, so it is raised to the real part alone
    return mul(exp(mul(log(ComplexTensor(real, base.imag)), power)), (~origin).to(real.dtype) ** power.real)


def eq(input: Any, other: Any) -> Tensor:
    a, b = pair(input, other)
    return (a.real == b.real) & (a.imag == b.imag)


def isclose(input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    a, b = pair(input, other)
    return eq(a, b) | (abs(add(a, b, alpha=-1)) <= abs(b) * rtol + atol)


def where(condition: Tensor, input: Any, other: Any) -> ComplexTensor:
    a, b = pair(input, other)
    return ComplexTensor(pointwise.where(condition, a.real, b.real), pointwise.where(condition, a.imag, b.imag))


def einsum(equation: str, *operands: Any) -> ComplexTensor:
    """Two operands at a time, from the left."""
    operands = tuple(operands[0]) if isinstance(operands[0], tuple | list) else operands
    if len(operands) <= 2:
        contract = functools.partial(real_einsum.einsum, equation)
        return _bilinear(contract, *operands) if operands[1:] else operands[0].each(contract)
    if "->" not in equation:
        raise UnsupportedError("einsum of three or more complex tensors needs '->' in its equation")
    (first, second, *rest), output = equation.partition("->")[0].split(","), equation.partition("->")[2]
    later = "".join([*rest, output])
    kept = "..." * ("..." in first + second) + "".join(
        dict.fromkeys(each for each in first + second if each in string.ascii_letters and each in later)
    )
    product = einsum(f"{first},{second}->{kept}", *pair(*operands[:2]))
    return einsum(f"{','.join([kept, *rest])}->{output}", product, *operands[2:])


def _joining(join: Callable[..., Tensor]) -> Callable[..., ComplexTensor]:
    def joined(tensors: Any, dim: int = 0) -> ComplexTensor:
        widest = complex128 if any(each.dtype == complex128 for each in tensors) else None
        parts = [as_complex(each, widest) for each in tensors]
        return ComplexTensor(join([z.real for z in parts], dim), join([z.imag for z in parts], dim))

    return joined


def _product(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., ComplexTensor]:
    def in_one_type(a: Tensor, b: Tensor) -> Tensor:
        return function(a.to(dtype := promote_types(a.dtype, b.dtype)), b.to(dtype))

    return lambda input, other: _bilinear(in_one_type, input, other)


matmul = _product(products.matmul)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, add, angle, conj, div, einsum, eq, exp, isclose, log, mul, pow, where)},
    **{name: _product(getattr(products, name)) for name in ("bmm", "dot", "mm", "mv", "outer")},
    "matmul": matmul,
    "cat": _joining(shapes.cat),
    "concat": _joining(shapes.cat),
    "stack": _joining(shapes.stack),
    "allclose": lambda *args, **options: bool(isclose(*args, **options).all()),
    "conj_physical": conj,
    "equal": lambda input, other: input.shape == other.shape and bool(eq(input, other).all()),
    "is_complex": lambda input: True,
    "is_floating_point": lambda input: False,
    "isfinite": lambda input: input.real.isfinite() & input.imag.isfinite(),
    "isnan": lambda input: input.real.isnan() | input.imag.isnan(),
    "ne": lambda input, other: ~eq(input, other),
    "norm": lambda input, *args, **options: reductions.norm(abs(input), *args, **options),
    "reciprocal": lambda input: div(1, input),
    "sqrt": lambda input: pow(input, 0.5),
    "square": lambda input: mul(input, input),
    "sub": lambda input, other, *, alpha=1: add(input, other, alpha=-alpha),
}
