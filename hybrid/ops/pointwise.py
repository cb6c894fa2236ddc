"""Arithmetic, rounding, comparisons and logic, element by element and with broadcasting."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from hybrid.core import dispatch, fused, layout
from hybrid.ir.base.dtypes import bool_, int64, is_number
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ops.formats import MemoryFormat, order_for
from hybrid.ops.promotion import Operand, converted, finfo, promoted, rounded_once, widened

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def on_floats(op: str, *operands: Operand) -> Tensor:
    return dispatch.apply(op, *promoted(*operands, floating=True))


def _mixed(op: str, *operands: Operand) -> Tensor:
    return dispatch.apply(op, *promoted(*operands))


def laid_out_like(result: Tensor, *operands: Operand) -> Tensor:
    """A result that was worked out in another order, laid out as its operands say."""
    return dispatch.laid_out(result, layout.elementwise(*filter(dispatch.is_tensor, operands)))


@fused.fused(fused.all_axes, order=lambda x, op: layout.elementwise(x))
def in_one_pass(x: Tensor, op: str) -> Tensor:
    return dispatch.apply(op, x)


def _rounded(op: str, x: Tensor) -> Tensor:
    return dispatch.apply(op if x.dtype.is_floating_point else "copy", x)


def without_slope(x: Tensor) -> Tensor:
    """`x`, still on the tape, but with a gradient of 0 even where a NaN comes back."""
    return where(dispatch.scalar_tensor(False, bool_), x, x.detach()) if x.requires_grad else x


def relu(input: Tensor) -> Tensor:
    """0 in place of each negative element."""
    return in_one_pass(promoted(input)[0], "relu")


def sqrt(input: Tensor) -> Tensor:
    """The square root, which is NaN for a negative element."""
    return on_floats("sqrt", input)


def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(x)` for each element."""
    return reciprocal(sqrt(input))


def reciprocal(input: Tensor) -> Tensor:
    """`1 / x` for each element. Integers give floats."""
    return on_floats("div", 1, input)


def square(input: Tensor) -> Tensor:
    """Each element times itself."""
    x = converted(input, int64) if input.dtype is bool_ else input
    return mul(x, x)


def floor(input: Tensor) -> Tensor:
    """Rounds down to a whole number, and keeps the type."""
    return _rounded("floor", input)


def ceil(input: Tensor) -> Tensor:
    """Rounds up to a whole number, and keeps the type."""
    return neg(floor(neg(input)))


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds to so many places after the point. A half goes to the even neighbour.

    >>> hy.round(hy.tensor([0.5, 1.5, 2.6]))
    tensor([0., 2., 3.])
    """
    if not decimals:
        return _rounded("round", input)
    if not input.dtype.is_floating_point:
        raise DTypeError(f"round: decimals needs a floating-point tensor, got {input.dtype}")
    x, scale = widened(input), 10.0 ** max(decimals, -decimals)
    return converted(round(x * scale) / scale if decimals > 0 else round(x / scale) * scale, input.dtype)


def trunc(input: Tensor) -> Tensor:
    """Rounds towards 0, and keeps the type."""
    return where(input < 0, ceil(input), floor(input))


def positive(input: Tensor) -> Tensor:
    """`+input`, which is the tensor itself."""
    if input.dtype is bool_:
        raise DTypeError("expected a tensor of numbers after a plus sign, got bool")
    return input


def neg(input: Tensor) -> Tensor:
    """`-input`: each element with the other sign."""
    return _mixed("neg", input)


def abs(input: Tensor) -> Tensor:
    """Each element without its sign."""
    return _mixed("abs", input)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1, as each element is negative, 0 or positive."""
    if input.dtype is bool_:
        return clone(input)
    signs = converted(input > 0, input.dtype) - converted(input < 0, input.dtype)
    return where(signs == 2, input, signs) if input.requires_grad else signs  # on the tape, with a gradient of 0


def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input + alpha * other`. As in all arithmetic, shapes broadcast and the wider type wins.

    >>> hy.add(hy.tensor([[0], [10]]), hy.tensor([1.0, 2.0]))
    tensor([[ 1.,  2.],
            [11., 12.]])
    """
    a, b = _scaled(input, other, alpha)
    return dispatch.apply("or" if a.dtype is bool_ else "add", a, b)


def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input - alpha * other`, element by element."""
    return dispatch.apply("sub", *_scaled(input, other, alpha))


def _scaled(input: Operand, other: Operand, alpha: Operand) -> list[Tensor]:
    a, b = promoted(input, other)
    return [a, b] if isinstance(alpha, int) and alpha == 1 else promoted(a, mul(b, alpha))


def _half_by_number(op: str, input: Any, other: Any) -> Tensor | None:
    """A factor such as 1e5 or 1e-8 does not fit in half precision, though the result may."""
    for half, factor in ((input, other), (other, input)):
        if not (dispatch.is_tensor(half) and half._type.dtype.is_half):
            continue
        if is_number(factor) or (dispatch.is_tensor(factor) and half.ndim > factor.ndim == 0):
            wide = widened(half)
            return converted(_mixed(op, *((wide, other) if half is input else (input, wide))), half.dtype)
    return None


def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`, element by element. `matmul` multiplies matrices."""
    if (scaled := _half_by_number("mul", input, other)) is not None:
        return scaled
    a, b = promoted(input, other)
    return dispatch.apply("and" if a.dtype is bool_ else "mul", a, b)


def div(input: Operand, other: Operand, *, rounding_mode: Literal["trunc", "floor"] | None = None) -> Tensor:
    """`input / other`. Integers give floats, unless `rounding_mode` is "trunc" (towards 0) or "floor" (down).

    >>> hy.div(hy.tensor([7, -7]), 2)
    tensor([ 3.5, -3.5])
    >>> hy.div(hy.tensor([7, -7]), 2, rounding_mode="floor")
    tensor([ 3, -4])
    """
    if rounding_mode is None:
        scaled = _half_by_number("div", input, other)
        return on_floats("div", input, other) if scaled is None else scaled
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise ArgumentError(f"rounding_mode: expected None, 'trunc' or 'floor', got {rounding_mode!r}")
    quotient = dispatch.apply("div", *map(without_slope, _dividing(input, other)))
    return trunc(quotient) if quotient.dtype.is_floating_point else quotient


def _dividing(input: Operand, other: Operand) -> list[Tensor]:
    """The promoted operands. No integer is the answer to a division by 0, so that is an error."""
    a, b = promoted(input, other)
    if not b.dtype.is_integer or 0 in a._type.shape:
        return [a, b]
    if (known := dispatch.known_array(b)) is None:  # the program finds out as it runs, and raises an IndexError
        return [a, b + converted(dispatch.apply("bounded", converted(b == 0, int64), limit=1), b.dtype)]
    if not known.all():
        raise ArgumentError("integer division by 0")
    return [a, b]


def _rounds_up(rest: Tensor, divisor: Tensor) -> Tensor:
    """Where division towards zero lands above the floor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`: the quotient, rounded down as in Python."""
    a, b = map(without_slope, _dividing(input, other))
    rest = dispatch.apply("fmod", a, b)
    if a.dtype.is_floating_point:  # through the exact remainder, so that 1 // 0.1 is 9, as in Python
        return laid_out_like(
            where(b == 0, a / b, round((a - rest) / b) - converted(_rounds_up(rest, b), a.dtype)), a, b
        )
    return dispatch.apply("div", a, b) - converted(_rounds_up(rest, b), a.dtype)


def fmod(input: Operand, other: Operand) -> Tensor:
    """What is left after a division, with the sign of `input`, as in C.

    >>> hy.fmod(hy.tensor([7, -7]), 3)
    tensor([ 1, -1])
    """
    return dispatch.apply("fmod", *_dividing(input, other))


def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`: what is left after a division, with the sign of `other`, as in Python.

    >>> hy.remainder(hy.tensor([7, -7]), 3)
    tensor([1, 2])
    """
    a, b = _dividing(input, other)
    rest = dispatch.apply("fmod", a, b)
    return where(_rounds_up(rest, b), rest + b, rest)


def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`, element by element. Either may be a number."""
    if isinstance(exponent, int | float) and exponent == 2:
        return square(promoted(input, exponent)[0])
    result = _mixed("pow", input, exponent)
    return result if dispatch.is_tensor(input) else dispatch.laid_out(result, None)


def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger of each pair of elements, or NaN if either is NaN."""
    return _mixed("maximum", input, other)


def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller of each pair of elements, or NaN if either is NaN."""
    return _mixed("minimum", input, other)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Keeps each element from `min` to `max`, which are numbers or tensors. One of them may be left out.

    >>> hy.clamp(hy.tensor([-2, 1, 5]), 0, 3)
    tensor([0, 1, 3])
    """
    if min is None and max is None:
        raise ArgumentError("clamp: expected min, max or both")
    operands = [each for each in (input, min, max) if each is not None]
    if input.requires_grad:  # NaN is within no bounds, so it gets no gradient
        input = where(isnan(input), input.detach(), input)
    # Selecting, unlike maximum and minimum, gives the input its whole gradient at a bound.
    for bound, beyond in ((min, lt), (max, gt)):
        if bound is not None:
            outside = beyond(input, bound)
            if dispatch.is_tensor(bound) or bound != bound:
                outside = outside | ne(bound, bound)
            input = where(outside, bound, input)
    return laid_out_like(input, *operands)


def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    if not dispatch.is_tensor(condition) or condition.dtype is not bool_:
        raise DTypeError(
            f"where: expected a bool tensor as the condition, got {getattr(condition, 'dtype', condition)}"
        )
    return dispatch.apply("where", condition, *promoted(input, other))


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` wherever the mask is true.

    >>> x = hy.tensor([1, 2, 3])
    >>> x.masked_fill(x > 1, 0)
    tensor([1, 0, 0])
    """
    if dispatch.is_tensor(value) and value.ndim:
        raise ShapeError(f"expected a number or a 0-d tensor to fill with, got shape {list(value.shape)}")
    fill = converted(value, input.dtype) if dispatch.is_tensor(value) else dispatch.scalar_tensor(value, input.dtype)  # type: ignore[arg-type]
    return dispatch.laid_out(where(mask, fill, input), None)


def eq(input: Operand, other: Operand) -> Tensor:
    """`input == other`, element by element. `equal` compares whole tensors."""
    return _mixed("eq", input, other)


def ne(input: Operand, other: Operand) -> Tensor:
    """`input != other`, element by element."""
    return bitwise_not(eq(input, other))


def lt(input: Operand, other: Operand) -> Tensor:
    """`input < other`, element by element."""
    return _mixed("lt", input, other)


def le(input: Operand, other: Operand) -> Tensor:
    """`input <= other`, element by element."""
    return _mixed("le", input, other)


def gt(input: Operand, other: Operand) -> Tensor:
    """`input > other`, element by element."""
    return laid_out_like(lt(other, input), input, other)


def ge(input: Operand, other: Operand) -> Tensor:
    """`input >= other`, element by element."""
    return laid_out_like(le(other, input), input, other)


def isnan(input: Tensor) -> Tensor:
    """True where the element is NaN."""
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    """True where the element is infinite, with either sign."""
    return eq(abs(input), math.inf) if input.dtype.is_floating_point else ne(input, input)


def isfinite(input: Tensor) -> Tensor:
    """True where the element is neither infinite nor NaN."""
    return lt(abs(input), math.inf) if input.dtype.is_floating_point else eq(input, input)


def bitwise_not(input: Tensor) -> Tensor:
    """`~input`, for integers and bools."""
    return _mixed("not", input)


def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`, for integers and bools."""
    return _mixed("and", input, other)


def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`, for integers and bools."""
    return _mixed("or", input, other)


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`, for integers and bools."""
    return _mixed("xor", input, other)


def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`, for integers."""
    return _mixed("shl", input, other)


def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`, for integers. A negative one stays negative."""
    return _mixed("shr", input, other)


def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy with memory of its own. Gradients flow back through it; `detach` stops them."""
    return dispatch.laid_out(dispatch.apply("copy", input), order_for(input, memory_format))


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`, element by element."""
    if input._type.dtype.is_half:
        return rounded_once(partial(addcmul, value=value), input, tensor1, tensor2)
    return add(input, tensor1 * tensor2, alpha=value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`, element by element."""
    if input._type.dtype.is_half:
        return rounded_once(partial(addcdiv, value=value), input, tensor1, tensor2)
    return add(input, tensor1 / tensor2, alpha=value)


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """The point that lies the share `weight` of the way from `input` to `end`. It is exact at both ends."""
    if input._type.dtype.is_half:
        return rounded_once(partial(lerp, weight=weight), input, end)
    gap, share = promoted(end - input, weight)
    return laid_out_like(where(share < 0.5, input + gap * share, end - gap * (1 - share)), input, end, weight)


def nan_to_num(input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """Replaces NaN and the infinities, by default with 0 and the type's largest and lowest numbers."""
    if not input.dtype.is_floating_point:
        return clone(input)
    largest = finfo(input.dtype).max
    result = where(input == math.inf, largest if posinf is None else posinf, where(isnan(input), nan, input))
    return where(input == -math.inf, -largest if neginf is None else neginf, result)


def logical_not(input: Tensor) -> Tensor:
    """True where the element is 0."""
    return ~converted(input, bool_)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """True where neither of the two elements is 0."""
    return converted(input, bool_) & converted(other, bool_)


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """True where at least one of the two elements is not 0."""
    return converted(input, bool_) | converted(other, bool_)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """True where `abs(input - other) <= atol + rtol * abs(other)`."""
    if rtol < 0 or atol < 0:
        raise ArgumentError(f"isclose: expected tolerances >= 0, got rtol={rtol} and atol={atol}")
    close = eq(input, other)
    if rtol or atol:  # without them, integers that round to one float still differ
        gap = abs(sub(*promoted(input, other, floating=True)))
        close = close | (isfinite(gap) & (gap <= abs(other * rtol) + atol))
    return close | (isnan(input) & isnan(other)) if equal_nan else close
