"""Choosing among overlapping boxes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.sizes import Size, minimum
from hybrid.ops.control import loop
from hybrid.ops.indexing import positions
from hybrid.ops.pointwise import where
from hybrid.ops.selection import nonzero
from hybrid.ops.shapes import expand, stack, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def non_max_suppression(
    low: Tensor, high: Tensor, scores: Tensor, most: Size, overlap: Tensor, least_score: Tensor | None
) -> Tensor:
    """The rows (image, class, box) of the boxes that overlap no better one that is kept, in order of score.

    The corners `low` and `high` are [images, boxes, 2], and `scores` is [images, classes, boxes]. Each turn of the loop
    keeps the best box that is left of every class, up to `most`, and drops those whose IoU with it is above `overlap`.
    """
    left = scores == scores if least_score is None else scores > least_score
    (candidates,) = nonzero(left.any((0, 1)), as_tuple=True)
    corners = [apply("take", each, candidates, axis=1).unsqueeze(1) for each in (*low.unbind(2), *high.unbind(2))]
    scores, left = (apply("take", each, candidates, axis=2) for each in (scores, left))
    images, classes, count = shape = scores._type.shape
    numbers = positions(shape, 2)

    def keep_best(_: Tensor, left: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        top = apply("max", where(left, scores, -math.inf), axes=(2,))
        best = apply("min", where(left & (scores == top), numbers, count), axes=(2,))
        kept = [expand(each, shape).gather(2, best.minimum(count - 1)) for each in corners]
        left = left & (numbers != best) & ~(_intersection_over_union(corners, kept) > overlap)
        return left.any(), [left], [view(best, images, classes)]

    _, (chosen,) = loop(keep_best, [left], minimum(most, count), scalar_tensor(True, bool_))
    chosen = chosen.permute(1, 2, 0)
    image, label, turn = nonzero(chosen < count, as_tuple=True)
    return stack([image, label, apply("take", candidates, chosen[image, label, turn], axis=0)], 1)


def _intersection_over_union(a: list[Tensor], b: list[Tensor]) -> Tensor:
    """Of boxes given as two low coordinates and two high ones. It is 0 or NaN if either is empty."""
    width, height = ((a[axis + 2].minimum(b[axis + 2]) - a[axis].maximum(b[axis])).maximum(0) for axis in range(2))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return width * height / (areas[0] + areas[1] - width * height)
