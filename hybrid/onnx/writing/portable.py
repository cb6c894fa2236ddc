"""Rewrites that leave only what ONNX says in one operator, in the types that runtimes have kernels for."""

from __future__ import annotations

import numpy as np

from hybrid.ir.base.dtypes import DType, bool_, float32, int32, int64, uint64
from hybrid.ir.base.sizes import product
from hybrid.ir.base.types import replaced
from hybrid.ir.graph.builder import Rule, emit, scalar
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes import algebra, expansion
from hybrid.ir.passes.patterns import ANY, LITERAL, X, first_of, literal, op, rule
from hybrid.onnx.half_precision import cast_node

_ANY_TYPE = frozenset({"cast", "bitcast", "copy", "take", "concat", "not", "and", "or", "xor"})
_ORDERED = frozenset({"lt", "le", "maximum", "minimum", "max", "min", "argsort"})
_SIGN_BIT = -(1 << 63)


def _has_operator(node: Node) -> bool:
    """Whether ONNX has an operator for this composite."""
    if node.op == "standardize":
        axes, shape = node.attrs["axes"], node.shape
        trailing = bool(axes) and axes == tuple(range(len(shape) - len(axes), len(shape)))
        return trailing and all(isinstance(shape[axis], int) and shape[axis] for axis in axes)
    if node.op in ("relu", "sigmoid", "gelu"):
        return node.dtype is float32 or node.dtype.is_half
    return node.op in ("softmax", "log_softmax")


def expand_composite(node: Node) -> Node | None:
    return None if _has_operator(node) else expansion.expand_composite(node)


@rule(op.attend(ANY.named("scores"), ANY.named("values")))
def expand_attend(node: Node, scores: Node, values: Node) -> Node:
    weights = emit("softmax", scores, axis=len(scores.shape) - 1)
    if node.attrs.get("zero_nan_rows"):
        weights = emit("where", emit("eq", weights, weights), weights, 0)
    return emit("matmul", weights, values)


_BOUND = LITERAL.such_that(lambda node: node.dtype is float32 and not node.shape and not np.isnan(node.weight.item()))
_LOW, _HIGH, _BELOW = _BOUND.named("low"), _BOUND.named("high"), op("lt", "le")


@rule(op.where(_BELOW(_HIGH, X), _HIGH, X))
def _at_most(node: Node, x: Node, high: Node) -> Node:
    return emit("minimum", x, high)


@rule(op.where(_BELOW(X, _LOW), _LOW, X))
def _at_least(node: Node, x: Node, low: Node) -> Node:
    return emit("maximum", x, low)


@rule(op.where(_BELOW(X, _LOW), _LOW, op.minimum(X, _HIGH)))
def _between(node: Node, x: Node, low: Node, high: Node) -> Node | None:
    return emit("minimum", emit("maximum", x, low), high) if low.weight.item() <= high.weight.item() else None


# `clamp` and `relu6` select, for their gradients' sake. As `maximum` and `minimum` they become one Clip.
bound_by_selection = first_of(_at_most, _at_least, _between)
_INTEGER = ANY.such_that(lambda node: node.dtype.is_integer)


def _working_type(node: Node, dtype: DType) -> DType:
    if dtype.is_half:
        return float32
    if dtype.is_floating_point or dtype in (int32, int64) or (dtype is bool_ and node.op == "eq"):
        return dtype
    if dtype is uint64 and (node.op in ("div", "fmod", "pow", "shr") or node.attrs.get("combine") in _ORDERED):
        return dtype
    return int32 if dtype.itemsize < 4 else int64


def widen(node: Node) -> Node | None:
    """Computes in float32, int32 or int64. Narrowing an integer result wraps it, as the narrow operation would."""
    if node.kind in ("source", "view", "control") or node.op in _ANY_TYPE:
        return None
    is_data = [(node.op, place) not in (("where", 0), ("scatter", 1)) for place in range(len(node.inputs))]
    dtype = node.inputs[-1].dtype
    if node.op == "abs" and dtype.kind == "uint":
        return node.inputs[0]
    if (wide := _working_type(node, dtype)) is dtype:
        return None
    flipped = dtype is uint64 and node.op in _ORDERED  # with its top bit flipped, it sorts as an int64 does

    def reordered(x: Node) -> Node:
        return emit("xor", x, _SIGN_BIT) if flipped else x

    operands = (reordered(cast_node(x, wide)) if data else x for x, data in zip(node.inputs, is_data, strict=True))
    result = emit(node.op, *operands, **node.attrs)
    if node.op in ("max", "min") and node.inputs[0].type.numel == 0:
        return algebra.stretched(scalar(dtype.limits[node.op == "min"], dtype), node.shape)
    if node.op in ("max", "min") and not (dtype.is_half or flipped or isinstance(node.inputs[0].type.numel, int)):
        # Over no elements it is the wide type's limit, which would wrap.
        result = emit(f"{node.op}imum", result, int(dtype.limits[node.op == "min"]))
    return cast_node(reordered(result) if node.dtype is dtype else result, node.dtype)


@rule(op.fmod(_INTEGER.named("a"), ANY.named("b")))
def integer_remainder(node: Node, a: Node, b: Node) -> Node:
    """ONNX Runtime takes this one through float64."""
    return emit("where", emit("eq", b, 0), 0, emit("sub", a, emit("mul", emit("div", a, b), b)))


@rule(_INTEGER.named("base") ** ANY.named("exponent"))
def integer_power(node: Node, base: Node, exponent: Node) -> Node:
    """By squaring, since runtimes take integer powers through floating point."""
    result, known, square = scalar(1, node.dtype), literal(exponent), base
    for bit in range(int(known).bit_length() if known is not None and known >= 0 else 8 * node.dtype.itemsize):
        unset = emit("eq", emit("and", exponent, 1 << bit if 1 << bit <= node.dtype.limits[1] else -(1 << bit)), 0)
        result, square = emit("where", unset, result, emit("mul", result, square)), emit("mul", square, square)
    if node.dtype.kind == "int":
        vanishes = emit("and", emit("lt", exponent, 0), emit("not", emit("eq", emit("abs", base), 1)))
        result = emit("where", vanishes, 0, result)
    return algebra.stretched(result, node.shape)


@rule(op.conv(X, ANY.named("weight")))
def pad_before_convolution(node: Node, x: Node, weight: Node) -> Node | None:
    """Conv takes fixed pads and, in runtimes, float32 alone; all else becomes padding, windows and a product."""
    attrs = node.attrs
    pads, rank = attrs["pads"], len(attrs["pads"])
    if node.dtype is float32 and all(isinstance(count, int) for pair in pads for count in pair):
        return None
    shape = (x.shape[0], *(size + sum(pair) for size, pair in zip(x.shape[1:], pads, strict=False)), x.shape[-1])
    canvas = emit("broadcast", scalar(0, x.dtype), shape=shape)
    x = emit("place", canvas, x, starts=(0, *(before for before, _ in pads), 0), steps=(1,) * (rank + 2))
    if node.dtype is float32:
        return emit("conv", x, weight, **{**attrs, "pads": ((0, 0),) * rank})
    for axis in reversed(range(rank)):
        length, stride, dilation = weight.shape[axis], attrs["strides"][axis], attrs["dilations"][axis]
        x = emit("window", x, axis=axis + 1, length=length, stride=stride, dilation=dilation)
    groups, (*kernel, group_channels, channels) = attrs["groups"], weight.shape
    x = emit("reshape", x, shape=replaced(x.shape, 2 * rank + 1, groups, group_channels))
    order = (0, *range(1, 2 * rank, 2), 2 * rank + 1, *range(2, 2 * rank + 1, 2), 2 * rank + 2)
    depth = product(kernel) * group_channels
    rows = emit("reshape", emit("permute", x, order=order), shape=(*node.shape[:-1], groups, 1, depth))
    columns = emit("permute", emit("reshape", weight, shape=(depth, groups, channels // groups)), order=(1, 0, 2))
    return emit("reshape", emit("matmul", rows, columns), shape=node.shape)


RULES: list[Rule] = [
    algebra.drop_identity,
    expand_composite,
    expand_attend,
    bound_by_selection,
    widen,
    integer_remainder,
    integer_power,
    pad_before_convolution,
]
