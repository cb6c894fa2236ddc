"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hybrid.core import dispatch, fused
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.types import listed, require_equal
from hybrid.ops.shapes import unsqueeze, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _product_work(a: Tensor, b: Tensor, *_: object) -> float:
    """In units of an element-wise operation. Up to the threshold, NumPy's BLAS leaves its own threads asleep."""
    return max(a.numel() * b.shape[-1], b.numel() * a.shape[-2]) / 8 if min(a.ndim, b.ndim) > 1 else 0


@fused.fused(fused.all_axes, _product_work)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return dispatch.apply("matmul", a, b)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product, `input @ other`, of the last two axes. The axes before them broadcast.

    A vector counts as one row on the left and as one column on the right, and that axis is left out of the
    result.

    >>> (hy.ones(8, 2, 3) @ hy.ones(3, 5)).shape
    (8, 2, 5)
    >>> hy.tensor([[1, 2], [3, 4]]) @ hy.tensor([10, 1])
    tensor([12, 34])
    """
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


def _require_ranks(name: str, ranks: tuple[int, int], a: Tensor, b: Tensor) -> None:
    if (a.ndim, b.ndim) != ranks:
        raise ShapeError(f"{name}: expected {ranks[0]} and {ranks[1]} axes, got {listed([a.shape, b.shape])}")


def dot(input: Tensor, other: Tensor) -> Tensor:
    """The sum of the products of two vectors' elements."""
    _require_ranks("dot", (1, 1), input, other)
    return matmul(input, other)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""
    _require_ranks("mv", (2, 1), input, vec)
    return matmul(input, vec)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices. `matmul` takes any number of axes."""
    _require_ranks("mm", (2, 2), input, mat2)
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices, [batch, n, k] and [batch, k, m]."""
    _require_ranks("bmm", (3, 3), input, mat2)
    a, b = input._type.shape, mat2._type.shape
    require_equal(a[0], b[0], lambda: f"bmm: expected batches of one size, got {listed([a, b])}; matmul broadcasts")
    return matmul(input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of each element of one vector times each element of the other."""
    _require_ranks("outer", (1, 1), input, vec2)
    return unsqueeze(input, 1) * vec2
