"""Named composites: one node in a traced graph, whose body gives its type, meaning and fallback."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from hybrid.ir.base.dtypes import Array, DType, bool_, float32, float64, int32, int64, uint32, uint64
from hybrid.ir.base.errors import DTypeError, UnsupportedError
from hybrid.ir.base.sizes import Size, product
from hybrid.ir.base.types import TensorType, condition_sink, replaced, type_of
from hybrid.ir.graph.builder import Builder, emit, scalar
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.ops.forests import MAX_DEPTH
from hybrid.ir.ops.primitives import OPERATIONS, Operation

BODIES: dict[str, Callable[..., Node]] = {}


def formula(body: Callable[..., Node]) -> Callable[..., Node]:
    """A part of composites that tensors need too. `dispatch.apply_body` spells it out, so no graph holds its name."""
    BODIES[body.__name__] = body
    return body


def composite(**attributes: str) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Makes an operation of a body, with the kinds of its attributes."""

    def register(body: Callable[..., Node]) -> Callable[..., Node]:
        name = body.__name__
        OPERATIONS[name] = Operation("composite", partial(_infer, name), partial(_run, name), attributes)
        return formula(body)

    return register


def body_of(op: str, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> Graph:
    """The composite's meaning for these operand types. Half-precision operands are computed in float32."""
    return _body(op, tuple(types), tuple(sorted(attrs.items())))


@lru_cache(maxsize=1024)
def _body(op: str, types: tuple[TensorType, ...], attrs: tuple[tuple[str, Any], ...]) -> Graph:
    with Builder().active() as builder:
        operands = [builder.parameter(f"x{number}", each) for number, each in enumerate(types)]
        result = BODIES[op](
            *(emit("cast", x, dtype=float32) if x.dtype.is_half else x for x in operands), **dict(attrs)
        )
        if types[0].dtype.is_half and result.dtype is float32:
            result = emit("cast", result, dtype=types[0].dtype)
        return builder.finish([result])


def _infer(op: str, *types: TensorType, **attrs: Any) -> TensorType:
    body = body_of(op, types, attrs)
    for condition, message in body.conditions.items():
        condition_sink.get()(condition, message)
    return body.results[0].type


def _run(op: str, *operands: Array, **attrs: Any) -> Array:
    return interpret(body_of(op, [type_of(x) for x in operands], attrs), operands, {})[0]


def _mean(x: Node, axes: tuple[int, ...]) -> Node:
    return emit("div", emit("sum", x, axes=axes), product(x.shape[axis] for axis in axes))


def _over_root(x: Node, mean_square: Node, eps: float, more_eps: Node | None) -> Node:
    """`more_eps` is a part of epsilon that each run may set anew."""
    total = eps if more_eps is None else emit("add", more_eps, eps)
    return emit("mul", x, emit("div", 1, emit("sqrt", emit("add", mean_square, total))))


def _along(x: Node, axis: int) -> Node:
    """Each element's position along one axis of `x`, shaped to broadcast."""
    return emit("reshape", emit("iota", length=x.shape[axis]), shape=replaced((1,) * len(x.shape), axis, x.shape[axis]))


@composite()
def relu(x: Node) -> Node:
    return emit("maximum", x, 0)


@composite()
def sigmoid(x: Node) -> Node:
    return emit("div", 1, emit("add", emit("exp", emit("neg", x)), 1))


@composite(approximate="none|tanh")
def gelu(x: Node, approximate: str) -> Node:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        scale = 2 * math.sqrt(2 / math.pi)
        return emit(
            "mul", x, sigmoid(emit("mul", x, emit("add", emit("mul", emit("mul", x, x), 0.044715 * scale), scale)))
        )
    return emit("mul", x, emit("add", emit("mul", emit("erf", emit("mul", x, math.sqrt(0.5))), 0.5), 0.5))


@composite(axis="count")
def softmax(x: Node, axis: int) -> Node:
    weights = emit("exp", emit("sub", x, emit("max", x, axes=(axis,))))
    return emit("mul", weights, emit("div", 1, emit("sum", weights, axes=(axis,))))


@composite(axis="count")
def log_softmax(x: Node, axis: int) -> Node:
    shifted = emit("sub", x, emit("max", x, axes=(axis,)))
    return emit("sub", shifted, emit("log", emit("sum", emit("exp", shifted), axes=(axis,))))


@composite(axes="count[]", eps="number")
def standardize(x: Node, more_eps: Node | None = None, *, axes: tuple[int, ...], eps: float) -> Node:
    """The core of layer, group and batch norm. Centring first keeps the variance exact around a large mean."""
    centred = emit("sub", x, _mean(x, axes))
    return _over_root(centred, _mean(emit("mul", centred, centred), axes), eps, more_eps)


@composite(axes="count[]", eps="number")
def rms_normalize(x: Node, more_eps: Node | None = None, *, axes: tuple[int, ...], eps: float) -> Node:
    return _over_root(x, _mean(emit("mul", x, x), axes), eps, more_eps)


@composite()
def coarse_matmul(x: Node, weights: Node) -> Node:
    """A matrix product for which a back end may round `x` to 8 bits, with a scale for every 16 or more elements."""
    return emit("matmul", x, weights, coarse=True)


def _not_later(scores: Node) -> Node:
    """Where the key does not come after the query."""
    last = len(scores.shape) - 1
    return emit("le", _along(scores, last), _along(scores, last - 1))


@formula
def masked_scores(scores: Node, mask: Node | None = None, *, causal: bool) -> Node:
    """A boolean mask keeps where it is true; any other is added."""
    hidden = scalar(-math.inf, scores.dtype)
    if causal:
        scores = emit("where", _not_later(scores), scores, hidden)
    if mask is None:
        return scores
    return emit("where", mask, scores, hidden) if mask.dtype is bool_ else emit("add", scores, mask)


def _attended(scores: Node, mask: Node | None, causal: bool, mix: Callable[[Node], Node]) -> Node:
    """`mix` of the softmax of the masked scores, or zeros for a query with no key left."""
    masked = masked_scores(scores, mask, causal=causal)
    last, zero = len(masked.shape) - 1, scalar(0, scores.dtype)
    if mask is None:
        return mix(emit("softmax", masked, axis=last))
    alive = mask if mask.dtype is bool_ else emit("not", emit("eq", mask, -math.inf))
    if causal:
        alive = emit("and", alive, _not_later(scores))
    alive = emit("max", alive, axes=(len(alive.shape) - 1,) if alive.shape else ())
    finite = emit("where", alive, masked, zero)  # keeps NaN out of a dead row's gradient
    return emit("where", alive, mix(emit("softmax", finite, axis=last)), zero)


@formula
def attention_weights(scores: Node, mask: Node | None = None, *, causal: bool) -> Node:
    return _attended(scores, mask, causal, lambda weights: weights)


@composite(scale="number", causal="flag")
def attention(query: Node, key: Node, value: Node, mask: Node | None = None, *, scale: float, causal: bool) -> Node:
    rank = len(key.shape)
    products = emit("matmul", query, emit("permute", key, order=(*range(rank - 2), rank - 1, rank - 2)))
    return _attended(emit("mul", products, scale), mask, causal, lambda weights: emit("matmul", weights, value))


@composite(axis="count", smallest="flag")
def argmax(x: Node, axis: int, smallest: bool) -> Node:
    """The first position of the largest, or smallest, value. NaN wins, as it does in `max`."""
    best = emit("or", emit("eq", x, emit("min" if smallest else "max", x, axes=(axis,))), emit("not", emit("eq", x, x)))
    return emit("min", emit("where", best, _along(x, axis), x.shape[axis]), axes=(axis,))


@composite(axes="count[]")
def pooled_max(x: Node, axes: tuple[int, ...]) -> Node:
    """`max`, but of equal values the first takes the whole gradient."""
    return emit("max", x, axes=axes)


@composite(axis="count", extent="size", stride="count", dilation="count")
def overlap_add(windows: Node, axis: int, extent: Size, stride: int, dilation: int) -> Node:
    """The transpose of `window`: adds each window back onto an axis of `extent`."""
    rank, length = len(windows.shape), windows.shape[axis + 1]
    assert isinstance(length, int)
    one_tap = replaced(windows.shape, axis + 1)
    zeros = emit("broadcast", scalar(0, windows.dtype), shape=replaced(one_tap, axis, extent))
    if (stride, dilation) == (length, 1):  # the windows lie end to end
        joined = emit("reshape", windows, shape=replaced(one_tap, axis, windows.shape[axis] * length))
        if joined.shape == zeros.shape:
            return joined
        return emit("place", zeros, joined, starts=(0,) * (rank - 1), steps=(1,) * (rank - 1))
    total = None
    for tap in range(length):
        starts, shape = replaced((0,) * rank, axis + 1, tap), replaced(windows.shape, axis + 1, 1)
        part = emit("reshape", emit("slice", windows, starts=starts, steps=(1,) * rank, shape=shape), shape=one_tap)
        starts, steps = replaced((0,) * (rank - 1), axis, tap * dilation), replaced((1,) * (rank - 1), axis, stride)
        spread = emit("place", zeros, part, starts=starts, steps=steps)
        total = spread if total is None else emit("add", total, spread)
    return total or zeros


def _scrambled(x: Node) -> Node:
    """MurmurHash3's finaliser: a permutation of 32-bit words in which each bit sways all the others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = emit("mul", emit("xor", x, emit("shr", x, shift)), factor)
    return emit("xor", x, emit("shr", x, 16))


def _random_words(key: Node, count: Size) -> tuple[Node, Node]:
    """Two words for each element: its position, twice mixed with a word of the draw's key and scrambled.

    That is short enough to fuse into whatever uses it, as the rounds of a block cipher are not.
    """
    position = emit("cast", emit("iota", length=count), dtype=uint32)
    k = [emit("slice", key, starts=(word,), steps=(1,), shape=(1,)) for word in range(4)]
    a, b = (_scrambled(emit("add", _scrambled(emit("xor", position, k[n])), k[n + 1])) for n in (0, 2))
    return a, b


def _fraction(bits: Node, digits: int, dtype: DType) -> Node:
    """The leading binary digits of an unsigned integer, as a number from 0 to below 1."""
    return emit("mul", emit("cast", emit("shr", bits, 8 * bits.dtype.itemsize - digits), dtype=dtype), 2.0**-digits)


@composite(count="size", dtype="dtype")
def random_bits(key: Node, count: Size, dtype: DType) -> Node:
    a, b = _random_words(key, count)
    if dtype is uint32:
        return a
    return emit("or", emit("shl", emit("cast", a, dtype=uint64), 32), emit("cast", b, dtype=uint64))


@composite(count="size", dtype="dtype")
def random_uniform(key: Node, count: Size, dtype: DType) -> Node:
    if dtype is float64:
        return _fraction(random_bits(key, count, uint64), 53, float64)
    digits = {"float32": 24, "float16": 11, "bfloat16": 8}[dtype.name]  # more would round up to 1
    return emit("cast", _fraction(random_bits(key, count, uint32), digits, float32), dtype=dtype)


@composite(count="size", dtype="dtype")
def random_normal(key: Node, count: Size, dtype: DType) -> Node:
    """The Box-Muller transform."""
    digits, wide = (32, float64) if dtype is float64 else (24, float32)
    u, v = (_fraction(word, digits, wide) for word in _random_words(key, count))
    radius = emit("sqrt", emit("mul", emit("log", emit("sub", 1, u)), -2))
    return emit("cast", emit("mul", radius, emit("cos", emit("mul", v, 2 * math.pi))), dtype=dtype)


@composite(depth="count", fold="sum|min|max")
def forest(keys: Node, nodes: Node, roots: Node, values: Node, *, depth: int, fold: str) -> Node:
    """Decision trees, as `ir/ops/forests.py` describes them: [rows, groups, outputs].

    Each row of `keys` walks `depth` steps from each of the `roots`, [groups, trees]. The `values` of the leaves that
    it reaches, [leaves, outputs], are folded within each group.
    """
    (rows, columns), (count, fields), (groups, _), (_, outputs) = (x.shape for x in (keys, nodes, roots, values))
    if fields != 4 or keys.dtype not in (int32, int64) or {nodes.dtype, roots.dtype} != {keys.dtype}:
        raise DTypeError(f"expected keys, nodes of four fields and roots of one integer type, got {nodes.type}")
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"a tree of depth {depth} is past the limit of {MAX_DEPTH}")

    def take(x: Node, index: Node) -> Node:
        return emit("take", x, emit("cast", index, dtype=int64), axis=0)

    column, cut, low, high = (
        emit("reshape", emit("slice", nodes, starts=(0, field), steps=(1, 1), shape=(count, 1)), shape=(count,))
        for field in range(4)
    )
    at, flat = emit("broadcast", roots, shape=(rows, *roots.shape)), emit("reshape", keys, shape=(rows * columns,))
    row_starts = emit("mul", _along(at, 0), columns)
    for _ in range(depth):
        node = emit("maximum", at, 0)
        within = emit("bounded", emit("cast", take(column, node), dtype=int64), limit=columns)
        key = emit("take", flat, emit("add", row_starts, within), axis=0)
        child = emit("where", emit("le", key, take(cut, node)), take(low, node), take(high, node))
        at = emit("where", emit("lt", at, 0), at, child)
    return emit("reshape", emit(fold, take(values, emit("not", at)), axes=(2,)), shape=(rows, groups, outputs))
