"""The primitives on small arrays of symbolic sizes, which is how shape arithmetic is resolved at import.

An element is a size (a bool is 0 or 1), or a `Ratio` in a floating-point tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import Array, DType
from hybrid.ir.base.sizes import Size, Sym, maximum, minimum, nonnegative, terms_of
from hybrid.ir.graph.interpreter import run_operation
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import map_sizes
from hybrid.ir.ops.primitives import REDUCTIONS
from hybrid.onnx.limits import MAX_FACTORS, factor_count

# Sizes times fractions this coarse are exact in float32; with finer ones, rounding could move a floor.
_FINEST_FRACTION = 256


class NoFormula(Exception):
    """The value follows from the sizes, but not in a way that a size expression can say."""


@dataclass(frozen=True)
class Ratio:
    numerator: Size
    denominator: Size

    def exact(self) -> tuple[Size, int]:
        """The two parts, if floating point holds the value without rounding."""
        denominator = self.denominator
        if not isinstance(denominator, int) or denominator > _FINEST_FRACTION or denominator.bit_count() != 1:
            raise NoFormula
        return self.numerator, denominator


def lifted(array: Array) -> Array:
    """A constant, with elements of the kinds that this module works on."""
    if not dtypes.as_dtype(array.dtype).is_floating_point:
        return (array.astype(np.int64) if array.dtype == bool else array).astype(object)
    if not np.isfinite(array).all():
        raise NoFormula
    return each(lambda value: Ratio(*float(value).as_integer_ratio()), array)


def run(node: Node, operands: Sequence[Array]) -> Array:
    """Gives up on integers that would overflow, and on expressions that repeated products have blown up."""
    result = _computed(node, operands)
    for element in result.flat if node.kind in ("pointwise", "reduce") else ():
        for size in (element.numerator, element.denominator) if isinstance(element, Ratio) else (element,):
            _modest(size)
    return result


def _modest(size: Size) -> Size:
    if factor_count(size) > MAX_FACTORS or any(not -(1 << 63) <= factor < 1 << 63 for _, factor in terms_of(size)):
        raise NoFormula
    return size


def _computed(node: Node, operands: Sequence[Array]) -> Array:
    op, attrs = node.op, node.attrs
    if op == "size":
        return np.array(attrs["value"], object)
    map_sizes(tuple(attrs.values()), _refuse)
    if op == "take" or (op == "scatter" and attrs["combine"] == "set"):
        index = each(lambda size: size if isinstance(size, int) else _refuse(size), operands[1]).astype(np.int64)
        return run_operation(op, [operands[0], index, *operands[2:]], attrs).astype(object)
    if node.kind in ("view", "assemble"):
        return run_operation(op, operands, attrs).astype(object)
    if op == "copy":
        return operands[0]
    if op == "cast":
        return each(lambda value: _cast(value, attrs["dtype"]), operands[0])
    table = _ON_RATIOS if node.inputs and node.inputs[-1].dtype.is_floating_point else _ON_SIZES
    if op in _ON_BOOLS and node.dtype is dtypes.bool_:
        table = _ON_BOOLS
    if REDUCTIONS.get(op) in table and operands[0].size:
        fold = np.frompyfunc(table[REDUCTIONS[op]], 2, 1)
        return reduce(lambda x, axis: np.asarray(fold.reduce(x, axis, keepdims=True)), attrs["axes"], operands[0])
    if op not in table:
        raise NoFormula
    return each(table[op], *operands)


def _refuse(size: Sym) -> Size:
    raise NoFormula


def each(function: Callable[..., Any], *operands: Array) -> Array:
    return np.array(np.frompyfunc(function, len(operands), 1)(*operands), object)


def _at_most(a: Size, b: Size) -> Size:
    return minimum(maximum(b - a + 1, 0), 1)


def _equal(a: Size, b: Size) -> Size:
    return _at_most(a, b) + _at_most(b, a) - 1


def _truncated(a: Size, b: Size) -> Size:
    if b == 0:
        return 0
    if a // b * b == a:  # nothing is rounded, so the signs need not be known
        return a // b
    if nonnegative(b):
        return maximum(a, 0) // b - maximum(-a, 0) // b
    if nonnegative(-b):
        return -_truncated(a, -b)
    raise NoFormula


def _cast(value: Size | Ratio, dtype: DType) -> Size | Ratio:
    if dtype in (dtypes.float32, dtypes.float64):
        return value if isinstance(value, Ratio) else Ratio(value, 1)
    if dtype is dtypes.bool_:
        return 1 - _equal(value.numerator if isinstance(value, Ratio) else value, 0)
    if dtype not in (dtypes.int32, dtypes.int64):
        raise NoFormula
    size = _truncated(value.numerator, value.denominator) if isinstance(value, Ratio) else value
    if isinstance(size, int) and not dtype.limits[0] <= size <= dtype.limits[1]:
        raise NoFormula
    return size


def _over_one_denominator(function: Callable[[Size, Size], Size], gives_ratio: bool) -> Callable[..., Size | Ratio]:
    def compute(a: Ratio, b: Ratio) -> Size | Ratio:
        (p, q), (r, s) = a.exact(), b.exact()
        common = max(q, s)
        result = function(p * (common // q), r * (common // s))
        return Ratio(result, common) if gives_ratio else result

    return compute


def _product(a: Ratio, b: Ratio) -> Ratio:
    (p, q), (r, s) = a.exact(), b.exact()
    return Ratio(p * r, q * s)


def _quotient(a: Ratio, b: Ratio) -> Ratio:
    (p, q), (r, s) = a.exact(), b.exact()
    if r == 0 or not nonnegative(r):
        raise NoFormula
    return Ratio(p * s, q * r)


def _chosen(condition: Size, a: Ratio, b: Ratio) -> Ratio:
    if isinstance(condition, int):
        return a if condition else b
    return Ratio(*(condition * getattr(a, part) + (1 - condition) * getattr(b, part) for part in vars(a)))


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: _modest(a * b),
    "div": _truncated,
    "fmod": lambda a, b: a - b * _truncated(a, b),
    "neg": operator.neg,
    "abs": lambda a: maximum(a, -a),
    "maximum": maximum,
    "minimum": minimum,
    "eq": _equal,
    "le": _at_most,
    "lt": lambda a, b: _at_most(a + 1, b),
    "where": lambda condition, a, b: condition * a + (1 - condition) * b,
}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    "not": lambda a: 1 - a,
    "and": minimum,
    "or": maximum,
    "xor": lambda a, b: a + b - 2 * a * b,
}
_ON_RATIOS: dict[str, Callable[..., Any]] = {
    **{op: _over_one_denominator(_ON_SIZES[op], True) for op in ("add", "sub", "maximum", "minimum")},
    **{op: _over_one_denominator(_ON_SIZES[op], False) for op in ("eq", "le", "lt")},
    "mul": _product,
    "div": _quotient,
    "neg": lambda a: Ratio(-a.numerator, a.denominator),
    "floor": lambda a: Ratio(a.numerator // a.denominator, 1),
    "where": _chosen,
}
