"""LAPACK's matrix decompositions, on the host, with their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.autograd.function import Function, FunctionContext
from hybrid.core import dispatch
from hybrid.ir.base.dtypes import float32, float64
from hybrid.ir.base.errors import ArgumentError, AutogradError, DTypeError, ShapeError
from hybrid.ops import creation, shapes
from hybrid.ops.arranging import diag_embed
from hybrid.ops.pointwise import where

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class LinAlgError(ArgumentError, RuntimeError):
    """A matrix is singular, not positive definite or not finite."""


def on_host(name: str, routine: Callable[[Any], Any], matrix: Tensor, square: bool = False) -> tuple[Tensor, ...]:
    if matrix.ndim < 2 or (square and matrix.shape[-1] != matrix.shape[-2]):
        raise ShapeError(f"{name}: expected {'square ' if square else ''}matrices, got shape {list(matrix.shape)}")
    if matrix.dtype not in (float32, float64):
        raise DTypeError(f"{name}: expected float32 or float64, got {matrix.dtype}")
    array = dispatch.array_of(matrix.cpu(), f"linalg.{name} runs on the host and cannot be compiled")
    if not np.isfinite(array).all():
        raise LinAlgError(f"{name}: expected finite elements, got NaN or infinity")
    try:
        parts = [creation.tensor(part, device=matrix.device) for part in routine(array)]
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{name}: {str(error).lower()}") from None
    return tuple(by_columns(part) if part.ndim == matrix.ndim else part for part in parts)


def by_columns(matrices: Tensor) -> Tensor:
    """LAPACK's layout, which PyTorch hands on."""
    rank = matrices.ndim
    return dispatch.laid_out(matrices, (*range(rank - 2), rank - 1, rank - 2))


class Inverse(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor) -> Tensor:
        (inverse,) = on_host("inv", lambda array: [np.linalg.inv(array)], matrix, square=True)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: FunctionContext, gradient: Tensor) -> Any:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ gradient @ inverse.mT)


class Svd(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor, full_matrices: bool) -> tuple[Tensor, ...]:
        factors = on_host("svd", lambda array: np.linalg.svd(array, full_matrices), matrix)
        ctx.save_for_backward(*factors)
        ctx.set_materialize_grads(False)
        return factors

    @staticmethod
    def backward(ctx: FunctionContext, gu: Tensor | None, gs: Tensor | None, gvh: Tensor | None) -> Any:
        u, s, vh = ctx.saved_tensors
        rank, row, column = s.shape[-1], s.unsqueeze(-2), s.unsqueeze(-1)
        if (gu is not None and gu[..., rank:].any()) or (gvh is not None and gvh[..., rank:, :].any()):
            raise AutogradError("svd: the surplus singular vectors have no gradient; pass full_matrices=False")
        u, vh = u[..., :rank], vh[..., :rank, :]
        diagonal = creation.eye(rank, device=s.device) == 1
        gaps = where(diagonal, 1, row * row - column * column)
        total = 0 if gs is None else (u * gs.unsqueeze(-2)) @ vh
        if gu is not None:
            gu = gu[..., :rank]
            turn = u.mT @ gu
            total = total + (u @ ((turn - turn.mT) / gaps * row) + (gu - u @ turn) / row) @ vh
        if gvh is not None:
            gvh = gvh[..., :rank, :]
            turn = vh @ gvh.mT
            total = total + u @ ((column * (turn - turn.mT) / gaps) @ vh + (gvh - turn.mT @ vh) / column)
        return total, None


def _mirrored(x: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle."""
    return x.tril() + x.tril(-1).mT


class Cholesky(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor) -> Tensor:
        (lower,) = on_host("cholesky", lambda array: [np.linalg.cholesky(array)], matrix, square=True)
        ctx.save_for_backward(lower)
        return lower

    @staticmethod
    def backward(ctx: FunctionContext, gradient: Tensor) -> Any:
        (lower,) = ctx.saved_tensors
        inverse = Inverse.apply(lower)
        return inverse.mT @ _mirrored(lower.mT @ gradient) @ inverse / 2


class Eigh(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor, triangle: Any) -> tuple[Tensor, ...]:
        factors = on_host("eigh", lambda array: np.linalg.eigh(array, triangle), matrix, square=True)
        ctx.save_for_backward(*factors)
        ctx.set_materialize_grads(False)
        return factors

    @staticmethod
    def backward(ctx: FunctionContext, of_values: Tensor | None, of_vectors: Tensor | None) -> Any:
        values, vectors = ctx.saved_tensors
        inner = diag_embed(creation.zeros_like(values) if of_values is None else of_values)
        if of_vectors is not None:
            turn, diagonal = vectors.mT @ of_vectors, creation.eye(values.shape[-1], device=values.device) == 1
            inner = inner + (turn - turn.mT) / 2 / where(diagonal, 1, values.unsqueeze(-2) - values.unsqueeze(-1))
        return vectors @ inner @ vectors.mT, None


class Qr(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor, mode: Any) -> tuple[Tensor, ...]:
        factors = on_host("qr", lambda array: np.linalg.qr(array, mode), matrix)
        ctx.save_for_backward(*factors)
        return factors

    @staticmethod
    def backward(ctx: FunctionContext, gq: Tensor, gr: Tensor) -> Any:
        q, r = ctx.saved_tensors
        rank = r.shape[-2]
        if rank > r.shape[-1]:
            raise AutogradError("qr: the surplus columns of Q have no gradient; pass mode='reduced'")
        surplus = gr[..., rank:]  # of a wide matrix, whose first columns decide Q
        gq, gr, r = gq + q @ r[..., rank:] @ surplus.mT, gr[..., :rank], r[..., :rank]
        leading = (gq + q @ _mirrored(r @ gr.mT - gq.mT @ q)) @ Inverse.apply(r).mT
        return shapes.cat([leading, q @ surplus], -1), None


class Determinant(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return on_host("det", lambda array: [np.linalg.det(array)], matrix, square=True)[0]

    @staticmethod
    def backward(ctx: FunctionContext, gradient: Tensor) -> Any:
        (matrix,) = ctx.saved_tensors
        if (value := Determinant.apply(matrix)).all():
            return (gradient * value)[..., None, None] * Inverse.apply(matrix).mT
        u, s, vh = Svd.apply(matrix, False)  # a singular matrix still has cofactors
        others = where(creation.eye(s.shape[-1], device=s.device) == 1, 1, s.unsqueeze(-2)).prod(-1)
        return (gradient * Determinant.apply(u @ vh))[..., None, None] * (u * others.unsqueeze(-2)) @ vh


class LogDeterminant(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor) -> tuple[Tensor, ...]:
        sign, logarithm = on_host("slogdet", np.linalg.slogdet, matrix, square=True)
        ctx.save_for_backward(matrix)
        ctx.mark_non_differentiable(sign)
        return sign, logarithm

    @staticmethod
    def backward(ctx: FunctionContext, _: Tensor, gradient: Tensor) -> Any:
        return gradient[..., None, None] * Inverse.apply(*ctx.saved_tensors).mT


class PseudoInverse(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor, cutoff: Callable[[Tensor], Tensor]) -> Tensor:
        u, s, vh = Svd.apply(matrix, False)
        inverse: Tensor = (vh.mT * where(s > cutoff(s), 1 / s, 0).unsqueeze(-2)) @ u.mT
        ctx.save_for_backward(matrix, inverse)
        return inverse

    @staticmethod
    def backward(ctx: FunctionContext, gradient: Tensor) -> Any:
        a, p = ctx.saved_tensors
        left, right = gradient.mT @ p @ p.mT, p.mT @ p @ gradient.mT
        return left - a @ (p @ left) + right - right @ p @ a - p.mT @ gradient @ p.mT, None
