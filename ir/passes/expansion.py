"""Rules that turn one node into several."""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.ir.base.dtypes import Number, float32
from hybrid.ir.base.sizes import Size, ceildiv, product
from hybrid.ir.base.types import replaced
from hybrid.ir.graph.builder import emit, inline, scalar
from hybrid.ir.graph.composites import body_of
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.expressions import fold_identity
from hybrid.ir.ops.primitives import REDUCTIONS

_MOVES_ONLY = frozenset({"cast", "bitcast", "copy", "where", "take", "place", "concat"})
_PARTS = 32  # a split reduction gives threads this many pieces
_COLUMNS_PER_TASK = 64
_WORTH_SPLITTING = 1 << 16


def expand_composite(node: Node) -> Node | None:
    if node.kind != "composite":
        return None
    return inline(body_of(node.op, [x.type for x in node.inputs], node.attrs), node.inputs)[0]


def widen_half(node: Node) -> Node | None:
    """Half-precision arithmetic is float32 arithmetic, rounded after each operation."""
    if node.kind in ("view", "control") or node.op in _MOVES_ONLY or not any(x.dtype.is_half for x in node.inputs):
        return None
    wide = emit(node.op, *(emit("cast", x, dtype=float32) if x.dtype.is_half else x for x in node.inputs), **node.attrs)
    return emit("cast", wide, dtype=node.dtype)


def split_long_reduction(node: Node) -> Node | None:
    """A long reduction with too few results to share among threads first reduces its parts."""
    if node.kind != "reduce" or not isinstance(results := node.type.numel, int):
        return None
    (x,) = node.inputs
    first, *rest = long_axes(node)
    by_columns = product(x.shape[[first, *rest][-1] + 1 :]) != 1
    if results >= _PARTS // 2 * (_COLUMNS_PER_TASK if by_columns else 1):
        return None
    length, inner = x.shape[first], product(x.shape[axis] for axis in rest)
    if isinstance(length, int) and isinstance(inner, int):
        if length * inner * results < _WORTH_SPLITTING or length * inner < 16 * _PARTS:
            return None
    elif not isinstance(inner, int) or inner * results < 256:
        return None  # a dynamic length alone may well be short, as in a softmax over a sequence
    if isinstance(length, int) and length > 4 * _PARTS:
        parts = next((count for count in range(_PARTS, _PARTS // 2, -1) if length % count == 0), _PARTS)
        return reduced_in_parts(node, parts, ceildiv(length, parts), fold_identity(REDUCTIONS[node.op], x.dtype))
    return reduced_twice(node, x, first, rest) if rest else None


def reduced_in_parts(node: Node, parts: int, each: Size, identity: Number) -> Node:
    """With the first axis that it reduces cut into `parts` of `each` elements, and filled up with `identity`."""
    (x,) = node.inputs
    first, *rest = long_axes(node)
    if parts * each != x.shape[first]:
        canvas = emit("broadcast", scalar(identity, x.dtype), shape=replaced(x.shape, first, parts * each))
        x = emit("place", canvas, x, starts=(0,) * len(x.shape), steps=(1,) * len(x.shape))
    x = emit("reshape", x, shape=replaced(x.shape, first, parts, each))
    return reduced_twice(node, x, first, [first + 1, *(axis + 1 for axis in rest)])


def reduced_twice(node: Node, x: Node, outer: int, inner: Sequence[int]) -> Node:
    """The reduction's result from `x`, whose `inner` axes are reduced before the `outer` one."""
    return emit("reshape", emit(node.op, emit(node.op, x, axes=tuple(inner)), axes=(outer,)), shape=node.shape)


def long_axes(reduction: Node) -> list[int]:
    """Those that it reduces, but for any of size 1."""
    return [axis for axis in reduction.attrs["axes"] if reduction.inputs[0].shape[axis] != 1]
