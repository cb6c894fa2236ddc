"""From the integers of one quantised layer straight to the codes of the next.

Between them a model scales, adds a bias or a residual, clamps, divides by the next scale, rounds and saturates. All
those scales become one factor for each integer, and the clamps become the limits of the codes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hybrid.codegen.cpu.passes.codes import coded, multiply_codes, signed
from hybrid.ir.base.dtypes import Array, float32, int8, int32, uint8
from hybrid.ir.graph.builder import constant, emit, rewrite, scalar
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.passes.lowering import CLEAN_UP
from hybrid.ir.passes.patterns import ANY, CONSTANT, LITERAL, X, literal, op, rule

# A float this large has no fraction, so adding it rounds, and leaves the integer in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)
_MAX_STEPS = 2**23  # further below 0, that sum may change its sign

_NARROW_LAYER = op("matmul", "conv").such_that(lambda node: node.inputs[0].dtype is uint8 and "dtype" in node.attrs)
_LAYER = (_NARROW_LAYER.named("layer") | op.cast(_NARROW_LAYER.named("layer"))).such_that(lambda x: x.dtype is int32)
_OFFSET, _BIAS = CONSTANT.named("offset"), CONSTANT.named("bias")
_SUMS = op.cast(_LAYER | _LAYER + _OFFSET).such_that(lambda node: node.dtype is float32).named("sums")
_SCALED = _SUMS * CONSTANT.named("factor")
_ROUNDED = op.round(X)
_LEVEL = (_ROUNDED | _ROUNDED + LITERAL.named("zero")).named("level")
_LOW = LITERAL.named("low")
_SATURATED = op.cast(op.minimum(op.where(op.lt(_LOW, _LEVEL), ANY.named("level"), _LOW), LITERAL.named("high")))


class _Term(NamedTuple):
    """`factor * integers`, where no integer's magnitude is above `peak`."""

    integers: Node  # as float32
    factor: Array
    peak: float


def keep_codes(graph: Graph) -> Graph:
    """The pass for all that is quantised in a graph."""
    if not any(node.dtype in (uint8, int8) for node in graph.all_nodes() if node.kind != "control"):
        return graph
    return rewrite(graph, [*CLEAN_UP, multiply_codes, merge_offsets, add_bias_in_integers, requantise])


@rule((ANY.such_that(lambda node: node.dtype is int32).named("sums") + _OFFSET) + _BIAS)
def merge_offsets(node: Node, sums: Node, offset: Node, bias: Node) -> Node:
    return emit("add", sums, emit("add", offset, bias))


@rule(_SCALED + _BIAS)
def add_bias_in_integers(
    node: Node, sums: Node, layer: Node, factor: Node, bias: Node, offset: Node | None = None
) -> Node | None:
    """A quantiser gives the bias the scale of the sums."""
    if not bias.weight.peak() < _ROUNDER:  # adding that one rounds, which must follow the scaling
        return None
    if node.shape != sums.shape or bias.weight.size > layer.inputs[1].weight.shape[-1]:
        return None
    with np.errstate(all="ignore"):
        steps = bias.weight.read().astype(np.float64) / factor.weight.read()
        whole = np.rint(steps)
        exact = (np.abs(steps - whole) <= np.abs(steps) * 2.0**-22).all()
    if not exact or _peak(layer, offset) + np.abs(whole).max() >= 2**31:
        return None
    return emit(
        "mul", emit("cast", emit("add", sums.inputs[0], constant(whole.astype(np.int32))), dtype=float32), factor
    )


def _peak(layer: Node, offset: Node | None) -> float:
    weights = layer.inputs[1].weight
    return 255 * 255 * math.prod(weights.shape[:-1]) + (offset.weight.peak() if offset else 0)


@rule(_SATURATED.such_that(lambda node: node.dtype in (uint8, int8)))
def requantise(node: Node, x: Node, level: Node, low: Node, high: Node, zero: Node | None = None) -> Node | None:
    numbers = [each.weight.item() if each else 0 for each in (low, high, zero)]
    least, most = node.dtype.limits
    if x.dtype is not float32 or x.shape != node.shape or numbers[:2] != [least, most]:
        return None
    if not (least <= numbers[2] <= most and numbers[2] % 1 == 0):
        return None
    middle, scale, steps = int(numbers[2] - least), 1.0, x
    if x.op == "div" and (divisor := literal(x.inputs[1])) is not None and 0 < divisor < math.inf:
        x, scale = x.inputs[0], divisor
    codes = _selected(x, scale, middle) or _computed(x, np.float32(scale), middle)
    if not codes or codes.shape != node.shape:
        codes = _rounded(emit("where", emit("lt", -256, steps), steps, -256), middle, 0, 255)
    return codes if node.dtype is uint8 else signed(codes)


def _selected(x: Node, scale: float, zero: int) -> Node | None:
    """The codes of what only picks among values that have this scale and zero point already, as max pooling does."""
    if x.kind in ("view", "assemble") or x.op in ("max", "min"):
        parts = [part for each in x.inputs if (part := _selected(each, scale, zero))]
        return emit(x.op, *parts, **x.attrs) if len(parts) == len(x.inputs) else None
    if (value := literal(x)) in (0, -math.inf):
        return emit("reshape", scalar(zero if value == 0 else 0, uint8), shape=x.shape)
    source = coded(x)
    ordinary = 1e-30 < scale < 1e30  # so that multiplying and dividing by it gives the code back
    return source.codes if source and ordinary and (source.scale, literal(source.zero)) == (scale, zero) else None


@np.errstate(all="ignore")
def _computed(x: Node, scale: np.float32, zero: int) -> Node | None:
    low, high = 0, 255
    while x.op in ("maximum", "minimum") and (limit := literal(x.inputs[1])) is not None and not math.isnan(limit):
        code = int(np.clip(np.rint(np.float32(limit) / scale) + zero, low, high))
        (low, high), x = (code, high) if x.op == "maximum" else (low, code), x.inputs[0]
    if not (found := _terms(x, scale)):
        return None
    terms, shift = found
    peak = sum(float(np.abs(term.factor).max()) * term.peak for term in terms) + float(np.abs(shift).max())
    if not peak < 1e30:
        return None
    steps = constant(shift) if shift.any() else None
    for term in reversed(terms):
        product = emit("mul", term.integers, constant(term.factor))
        steps = emit("add", product, steps) if steps else product
    assert steps is not None
    if peak > _MAX_STEPS:
        steps = emit("maximum", steps, -256)
    return _rounded(steps, zero, low, high)


def _rounded(steps: Node, zero: int, low: int, high: int) -> Node:
    bits = emit("bitcast", emit("add", steps, float(_ROUNDER)), dtype=int32)
    codes = emit("add", bits, zero - int(_ROUNDER.view(np.int32)))
    return emit("cast", emit("minimum", emit("maximum", codes, low), high), dtype=uint8)


def _terms(x: Node, scale: np.float32) -> tuple[list[_Term], Array] | None:
    """`x / scale` as terms and a shift, if it is a layer's sums or the sum of two coded values."""
    if (found := (_SCALED | _SCALED + _BIAS).match(x)) and found["layer"].shape == x.shape:
        layer, offset = found["layer"], found.get("offset")
        term = _Term(found["sums"], found["factor"].weight.read() / scale, _peak(layer, offset))
        if layer.dtype is float32 and term.peak < 2**24:  # its sums need not leave floats
            integers = emit("add", layer, emit("cast", offset, dtype=float32)) if offset else layer
            term = term._replace(integers=integers)
        return [term], found["bias"].weight.read() / scale if "bias" in found else np.zeros((), np.float32)
    parts = [part for each in x.inputs if (part := coded(each))] if x.op == "add" else []
    zeros = [zero for part in parts if (zero := literal(part.zero)) is not None and 0 <= zero <= 255]
    if len(zeros) != 2:
        return None
    terms = [_Term(emit("cast", each.codes, dtype=float32), np.asarray(each.scale / scale), 255) for each in parts]
    return terms, -np.asarray(terms[0].factor * zeros[0] + terms[1].factor * zeros[1])
