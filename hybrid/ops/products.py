"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hybrid.core import dispatch, fused
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.types import listed
from hybrid.ops.shapes import unsqueeze, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def product_work(a: Tensor, b: Tensor, *_: object) -> float:
    """In units of an element-wise operation. Up to the threshold, NumPy's BLAS leaves its own threads asleep."""
    return max(a.numel() * b.shape[-1], b.numel() * a.shape[-2]) / 8 if min(a.ndim, b.ndim) > 1 else 0


@fused.fused(fused.all_axes, product_work)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return dispatch.apply("matmul", a, b)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    if not (dispatch.is_tensor(input) and dispatch.is_tensor(other)):
        if getattr(input, "is_sparse", False):
            return input @ other
        if getattr(other, "is_sparse", False) and dispatch.is_tensor(input):
            return (other.t() @ input.t()).t()
        raise ArgumentError(f"matmul: expected two tensors, got {type(input).__name__} and {type(other).__name__}")
    if input.ndim != 1 and other.ndim != 1:
        return _matmul(input, other)
    try:
        left = unsqueeze(input, 0) if input.ndim == 1 else input
        product = dispatch.apply("matmul", left, unsqueeze(other, 1) if other.ndim == 1 else other)
    except ShapeError:
        raise ShapeError(f"matmul: cannot multiply {listed([input._type.shape, other._type.shape])}") from None
    *batch, rows, columns = product._type.shape
    return view(product, batch + [size for size, x in ((rows, input), (columns, other)) if x.ndim > 1])


def _of_rank(name: str, ranks: tuple[int, int], a: Tensor, b: Tensor) -> None:
    if (a.ndim, b.ndim) != ranks:
        raise ShapeError(f"{name}: expected {ranks[0]} and {ranks[1]} axes, got {listed([a.shape, b.shape])}")


def dot(input: Tensor, other: Tensor) -> Tensor:
    _of_rank("dot", (1, 1), input, other)
    return matmul(input, other)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    _of_rank("mv", (2, 1), input, vec)
    return matmul(input, vec)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _of_rank("mm", (2, 2), input, mat2)
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _of_rank("bmm", (3, 3), input, mat2)
    return matmul(input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _of_rank("outer", (1, 1), input, vec2)
    return unsqueeze(input, 1) * vec2
