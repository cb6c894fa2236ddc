"""Finds attention among primitives. Composites are expanded by then, so every spelling looks the same."""

from __future__ import annotations

from hybrid.ir.graph.builder import emit, used_once, uses
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import ANY, op, rule
from hybrid.ir.passes.spellings import reciprocal_of_literal

_LONGEST_PATH = 32  # as many operations as the planner computes inside one reader


def score_path(scores: Node, longest: float = _LONGEST_PATH) -> list[Node] | None:
    """The nodes from attention's scores down to their matmul, if only pointwise work and regrouping lies between."""
    paths, seen = [[scores]], {scores}
    for path in paths:  # grows as it goes: breadth first
        node = path[-1]
        if node.op == "matmul":
            return path
        if (node.kind == "pointwise" or node.op == "reshape") and len(path) < longest:
            for operand in node.inputs:
                if operand not in seen and operand.shape[-2:] == scores.shape[-2:]:
                    seen.add(operand)
                    paths.append([*path, operand])
    return None


def _along_rows(fold: Node) -> bool:
    return bool(fold.attrs["axes"] == (len(fold.shape) - 1,))


def _used_twice(node: Node) -> bool:
    return uses(node) == 2


_SCORES = ANY.such_that(_used_twice).named("scores")
_PEAK = op.max(_SCORES).such_that(_along_rows).once()
_POWERS = op.exp((_SCORES - _PEAK).once()).such_that(_used_twice).named("powers")
_TOTAL = op.sum(_POWERS).such_that(_along_rows).once()
_SOFTMAX = (_POWERS / _TOTAL | _POWERS * (1 / _TOTAL)).named("softmax")
# `where(isnan(x), 0, x)`, by which exporters give zeros for a row that is all masked.
_KEPT = _SOFTMAX.such_that(_used_twice)
_WITHOUT_NAN = op.where(op.eq(_KEPT, _KEPT), _KEPT, 0) | op.where(~op.eq(_KEPT, _KEPT), 0, _KEPT)
_WEIGHTS = (_SOFTMAX | _WITHOUT_NAN).once()


@rule(op.matmul(ANY.named("weights"), ANY.named("values")))
def recognise_attention(node: Node, weights: Node, values: Node) -> Node | None:
    """`softmax(f(q @ k)) @ v`, for any pointwise `f`: scales, masks, position biases and soft caps."""
    shape, weights = weights.shape, _under_regrouping(weights)
    if not node.dtype.is_floating_point or not (found := _WEIGHTS.match(weights)):
        return None
    scores = found["scores"]
    if scores.dtype is not node.dtype or scores.shape != weights.shape or scores.shape[-2:] != shape[-2:]:
        return None
    path = score_path(scores)
    if path is None or path[-1].dtype is not node.dtype or not all(map(used_once, path[1:])):
        return None
    if path[-1].inputs[1].op == "constant":  # a layer's weights, which are better packed than treated as keys
        return None
    scores = _scaled_by_multiplying(path)
    if scores.shape != shape:
        scores = emit("reshape", scores, shape=shape)
    return emit("attend", scores, values, zero_nan_rows=weights is not found["softmax"])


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
