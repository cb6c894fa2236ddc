"""Lengths of vectors, and distances between them."""

from __future__ import annotations

from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.nn.functional.half import narrowed
from hybrid.ops.creation import ones
from hybrid.ops.promotion import widened
from hybrid.ops.shapes import broadcast_tensors
from hybrid.tensors import Tensor


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm along `dim`.

    >>> F.normalize(hy.tensor([[0.0, 4.0]]))
    tensor([[0., 1.]])
    """
    x = widened(input)
    return narrowed(x / x.norm(p, dim, True).clamp(min=eps), input)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    a, b = broadcast_tensors(widened(x1), widened(x2))
    return narrowed((normalize(a, 2, dim, eps) * normalize(b, 2, dim, eps)).sum(dim), x1, x2)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of the difference along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The distance between each row and each later one."""
    if input.ndim != 2:
        raise ShapeError(f"pdist: expected a matrix, got shape {list(input.shape)}")
    if p < 0:
        raise ArgumentError(f"pdist: expected p >= 0, got {p}")
    first, second = ones(len(input), len(input), device=input.device).triu(1).nonzero(as_tuple=True)
    return (input[first] - input[second]).norm(p, -1)
