"""Linear algebra. The decompositions run on the CPU, through LAPACK, so they differentiate but do not compile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from hybrid.autograd import decompositions
from hybrid.autograd.decompositions import LinAlgError, by_columns
from hybrid.core import dispatch
from hybrid.core.misuse import explain_misuse as _explain_misuse
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ops import contractions, creation, elementary, reductions, running, shapes
from hybrid.ops.pointwise import where
from hybrid.ops.products import matmul
from hybrid.ops.promotion import finfo
from hybrid.ops.reductions import Dims

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq", "matmul",
    "matrix_exp", "matrix_norm", "matrix_power", "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "vander", "vecdot", "vector_norm",
]  # fmt: skip

Tolerance: TypeAlias = "float | Tensor | None"  # a tensor has one for each matrix of a batch


class Decomposition(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class OldDecomposition(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class Spectrum(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Factors(NamedTuple):
    Q: Tensor
    R: Tensor


class SignedLogarithm(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Solution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def inv(A: Tensor) -> Tensor:
    """The inverse of a square matrix, or of each in a batch. A singular one raises `LinAlgError`.

    >>> hy.linalg.inv(hy.tensor([[2.0, 0.0], [0.0, 4.0]])).diagonal()
    tensor([0.5 , 0.25])
    """
    inverse: Tensor = decompositions.Inverse.apply(A)
    return inverse


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """`X` with `A @ X == B`: the inverse's product, refined once against its residual.

    >>> hy.linalg.solve(hy.tensor([[2.0, 0.0], [1.0, 1.0]]), hy.tensor([4.0, 5.0]))
    tensor([2., 3.])
    """
    if not left:
        return _solved(A.mT, B.mT).mT
    return _solved(A, B.unsqueeze(-1)).squeeze(-1) if B.ndim == 1 or B.shape == A.shape[:-1] else _solved(A, B)


def _solved(A: Tensor, B: Tensor) -> Tensor:
    inverse = inv(A)
    first = inverse @ B
    return by_columns(first + inverse @ (B - A @ first))


def svd(A: Tensor, full_matrices: bool = True) -> Decomposition:
    """`(U, S, Vh)` with `U @ diag(S) @ Vh == A` and `S` falling. With `full_matrices`, `U` and `Vh` are square."""
    return Decomposition(*decompositions.Svd.apply(A, full_matrices))


def svdvals(A: Tensor) -> Tensor:
    """The singular values, largest first."""
    return svd(A, full_matrices=False).S


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The norm of order `ord` of the elements along one axis, several or all."""
    return reductions.norm(x, ord, dim, keepdim, dtype=dtype)


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The norm "fro" or "nuc", or that of order 1, 2 or infinity or their negatives."""
    axes = reductions.axes_of(dim, A.ndim)
    if len(axes) != 2 or ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ArgumentError(f"matrix_norm: expected two dims and the order of a matrix norm, got {dim} and {ord!r}")
    if ord == "fro":
        return reductions.norm(A, 2, dim, keepdim, dtype=dtype)
    x = shapes.movedim(A.to(dtype), dim, (-2, -1))
    parts = svdvals(x) if ord in ("nuc", 2, -2) else x.abs().sum(-2 if ord in (1, -1) else -1)
    result = parts.sum(-1) if isinstance(ord, str) else parts.amax(-1) if ord > 0 else parts.amin(-1)
    return result.unsqueeze(axes[0]).unsqueeze(axes[1]) if keepdim else result


def norm(
    A: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """A vector norm along one axis, or a matrix norm over two. With no order, the 2-norm of the elements."""
    if ord in (None, "fro") or len(reductions.axes_of(dim, A.ndim)) <= 1:
        return reductions.norm(A, ord, dim, keepdim, dtype=dtype)
    return matrix_norm(A, ord or 0, dim if isinstance(dim, Sequence) else range(A.ndim), keepdim, dtype=dtype)


def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The condition number in a matrix norm, by default that of order 2."""
    if p is not None and p not in (2, -2):
        return matrix_norm(A, p) * matrix_norm(inv(A), p)
    s = svdvals(A)
    return s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]


def cholesky(A: Tensor, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mT == A`, or its transpose."""
    lower: Tensor = decompositions.Cholesky.apply(A.mT if upper else A)
    return lower.mT if upper else lower


def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """`X` with `A @ X == B`, or else `X @ A == B`. It reads one triangle of `A`, maybe with ones on its diagonal."""
    if B.ndim < 2:
        raise ShapeError(f"solve_triangular: expected matrices to solve for, got shape {list(B.shape)}")
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    triangle = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    return _solved(triangle + _identity(A) if unitriangular else triangle, B)


def _triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Solution:
    """`linalg.solve_triangular`, with the operands the other way round. It also gives a copy of `A`."""
    solution = solve_triangular(A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular)
    return Solution(solution, A.expand(*solution.shape[:-2], -1, -1).clone())


def cholesky_solve(B: Tensor, L: Tensor, upper: bool = False) -> Tensor:
    """`X` with `A @ X == B`, from the Cholesky factor of `A`."""
    lower = L.mT if upper else L
    return solve_triangular(lower.mT, solve_triangular(lower, B, upper=False), upper=True)


def cholesky_inverse(L: Tensor, upper: bool = False) -> Tensor:
    """A matrix's inverse, from its Cholesky factor."""
    return cholesky_solve(_identity(L), L, upper)


def _identity(like: Tensor) -> Tensor:
    if like.ndim < 2 or like.shape[-1] != like.shape[-2]:
        raise ShapeError(f"expected square matrices, got shape {list(like.shape)}")
    return creation.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def det(A: Tensor) -> Tensor:
    """The determinant of a square matrix, or of each in a batch."""
    value: Tensor = decompositions.Determinant.apply(A)
    return value


def slogdet(A: Tensor) -> SignedLogarithm:
    """The determinant's sign, and the logarithm of its magnitude."""
    return SignedLogarithm(*decompositions.LogDeterminant.apply(A))


def logdet(input: Tensor) -> Tensor:
    """The determinant's logarithm, which is NaN for a negative one."""
    sign, logarithm = slogdet(input)
    return logarithm + where(sign < 0, math.nan, creation.zeros_like(sign))


def eigh(A: Tensor, UPLO: str = "L") -> Spectrum:
    """The rising eigenvalues, and the eigenvectors, of the symmetric matrix with that triangle ("L" or "U")."""
    if UPLO not in ("L", "U"):
        raise ArgumentError(f"eigh: expected 'L' or 'U' as UPLO, got {UPLO!r}")
    return Spectrum(*decompositions.Eigh.apply(A, UPLO))


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues that `eigh` gives."""
    return eigh(A, UPLO).eigenvalues


def qr(A: Tensor, mode: str = "reduced") -> Factors:
    """An orthogonal and an upper triangular factor. The mode "complete" gives a square Q, and "r" an empty one."""
    if mode not in ("reduced", "complete", "r"):
        raise ArgumentError(f"qr: expected the mode 'reduced', 'complete' or 'r', got {mode!r}")
    q, r = decompositions.Qr.apply(A, "reduced" if mode == "r" else mode)
    return Factors(q.new_zeros(0) if mode == "r" else q, r)


def _qr(input: Tensor, some: bool = True) -> Factors:
    """`linalg.qr`, reduced or else complete."""
    return qr(input, "reduced" if some else "complete")


def _svd(input: Tensor, some: bool = True) -> OldDecomposition:
    """`linalg.svd`, reduced or else full, with V in place of its transpose."""
    u, s, vh = svd(input, not some)
    return OldDecomposition(u, s, vh.mT)


def _cutoff(A: Tensor, atol: Tolerance, rtol: Tolerance, s: Tensor) -> Tensor:
    """The size up to which a singular value counts as 0."""
    least, share = (creation.as_tensor(0 if x is None else x, s.dtype, s.device).unsqueeze(-1) for x in (atol, rtol))
    if rtol is None:
        share = where(least > 0, share, finfo(A.dtype).eps * max(A.shape[-2:]))
    return (s[..., :1] * share).maximum(least)


def pinv(A: Tensor, rcond: Tolerance = None, *, atol: Tolerance = None, rtol: Tolerance = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `atol`, or `rtol` or `rcond` times the largest, count as 0."""
    inverse: Tensor = decompositions.PseudoInverse.apply(A, partial(_cutoff, A, atol, rcond if rtol is None else rtol))
    return inverse


def _pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`, with a smaller default cutoff."""
    return pinv(input, rcond)


def matrix_rank(A: Tensor, *, atol: Tolerance = None, rtol: Tolerance = None) -> Tensor:
    """How many singular values `pinv` would keep."""
    s = svdvals(A.detach())
    return (s > _cutoff(A, atol, rtol, s)).sum(-1)


def lstsq(A: Tensor, B: Tensor, rcond: float | None = None) -> LeastSquares:
    """The shortest `X` that brings `A @ X` nearest to `B`. As with PyTorch's default driver, two parts are empty."""
    inverse = pinv(A, rcond)
    solution = (inverse @ B.unsqueeze(-1)).squeeze(-1) if B.ndim == 1 or B.shape == A.shape[:-1] else inverse @ B
    return LeastSquares(solution, A.new_zeros(0), matrix_rank(A, rtol=rcond), A.new_zeros(0))


def matrix_power(A: Tensor, n: int) -> Tensor:
    """A matrix times itself `n` times, or for a negative `n` its inverse."""
    result, base = _identity(A).expand_as(A).clone(), inv(A) if n < 0 else A
    for number, digit in enumerate(f"{abs(n):b}" if n else ""):
        result = base.clone() if number == 0 else result @ result @ base if digit == "1" else result @ result
    return result


def matrix_exp(A: Tensor) -> Tensor:
    """The matrix exponential: a Taylor series of a halved matrix, squared back."""
    if not A.is_floating_point():
        raise DTypeError(f"matrix_exp: expected floats, got {A.dtype}")
    identity, wide = _identity(A).double(), A.double()
    largest = dispatch.array_of(wide.abs().sum(-1), "matrix_exp reads its operand's norm and cannot be compiled")
    halvings = max(math.frexp(largest.max(initial=0))[1], 0)
    result = identity
    for order in range(18, 0, -1):
        result = identity + wide @ result / (order * 2.0**halvings)
    return matrix_power(result, 1 << halvings).to(A.dtype)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more matrices, from the left."""
    if len(tensors) < 2:
        raise ArgumentError(f"multi_dot: expected at least 2 tensors, got {len(tensors)}")
    return reduce(matmul, tensors)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along an axis of size 3."""
    return contractions.cross(input, other, dim)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot product along an axis, with the conjugate of a complex `x`."""
    return (elementary.conj(x) * y).sum(dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """`hybrid.diagonal`, by default of the last two axes."""
    return A.diagonal(offset, dim1, dim2)


def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The first `N` powers of each element, from the 0th, along a new last axis."""
    powers = running.cumprod(x.unsqueeze(-1).expand(*x.shape, (x.shape[-1] if N is None else N) - 1), -1)
    return shapes.cat([powers.new_ones(*x.shape, 1), powers], -1)


_explain_misuse(globals())
