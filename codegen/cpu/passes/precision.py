"""Products of constant weights in narrow types, for the CPU. These rules run after all others.

They give `matmul` and `conv` a `dtype` attribute: the wider type that narrow operands are summed in.
"""

from __future__ import annotations

import math

import numpy as np

from hybrid.codegen.cpu.passes.codes import product_of_bytes
from hybrid.codegen.cpu.passes.quantising import as_int8, int8_columns
from hybrid.ir.base.dtypes import Array, DType, bfloat16, float32, int8, int32, uint8
from hybrid.ir.graph.builder import Rule, constant, emit, scalar, uses
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.weights import Derived, Weight, derived
from hybrid.ir.kernel.anchors import is_depthwise
from hybrid.ir.passes.narrow import normalised
from hybrid.ir.passes.patterns import ANY, CONSTANT, X, first_of, op, rule

_MIN_CHANNELS = 16  # an image's own few channels carry too much to be rounded
_MIN_USES = 64  # of each activation, below which quantising it costs more than it saves

_WEIGHTS = CONSTANT.named("weights")
_BYTES = ANY.such_that(lambda node: node.dtype in (uint8, int8)).named("codes")
_PER_ROW = ANY.such_that(lambda node: node.shape[-1:] in ((), (1,)))
_NARROW_CONV = op.conv.such_that(lambda node: "dtype" in node.attrs)
_SHARED_POINTWISE = ANY.such_that(lambda node: node.kind == "pointwise" and uses(node) > 1)


def _fills_words(layer: Node, dtype: DType, group: int) -> bool:
    """Whether the weights are one matrix or kernel, whose depth fills whole 32-bit words."""
    x, weights = layer.inputs
    plain = x.dtype is dtype and (layer.op == "conv" or len(weights.shape) == 2)
    return plain and (weights.shape[-2] % group == 0 or is_depthwise(layer))


def _cast_under_views(x: Node, dtype: DType) -> Node:
    """The cast goes to where the value is made, so that it joins that kernel and the views stay views."""
    if x.kind == "view":
        return emit(x.op, _cast_under_views(x.inputs[0], dtype), **x.attrs)
    return x.inputs[0] if x.op == "cast" and x.inputs[0].dtype is dtype else emit("cast", x, dtype=dtype, flush=True)


def _as_bfloat16(weight: Weight) -> Weight:
    match normalised(weight):
        case Derived(op="cast", operands=[narrow]) if narrow.type.dtype is bfloat16:
            return narrow
    return derived("cast", weight, dtype=bfloat16)


@rule(op.attend.such_that(lambda node: node.dtype is float32 and "narrow" not in node.attrs))
def _attend_in_bfloat16(node: Node) -> Node:
    return emit("attend", *node.inputs, **node.attrs, narrow=True)


@rule(op("matmul", "conv")(X, _WEIGHTS).such_that(lambda layer: _fills_words(layer, float32, 2)))
def _layer_in_bfloat16(node: Node, x: Node, weights: Node) -> Node:
    if not is_depthwise(node):  # which has few weights, and no dot product to use
        weights = constant(_as_bfloat16(weights.weight))
    return emit(node.op, _cast_under_views(x, bfloat16), weights, **node.attrs, dtype=float32)


multiply_in_bfloat16 = first_of(_attend_in_bfloat16, _layer_in_bfloat16)


@rule((_NARROW_CONV | _NARROW_CONV + ANY).named("branch") + _SHARED_POINTWISE.named("skip"))
def skip_in_bfloat16(node: Node, branch: Node, skip: Node) -> Node | None:
    """A residual around convolutions reads the copy that they read, so its float32 form is never stored."""
    if node.dtype is not float32 or branch.shape != skip.shape:
        return None
    return emit("add", branch, emit("cast", _cast_under_views(skip, bfloat16), dtype=float32))


def _summed_bytes(levels: Node, codes: Weight) -> tuple[Node, Array]:
    """The product of unsigned and signed bytes, and the total of each column of the latter."""
    elements = codes.read()
    return product_of_bytes("matmul", levels, codes, elements, {}), elements.sum(0, dtype=np.int32)


def _multiply_in_int8(small_quads: bool, node: Node, x: Node, weights: Node) -> Node | None:
    """Weights get a scale for each column. Each row of activations is spread over 0 to 255 as it comes."""
    if not (found := int8_columns(weights.weight, small_quads)):
        return None
    codes, scales = found
    axes = (len(x.shape) - 1,)
    low = emit("min", x, axes=axes)
    step = emit("maximum", emit("div", emit("sub", emit("max", x, axes=axes), low), 255), 1e-30)
    levels = emit("add", emit("mul", emit("sub", x, low), emit("div", 1, step)), 0.5)
    sums, totals = _summed_bytes(emit("cast", levels, dtype=uint8), codes)
    # x = low + step * level, so the product is low times each column's total, and step times the sums.
    offsets = emit("mul", low, constant(totals.astype(np.float32)))
    unscaled = emit("add", emit("mul", emit("cast", sums, dtype=float32), step), offsets)
    return emit("mul", unscaled, constant(scales))


@rule(op.conv(X, _WEIGHTS).such_that(lambda layer: layer.dtype is float32 and _fills_words(layer, float32, 4)))
def convolve_in_int8(node: Node, x: Node, weights: Node) -> Node | None:
    """Each image gets one scale, since a sum reaches across its pixels. Padding is quantised along with it."""
    *kernel, depth, columns = shape = weights.weight.shape
    taps, pads = math.prod(kernel), ((0, 0), *node.attrs["pads"], (0, 0))
    uses_of_a_code = taps * columns // math.prod(node.attrs["strides"])
    if node.attrs["groups"] != 1 or depth < _MIN_CHANNELS or uses_of_a_code < _MIN_USES:
        return None
    if not (found := int8_columns(derived("reshape", weights.weight, shape=(taps * depth, columns)))):
        return None
    axes = tuple(range(1, len(x.shape)))
    low, high = emit("minimum", emit("min", x, axes=axes), 0), emit("maximum", emit("max", x, axes=axes), 0)
    step = emit("maximum", emit("div", emit("sub", high, low), 255), 1e-30)
    zero = emit("round", emit("div", emit("neg", low), step))
    canvas = emit("broadcast", scalar(0, float32), shape=tuple(n + sum(p) for n, p in zip(x.shape, pads, strict=True)))
    padded = emit("place", canvas, x, starts=tuple(before for before, _ in pads), steps=(1,) * len(pads))
    levels = emit(
        "add", emit("mul", padded if any(map(sum, pads)) else x, emit("div", 1, step)), emit("add", zero, 0.5)
    )
    codes = emit("cast", emit("minimum", levels, 255), dtype=uint8)
    integers, attrs = derived("reshape", found.codes, shape=shape), {**node.attrs, "pads": ((0, 0),) * len(kernel)}
    elements = integers.read()
    sums = product_of_bytes("conv", codes, integers, elements, attrs)
    totals = constant(elements.reshape(-1, columns).sum(0, dtype=np.int32).astype(np.float32))
    centred = emit("sub", emit("cast", sums, dtype=float32), emit("mul", zero, totals))
    return emit("mul", emit("mul", centred, step), constant(found.scales))


@rule(op.matmul((op.cast(_BYTES) | op.cast(_BYTES) - _PER_ROW.named("zero")).named("x"), _WEIGHTS))
def multiply_bytes_exactly(node: Node, x: Node, codes: Node, weights: Node, zero: Node | None = None) -> Node | None:
    """A model that was quantised beforehand has `(int32(bytes) - zero) @ weights`, which bytes can compute."""
    if not _fills_words(node, int32, 4) or codes.shape != x.shape or not (matrix := as_int8(weights.weight)):
        return None
    zero = zero or constant(np.int32(0))
    if codes.dtype is int8:
        codes, zero = emit("xor", emit("bitcast", codes, dtype=uint8), 128), emit("add", zero, 128)
    sums, totals = _summed_bytes(codes, matrix)
    return emit("sub", sums, emit("mul", zero, constant(totals)))


PRECISIONS = ("float32", "bfloat16", "int8")


def rules_for(precision: str, small_quads: bool) -> list[Rule]:
    """`small_quads` is as `quantising.py` describes."""

    @rule(op.matmul(X, _WEIGHTS).such_that(lambda layer: _fills_words(layer, float32, 4)))
    def multiply_in_int8(node: Node, x: Node, weights: Node) -> Node | None:
        return _multiply_in_int8(small_quads, node, x, weights)

    narrowing = {"bfloat16": [multiply_in_bfloat16, skip_in_bfloat16], "int8": [multiply_in_int8, convolve_in_int8]}
    return [multiply_bytes_exactly, *narrowing.get(precision, ())]
