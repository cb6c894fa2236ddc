"""Running products and determinants as one loop each, for the importers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base.types import replaced, require_equal
from hybrid.ops.control import scan
from hybrid.ops.indexing import gather, positions
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import expand, movedim, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def cumprod(x: Tensor, axis: int) -> Tensor:
    ones = expand(scalar_tensor(1, x.dtype), replaced(x._type.shape, axis))
    _, (products,) = scan(lambda total, item: ([grown := total * item], [grown]), [ones], [movedim(x, axis, 0)])
    return movedim(products, 0, axis)


def det(x: Tensor) -> Tensor:
    """Gaussian elimination with row pivoting. A swap negates one of its rows, which keeps the determinant."""
    shape = x._type.shape
    size = require_equal(shape[-2], shape[-1], lambda: f"expected square matrices, got shape {list(shape)}")
    row, column = (positions(shape, axis) for axis in (x.ndim - 2, x.ndim - 1))

    def eliminate(matrix: Tensor, step: Tensor) -> Any:
        def entries(of: Tensor, axis: int) -> Tensor:
            return apply("take", of, view(step, 1), axis=x.ndim + axis)

        best = where(row >= step, entries(matrix, -1).abs(), -1).argmax(-2, keepdim=True)
        leading = gather(matrix, -2, expand(best, *shape[:-2], 1, size))
        matrix = where(row == step, leading, where(row == best, -entries(matrix, -2), matrix))
        pivot = entries(leading, -1)
        return [where((row > step) & (pivot != 0), matrix - entries(matrix, -1) / pivot * leading, matrix)], []

    if size == 0:
        return expand(scalar_tensor(1, x.dtype), shape[:-2])
    (triangle,), _ = scan(eliminate, [x], [apply("iota", length=size)])
    return where(row == column, triangle, 1).prod((-2, -1))
