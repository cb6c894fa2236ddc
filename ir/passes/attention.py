"""Finds attention among primitives. Composites are expanded by then, so every spelling looks the same."""

from __future__ import annotations

from hybrid.ir.graph.builder import emit, used_once, uses
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.algebra import literal
from hybrid.ir.passes.spellings import reciprocal_of_literal
from hybrid.ir.plan.placement import score_path


def recognise_attention(node: Node) -> Node | None:
    """`softmax(f(q @ k)) @ v`, for any pointwise `f`: scales, masks, position biases and soft caps."""
    if node.op != "matmul" or not node.dtype.is_floating_point:
        return None
    weights, values = node.inputs
    shape = weights.shape
    weights = _under_regrouping(weights)
    zero_nan_rows = False
    if (kept := _under_nan_filter(weights)) is not None and used_once(weights) and uses(kept) == 2:
        weights, zero_nan_rows = kept, True
    elif not used_once(weights):
        return None
    scores = _softmax_operand(weights)
    if scores is None or scores.dtype is not node.dtype or scores.shape[-2:] != shape[-2:]:
        return None
    path = score_path(scores)
    if path is None or path[-1].dtype is not node.dtype or not all(map(used_once, path[1:])):
        return None
    if path[-1].inputs[1].op == "constant":  # a layer's weights, which are better packed than treated as keys
        return None
    scores = _scaled_by_multiplying(path)
    if scores.shape != shape:
        scores = emit("reshape", scores, shape=shape)
    return emit("attend", scores, values, zero_nan_rows=zero_nan_rows)


def _scaled_by_multiplying(path: list[Node]) -> Node:
    """The scores, with the usual division by the root of the depth made a multiplication."""
    old = new = path[-1]
    for node in reversed(path[:-1]):
        operands = [new if each is old else each for each in node.inputs]
        if node.op == "div" and (factor := reciprocal_of_literal(operands[1])):
            old, new = node, emit("mul", operands[0], factor)
        else:
            old, new = node, node if new is old else emit(node.op, *operands, **node.attrs)
    return new


def _under_regrouping(node: Node) -> Node:
    """Skips reshapes of the batch, and the roundings that half-precision models have here."""
    while used_once(node) and (node.op == "reshape" or (node.op == "cast" and node.dtype.is_floating_point)):
        node = node.inputs[0]
    return node


def _under_nan_filter(node: Node) -> Node | None:
    """`x` in `where(isnan(x), 0, x)`, by which exporters give zeros for a row that is all masked."""
    if node.op != "where":
        return None
    condition, kept, fill = node.inputs
    if condition.op == "not":
        condition, kept, fill = condition.inputs[0], fill, kept
    matches = condition.op == "eq" and condition.inputs == (kept, kept) and literal(fill) == 0
    return kept if matches and kept.shape == node.shape else None


def _softmax_operand(node: Node) -> Node | None:
    """`x` in `e / sum(e)` with `e = exp(x - max(x))`, along the last axis."""
    if node.op not in ("mul", "div"):
        return None
    weights, total = node.inputs
    if node.op == "mul":
        if total.op != "div" or literal(total.inputs[0]) != 1:
            return None
        total = total.inputs[1]
    if not (weights.op == "exp" and _is_row_fold(total, "sum", weights) and weights.inputs[0].op == "sub"):
        return None
    shifted = weights.inputs[0]
    x, peak = shifted.inputs
    private = uses(weights) == uses(x) == 2 and all(map(used_once, (shifted, peak, total)))
    return x if private and _is_row_fold(peak, "max", x) else None


def _is_row_fold(node: Node, op: str, operand: Node) -> bool:
    return node.op == op and node.inputs == (operand,) and node.attrs["axes"] == (len(operand.shape) - 1,)
