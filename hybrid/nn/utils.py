"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable

from hybrid.core import dispatch
from hybrid.ops.creation import zeros
from hybrid.ops.shapes import stack
from hybrid.tensors import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    return [each.grad.detach() for each in tensors if each.grad is not None]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and gives the norm that they had."""
    gradients, order = _gradients(parameters), float(norm_type)
    if not gradients:
        return zeros(())
    # In 16 bits the norm overflows, and the scale vanishes.
    widened = [each.float() if each.element_size() < 4 else each for each in gradients]
    total = stack([each.norm(order) for each in widened]).norm(order)
    if error_if_nonfinite:
        total = dispatch.checked(total, total.isfinite(), "clip_grad_norm_: the gradients' norm is not finite")
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for each, wide in zip(gradients, widened, strict=True):
        each.copy_(wide * scale)
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    for each in _gradients(parameters):
        each.clamp_(-clip_value, clip_value)
