"""Folds what depends on constants alone. A large result is only a recipe, so no weight is copied or widened."""

from __future__ import annotations

from typing import cast

import numpy as np

from hybrid.ir.base.dtypes import int8, uint8
from hybrid.ir.graph.builder import constant
from hybrid.ir.graph.interpreter import run_operation
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import dims_in
from hybrid.ir.graph.weights import SMALL, Derived, Stored, Weight

_SOURCES = ("constant", "iota", "broadcast")
_MAX_STEPS = 32  # of a recipe, which runs at each reading


def is_static(node: Node) -> bool:
    return not (node.dims or dims_in(node.shape))


def _is_code_table(table: Weight, index: Weight) -> bool:
    """Whether the indices are unsigned codes of a few bits, and the table has a number for each."""
    if not isinstance(index, Derived) or index.op != "cast":
        return False
    (codes,) = index.operands
    while isinstance(codes, Derived) and codes.op in ("reshape", "permute", "slice"):
        (codes,) = codes.operands
    return codes.encoding is not None and codes.dtype.kind == "u" and table.shape == (1 << codes.encoding.bits,)


def recipe(node: Node, operands: list[Weight]) -> Derived | None:
    """The node's value for these operands, if it takes one sweep to compute and cannot fail."""
    simple = node.kind in ("view", "pointwise", "assemble") and node.op != "bounded" and is_static(node)
    looks_up = node.op == "take" and _is_code_table(*operands)
    is_short = sum(each.steps for each in operands) < _MAX_STEPS
    return Derived(node.op, operands, node.attrs, node.type) if (simple or looks_up) and is_short else None


def _known(node: Node) -> tuple[Weight, int] | None:
    """A value that is known when compiling, and how many elements it has apart from repeats."""
    if node.op == "constant":
        return node.weight, node.weight.size
    if not is_static(node):
        return None
    if node.op == "iota":
        return (Stored(run_operation("iota", [], node.attrs)), 0) if node.attrs["length"] <= SMALL else None
    (x,) = node.inputs
    return (Derived(node.op, [x.weight], node.attrs, node.type), x.weight.size) if x.op == "constant" else None


def _decodes(node: Node, operands: list[Weight]) -> bool:
    """Whether it is a step from a matrix of bytes to a weight. However small that is, a layer may want the bytes."""
    sources = (each for each in operands if each.size == node.type.numel and sum(n > 1 for n in each.shape) > 1)
    return any(isinstance(each, Derived) or each.type.dtype in (int8, uint8) for each in sources)


def fold_constants(node: Node) -> Node | None:
    """Leaves alone what has many more elements than its operands."""
    if node.op in _SOURCES or node.kind == "control" or any(x.op not in _SOURCES for x in node.inputs):
        return None
    known = [each for operand in node.inputs if (each := _known(operand)) is not None]
    if len(known) < len(node.inputs) or not is_static(node):
        return None
    count, operands = cast(int, node.type.numel), [weight for weight, _ in known]
    if count > max(2 * sum(size for _, size in known), SMALL):
        return None
    if (count > SMALL or _decodes(node, operands)) and (later := recipe(node, operands)):
        return constant(later)
    value = run_operation(node.op, [each.read() for each in operands], node.attrs)
    return constant(np.array(value) if count <= SMALL else value)  # a view would keep its large base alive
