"""What the distributions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hybrid.core import tape
from hybrid.ir.base.dtypes import is_number
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops.creation import as_tensor, zeros
from hybrid.ops.promotion import finfo
from hybrid.ops.sampling import rand
from hybrid.ops.shapes import broadcast_tensors
from hybrid.tensors import Tensor

__all__ = ["broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits"]


class lazy_property:
    """An attribute that is computed at its first use. It keeps its history, even if that use is under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped = wrapped

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        with tape.recording(True):
            value = vars(instance)[self.wrapped.__name__] = self.wrapped(instance)
        return value


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the type and the device of the first tensor."""
    if not all(isinstance(each, Tensor) or is_number(each) for each in values):
        raise ArgumentError(f"expected tensors or numbers, got {', '.join(type(each).__name__ for each in values)}")
    tensors = [each for each in values if isinstance(each, Tensor)]
    like = next((each for each in tensors if each.is_floating_point()), None)
    like = zeros((), device=tensors[0].device if tensors else None) if like is None else like
    given = [each if isinstance(each, Tensor) else as_tensor(each, like.dtype, like.device) for each in values]
    return tuple(given) if len({each._type.shape for each in given}) == 1 else broadcast_tensors(*given)


def clamp_probs(probs: Tensor) -> Tensor:
    """Keeps probabilities off 0 and 1."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The sigmoid of log-odds, or else the softmax along the last axis."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """Log-odds, or else logarithms. Both stay finite."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def sum_last(value: Tensor, count: int) -> Tensor:
    return value.sum(tuple(range(-count, 0))) if count else value


def open_uniform(shape: Sequence[Any], like: Tensor) -> Tensor:
    """Uniform draws that are never 0 or 1."""
    return rand(shape, dtype=like.dtype, device=like.device).clamp(min=finfo(like.dtype).eps / 4)


def probs_or_logits(probs: Any, logits: Any) -> tuple[str, Any]:
    """The name and the value of the one that was given."""
    if (probs is None) == (logits is None):
        raise ArgumentError("expected either probs or logits")
    return ("logits", logits) if probs is None else ("probs", probs)
