"""Loss functions."""

from __future__ import annotations

from hybrid.autograd.function import Function, FunctionContext
from hybrid.core import dispatch, fused, layout
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.types import replaced
from hybrid.nn.functional.activations import logsigmoid
from hybrid.ops import indexing
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor


def _reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    if reduction not in ("sum", "none"):
        raise ArgumentError(f"reduction: expected 'mean', 'sum' or 'none', got {reduction!r}")
    return losses.sum() if reduction == "sum" else losses


def _require_shape(name: str, input: Tensor, target: Tensor, without_axis: int | None = None) -> None:
    """Broadcasting a target of [n] against predictions of [n, 1] would train on a wrong number."""
    expected = input._type.shape if without_axis is None else replaced(input._type.shape, without_axis)
    require_shape(f"{name}: the target for an input of shape {list(input.shape)}", target, expected)


def _weighted(name: str, values: Tensor, weight: Tensor | None) -> Tensor:
    """A weight of [n, 1] must not turn [n] losses into [n, n]."""
    result = values if weight is None else values * weight
    require_shape(f"{name}: the losses after weighting", result, values._type.shape)
    return result


def _error(name: str, input: Tensor, target: Tensor) -> Tensor:
    _require_shape(name, input, target)
    return input - target


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced(_error("mse_loss", input, target).square(), reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _reduced(_error("l1_loss", input, target).abs(), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    if not delta > 0:
        raise ArgumentError(f"huber_loss: expected delta > 0, got {delta}")
    distance = _error("huber_loss", input, target).abs()
    near = distance.clamp(max=delta)
    return _reduced(near * (distance - near / 2), reduction)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    return huber_loss(input, target, reduction, beta) / beta if beta else l1_loss(input, target, reduction=reduction)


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


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    _require_shape("binary_cross_entropy", input, target)
    valid = (input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)
    p = dispatch.checked(input, valid, "binary_cross_entropy: expected probabilities and targets from 0 to 1")
    return _reduced(_weighted("binary_cross_entropy", _BinaryCrossEntropy.apply(p, target), weight), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    name = "binary_cross_entropy_with_logits"
    _require_shape(name, input, target)
    losses = (target - 1) * logsigmoid(-input) - _weighted(name, target, pos_weight) * logsigmoid(input)
    return _reduced(_weighted(name, losses, weight), reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    _require_shape("kl_div", input, target)
    logarithm = target if log_target else where(target == 0, 1, target).log()
    losses = (target.exp() if log_target else target) * (logarithm - input)
    if reduction == "batchmean":
        return losses.sum() / input.shape[0] if input.ndim else losses
    return _reduced(losses, reduction)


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
    costs = -logs if weight is None else -logs * weight
    losses = where(chosen, costs, 0).sum(axis)
    if smoothing is not None:
        losses = (losses * (1 - smoothing) + where(counted, costs, 0).mean(axis) * smoothing).to(losses.dtype)
    count = counted.to(logs.dtype).sum() if weight is None else where(chosen, weight, 0).sum()
    return _reduced(losses, reduction, count)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    _require_shape("nll_loss", input, target, _class_axis("nll_loss", input))
    weight, ignored = _class_weights("nll_loss", input, weight), dispatch.scalar_tensor(ignore_index, int64)
    return _negative_likelihood(input, target, weight, ignored, reduction, None)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`input` holds logits; `target` holds class indices, or probabilities in the input's shape."""
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing: expected a value from 0 to 1, got {label_smoothing}")
    axis, weight = _class_axis("cross_entropy", input), _class_weights("cross_entropy", input, weight)
    _require_shape("cross_entropy", input, target, None if target.is_floating_point() else axis)
    logs = input.log_softmax(axis)
    if not target.is_floating_point():
        smoothing = fused.setting(label_smoothing, logs) if label_smoothing else None
        ignored = dispatch.scalar_tensor(ignore_index, int64)
        return _negative_likelihood(logs, target, weight, ignored, reduction, smoothing)
    if ignore_index >= 0:
        raise ArgumentError("cross_entropy: ignore_index needs class indices as the target, got probabilities")
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    return _reduced(-(logs * (target if weight is None else target * weight)).sum(axis), reduction)
