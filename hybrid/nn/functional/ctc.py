"""Connectionist temporal classification."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.errors import OutOfRangeError, ShapeError
from hybrid.nn.functional.losses import reduced
from hybrid.nn.functional.windows import pad
from hybrid.ops.control import scan
from hybrid.ops.creation import arange, as_tensor
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import require_shape, stack
from hybrid.tensors import Tensor

_NEVER = -1e30  # the logarithm of 0, kept finite so that no gradient is NaN


def _lengths(name: str, given: Tensor | Sequence[int], like: Tensor, limit: int) -> Tensor:
    lengths = as_tensor(given, int64, like.device).reshape(-1)
    require_shape(f"ctc_loss: {name}", lengths, like.shape[1:2])
    return dispatch.checked(lengths, (lengths >= 0) & (lengths <= limit), f"ctc_loss: expected {name} of 0 to {limit}")


def _states(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """[batch, 2 * labels + 1]: each target with a blank round each label, and blanks after its end."""
    if targets.ndim == 1:
        message = "ctc_loss: expected as many joined targets as their lengths add up to"
        lengths = dispatch.checked(lengths, lengths.sum() == targets.shape[0], message)
        places = (lengths.cumsum(0) - lengths).unsqueeze(1) + arange(int(lengths.max()), device=lengths.device)
        targets = targets[places.clamp(max=targets.shape[0] - 1)]
    require_shape("ctc_loss: targets", targets, (lengths.shape[0], targets.shape[-1]))
    labels = where(arange(targets.shape[1], device=lengths.device) < lengths.unsqueeze(1), targets, blank)
    return pad(pad(labels.unsqueeze(2), (1, 0), value=blank).flatten(1), (0, 1), value=blank)


def _log_likelihoods(logs: Tensor, states: Tensor, running: Tensor, lengths: Tensor) -> Tensor:
    """Sums over alignments: at each step one stays, moves on, or skips the blank between different labels."""
    may_skip = states != pad(states, (2, 0), value=-1)[:, :-2]
    emissions = logs.gather(2, states.expand(logs.shape[0], -1, -1)).clamp(min=_NEVER)

    def step(reached: Tensor, emission: Tensor, going: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        earlier = pad(reached, (2, 0), value=_NEVER)
        ways = stack([reached, earlier[:, 1:-1], where(may_skip, earlier[:, :-2], _NEVER)])
        return [where(going, (ways.logsumexp(0) + emission).clamp(min=_NEVER), reached)], []

    start = pad(logs.new_zeros(states.shape[0], 1), (0, states.shape[1] - 1), value=_NEVER)
    (reached,), _ = scan(step, [start], [emissions, running])
    return pad(reached, (1, 0), value=_NEVER).gather(1, stack([2 * lengths, 2 * lengths + 1], 1)).logsumexp(1)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-likelihood of label sequences, padded or joined, given [steps, batch, classes].

    >>> scores = hy.zeros(6, 1, 4).log_softmax(2)
    >>> F.ctc_loss(scores, hy.tensor([[1, 2]]), [6], [2], reduction="none").shape
    (1,)
    """
    if log_probs.ndim == 2:
        options = blank, reduction, zero_infinity
        return ctc_loss(log_probs.unsqueeze(1), targets.reshape(1, -1), input_lengths, target_lengths, *options).sum()
    if log_probs.ndim != 3:
        raise ShapeError(f"ctc_loss: expected [steps, batch, classes], got shape {list(log_probs.shape)}")
    if not 0 <= blank < log_probs.shape[2]:
        raise OutOfRangeError(f"ctc_loss: the blank {blank} is out of range for {log_probs.shape[2]} classes")
    logs = log_probs.float() if log_probs.dtype.is_half else log_probs
    steps = _lengths("input_lengths", input_lengths, logs, logs.shape[0])
    lengths = _lengths("target_lengths", target_lengths, logs, targets.shape[-1])
    running = (arange(logs.shape[0], device=logs.device).unsqueeze(1) < steps).unsqueeze(2)
    losses = -_log_likelihoods(logs, _states(targets.to(logs.device, int64), lengths, blank), running, lengths)
    if logs.requires_grad:  # PyTorch's gradient includes the probabilities, which a log_softmax before it cancels
        mass = where(running, logs, _NEVER).exp().sum((0, 2))
        losses = losses + (mass - mass.detach())
    losses = losses.masked_fill(losses > -_NEVER / 2, 0 if zero_infinity else math.inf)
    return reduced(losses / lengths.clamp(min=1) if reduction == "mean" else losses, reduction).to(log_probs.dtype)
