"""Losses for ranking, metric learning and several labels."""

from __future__ import annotations

from collections.abc import Callable

from hybrid.core import dispatch
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.nn.functional.activations import logsigmoid
from hybrid.nn.functional.distances import pairwise_distance
from hybrid.nn.functional.half import narrowed
from hybrid.nn.functional.losses import reduced, require_target, weighted, with_old_switches
from hybrid.ops.indexing import as_index, positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import widened
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor


def _require_equal_ranks(name: str, *tensors: Tensor) -> None:
    if len({each.ndim for each in tensors}) != 1:
        raise ShapeError(f"{name}: expected equally many axes, got shapes {[list(each.shape) for each in tensors]}")


def _require_rows(name: str, input: Tensor) -> None:
    if input.ndim not in (1, 2):
        raise ShapeError(f"{name}: expected 1 or 2 axes, got shape {list(input.shape)}")


@with_old_switches
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """How far `input1` is from leading `input2` by `margin`; where the target is -1, from trailing it."""
    _require_equal_ranks("margin_ranking_loss", input1, input2, target)
    return reduced((margin - target * (input1 - input2)).clamp(min=0), reduction)


@with_old_switches
def hinge_embedding_loss(input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean") -> Tensor:
    """The distance where the target is 1, and what it lacks of `margin` where that is -1."""
    require_target("hinge_embedding_loss", input, target)
    return reduced(where(target != -1, input, 0) + where(target != 1, (margin - input).clamp(min=0), 0), reduction)


@with_old_switches
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cos` where the target is 1, and the excess of `cos` over `margin` where it is -1."""
    _require_rows("cosine_embedding_loss", input1)
    _require_equal_ranks("cosine_embedding_loss", input1, input2, target.unsqueeze(-1))
    a, b = widened(input1), widened(input2)
    first, second = (each.square().sum(-1) + 1e-12 for each in (a, b))
    cosine = narrowed((a * b).sum(-1) / (first * second).sqrt(), input1, input2)
    return reduced(where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0)), reduction)


@with_old_switches
def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The logistic loss for targets of 1 and -1."""
    require_target("soft_margin_loss", input, target)
    return reduced(-logsigmoid(input * target), reduction)


@with_old_switches
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The mean over the classes of the binary cross-entropy of logits."""
    require_target("multilabel_soft_margin_loss", input, target)
    losses = (target - 1) * logsigmoid(-input) - target * logsigmoid(input)
    return reduced(weighted("multilabel_soft_margin_loss", losses, weight).mean(-1), reduction)


@with_old_switches
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss of the target's score against each other class's."""
    if p not in (1, 2):
        raise ArgumentError(f"multi_margin_loss: expected p of 1 or 2, got {p}")
    _require_rows("multi_margin_loss", input)
    input = input.unsqueeze(0) if input.ndim == target.ndim == 1 else input
    require_target("multi_margin_loss", input, target, input.ndim - 1)
    index = as_index(target).unsqueeze(-1)
    shortfalls = (margin - input.gather(-1, index) + input).relu() ** p
    losses = shortfalls.masked_fill(index == positions(input._type.shape, input.ndim - 1), 0).mean(-1)
    if weight is not None:
        require_shape("multi_margin_loss: weight", weight, input.shape[-1:])
        losses = losses * weight[index].squeeze(-1)
    return reduced(losses, reduction)


@with_old_switches
def multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The hinge loss of each target class against each other one. A row of `target` lists classes up to a -1."""
    _require_rows("multilabel_margin_loss", input)
    require_target("multilabel_margin_loss", input, target)
    index = dispatch.checked(as_index(target), target >= -1, "multilabel_margin_loss: expected classes, or -1")
    listed = (index < 0).cumsum(-1) == 0
    index = where(listed, index, 0)
    others = index.new_zeros(index.shape).scatter_add(-1, index, listed.long()) == 0
    shortfalls = (1 - input.gather(-1, index).unsqueeze(-1) + input.unsqueeze(-2)).relu()
    return reduced(where(listed.unsqueeze(-1) & others.unsqueeze(-2), shortfalls, 0).sum(-2).mean(-1), reduction)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """How far `negative` is from being `margin` further from the anchor than `positive` is."""
    if not margin > 0:
        raise ArgumentError(f"a triplet loss expects margin > 0, got {margin}")
    _require_equal_ranks("a triplet loss", anchor, positive, negative)
    distance = pairwise_distance if distance_function is None else distance_function
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return reduced((margin + near - far).clamp(min=0), reduction)


@with_old_switches
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` with the p-norm."""

    def distance(a: Tensor, b: Tensor) -> Tensor:
        return pairwise_distance(a, b, p, eps)

    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )
