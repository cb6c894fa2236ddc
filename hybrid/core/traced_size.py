"""A symbolic size as user code sees it: it does arithmetic, and refuses to become a Python number."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from hybrid.core import dispatch
from hybrid.core.capture import active_trace, refuse_python_value
from hybrid.core.dispatch import scalar_tensor
from hybrid.ir.base import dtypes
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import Size, Sym, maximum, nonnegative
from hybrid.ir.base.types import require_at_least

_SMALL = 1 << 10


def _arithmetic(function: Callable[[Any, Any], Any], exact: bool = True) -> tuple[Any, Any]:
    """A method and its reflection. Integers keep a size a size; anything else makes it a `TracedNumber`."""

    def compute(*pair: Any) -> Any:
        if function is operator.pow and type(pair[0]) is TracedSize and type(pair[1]) is int and 0 <= pair[1] <= 8:
            return math.prod([pair[0]] * pair[1])
        if exact and all(type(each) is TracedSize or dtypes.is_integer(each) for each in pair):
            left, right = map(as_size, pair)
            if function in (operator.floordiv, operator.mod) and not (isinstance(right, int) and right):
                require_at_least(right, 1, lambda: f"the divisor {right} of a size must be positive")
            size, trace = function(left, right), active_trace.get()
            return for_user(trace.wieldy(size) if trace else size)
        if not all(isinstance(each, TracedSize) or dtypes.is_number(each) for each in pair):
            return NotImplemented
        whole = all(type(each) in (TracedSize, TracedInt, TracedTest) or dtypes.is_integer(each) for each in pair)
        if whole and (exact or (function is operator.pow and dtypes.is_integer(pair[1]) and pair[1] >= 0)):
            return TracedInt(function(*(scalar_tensor(each, dtypes.int64) for each in pair)))
        return TracedFloat(function(*(scalar_tensor(each, dtypes.float64) for each in pair)), _ratio(function, *pair))

    return (lambda size, other: compute(size, other)), (lambda size, other: compute(other, size))


def _ratio(function: Callable[[Any, Any], Any], left: Any, right: Any) -> tuple[Size, int] | None:
    """A float as a size over an integer, if it rounds as that fraction does: `n / 3` and `0.75 * n`, not `0.1 * n`."""
    size, number = (right, left) if function is operator.mul and type(right) is TracedSize else (left, right)
    if type(size) is not TracedSize or type(number) not in (int, float) or not 0 < number < _SMALL:
        return None
    top, bottom = number.as_integer_ratio()
    if function not in (operator.mul, operator.truediv) or bottom > _SMALL:
        return None
    return (size.symbol * top, bottom) if function is operator.mul else (size.symbol * bottom, top)


def _comparison(
    symbol: str, test: Callable[[Any, Any], Any], holds: Callable[[Size], bool], fails: Callable[[Size], bool]
) -> Any:
    def compare(size: TracedSize, other: Any) -> Any:
        if not (isinstance(other, TracedSize) or dtypes.is_number(other)):
            return NotImplemented
        if isinstance(other, TracedSize) or dtypes.is_integer(other):
            difference = size.symbol - as_size(other)
            if holds(difference) or fails(difference):
                return holds(difference)
        whole = all(type(each) in (TracedSize, TracedInt) or dtypes.is_integer(each) for each in (size, other))
        dtype = dtypes.int64 if whole else dtypes.float64
        return TracedTest(test(scalar_tensor(size, dtype), scalar_tensor(other, dtype)), f"`{size} {symbol} {other}`")

    return compare


def _zero(size: Size) -> bool:
    return size == 0


def _positive(size: Size) -> bool:
    return nonnegative(size - 1)


def _negative(size: Size) -> bool:
    return nonnegative(-size - 1)


def _not_zero(size: Size) -> bool:
    return _positive(size) or _negative(size)


def _not_positive(size: Size) -> bool:
    return nonnegative(-size)


class TracedSize:
    """A size that each call of the program may set anew."""

    __slots__ = ("symbol",)
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected methods

    def __init__(self, symbol: Sym) -> None:
        self.symbol = symbol

    @property
    def _tensor(self) -> Any:
        return scalar_tensor(self.symbol, dtypes.int64)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, exact=False)
    __pow__, __rpow__ = _arithmetic(operator.pow, exact=False)

    __eq__ = _comparison("==", operator.eq, _zero, _not_zero)
    __ne__ = _comparison("!=", operator.ne, _not_zero, _zero)
    __lt__ = _comparison("<", operator.lt, _negative, nonnegative)
    __ge__ = _comparison(">=", operator.ge, nonnegative, _negative)
    __gt__ = _comparison(">", operator.gt, _positive, _not_positive)
    __le__ = _comparison("<=", operator.le, _not_positive, _positive)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return for_user(maximum(self.symbol, -self.symbol))

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None or digits >= 0 else round(self / 10**-digits) * 10**-digits

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __index__(self) -> NoReturn:
        refuse_python_value(f"the dynamic size `{self}`")

    __int__ = __float__ = __bool__ = __hash__ = __index__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """To a user's `isinstance` it is the number that it stands for, so that the branch is eager mode's."""
        ours = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] == "hybrid"
        return type(self) if ours else {TracedFloat: float, TracedTest: bool}.get(type(self), int)

    def __repr__(self) -> str:
        return repr(self.symbol)


class TracedNumber(TracedSize):
    """A number made from dynamic sizes that is no size itself. It takes the type of the tensor that it meets."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def _tensor(self) -> Any:
        return self.tensor

    @property
    def symbol(self) -> NoReturn:  # type: ignore[override]
        refuse_python_value("a number made from a dynamic size")

    def __abs__(self) -> Any:
        return type(self)(self.tensor.abs())

    def __repr__(self) -> str:
        return "<traced number>"


class TracedInt(TracedNumber):
    __slots__ = ()


class TracedFloat(TracedNumber):
    """With a `ratio`, rounding it gives a size again."""

    __slots__ = ("ratio",)

    def __init__(self, tensor: Any, ratio: tuple[Size, int] | None = None) -> None:
        self.tensor, self.ratio = tensor, ratio

    def __floor__(self) -> Any:
        return for_user(self.ratio[0] // self.ratio[1]) if self.ratio else TracedInt(self.tensor.floor().long())

    def __ceil__(self) -> Any:
        return for_user(-(-self.ratio[0] // self.ratio[1])) if self.ratio else TracedInt(self.tensor.ceil().long())

    def __trunc__(self) -> Any:
        return self.__floor__() if self.ratio and nonnegative(self.ratio[0]) else TracedInt(self.tensor.long())

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:  # Python rounds the decimal expansion, which no product reproduces
            refuse_python_value("a float made from a dynamic size, rounded to digits,")
        if not self.ratio:
            return TracedInt(self.tensor.round().long())
        top, bottom = self.ratio
        shifted = 2 * top + 3 * bottom  # a multiple of 4 * bottom just where a half would go up to an odd number
        return for_user(shifted // (2 * bottom) - 1 - shifted // (4 * bottom) + (shifted - 1) // (4 * bottom))


def _logic(function: Callable[[Any, Any], Any]) -> Any:
    def combine(test: TracedTest, other: Any) -> Any:
        if type(other) not in (bool, TracedTest):
            return NotImplemented
        return TracedTest(function(test.tensor, scalar_tensor(other, dtypes.bool_)), test.text)

    return combine


class TracedTest(TracedNumber):
    """A comparison that the sizes of each call decide. Tensors, `cond` and `while_loop` take it for a bool."""

    __slots__ = ("text",)

    def __init__(self, tensor: Any, text: str) -> None:
        self.tensor, self.text = tensor, text

    def __index__(self) -> NoReturn:
        refuse_python_value(self.text)

    def __abs__(self) -> Any:
        return +self

    def __pos__(self) -> Any:
        return TracedInt(self.tensor.long())

    __int__ = __float__ = __bool__ = __hash__ = __repr__ = __index__
    __and__ = __rand__ = _logic(operator.and_)
    __or__ = __ror__ = _logic(operator.or_)
    __xor__ = __rxor__ = _logic(operator.xor)
    symbol = property(__index__)


SizeLike: TypeAlias = int | Sym | TracedSize


def for_user(size: Size) -> Any:
    return TracedSize(size) if isinstance(size, Sym) else size


def is_from_data(value: Any) -> bool:
    """Whether it is a tensor of one integer, which only the compiled program will know."""
    if not (dispatch.is_tensor(value) and value.dtype.is_integer and value._type.numel == 1):
        return False
    trace = active_trace.get()
    return trace is not None and trace.inference and dispatch.known_array(value) is None


def as_size(value: Any) -> Size:
    """The size behind an argument."""
    if isinstance(value, TracedSize):
        return value.symbol
    if isinstance(value, Sym):
        return value
    if is_from_data(value) and (trace := active_trace.get()):
        return trace.size_of(dispatch.value_of(value.long().view(())))
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"expected an integer, got {type(value).__name__}") from None


def as_shape(values: Any) -> tuple[Size, ...]:
    """Sizes given one by one, as in `f(2, 3)`, or as one sequence, as in `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    return tuple(map(as_size, values))
