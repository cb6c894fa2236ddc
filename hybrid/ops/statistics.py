"""Order statistics, moments, and reductions that skip NaN."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.types import replaced, require_at_least
from hybrid.ops import creation, pointwise, reductions, shapes
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted, rounded_once
from hybrid.ops.reductions import Dims, ValuesAndIndices
from hybrid.ops.searching import searchsorted
from hybrid.ops.slopes import sloped

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


def _rows(name: str, x: Tensor, dim: int) -> Tensor:
    """The tensor with `dim` as its last axis, which must have elements."""
    rows = shapes.movedim(x if x.ndim else x.flatten(), dim, -1)
    require_at_least(rows._type.shape[-1], 1, lambda: f"{name}: expected elements along dim {dim} of {list(x.shape)}")
    return rows


def _picked(x: Tensor, rows: Tensor, indices: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    shape = replaced(x._type.shape, shapes.axis_of(dim, x.ndim), *[1] * keepdim) if x.ndim else ()
    return ValuesAndIndices(shapes.view(rows.gather(-1, indices), shape), shapes.view(indices, shape).clone())


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The kth smallest element along an axis, counted from 1, and where it is."""
    rows = _rows("kthvalue", input, dim)
    for room in (k - 1, rows._type.shape[-1] - k):
        require_at_least(room, 0, lambda: f"kthvalue: k={k} is out of range for dim {dim} of {list(input.shape)}")
    return _picked(input, rows, shapes.narrow(rows.argsort(), -1, k - 1, 1), dim, keepdim)


def _median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        middle = _median(x.detach().flatten(), 0, False, skips_nan).values
        if not x.requires_grad:
            return middle
        chosen = (x == middle) | (x.isnan() & middle.isnan())  # equal elements share the gradient
        return sloped("median", middle.clone(), [x], lambda _: chosen.to(x.dtype) / chosen.sum())
    rows = _rows("median", x, dim)
    numbers = (~rows.isnan()).sum(-1, True)  # NaNs are sorted last
    rank = (numbers - 1).clamp(min=0) // 2
    rank = rank if skips_nan else where(numbers < rows._type.shape[-1], numbers, rank)
    return _picked(x, rows, rows.argsort().gather(-1, rank), dim, keepdim)


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two; with a dim, `(values, indices)` along it."""
    return _median(input, dim, keepdim, skips_nan=False)


def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN."""
    return _median(input, dim, keepdim, skips_nan=True)


def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The commonest element along an axis, the smallest of several, and where it last is."""
    rows = _rows("mode", input, dim)
    ordered, order = rows.detach().sort()
    keys = where(ordered.isnan(), math.inf, ordered) if ordered.is_floating_point() else ordered
    repeats = dispatch.apply("iota", length=rows._type.shape[-1]).to(rows.device) - searchsorted(keys, keys)
    return _picked(input, rows, order.gather(-1, where(ordered.isnan(), 0, repeats).argmax(-1, True)), dim, keepdim)


def _quantile(x: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool) -> Tensor:
    roundings = {"lower": pointwise.floor, "higher": pointwise.ceil, "nearest": pointwise.round}
    if interpolation not in ("linear", "midpoint", *roundings):
        raise ArgumentError(f"quantile: expected linear, midpoint, lower, higher or nearest, got {interpolation!r}")
    if not x.dtype.is_floating_point:
        raise DTypeError(f"quantile: expected a floating-point tensor, got {x.dtype}")
    shares = creation.as_tensor(q, x.dtype, x.device)
    if shares.ndim > 1:
        raise ShapeError(f"quantile: expected a number or one axis for q, got shape {list(shares.shape)}")
    shares = dispatch.checked(shares, (shares >= 0) & (shares <= 1), "quantile: expected q from 0 to 1")
    ordered = _rows("quantile", x.flatten() if dim is None else x, dim or 0).sort().values
    numbers, length = (~ordered.isnan()).sum(-1, True), ordered._type.shape[-1]
    ranks = shares.flatten() * (numbers - 1).clamp(min=0)
    ranks = ranks if skips_nan else where(numbers < length, length - 1, ranks)
    result = ordered.gather(-1, roundings.get(interpolation, pointwise.floor)(ranks).long())
    if interpolation not in roundings:
        weight = 0.5 if interpolation == "midpoint" else ranks - ranks.detach().floor()
        result = result.lerp(ordered.gather(-1, ranks.ceil().long()), weight)
    axes = reductions.axes_of(dim, x.ndim)
    kept = [1 if axis in axes else size for axis, size in enumerate(x._type.shape) if keepdim or axis not in axes]
    return shapes.view(shapes.movedim(result, -1, 0), (*shares._type.shape, *kept))


def quantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value that the share `q` of the elements lies below. Several shares make a new first axis.

    >>> hy.tensor([0.0, 10.0]).quantile(0.25)
    tensor(2.5)
    """
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=False)


def nanquantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantile(input, q, dim, keepdim, interpolation, skips_nan=True)


def msort(input: Tensor) -> Tensor:
    """The values sorted along the first axis."""
    return reductions.sort(input, 0).values


def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    """`amin` and `amax`."""
    return MinAndMax(input.amin(dim, keepdim), input.amax(dim, keepdim))


def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`sum`, with NaN as 0."""
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`mean` of the elements that are not NaN."""
    x = converted(input, dtype or input.dtype)
    return rounded_once(lambda wide: nansum(wide, dim, keepdim) / (~wide.isnan()).sum(dim, keepdim), x)


def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not 0."""
    return (input != 0).sum(dim)


def var_mean(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: int | None = 1
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    mean = input.mean(None if isinstance(dim, bool) else dim, keepdim)
    return input.var(dim, unbiased, keepdim, correction=correction), mean


def std_mean(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: int | None = 1
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    mean = input.mean(None if isinstance(dim, bool) else dim, keepdim)
    return input.std(dim, unbiased, keepdim, correction=correction), mean


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances of the rows. Columns are observations, which may have frequencies and weights."""
    if input.ndim > 2:
        raise ShapeError(f"cov: expected at most 2 axes, got shape {list(input.shape)}")
    if fweights is not None and not fweights.dtype.is_integer:
        raise DTypeError(f"cov: expected integers as fweights, got {fweights.dtype}; aweights takes floats")
    x = (input if input.ndim == 2 else input.reshape(1, -1)) * 1.0
    weights = x.new_ones(x._type.shape[1])
    for each in (each for each in (fweights, aweights) if each is not None):
        shapes.require_shape("cov: weights", each, weights._type.shape)
        weights = weights * dispatch.checked(each, each >= 0, "cov: expected weights >= 0").to(x.dtype)
    total = weights.sum()
    centred = x - (x * weights).sum(1, True) / total
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).T / freedom.clamp(min=0)).squeeze()


def corrcoef(input: Tensor) -> Tensor:
    """The correlations of the rows."""
    covariances = cov(input)
    if covariances.ndim == 0:
        return covariances / covariances
    deviations = covariances.diagonal().sqrt()
    return (covariances / deviations.unsqueeze(1) / deviations).clamp(-1, 1)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The p-norm of the difference."""
    return (input - other).norm(p)


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """With each slice along `dim` scaled down to a p-norm of at most `maxnorm`."""
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ArgumentError(
            f"renorm: expected 2 or more axes, p > 0 and maxnorm >= 0, got {input.ndim}, {p}, {maxnorm}"
        )
    kept = shapes.axis_of(dim, input.ndim)
    norms = input.norm(p, [axis for axis in range(input.ndim) if axis != kept], True)
    return input * where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)
