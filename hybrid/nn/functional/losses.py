"""Loss functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hybrid.autograd.function import Function, FunctionContext
from hybrid.core import dispatch, fused, layout
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.types import replaced
from hybrid.nn.functional.activations import logsigmoid
from hybrid.nn.functional.half import narrowed
from hybrid.ops import indexing
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import widened
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor

_Loss = TypeVar("_Loss", bound=Callable[..., Tensor])


def respelled(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with `size_average` and `reduce` turned into the `reduction` that they stand for."""
    average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    if average is not None or reduce is not None:
        options["reduction"] = "none" if reduce in (False,) else "sum" if average in (False,) else "mean"
    return options


def with_old_switches(loss: _Loss) -> _Loss:
    @functools.wraps(loss)
    def call(*args: Any, **options: Any) -> Tensor:
        return loss(*args, **respelled(options))

    return cast(_Loss, call)


def reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction == "mean":
        return losses.mean() if count is None else narrowed(widened(losses).sum() / count, losses)
    if reduction not in ("sum", "none"):
        raise ArgumentError(f"reduction: expected 'mean', 'sum' or 'none', got {reduction!r}")
    return losses.sum() if reduction == "sum" else losses


def require_target(name: str, input: Tensor, target: Tensor, without_axis: int | None = None) -> None:
    """Broadcasting a target of [n] against predictions of [n, 1] would train on a wrong number."""
    expected = input._type.shape if without_axis is None else replaced(input._type.shape, without_axis)
    require_shape(f"{name}: the target for an input of shape {list(input.shape)}", target, expected)


def weighted(name: str, values: Tensor, weight: Tensor | None) -> Tensor:
    """A weight of [n, 1] must not turn [n] losses into [n, n]."""
    result = values if weight is None else values * weight
    require_shape(f"{name}: the losses after weighting", result, values._type.shape)
    return result


def _weighted_mean(name: str, losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    if weight is None:
        return reduced(losses, reduction)
    require_shape(f"{name}: weight", weight, losses._type.shape)
    return reduced(losses * weight, reduction, widened(weight).sum())


def _error(name: str, input: Tensor, target: Tensor) -> Tensor:
    require_target(name, input, target)
    return input - target


@with_old_switches
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The squared error of each element. As in all losses, `reduction` gives their "mean", their "sum", or with
    "none" each.

    >>> F.mse_loss(hy.tensor([1.0, 5.0]), hy.tensor([1.0, 3.0]))
    tensor(2.)
    """
    return _weighted_mean("mse_loss", _error("mse_loss", input, target).square(), weight, reduction)


@with_old_switches
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The absolute error."""
    return _weighted_mean("l1_loss", _error("l1_loss", input, target).abs(), weight, reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    distance = error.abs()
    near = distance.clamp(max=delta)
    return near * (distance - near / 2)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ArgumentError(f"huber_loss: expected delta > 0, got {delta}")
    return reduced(weighted("huber_loss", _huber(_error("huber_loss", input, target), delta), weight), reduction)


@with_old_switches
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` divided by its `delta`, here `beta`."""
    if not beta >= 0:
        raise ArgumentError(f"smooth_l1_loss: expected beta >= 0, got {beta}")
    error = _error("smooth_l1_loss", input, target)
    if not beta:
        return reduced(error.abs(), reduction)
    return narrowed(reduced(_huber(widened(error), beta), reduction) / beta, error)


class _BinaryCrossEntropy(Function):
    """As in PyTorch, a logarithm counts as at least -100, and the gradient stays finite at 0 and 1."""

    @staticmethod
    def logs(p: Tensor) -> tuple[Tensor, Tensor]:
        return p.log().clamp(min=-100), (-p).log1p().clamp(min=-100)

    @staticmethod
    def forward(ctx: FunctionContext, p: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(p, target)
        yes, no = _BinaryCrossEntropy.logs(p)
        return dispatch.laid_out((target - 1) * no - target * yes, layout.preserved(p))

    @staticmethod
    def backward(ctx: FunctionContext, gradient: Tensor) -> tuple[Tensor, Tensor]:
        p, target = ctx.saved_tensors
        yes, no = _BinaryCrossEntropy.logs(p)
        return gradient * (p - target) / (p * (1 - p)).clamp(min=1e-12), gradient * (no - yes)


@with_old_switches
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities against targets from 0 to 1."""
    require_target("binary_cross_entropy", input, target)
    valid = (input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)
    p = dispatch.checked(input, valid, "binary_cross_entropy: expected probabilities and targets from 0 to 1")
    losses = narrowed(_BinaryCrossEntropy.apply(widened(p), widened(target)), p, target)
    return reduced(weighted("binary_cross_entropy", losses, weight), reduction)


@with_old_switches
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow."""
    name = "binary_cross_entropy_with_logits"
    require_target(name, input, target)
    losses = (target - 1) * logsigmoid(-input) - weighted(name, target, pos_weight) * logsigmoid(input)
    return reduced(weighted(name, losses, weight), reduction)


@with_old_switches
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - input)`, where `input` holds log-probabilities."""
    require_target("kl_div", input, target)
    logarithm = target if log_target else where(target == 0, 1, target).log()
    losses = (target.exp() if log_target else target) * (logarithm - input)
    if reduction == "batchmean":
        return narrowed(widened(losses).sum() / input.shape[0], losses) if input.ndim else losses
    return reduced(losses, reduction)


def _class_axis(name: str, input: Tensor) -> int:
    if input.ndim == 0:
        raise ShapeError(f"{name}: expected [classes] or [batch, classes, ...], got a 0-d tensor")
    return min(input.ndim - 1, 1)


def _class_weights(name: str, input: Tensor, weight: Tensor | None) -> Tensor | None:
    """The weights, shaped to broadcast against the input."""
    axis = _class_axis(name, input)
    if weight is not None and weight._type.shape != input._type.shape[axis : axis + 1]:
        raise ShapeError(f"{name}: expected a weight for each of {input.shape[axis]} classes, got {list(weight.shape)}")
    return None if weight is None else weight.view(-1, *[1] * (input.ndim - axis - 1))


@fused.fused(lambda position, rank: range(rank) if position < 2 else ())
def _negative_likelihood(
    logs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: Tensor, reduction: str, smoothing: Tensor | None
) -> Tensor:
    """Selects each target's column with a comparison, which fuses with the softmax where a gather would not."""
    axis, shape = min(logs.ndim - 1, 1), logs._type.shape
    index = indexing.as_index(target).unsqueeze(axis)
    counted = index != ignore_index
    index = dispatch.apply("bounded", where(counted, index, 0), limit=shape[axis])
    chosen = (index == indexing.positions(shape, axis)) & counted
    # The count comes first, so that a step's gradient can share the kernel of the softmax.
    shares = counted.to(logs.dtype) if weight is None else where(chosen, weight, 0)
    count = widened(shares).sum()
    costs = -logs if weight is None else -logs * weight
    losses = where(chosen, costs, 0).sum(axis)
    if smoothing is not None:
        losses = (losses * (1 - smoothing) + where(counted, costs, 0).mean(axis) * smoothing).to(losses.dtype)
    return reduced(losses, reduction, count)


@with_old_switches
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negative of each target class's log-probability."""
    require_target("nll_loss", input, target, _class_axis("nll_loss", input))
    weight, ignored = _class_weights("nll_loss", input, weight), dispatch.scalar_tensor(ignore_index, int64)
    return _negative_likelihood(input, target, weight, ignored, reduction, None)


@with_old_switches
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The usual loss of a classifier: the negative logarithm of the share that `softmax` gives the right class.

    `input` holds raw scores, [batch, classes, ...]. `target` holds class numbers, or probabilities in the input's
    shape. `reduction` is "mean", "sum" or "none".

    >>> loss = F.cross_entropy(hy.zeros(2, 4), hy.tensor([0, 3]))
    >>> round(loss.exp().item())
    4
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing: expected a value from 0 to 1, got {label_smoothing}")
    axis, weight = _class_axis("cross_entropy", input), _class_weights("cross_entropy", input, weight)
    require_target("cross_entropy", input, target, None if target.is_floating_point() else axis)
    logs = input.log_softmax(axis)
    if not target.is_floating_point():
        smoothing = fused.setting(label_smoothing, logs) if label_smoothing else None
        ignored = dispatch.scalar_tensor(ignore_index, int64)
        return _negative_likelihood(logs, target, weight, ignored, reduction, smoothing)
    if ignore_index >= 0:
        raise ArgumentError("cross_entropy: ignore_index needs class indices as the target, got probabilities")
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    return reduced(-(logs * (target if weight is None else target * weight)).sum(axis), reduction)


@with_old_switches
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of counts. `full` adds Stirling's estimate of `log(target!)`."""
    require_target("poisson_nll_loss", input, target)
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = where(target > 1, target, 1)
        losses = losses + where(target > 1, count * count.log() - count + (math.tau * count).log() / 2, 0)
    return reduced(losses, reduction)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """The negative log-likelihood of normal targets. `var` may lack the last axis, and counts as at least `eps`."""
    var = var if isinstance(var, Tensor) else input.new_full((), var)
    var = var.unsqueeze(-1) if var._type.shape == input._type.shape[:-1] else var
    var = dispatch.checked(var, ~(var < 0), "gaussian_nll_loss: expected var >= 0")
    var = var.detach().clamp(min=eps) + (var - var.detach())  # the floor does not stop the gradient
    losses = (var.log() + (input - target).square() / var) / 2
    require_shape("gaussian_nll_loss: the losses", losses, input._type.shape)
    return reduced(losses + math.log(math.tau) / 2 if full else losses, reduction)
