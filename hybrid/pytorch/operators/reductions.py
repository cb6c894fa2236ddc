"""Reductions, sorting, products and distances."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hybrid.core import dispatch
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, float32, int64
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ops import creation, indexing, products, reductions, running, searching, selection, sequential, statistics
from hybrid.ops.einsum import einsum
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, view
from hybrid.pytorch.operators.pointwise import widened
from hybrid.pytorch.operators.registry import operator, operators
from hybrid.pytorch.values import shape_of
from hybrid.tensors import Tensor

_SAME_NAME = "sum prod mean amax amin all any argmax argmin logsumexp cumsum topk max min"

operators({name: getattr(reductions, name) for name in _SAME_NAME.split()})
operators({f"{name}.default": getattr(products, name) for name in ("matmul", "mm", "bmm", "dot", "mv", "outer")})
operators(
    {
        "softmax.int": reductions.softmax,
        "log_softmax.int": reductions.log_softmax,
        "_softmax": lambda x, dim, widen: reductions.softmax(x, dim, float32 if widen else None),
        "_log_softmax": lambda x, dim, widen: reductions.log_softmax(x, dim, float32 if widen else None),
        "sort": lambda x, dim=-1, descending=False, stable=True: reductions.sort(x, dim, descending),
        "argsort": lambda x, dim=-1, descending=False, stable=True: reductions.argsort(x, dim, descending),
        "linalg_vector_norm": reductions.norm,
        "einsum": lambda equation, operands, path=None: einsum(equation, *operands),
        "histc": searching.histc,
        "bincount": searching.bincount,
        "isin": searching.isin,
        "kthvalue.default": statistics.kthvalue,
        "cummax.default": running.cummax,
        "cummin.default": running.cummin,
        "logcumsumexp.default": running.logcumsumexp,
        "_linalg_det": lambda x: [widened(sequential.det)(x), None, None],  # the factors serve only its gradient
        "linalg_det": widened(sequential.det),
    }
)


@operator("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return where((x == x.dtype.limits[0]).all(dim, True), 0, reductions.softmax(x, dim, dtype))


@operator("cumprod.default")
def _cumprod(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    x = converted(x, dtype or (x.dtype if x.dtype.is_floating_point else int64))
    return sequential.cumprod(x, axis_of(dim, x.ndim)) if x.ndim else x


def _variance(x: Tensor, dim: Any = None, keepdim: bool = False, correction: Any = 1) -> Tensor:
    x = x.float() if x.dtype.is_half else x
    count = sizes.product(shape_of(x)[axis] for axis in reductions.axes_of(dim, x.ndim))
    freedom: Tensor = (dispatch.scalar_tensor(count, x.dtype) - correction).maximum(0)
    return (x - x.mean(dim, True)).square().sum(dim, keepdim) / freedom


def _spread(name: str, result: Callable[..., Any]) -> None:
    def corrected(x: Tensor, dim: Any = None, keepdim: bool = False, correction: Any = 1) -> Any:
        return result(_variance(x, dim, keepdim, correction), x.mean(dim, keepdim))

    operator(f"{name}.correction")(corrected)
    operator(f"{name}.default")(lambda x, unbiased: corrected(x, correction=int(unbiased)))
    operator(f"{name}.dim")(lambda x, dim, unbiased, keepdim: corrected(x, dim, keepdim, int(unbiased)))


_spread("var", lambda variance, mean: variance)
_spread("std", lambda variance, mean: variance.sqrt())
_spread("var_mean", lambda variance, mean: (variance, mean))


@operator("addmm.default baddbmm.default addmv.default")
def _add_product(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    if alpha == 0 and a.ndim == 2 and not a.dtype.is_half:  # there PyTorch skips the product, and so its NaNs
        product = product.new_zeros(product._type.shape)
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@operator("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_product(x: Tensor, weights: Tensor, ends: Tensor | None, bias: Any = None, _dtype: Any = None) -> Tensor:
    """A mixture of experts: each run of rows meets its own matrix. Rows after the last run give zeros."""
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise UnsupportedError("only runs of a matrix's rows, with a matrix for each and no bias, are supported")
    bounds = [0, *map(selection.size_of, ends.unbind())]
    runs = zip(bounds, bounds[1:], weights.unbind(), strict=False)
    result = creation.zeros(shape_of(x)[0], shape_of(weights)[2], dtype=x.dtype)
    for start, end, weight in runs:
        product = x.narrow(0, start, end - start) @ weight
        result = dispatch.apply("place", result, product, starts=(start, 0), steps=(1, 1))
    return result


@operator("_cdist_forward cdist")
def _cdist(a: Tensor, b: Tensor, p: float, _compute_mode: int | None) -> Tensor:
    return reductions.norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@operator("_pdist_forward pdist")
def _pdist(x: Tensor, p: float) -> Tensor:
    """Each pair above the diagonal goes to its place in row-major order, and the others to one that is dropped."""
    count = shape_of(x)[0]
    pairs, (row, column) = count * (count - 1) // 2, (indexing.positions((count, count), axis) for axis in (0, 1))
    places = where(row < column, row * count - row * (row + 1) // 2 + column - row - 1, pairs)
    start = creation.zeros(pairs + 1, dtype=x.dtype)
    return dispatch.apply("scatter", start, places, _cdist(x, x, p, None), axis=0, combine="set").narrow(0, 0, pairs)


@operator("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool) -> Sequence[Tensor]:
    """The lower of two middle values, or a NaN if there is one."""
    if x.ndim == 0:
        return x, creation.zeros((), dtype=int64)
    middle = x.argsort(dim).narrow(dim, (shape_of(x)[dim] - 1) // 2, 1)
    index = where(x.isnan().any(dim, True), x.argmax(dim, True), middle)
    return [each if keepdim else each.squeeze(dim) for each in (x.gather(dim, index), index)]


operator("median.default")(lambda x: _median(view(x, x._type.numel), 0, False)[0])
