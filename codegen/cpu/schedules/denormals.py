"""Which kernels may treat denormals as 0. They can make a multiplication a hundred times slower."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hybrid.ir.kernel.expressions import Expr, subexpressions
from hybrid.ir.kernel.kernels import Store

_HARMLESS_FACTOR = 2.0**32


def may_flush(stores: Sequence[Store]) -> bool:
    """Whether the pointwise work after a product neither makes tiny numbers of ordinary ones, nor the reverse.

    A sum counts as ordinary, since tiny terms vanish in it, as in `1 / (1 + exp(-x))` and `m / (sqrt(v) + eps)`.
    """
    results = [store.value for store in stores]
    expressions = subexpressions(results)
    not_summed = {*results, *(arg for expr in expressions if expr.op not in ("add", "sub") for arg in expr.args)}
    return not any((expr.op == "exp" and expr in not_summed) or _magnifies(expr) for expr in expressions)


def _magnifies(expr: Expr) -> bool:
    match expr.op:
        case "mul":
            return any(arg.op == "const" and _HARMLESS_FACTOR < abs(arg.tag) < math.inf for arg in expr.args)
        case "div" if expr.args[1].op == "const":
            return bool(abs(expr.args[1].tag) * _HARMLESS_FACTOR < 1)
        case "div" | "log":
            return expr.args[-1].op != "add" and _varies(expr.args[-1])
    return expr.op == "pow"


def _varies(expr: Expr) -> bool:
    """Whether it is more than one number for all points, such as a count or a step size."""
    return any(each.op == "product" or each.variables for each in subexpressions([expr]))
