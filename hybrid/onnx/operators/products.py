"""Matrix products and determinants."""

from __future__ import annotations

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base.dtypes import float64
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.types import require_equal
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.registry import operator
from hybrid.ops import indexing, products
from hybrid.ops.einsum import einsum
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.recurrence import recur
from hybrid.ops.shapes import expand, strided, view
from hybrid.tensors import Tensor

operator("MatMul", widened=True)(lambda a, b: products.matmul(a, b))


@operator("Einsum", widened=True)
def einstein_sum(*operands: Tensor, equation: str) -> Tensor:
    return converted(einsum(equation, *operands), operands[0].dtype)


@operator("Gemm", widened=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"expected a matrix as the second operand, got shape {list(shape_of(b))}")
    result = _scaled(products.matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB else b), alpha)
    if c is not None and beta != 0:
        apply("broadcast", c, shape=shape_of(result))  # checks that it is C which stretches
        result = result + _scaled(c, beta)
    return converted(result, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else (converted(x, float64) if x.dtype.is_integer else x) * factor


@operator("Det", widened=True)
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with row pivoting. A swap negates one of its rows, which keeps the determinant."""
    shape = shape_of(x)
    size = require_equal(shape[-2], shape[-1], lambda: f"expected square matrices, got shape {list(shape)}")
    row, column = (indexing.positions(shape, axis) for axis in (x.ndim - 2, x.ndim - 1))

    def eliminate(matrix: Tensor, step: Tensor) -> Tensor:
        def entries(of: Tensor, axis: int) -> Tensor:
            return apply("take", of, view(step, 1), axis=x.ndim + axis)

        best = where(row >= step, entries(matrix, -1).abs(), -1).argmax(-2, keepdim=True)
        leading = indexing.gather(matrix, -2, expand(best, *shape[:-2], 1, size))
        matrix = where(row == step, leading, where(row == best, -entries(matrix, -2), matrix))
        pivot = entries(leading, -1)
        return where((row > step) & (pivot != 0), matrix - entries(matrix, -1) / pivot * leading, matrix)

    if size == 0:
        return expand(scalar_tensor(1, x.dtype), shape[:-2])
    triangle = view(strided(recur(eliminate, x, apply("iota", length=size)), 0, size - 1, 1), shape)
    return where(row == column, triangle, 1).prod((-2, -1))
