"""Layers of models that were quantised beforehand multiply their bytes as they are.

An activation is `scale * (code - zero)`. The layer sums `code * weight` in integers, with padding that reads the zero
point, and the zero point's share is a constant for each column. Codes are unsigned: signed ones are moved up by 128.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from hybrid.codegen.cpu.passes.quantising import as_int8, has_small_quads, scaled_integers
from hybrid.codegen.cpu.schedules.integer_winograd import SUM_LIMIT
from hybrid.ir.base.dtypes import Array, float32, int8, int32, uint8
from hybrid.ir.base.types import TensorType, replaced
from hybrid.ir.graph.builder import constant, emit, scalar
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.weights import Derived, Stored, Weight, derived
from hybrid.ir.kernel.anchors import is_depthwise
from hybrid.ir.passes.patterns import ANY, CONSTANT, LITERAL, X, literal, op, rule

_MAX_TERMS = 2**31 // (255 * 255)  # of a sum that cannot overflow
_MAX_DEPTHWISE_TAPS = 2**24 // (255 * 255)  # of a sum that float32 holds exactly
_MIN_GROUP_DEPTH = 16  # narrower groups are faster in floats

_WIDENED = op.cast(ANY.such_that(lambda node: node.dtype in (uint8, int8)).named("codes"))
_CENTRED = (_WIDENED | _WIDENED - ANY.such_that(lambda node: node.type.numel == 1).named("zero")).such_that(
    lambda node: node.dtype is int32
)
_DEQUANTISED = (op.cast(_CENTRED) | op.cast(_CENTRED) * LITERAL.named("scale")).such_that(
    lambda node: node.dtype is float32
)
_SIGNED = op.bitcast(op.xor(X, 128))


class Coded(NamedTuple):
    """`scale * (codes - zero)`."""

    codes: Node  # uint8
    zero: Node  # one int32
    scale: float


def coded(x: Node) -> Coded | None:
    if x.kind == "view":
        inner = coded(x.inputs[0])
        return inner and inner._replace(codes=emit(x.op, inner.codes, **x.attrs))
    found = (_CENTRED | _DEQUANTISED).match(x)
    if not found or found["codes"].shape != x.shape:
        return None
    codes, scale = found["codes"], found["scale"].weight.item() if "scale" in found else 1.0
    zero = emit("reshape", found["zero"], shape=()) if "zero" in found else scalar(0, int32)
    if not 0 < scale < math.inf:
        return None
    return Coded(codes, zero, scale) if codes.dtype is uint8 else Coded(_unsigned(codes), emit("add", zero, 128), scale)


def signed(codes: Node) -> Node:
    return emit("bitcast", emit("xor", codes, 128), dtype=int8)


def _unsigned(codes: Node) -> Node:
    """The inverse of `signed`. It goes past what only selects codes, to cancel out where they were made."""
    if (found := _SIGNED.match(codes)) and found["x"].dtype is uint8:
        return found["x"]
    if codes.kind in ("view", "assemble") or codes.op in ("max", "min"):
        return emit(codes.op, *map(_unsigned, codes.inputs), **codes.attrs)
    return emit("xor", emit("bitcast", codes, dtype=uint8), 128)


@rule(op("matmul", "conv")(X, CONSTANT.named("weights")).such_that(lambda layer: "dtype" not in layer.attrs))
def multiply_codes(node: Node, x: Node, weights: Node) -> Node | None:
    if (node.op == "matmul" and len(weights.shape) != 2) or not (source := coded(x)):
        return None
    found = (weights.weight, np.ones(1, np.float32)) if node.dtype is int32 else scaled_integers(weights.weight)
    if not found or math.prod(weights.weight.shape[:-1]) > _MAX_TERMS or not (sums := sums_of(node, source, found[0])):
        return None
    if node.dtype is int32:
        return sums
    return emit("mul", emit("cast", sums, dtype=float32), constant(np.float32(source.scale) * found[1]))


def sums_of(layer: Node, x: Coded, integers: Weight) -> Node | None:
    """The layer's int32 result for `x.codes - x.zero` and these weights, if bytes can compute it."""
    *kernel, depth, columns = integers.shape
    groups, depthwise, narrow = layer.attrs.get("groups", 1), is_depthwise(layer), as_int8(integers)
    if depthwise and (columns != groups or math.prod(kernel) > _MAX_DEPTHWISE_TAPS):
        return None
    if groups > 1 and not depthwise and (depth % 4 or not narrow or depth < _MIN_GROUP_DEPTH * (layer.dtype != int32)):
        return None
    elements = (narrow or integers).read()
    others = tuple(range(elements.ndim - 1))
    if not narrow and (
        np.ptp(elements.astype(np.int64), others).max() > 255 or max(-elements.min(), elements.max()) > 255
    ):
        return None
    if not (padded := _padded(layer, x)):
        return None
    codes, attrs = padded
    if depthwise:
        sums = emit(
            "cast", emit("conv", codes, constant(elements.astype(np.float32)), **attrs, dtype=float32), dtype=int32
        )
    elif narrow:
        sums = product_of_bytes(layer.op, codes, narrow, elements, attrs)
    else:  # each column is moved into the range of int8, and the sum of the codes makes up for that
        shifts, ones = elements.min(others).astype(np.int32) + 128, np.ones((*kernel, depth, 1), np.int8)
        wide = integers if integers.type.dtype is int32 else derived("cast", integers, dtype=int32)
        moved = derived("sub", wide, shifts)
        shrunk = Derived("shrink", [moved], {"dtype": int8}, TensorType(int8, moved.shape))
        sums, totals = (product_of_bytes(layer.op, codes, each, each.read(), attrs) for each in (shrunk, Stored(ones)))
        sums = emit("add", sums, emit("mul", totals, constant(shifts)))
    return emit("add", sums, emit("mul", x.zero, constant(-elements.sum(others, np.int32))))


def _padded(layer: Node, x: Coded) -> tuple[Node, dict[str, Any]] | None:
    """The codes and attributes with which padding reads the zero point. One that comes at run time is written out."""
    zero, codes, attrs = literal(x.zero), x.codes, dict(layer.attrs)
    if layer.op == "matmul":
        return codes, attrs
    if zero is not None:
        return (codes, {**attrs, "fill": zero}) if 0 <= zero <= 255 else None
    if not _fits_a_byte(x.zero):
        return None
    pads = ((0, 0), *attrs["pads"], (0, 0))
    shape = tuple(size + sum(pad) for size, pad in zip(codes.shape, pads, strict=True))
    canvas = emit("broadcast", emit("cast", x.zero, dtype=uint8), shape=shape)
    codes = emit("place", canvas, codes, starts=tuple(before for before, _ in pads), steps=(1,) * len(pads))
    return codes, {**attrs, "pads": ((0, 0),) * len(attrs["pads"])}


def _fits_a_byte(zero: Node) -> bool:
    moved = zero.op == "add" and literal(zero.inputs[1]) == 128
    source = zero.inputs[0] if moved else zero
    while source.kind == "view":
        source = source.inputs[0]
    return source.op == "cast" and source.inputs[0].dtype is (int8 if moved else uint8)


def product_of_bytes(name: str, codes: Node, weights: Weight, elements: Array, attrs: dict[str, Any]) -> Node:
    if missing := -weights.shape[-2] % 4:  # the depth must fill whole words
        rank = len(codes.shape)
        canvas = emit("broadcast", scalar(0, uint8), shape=replaced(codes.shape, rank - 1, codes.shape[-1] + missing))
        codes = emit("place", canvas, codes, starts=(0,) * rank, steps=(1,) * rank)
        weights = Stored(np.pad(elements, [*[(0, 0)] * (elements.ndim - 2), (0, missing), (0, 0)]))
    if name == "matmul" and len(weights.shape) == 2:
        attrs = {**attrs, "small_quads": not missing and has_small_quads(elements)}
    if weights.shape[-4:-2] == (3, 3):
        others = tuple(range(elements.ndim - 1))
        total, positive = (each.sum(others, np.int32) for each in (elements, np.maximum(elements, 0)))
        attrs = {**attrs, "small_sums": 255 * int(np.maximum(positive, positive - total).max()) < SUM_LIMIT}
    return emit(name, codes, constant(weights), **attrs, dtype=int32)
