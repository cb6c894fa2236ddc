"""Lengths of vectors, and distances between them."""

from __future__ import annotations

from hybrid.ir.base.errors import ShapeError
from hybrid.ops.creation import ones
from hybrid.ops.shapes import broadcast_tensors
from hybrid.tensors import Tensor


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm along `dim`.

    >>> F.normalize(hy.tensor([[0.0, 4.0]]))
    tensor([[0., 1.]])
    """
    return input / input.norm(p, dim, True).clamp(min=eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    x1, x2 = broadcast_tensors(x1, x2)
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of the difference along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The distance between each row and each later one."""
    if input.ndim != 2:
        raise ShapeError(f"pdist: expected a matrix, got shape {list(input.shape)}")
    first, second = ones(len(input), len(input), device=input.device).triu(1).nonzero(as_tuple=True)
    return (input[first] - input[second]).norm(p, -1)
