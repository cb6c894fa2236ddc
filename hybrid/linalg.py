"""Matrix decompositions. They run on the host, through LAPACK, so they differentiate but do not compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hybrid.autograd import Function, FunctionContext
from hybrid.core import dispatch
from hybrid.core.misuse import explain_misuse as _explain_misuse
from hybrid.ir.base.dtypes import DType, float32, float64
from hybrid.ir.base.errors import ArgumentError, AutogradError, DTypeError, ShapeError
from hybrid.ops import creation, reductions
from hybrid.ops.pointwise import where
from hybrid.ops.reductions import Dims

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

__all__ = ["inv", "norm", "solve", "svd", "svdvals", "vector_norm"]


class Decomposition(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _on_host(name: str, routine: Callable[[Any], Any], matrix: Tensor, square: bool = False) -> tuple[Tensor, ...]:
    if matrix.ndim < 2 or (square and matrix.shape[-1] != matrix.shape[-2]):
        raise ShapeError(f"{name}: expected {'square ' if square else ''}matrices, got shape {list(matrix.shape)}")
    if matrix.dtype not in (float32, float64):
        raise DTypeError(f"{name}: expected float32 or float64, got {matrix.dtype}")
    array = dispatch.array_of(matrix.cpu(), f"linalg.{name} runs on the host and cannot be compiled")
    if not np.isfinite(array).all():
        raise ArgumentError(f"{name}: expected finite elements, got NaN or infinity")
    try:
        parts = [creation.tensor(part, device=matrix.device) for part in routine(array)]
    except np.linalg.LinAlgError as error:
        raise ArgumentError(f"{name}: {str(error).lower()}") from None
    return tuple(_by_columns(part) if part.ndim == matrix.ndim else part for part in parts)


def _by_columns(matrices: Tensor) -> Tensor:
    """LAPACK's layout, which PyTorch hands on."""
    rank = matrices.ndim
    return dispatch.laid_out(matrices, (*range(rank - 2), rank - 1, rank - 2))


class _Inverse(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor) -> Tensor:
        (inverse,) = _on_host("inv", lambda array: [np.linalg.inv(array)], matrix, square=True)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: FunctionContext, gradient: Tensor) -> Any:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ gradient @ inverse.mT)


class _Svd(Function):
    @staticmethod
    def forward(ctx: FunctionContext, matrix: Tensor, full_matrices: bool) -> tuple[Tensor, ...]:
        factors = _on_host("svd", lambda array: np.linalg.svd(array, full_matrices), matrix)
        ctx.save_for_backward(*factors)
        ctx.set_materialize_grads(False)
        return factors

    @staticmethod
    def backward(ctx: FunctionContext, gu: Tensor | None, gs: Tensor | None, gvh: Tensor | None) -> Any:
        u, s, vh = ctx.saved_tensors
        rank, row, column = s.shape[-1], s.unsqueeze(-2), s.unsqueeze(-1)
        if (gu is not None and u.shape[-1] > rank) or (gvh is not None and vh.shape[-2] > rank):
            raise AutogradError("svd: the surplus singular vectors have no gradient; pass full_matrices=False")
        u, vh = u[..., :rank], vh[..., :rank, :]
        diagonal = creation.eye(rank, device=s.device) == 1
        gaps = where(diagonal, 1, row * row - column * column)
        total = 0 if gs is None else (u * gs.unsqueeze(-2)) @ vh
        if gu is not None:
            turn = u.mT @ gu
            total = total + (u @ ((turn - turn.mT) / gaps * row) + (gu - u @ turn) / row) @ vh
        if gvh is not None:
            turn = vh @ gvh.mT
            total = total + u @ ((column * (turn - turn.mT) / gaps) @ vh + (gvh - turn.mT @ vh) / column)
        return total, None


def inv(A: Tensor) -> Tensor:
    inverse: Tensor = _Inverse.apply(A)
    return inverse


def solve(A: Tensor, B: Tensor) -> Tensor:
    """`X` with `A @ X == B`: the inverse's product, refined once against its residual."""
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return solve(A, B.unsqueeze(-1)).squeeze(-1)
    inverse = inv(A)
    first = inverse @ B
    return _by_columns(first + inverse @ (B - A @ first))


def svd(A: Tensor, full_matrices: bool = True) -> Decomposition:
    return Decomposition(*_Svd.apply(A, full_matrices))


def svdvals(A: Tensor) -> Tensor:
    return svd(A, full_matrices=False).S


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return reductions.norm(x, ord, dim, keepdim, dtype=dtype)


def norm(
    A: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Any norm of vectors, and the Frobenius norm of matrices."""
    if ord not in (None, "fro") and len(reductions.axes_of(dim, A.ndim)) > 1:
        raise ArgumentError(f"norm: of the matrix norms only 'fro' is supported, got ord={ord!r}; see vector_norm")
    return reductions.norm(A, ord, dim, keepdim, dtype=dtype)


_explain_misuse(globals())
