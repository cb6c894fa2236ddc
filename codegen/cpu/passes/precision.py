"""Products of constant weights in narrow types, for the CPU. These rules run after all others.

They give `matmul` and `conv` a `dtype` attribute: the wider type that narrow operands are summed in.
"""

from __future__ import annotations

import numpy as np

from hybrid.ir.base.dtypes import DType, bfloat16, float32, int8, int32, uint8
from hybrid.ir.graph.builder import Rule, constant, emit, uses
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.anchors import is_depthwise

_MIN_INT8_DEPTH = 32  # below it, quantising costs more than it saves
_MAX_INT8_DEPTH = 2**31 // (255 * 127)  # above it, a sum may overflow


def _has_weights(node: Node, dtype: DType, group: int) -> bool:
    """Whether the right operand is one constant matrix or kernel, whose depth fills whole 32-bit words."""
    if node.op not in ("matmul", "conv") or node.inputs[0].dtype is not dtype:
        return False
    weights = node.inputs[1]
    plain = weights.op == "constant" and (node.op == "conv" or len(weights.shape) == 2)
    return plain and (weights.shape[-2] % group == 0 or is_depthwise(node))


def _cast_under_views(x: Node, dtype: DType) -> Node:
    """The cast goes to where the value is made, so that it joins that kernel and the views stay views."""
    if x.kind == "view":
        return emit(x.op, _cast_under_views(x.inputs[0], dtype), **x.attrs)
    return x.inputs[0] if x.op == "cast" and x.inputs[0].dtype is dtype else emit("cast", x, dtype=dtype, flush=True)


def multiply_in_bfloat16(node: Node) -> Node | None:
    if node.op == "attend" and node.dtype is float32 and "narrow" not in node.attrs:
        return emit("attend", *node.inputs, **node.attrs, narrow=True)
    if not _has_weights(node, float32, 2):
        return None
    x, weights = node.inputs
    if not is_depthwise(node):  # which has few weights, and no dot product to use
        weights = constant(weights.attrs["value"].astype(bfloat16.numpy))
    return emit(node.op, _cast_under_views(x, bfloat16), weights, **node.attrs, dtype=float32)


def skip_in_bfloat16(node: Node) -> Node | None:
    """A residual around convolutions reads the copy that they read, so its float32 form is never stored."""
    if node.op != "add" or node.dtype is not float32 or node.inputs[0].shape != node.inputs[1].shape:
        return None
    for branch, skip in (node.inputs, node.inputs[::-1]):
        layer = branch.inputs[0] if branch.op == "add" else branch
        if layer.op == "conv" and "dtype" in layer.attrs and skip.kind == "pointwise" and uses(skip) > 1:
            return emit("add", branch, emit("cast", _cast_under_views(skip, bfloat16), dtype=float32))
    return None


def multiply_in_int8(node: Node) -> Node | None:
    """Weights get a scale for each column. Each row of activations is spread over 0 to 255 as it comes."""
    if node.op != "matmul" or not _has_weights(node, float32, 4):
        return None
    x, weights = node.inputs[0], node.inputs[1].attrs["value"]
    peaks = np.maximum(weights.max(0), -weights.min(0))
    if not _MIN_INT8_DEPTH <= len(weights) <= _MAX_INT8_DEPTH or not np.isfinite(peaks).all():
        return None
    scales = np.maximum(peaks / 127, np.finfo(np.float32).tiny)
    codes = weights / scales
    codes = np.rint(codes, out=codes).astype(np.int8)
    axes = (len(x.shape) - 1,)
    low = emit("min", x, axes=axes)
    step = emit("maximum", emit("div", emit("sub", emit("max", x, axes=axes), low), 255), 1e-30)
    levels = emit("add", emit("mul", emit("sub", x, low), emit("div", 1, step)), 0.5)
    sums = emit("matmul", emit("cast", levels, dtype=uint8), constant(codes), dtype=int32)
    # x = low + step * level, so the product is low times each column's total, and step times the sums.
    totals = constant(codes.sum(0, dtype=np.int32).astype(np.float32))
    unscaled = emit("add", emit("mul", emit("cast", sums, dtype=float32), step), emit("mul", low, totals))
    return emit("mul", unscaled, constant(scales))


def multiply_bytes_exactly(node: Node) -> Node | None:
    """A model that was quantised beforehand has `(int32(bytes) - zero) @ weights`, which bytes can compute."""
    if node.op != "matmul" or not _has_weights(node, int32, 4):
        return None
    x, weights = node.inputs[0], node.inputs[1].attrs["value"]
    x, zero = x.inputs if x.op == "sub" and x.inputs[1].shape[-1:] in ((), (1,)) else (x, constant(np.int32(0)))
    if x.op != "cast" or x.inputs[0].dtype not in (uint8, int8) or x.shape != node.inputs[0].shape:
        return None
    if weights.min() < -128 or weights.max() > 127:
        return None
    codes = x.inputs[0]
    if codes.dtype is int8:
        codes, zero = emit("xor", emit("bitcast", codes, dtype=uint8), 128), emit("add", zero, 128)
    sums = emit("matmul", codes, constant(weights.astype(np.int8)), dtype=int32)
    return emit("sub", sums, emit("mul", zero, constant(weights.sum(0, dtype=np.int32))))


PRECISIONS: dict[str, list[Rule]] = {
    "float32": [multiply_bytes_exactly],
    "bfloat16": [multiply_bytes_exactly, multiply_in_bfloat16, skip_in_bfloat16],
    "int8": [multiply_bytes_exactly, multiply_in_int8],
}
