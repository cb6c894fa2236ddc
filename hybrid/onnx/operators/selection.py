"""Operators whose results have sizes that depend on the data."""

from __future__ import annotations

from hybrid.core.dispatch import apply, from_node, scalar_tensor, value_of
from hybrid.ir.ops.control import SIZE_LIMIT
from hybrid.onnx.known import shape_of, small_constant
from hybrid.onnx.operators.registry import operator
from hybrid.onnx.run_time_sizes import as_count, entry_of
from hybrid.ops import detection, selection
from hybrid.ops.indexing import index_select, positions
from hybrid.ops.shapes import axis_of, require_shape, stack, view
from hybrid.tensors import Tensor


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    node = value_of(x)
    fill = small_constant(from_node(node.inputs[0])) if node.op == "broadcast" and x.ndim == 1 else None
    if fill is not None and fill.all():  # `arange`, before opset 11
        return positions((1, *shape_of(x)), 1)
    return stack(selection.nonzero(x, as_tuple=True)) if x.ndim else selection.nonzero(x).T


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_shape("the condition", condition, [condition._type.numel])
    kept = selection.true_positions(condition)
    return index_select(view(x, x._type.numel) if axis is None else x, axis or 0, kept)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, axis = (view(x, x._type.numel), 0) if axis is None else (x, axis_of(axis, x.ndim))
    firsts, inverse, counts = selection.distinct(x, axis)
    if not sorted:  # in the order in which they first occur
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return apply("take", x, firsts, axis=axis), firsts, inverse, counts


@operator("NonMaxSuppression", widened=True)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    images, _, count = shape_of(scores)
    require_shape("boxes", boxes, [images, count, 4])
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (a.minimum(b), a.maximum(b))
    most, overlap, least_score = (
        None if each is None or each._type.numel == 0 else view(each, ())
        for each in (max_output_boxes_per_class, iou_threshold, score_threshold)
    )
    overlap = scalar_tensor(0, boxes.dtype) if overlap is None else overlap
    turns = 0 if most is None else as_count(entry_of(most.clamp(0, SIZE_LIMIT - 1)))
    return detection.non_max_suppression(low, high, scores, turns, overlap, least_score)
