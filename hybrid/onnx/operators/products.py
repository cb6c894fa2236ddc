"""Matrix products and determinants."""

from __future__ import annotations

from hybrid.core.dispatch import apply
from hybrid.ir.base.dtypes import float64
from hybrid.ir.base.errors import ShapeError
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.registry import operator
from hybrid.ops import products, sequential
from hybrid.ops.einsum import einsum
from hybrid.ops.promotion import converted
from hybrid.tensors import Tensor

operator("MatMul", widened=True)(lambda a, b: products.matmul(a, b))
operator("Det", widened=True)(sequential.det)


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
