"""Half-precision values pass from one operator to the next in float32, as they do in ONNX Runtime.

Models are made and checked with that runtime, so they count on it: a spelled-out layer norm squares values whose
squares float16 cannot hold. Weights, inputs and outputs keep their types.
"""

from __future__ import annotations

from hybrid.core.dispatch import apply, from_node, value_of
from hybrid.ir.base.dtypes import DType, float32
from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ops.promotion import converted
from hybrid.tensors import Tensor

_READS_BITS = ("bitcast", "copy")
_MOVES = ("where", "take", "place", "concat")


def postpone_rounding(node: Node) -> Node | None:
    """A rule for the builder: an operation takes its operands as they were before they were rounded."""
    if node.op in _READS_BITS or node.kind == "control" or not any(x.dtype.is_half for x in node.inputs):
        return None
    moves = node.kind == "view" or node.op in _MOVES
    if (moves or node.op == "cast") and not any(map(_is_rounded, node.inputs)):
        return None
    if node.op == "cast":
        return cast_node(node.inputs[0].inputs[0], node.dtype)
    return cast_node(emit(node.op, *map(_unrounded, node.inputs), **node.attrs), node.dtype)


def unrounded(x: Tensor) -> Tensor:
    """A half-precision tensor as the float32 to compute with. Any other stays as it is."""
    return from_node(_unrounded(value_of(x))) if x.dtype.is_half else x


def explicitly_converted(x: Tensor, dtype: DType) -> Tensor:
    """The model's own Cast. A copy marks its rounding, which counts unless arithmetic follows at once."""
    return apply("copy", converted(x, dtype)) if dtype.is_half and x.dtype is not dtype else converted(x, dtype)


def rounded(x: Tensor) -> Tensor:
    """The value that a half-precision tensor would have as an output, in float32."""
    return converted(apply("copy", x), float32) if x.dtype.is_half else x


def _is_rounded(x: Node) -> bool:
    return x.op == "cast" and x.dtype.is_half and not x.inputs[0].dtype.is_half


def _unrounded(x: Node) -> Node:
    return cast_node(x.inputs[0] if x.op == "copy" else x, float32) if x.dtype.is_half else x


def cast_node(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else emit("cast", x, dtype=dtype)
