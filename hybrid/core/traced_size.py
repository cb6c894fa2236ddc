"""A symbolic size as user code sees it: it does arithmetic, and refuses to become a Python number."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from hybrid.core.capture import refuse_python_value
from hybrid.ir import dtypes
from hybrid.ir.errors import ArgumentError
from hybrid.ir.sizes import Size, Sym, nonnegative
from hybrid.ir.types import require_at_least


def _arithmetic(function: Callable[[Any, Any], Any], exact: bool = True) -> tuple[Any, Any]:
    """A method and its reflection. Integers keep a size a size; anything else makes it a `TracedFloat`."""

    def compute(*pair: Any) -> Any:
        from hybrid.core.dispatch import scalar_tensor

        if exact and all(type(each) is TracedSize or dtypes.is_integer(each) for each in pair):
            left, right = map(as_size, pair)
            if function in (operator.floordiv, operator.mod) and not (isinstance(right, int) and right):
                require_at_least(right, 1, lambda: f"the divisor {right} of a size must be positive")
            return for_user(function(left, right))
        if not all(isinstance(each, TracedSize) or dtypes.is_number(each) for each in pair):
            return NotImplemented
        return TracedFloat(function(*(scalar_tensor(each, dtypes.float64) for each in pair)))

    return (lambda size, other: compute(size, other)), (lambda size, other: compute(other, size))


def _comparison(symbol: str, holds: Callable[[Size], bool], fails: Callable[[Size], bool]) -> Any:
    def compare(size: TracedSize, other: Any) -> Any:
        if not (isinstance(other, TracedSize) or dtypes.is_number(other)):
            return NotImplemented
        if isinstance(other, TracedSize) or dtypes.is_integer(other):
            difference = size.symbol - as_size(other)
            if holds(difference) or fails(difference):
                return holds(difference)
        refuse_python_value(f"`{size} {symbol} {other}`")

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

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, exact=False)
    __pow__, __rpow__ = _arithmetic(operator.pow, exact=False)

    __eq__ = _comparison("==", _zero, _not_zero)
    __ne__ = _comparison("!=", _not_zero, _zero)
    __lt__ = _comparison("<", _negative, nonnegative)
    __ge__ = _comparison(">=", nonnegative, _negative)
    __gt__ = _comparison(">", _positive, _not_positive)
    __le__ = _comparison("<=", _not_positive, _positive)

    def __neg__(self) -> Any:
        return self * -1

    def __index__(self) -> NoReturn:
        refuse_python_value(f"the dynamic size `{self}`")

    __int__ = __float__ = __bool__ = __hash__ = __index__

    def __repr__(self) -> str:
        return repr(self.symbol)


class TracedFloat(TracedSize):
    """A float made from dynamic sizes. Like a Python float, it takes the type of the tensor that it meets."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def symbol(self) -> NoReturn:  # type: ignore[override]
        refuse_python_value("a float made from a dynamic size")

    def __repr__(self) -> str:
        return "<traced float>"


SizeLike: TypeAlias = int | Sym | TracedSize


def for_user(size: Size) -> Any:
    return TracedSize(size) if isinstance(size, Sym) else size


def as_size(value: Any) -> Size:
    """The size behind an argument."""
    if isinstance(value, TracedSize):
        return value.symbol
    if isinstance(value, Sym):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"expected an integer, got {type(value).__name__}") from None


def as_shape(values: Any) -> tuple[Size, ...]:
    """Sizes given one by one, as in `f(2, 3)`, or as one sequence, as in `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    return tuple(map(as_size, values))
