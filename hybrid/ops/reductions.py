"""The common operations along axes: reductions, softmax, running sums and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from hybrid.core import dispatch, fused, layout, tape
from hybrid.core.stops import with_own_gradient
from hybrid.core.traced_size import SizeLike, as_size
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, bool_, int64, uint8
from hybrid.ir.base.errors import ArgumentError, DTypeError
from hybrid.ir.base.types import require_at_least
from hybrid.ops import indexing, pointwise
from hybrid.ops.promotion import converted, get_default_dtype, widened
from hybrid.ops.shapes import axis_of, strided, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Dims: TypeAlias = int | Sequence[int] | None


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def axes_of(dim: Dims, rank: int) -> tuple[int, ...]:
    """The axes to reduce, in order. As in PyTorch, none means all, and a 0-d tensor accepts dim 0."""
    dims = () if dim is None else dim if isinstance(dim, Sequence) else [dim]
    axes = sorted(axis_of(each, rank or 1) for each in dims)
    if len(set(axes)) != len(axes):
        raise ArgumentError(f"expected each dim once, got {dim}")
    return tuple(axes if axes and rank else range(rank))


def _dropped(result: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    if keepdim:
        return result
    return view(result, [size for axis, size in enumerate(result._type.shape) if axis not in axes])


def _reduce(op: str, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes = axes_of(dim, x.ndim)
    return _dropped(dispatch.apply(op, x, axes=axes), axes, keepdim)


def _count(x: Tensor, dim: Dims) -> sizes.Size:
    return sizes.product(x._type.shape[axis] for axis in axes_of(dim, x.ndim))


def summable(x: Tensor, dtype: DType | None) -> Tensor:
    """`x` in the type of its sum or product."""
    return converted(x, dtype or (x.dtype if x.dtype.is_floating_point else int64))


def _not_empty(name: str, x: Tensor, dim: Dims) -> Tensor:
    require_at_least(_count(x, dim), 1, lambda: f"{name}: expected elements along dim {dim} of {list(x._type.shape)}")
    return x


def _wide_floats(name: str, x: Tensor) -> Tensor:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{name}: expected a floating-point tensor, got {x.dtype}")
    return widened(x)


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum along one axis, several or all. With `keepdim` they stay, with size 1. Integers and bools give int64.

    >>> x = hy.tensor([[1, 2], [3, 4]])
    >>> x.sum(), x.sum(0)
    (tensor(10), tensor([4, 6]))
    >>> x.sum(1, keepdim=True).shape
    (2, 1)
    """
    return _reduce("sum", summable(input, dtype), dim, keepdim)


def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product along one axis, several or all."""
    return _reduce("prod", summable(input, dtype), dim, keepdim)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean along one axis, several or all. Integers need a floating-point `dtype`."""
    x = converted(input, dtype or input.dtype)
    return converted(sum(_wide_floats("mean", x), dim, keepdim) / _count(x, dim), x.dtype)


def var(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: int | None = 1
) -> Tensor:
    """The variance along one axis, several or all. It divides by the count less `correction`.

    >>> x = hy.tensor([1.0, 3.0])
    >>> x.var(), x.var(correction=0)
    (tensor(2.), tensor(1.))
    """
    if isinstance(dim, bool):  # PyTorch's var(input, unbiased)
        dim, unbiased = None, dim
    x = _wide_floats("var", input)
    lost = int(unbiased) if unbiased is not None else 1 if correction is None else correction
    freedom = sizes.maximum(_count(x, dim) - lost, 0)
    return converted(sum((x - mean(x, dim, True)).square(), dim, keepdim) / freedom, input.dtype)


def std(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: int | None = 1
) -> Tensor:
    """The standard deviation, which is the root of `var`."""
    variance = var(_wide_floats("std", input), dim, unbiased, keepdim, correction=correction)
    return converted(_power(variance, 0.5), input.dtype)


@with_own_gradient
def _power(x: Tensor, exponent: float) -> Tensor:
    """With a gradient of 0 at 0, where a root's slope is infinite."""
    guarded = x.requires_grad and exponent > 0
    base = pointwise.where(x == 0, 1, x) if guarded else x
    result = base.sqrt() if exponent == 0.5 else base**exponent
    return pointwise.where(x == 0, 0, result) if guarded else result


def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The p-norm of the elements along `dim`. At a norm of 0 the gradient is 0.

    >>> hy.tensor([3.0, 4.0]).norm()
    tensor(5.)
    """
    result_type, order = dtype or input.dtype, 2 if p in ("fro", None) else p
    if not isinstance(order, int | float):
        raise ArgumentError(f"norm: expected a number or 'fro' for p, got {p!r}")
    x = _wide_floats("norm", converted(input, result_type))
    if math.isinf(order):
        result = (amax if order > 0 else amin)(x.abs(), dim, keepdim)
    elif order in (0, 1):
        result = sum(x.abs() if order else pointwise.where(x == 0, pointwise.without_slope(x), 1), dim, keepdim)
    elif order < 0:  # one 0 makes the norm 0
        total = sum(pointwise.where(x == 0, 1, x).abs() ** order, dim, keepdim)
        result = pointwise.where(any(x == 0, dim, keepdim) & ~total.isnan(), 0, total ** (1 / order))
    else:
        result = _power(sum(x.square() if order == 2 else _power(x.abs(), order), dim, keepdim), 1 / order)
    return converted(result, result_type)


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and the same elements."""
    return input.shape == other.shape and bool(all(input == other))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds for every pair of elements."""
    return bool(all(pointwise.isclose(input, other, rtol, atol, equal_nan)))


def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The largest element along one axis, several or all. Unlike `max`, it gives no positions."""
    return _reduce("max", _not_empty("max", input, dim), dim, keepdim)


def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The smallest element along one axis, several or all. Unlike `min`, it gives no positions."""
    return _reduce("min", _not_empty("min", input, dim), dim, keepdim)


def _logical(op: str, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """Here alone, PyTorch takes an empty list of dims for none. It answers bytes with bytes."""
    truth = converted(x, bool_)
    result = truth.clone() if isinstance(dim, Sequence) and not dim else _reduce(op, truth, dim, keepdim)
    return converted(result, uint8) if x.dtype is uint8 else result


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is 0, along one axis, several or all."""
    return _logical("min", input, dim, keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not 0, along one axis, several or all."""
    return _logical("max", input, dim, keepdim)


def _arg_extreme(x: Tensor, dim: int | None, keepdim: bool, smallest: bool) -> Tensor:
    _not_empty("argmin" if smallest else "argmax", x, dim)
    if dim is None or x.ndim == 0:
        return view(_arg_extreme(x.flatten(), 0, False, smallest), (1,) * (x.ndim if keepdim else 0))
    axis = axis_of(dim, x.ndim)
    return _dropped(dispatch.apply("argmax", x.detach(), axis=axis, smallest=smallest), (axis,), keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest element along an axis, or without one in the flattened tensor.

    >>> hy.tensor([[1, 9, 2], [7, 3, 7]]).argmax(1)
    tensor([1, 0])
    """
    return _arg_extreme(input, dim, keepdim, smallest=False)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first smallest element along an axis, or without one in the flattened tensor."""
    return _arg_extreme(input, dim, keepdim, smallest=True)


def _extreme_along(x: Tensor, dim: int, keepdim: bool, smallest: bool) -> ValuesAndIndices:
    axes, indices = axes_of(dim, x.ndim), _arg_extreme(x, dim, True, smallest)
    values = indexing.gather(x, dim, indices) if x.ndim else x.clone()
    return ValuesAndIndices(_dropped(values, axes, keepdim), _dropped(indices, axes, keepdim))


def _extreme_of_all(x: Tensor, extreme: Callable[[Tensor], Tensor]) -> Tensor:
    """Unlike in `amax`, NaNs share the gradient as other equal extremes do."""
    if not (x.requires_grad and tape.grad_mode.get()):
        return extreme(x)
    missing = x.isnan()
    of_nans = sum(pointwise.where(missing, x, 0)) / sum(missing).clamp(min=1)
    return pointwise.where(any(missing), of_nans, extreme(pointwise.where(missing, 0, x)))


def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; with a dim, `(values, indices)` along it; with a tensor, the larger of each pair.

    >>> values, indices = hy.tensor([[1, 9], [7, 3]]).max(1)
    >>> values, indices
    (tensor([9, 7]), tensor([1, 0]))
    """
    if dispatch.is_tensor(dim):
        return pointwise.maximum(input, dim)
    return (
        _extreme_of_all(input, amax) if dim is None else _extreme_along(input, cast(int, dim), keepdim, smallest=False)
    )


def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; with a dim, `(values, indices)` along it; with a tensor, the smaller of each pair."""
    if dispatch.is_tensor(dim):
        return pointwise.minimum(input, dim)
    return (
        _extreme_of_all(input, amin) if dim is None else _extreme_along(input, cast(int, dim), keepdim, smallest=True)
    )


def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` along the axes, without overflow."""
    x = input if input.dtype.is_floating_point else converted(input, get_default_dtype())
    peak = _reduce("max", x.detach(), dim, True)
    peak = pointwise.where(peak.abs() == math.inf, 0, peak)
    return _dropped(sum((x - peak).exp(), dim, True).log() + peak, axes_of(dim, x.ndim), keepdim)


def _along(op: str, x: Tensor, dim: int, **attrs: Any) -> Tensor:
    if x.ndim == 0:
        return view(_along(op, view(x, 1), dim, **attrs), ())
    return dispatch.apply(op, x, axis=axis_of(dim, x.ndim), **attrs)


@fused.fused(fused.all_axes)
def _softmax(x: Tensor, dim: int, op: str) -> Tensor:
    return _along(op, x, dim)


def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Turns scores into shares that add up to 1 along an axis: each `exp(x)` over their sum.

    >>> hy.softmax(hy.tensor([3.0, 3.0, -hy.inf]), 0)
    tensor([0.5, 0.5, 0. ])
    """
    return _softmax(converted(input, dtype or input.dtype), dim, "softmax")


def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays finite where a share would round to 0."""
    return _softmax(converted(input, dtype or input.dtype), dim, "log_softmax")


def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sum along an axis.

    >>> hy.tensor([1, 2, 3]).cumsum(0)
    tensor([1, 3, 6])
    """
    return _along("cumsum", summable(input, dtype), dim)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """The positions that would sort an axis. Equal elements keep their order, whatever `stable` says."""
    return dispatch.laid_out(_along("argsort", input, dim, descending=descending), layout.preserved(input))


def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> ValuesAndIndices:
    """`(values, indices)`: the elements in order along an axis, and where each came from. Equal ones keep their
    order.

    >>> values, indices = hy.tensor([30, 10, 20]).sort()
    >>> values, indices
    (tensor([10, 20, 30]), tensor([1, 2, 0]))
    """
    indices = argsort(input, dim, descending)
    return ValuesAndIndices(dispatch.laid_out(indexing.gather(input, dim, indices), layout.preserved(input)), indices)


def _selection_work(x: Tensor, *_: object) -> int:
    return 4 * fused.largest(x)


@fused.fused(fused.all_axes, _selection_work)
def _leading(x: Tensor, axis: int, descending: bool, count: sizes.Size | None) -> Tensor:
    """The first positions in sorted order, or all. A program finds a few without sorting the rest."""
    order = argsort(x, axis, descending)
    return order if count is None else dispatch.unlinked(strided(order, axis, 0, count))


def topk(input: Tensor, k: SizeLike, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """`(values, indices)` of the `k` largest or smallest elements along an axis, in order whatever `sorted` says.

    >>> hy.tensor([1, 9, 4, 7]).topk(2).indices
    tensor([1, 3])
    """
    if input.ndim == 0:
        require_at_least(1, as_size(k), lambda: f"topk: k={k} exceeds the one element of a 0-d tensor")
        return sort(input, dim)
    axis, count = axis_of(dim, input.ndim), as_size(k)
    require_at_least(input._type.shape[axis], count, lambda: f"topk: k={k} exceeds dim {dim} of {list(input.shape)}")
    length, room = input._type.shape[axis], count
    if isinstance(count, int) and count > 0 and dispatch.on_host(input) and fused.pays_off(_selection_work(input)):
        room = sizes.minimum(1 << (count - 1).bit_length(), length)  # few programs then serve every k
    order = _leading(input.detach(), axis, bool(largest), None if room == length else room)
    indices = order if room == count else dispatch.unlinked(strided(order, axis, 0, count))
    return ValuesAndIndices(indexing.gather(input, axis, indices), indices)
