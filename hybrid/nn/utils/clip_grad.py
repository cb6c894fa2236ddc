"""Gradient clipping."""

from __future__ import annotations

from collections.abc import Iterable

from hybrid.core import dispatch
from hybrid.ops.creation import zeros
from hybrid.ops.shapes import stack
from hybrid.tensors import Tensor


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    return [each.grad.detach() for each in tensors if each.grad is not None]


def _widened(tensor: Tensor) -> Tensor:
    """In 16 bits the norm overflows, and the scale vanishes."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements together."""
    order = float(norm_type)
    norms = [_widened(each.detach()).norm(order) for each in ([tensors] if isinstance(tensors, Tensor) else tensors)]
    total = stack(norms).norm(order) if norms else zeros(())
    if error_if_nonfinite:
        total = dispatch.checked(total, total.isfinite(), "clip_grad_norm_: the gradients' norm is not finite")
    return total


def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scales gradients whose joint norm is `total_norm` so that it is at most `max_norm`."""
    scale = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
    for each in _gradients(parameters):
        each.copy_(_widened(each) * scale)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and gives the norm that they had.

    >>> weight = nn.Parameter(hy.zeros(2))
    >>> weight.grad = hy.tensor([3.0, 4.0])
    >>> nn.utils.clip_grad_norm_([weight], 1.0)
    tensor(5.)
    """
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    total = get_total_norm(_gradients(tensors), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(tensors, max_norm, total)
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Keeps each element of the gradients within `clip_value` of 0."""
    for each in _gradients(parameters):
        each.clamp_(-clip_value, clip_value)
