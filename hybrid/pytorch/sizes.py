"""PyTorch's symbolic numbers as ours: SymPy's expressions, and the arithmetic that graphs do on sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias, cast

import torch
from torch.utils._sympy.functions import Max, Min

from hybrid.core import dispatch
from hybrid.core.capture import Trace, active_trace
from hybrid.core.traced_size import TracedFloat, TracedNumber, TracedSize, TracedTest, for_user
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bool_, float64, int64
from hybrid.ir.base.sizes import Size, Sym
from hybrid.ir.base.types import require_at_least, require_equal
from hybrid.ops import selection
from hybrid.tensors import Tensor

Symbols: TypeAlias = dict[Any, Size]


class NoSize(Exception):
    """An expression has a symbol without a value, or is no integer arithmetic."""


@dataclass(frozen=True)
class Test:
    """A comparison of sizes, which is true where `margin` is at least 0."""

    margin: Size


_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: sizes.product(factors),
    "FloorDiv": sizes.floordiv,
    "CleanDiv": sizes.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def bounded_expression(number: Any) -> Any:
    """A number, if the ranges of its symbols leave just one, as in `max(1 - s, 0)`. PyTorch may broadcast by that."""
    if isinstance(expression := expression_of(number), int) or not expression.has(Max, Min):
        return expression
    bounds = number.node.shape_env.bound_sympy(expression)
    return bounds.lower if bounds.is_singleton() else expression


def is_fixed(number: Any) -> bool:
    return isinstance(number, int) or bool(number.node.expr.is_Integer)


def size_of(expression: Any, symbols: Mapping[Any, Size]) -> Size:
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if expression in symbols:
        return symbols[expression]
    name, parts = type(expression).__name__, expression.args
    if name in ("Pow", "PowByNatural") and parts[1].is_Integer and 0 <= parts[1] <= 8:
        return sizes.product([size_of(parts[0], symbols)] * int(parts[1]))
    if name not in _FUNCTIONS:
        raise NoSize
    return _FUNCTIONS[name](*(size_of(part, symbols) for part in parts))


def matched(expression: Any, size: Size, symbols: Symbols) -> Size:
    """PyTorch's expression for a size of ours. That gives its value to one new symbol, as to `s` in `2*s + 1`."""
    new = [] if isinstance(expression, int) else [each for each in expression.free_symbols if each not in symbols]
    if len(new) == 1 and (slope := expression.coeff(new[0])).is_Integer and slope > 0:
        rest = expression - slope * new[0]
        if new[0] not in rest.free_symbols:
            symbols[new[0]] = (size - size_of(rest, symbols)) // int(slope)
    try:
        return size_of(expression, symbols)
    except NoSize:
        return size


def simplified(size: Size) -> Size:
    """In its shortest spelling, for the calls that pass the checks so far."""
    return size if isinstance(size, int) else cast(Trace, active_trace.get()).ranges.simplified(size)


def read_integer(x: Tensor, natural: bool = False) -> Size:
    """The one element, which the program may have to read as it runs."""
    if natural:
        return selection.size_of(x)
    return selection.size_of(x.long().maximum(0)) - selection.size_of((-x.long()).maximum(0))


def as_operand(number: Any) -> Any:
    """What a function of tensors takes for it."""
    if isinstance(number, Test):
        return TracedTest(dispatch.scalar_tensor(number.margin, int64) >= 0, "a comparison of dynamic sizes")
    return number


def require(test: Any, message: str) -> None:
    """Each call checks it. The test is of sizes, or a tensor."""
    if isinstance(test, bool):
        test = Test(int(test) - 1)
    elif not isinstance(test, Test):
        truth = test if isinstance(test, Tensor) else dispatch.scalar_tensor(test, bool_)
        test = Test(selection.size_of(truth.all()) - 1)
    atom = sizes.as_atom(test.margin)
    if atom and atom.kind == "min" and len(atom.args) == 2 and sum(atom.args) == 0:
        require_equal(atom.args[0], 0, lambda: message)
    else:
        require_at_least(simplified(test.margin), 0, lambda: message)


def _is_size(value: Any) -> bool:
    return type(value) in (int, Sym)


def _decided(margin: Size) -> Test | bool:
    return margin >= 0 if isinstance(margin, int) else Test(margin)


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Through the arithmetic that traced functions do. An integer comes out as a size again."""

    def compute(*numbers: Any) -> Any:
        result = function(*(for_user(as_operand(each)) for each in numbers))
        if not isinstance(result, TracedSize) or isinstance(result, TracedFloat | TracedTest):
            return result
        return read_integer(result.tensor) if isinstance(result, TracedNumber) else result.symbol

    return compute


def _comparison(function: Callable[..., Any], margin: Callable[[Size], Size]) -> Callable[..., Any]:
    other = _on_numbers(function)
    return lambda a, b: _decided(margin(a - b)) if _is_size(a) and _is_size(b) else other(a, b)


def _logic(function: Callable[..., Any], margin: Callable[..., Size]) -> Callable[..., Any]:
    def compute(*tests: Any) -> Any:
        if all(isinstance(each, Test | bool) for each in tests):
            return _decided(margin(*(each.margin if isinstance(each, Test) else each - 1 for each in tests)))
        return _on_numbers(function)(*tests)

    return compute


def _on_floats(method: str) -> Callable[..., Any]:
    def compute(*numbers: Any) -> TracedFloat:
        return TracedFloat(getattr(Tensor, method)(*(dispatch.scalar_tensor(each, float64) for each in numbers)))

    return compute


def _extreme(of_sizes: Callable[..., Size], method: str) -> Callable[..., Any]:
    return lambda *numbers: (
        simplified(of_sizes(*numbers)) if all(map(_is_size, numbers)) else reduce(_on_floats(method), numbers)
    )


def _unchanged(number: Any) -> Any:
    return number


def _total(*terms: Any) -> Any:
    return sum(terms[0] if isinstance(terms[0], list | tuple) else terms)


def _either(test: Any, a: Any, b: Any) -> Any:
    if isinstance(test, bool):
        return a if test else b
    chosen = NUMBERS["mul"](test, 1)
    return NUMBERS["add"](NUMBERS["mul"](chosen, a), NUMBERS["mul"](1 - chosen, b))


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "neg", "pos", "abs")
# By the name of the Python function that a graph calls.
NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: _on_numbers(getattr(operator, name)) for name in _ARITHMETIC},
    **{each.__name__: _on_numbers(each) for each in (math.floor, math.ceil, math.trunc, round)},
    **{f"_sym_{name}": _on_floats(name) for name in ("sqrt", "sin", "cos", "tan", "tanh", "atan", "log2")},
    "ge": _comparison(operator.ge, lambda gap: gap),
    "gt": _comparison(operator.gt, lambda gap: gap - 1),
    "le": _comparison(operator.le, lambda gap: -gap),
    "lt": _comparison(operator.lt, lambda gap: -gap - 1),
    "eq": _comparison(operator.eq, lambda gap: sizes.minimum(gap, -gap)),
    "ne": _comparison(operator.ne, lambda gap: sizes.maximum(gap, -gap) - 1),
    "and_": _logic(operator.and_, sizes.minimum),
    "or_": _logic(operator.or_, sizes.maximum),
    "sym_not": _logic(partial(operator.xor, True), partial(operator.sub, -1)),
    "sym_max": _extreme(sizes.maximum, "maximum"),
    "sym_min": _extreme(sizes.minimum, "minimum"),
    "sym_int": _on_numbers(math.trunc),
    "sym_float": _unchanged,  # it stays a size, so that rounding its product gives one again
    "sym_sum": _total,
    "sym_ite": _either,
}
