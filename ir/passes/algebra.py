"""Simplifications that hold for every input, NaN and infinity included."""

from __future__ import annotations

import math

import numpy as np

from hybrid.ir.base.sizes import Shape
from hybrid.ir.graph.builder import emit, scalar
from hybrid.ir.graph.nodes import Node
from hybrid.ir.ops.primitives import REDUCTIONS
from hybrid.ir.passes.patterns import ANY, CONSTANT, LITERAL, X, first_of, literal, op, rule


def stretched(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else emit("broadcast", node, shape=shape)


def _runs_forwards(node: Node) -> bool:
    return bool(min(node.attrs["steps"], default=1) > 0)


@rule(op.concat)
def _drop_empty_parts(node: Node) -> Node | None:
    parts = [part for part in node.inputs if part.shape[node.attrs["axis"]] != 0]
    return emit("concat", *parts, **node.attrs) if 0 < len(parts) < len(node.inputs) else None


@rule(
    op("reshape", "broadcast", "cast", "bitcast", "copy", "concat", *REDUCTIONS)(X)
    | op.slice(X).such_that(_runs_forwards)
    | op.place(ANY, X).such_that(_runs_forwards)
    | op.permute(X).such_that(lambda node: list(node.attrs["order"]) == sorted(node.attrs["order"]))
)
def _drop_what_keeps_the_type(node: Node, x: Node) -> Node | None:
    return x if x.type == node.type else None


drop_identity = first_of(_drop_empty_parts, _drop_what_keeps_the_type)


def drop_empty(node: Node) -> Node | None:
    """A result without elements needs no work, and a sum without terms is 0."""
    no_terms = node.op in ("matmul", "conv") and any(0 in x.shape for x in node.inputs)
    if no_terms or (0 in node.shape and node.op not in ("constant", "broadcast", "scatter")):
        return emit("broadcast", scalar(0, node.dtype), shape=node.shape)
    return None


@rule(op.permute(op.permute(X).named("first")))
def _merge_permutes(node: Node, first: Node, x: Node) -> Node:
    return emit("permute", x, order=tuple(first.attrs["order"][axis] for axis in node.attrs["order"]))


@rule(op.permute(X))
def _permute_only_ones(node: Node, x: Node) -> Node | None:
    moved = [axis for axis in node.attrs["order"] if x.shape[axis] != 1]
    return emit("reshape", x, shape=node.shape) if moved == sorted(moved) else None


@rule(op.reshape(op.reshape(X)) | op.broadcast(op.broadcast(X)))
def _merge_repeated_view(node: Node, x: Node) -> Node:
    return emit(node.op, x, shape=node.shape)


@rule(op("reshape", "permute", "slice", "window")(op.broadcast(LITERAL.named("value"))))
def _view_of_one_value(node: Node, value: Node) -> Node:
    return stretched(emit("reshape", value, shape=()), node.shape)


merge_views = first_of(_merge_permutes, _permute_only_ones, _merge_repeated_view, _view_of_one_value)


def sink_broadcast(node: Node) -> Node | None:
    """Pointwise work broadcasts by itself, so it can run on the small operand."""
    if node.kind != "pointwise" or node.op == "bounded" or all(x.op != "broadcast" for x in node.inputs):
        return None
    operands = (x.inputs[0] if x.op == "broadcast" else x for x in node.inputs)
    return stretched(emit(node.op, *operands, **node.attrs), node.shape)


@rule(op("add", "mul", "and", "or", "eq")(CONSTANT.named("known"), X))
def constant_last(node: Node, known: Node, x: Node) -> Node | None:
    """One spelling for commutative operations, so that equal nodes are shared."""
    return emit(node.op, x, known) if node.inputs[1].op != "constant" else None


@rule(op.where(LITERAL.named("condition"), X, ANY.named("otherwise")))
def _choose_known_side(node: Node, condition: Node, x: Node, otherwise: Node) -> Node:
    return stretched(x if literal(condition) else otherwise, node.shape)


@rule(op.neg(-X) | op("not")(~X))
def _drop_double_negation(node: Node, x: Node) -> Node:
    return x


@rule(op("add", "sub", "mul", "div", "pow", "and", "or")(X, LITERAL.named("operand")))
def _drop_neutral_literal(node: Node, x: Node, operand: Node) -> Node | None:
    value = operand.weight.item()
    if node.op in ("add", "sub"):  # -0.0 + 0.0 is 0.0, so only one of the zeros is neutral
        neutral = value == 0 and (node.dtype.is_integer or np.signbit(value) == (node.op == "add"))
    else:
        neutral = value is True if node.op == "and" else value == (0 if node.op == "or" else 1)
    return stretched(x, node.shape) if neutral else None


drop_neutral_operand = first_of(_choose_known_side, _drop_double_negation, _drop_neutral_literal)


@rule(X ** LITERAL.named("power"))
def multiply_out_power(node: Node, x: Node, power: Node) -> Node | None:
    x, exponent = stretched(x, node.shape), power.weight.item()
    if exponent in (2, 3, 4):
        square = emit("mul", x, x)
        return square if exponent == 2 else emit("mul", square, x if exponent == 3 else square)
    if not node.dtype.is_floating_point or exponent not in (-1, 0.5, -0.5):
        return None
    if exponent != -1:  # unlike sqrt, pow gives 0 for -0 and infinity for -infinity
        x = emit("where", emit("eq", x, -math.inf), math.inf, emit("abs", emit("sqrt", x)))
    return x if exponent > 0 else emit("div", 1, x)
