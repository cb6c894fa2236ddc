"""Running products, extremes and sums of exponentials, and differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import DType, bool_
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import maximum
from hybrid.ops import control, creation, indexing, padding, shapes
from hybrid.ops.elementary import logaddexp, times_power_of_2
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted, widened
from hybrid.ops.reductions import ValuesAndIndices, summable

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _running(combine: Callable[..., Sequence[Tensor]], parts: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
    """Each prefix folded by `combine(*earlier, *later)`, which is associative.

    A fixed length takes a pass for each doubling of the reach. A dynamic one takes a loop.
    """
    if parts[0].ndim == 0:
        return [shapes.view(each, ()) for each in _running(combine, [shapes.view(x, 1) for x in parts], dim)]
    axis = shapes.axis_of(dim, parts[0].ndim)
    length = parts[0]._type.shape[axis]
    if not isinstance(length, int):
        return _looped(combine, parts, axis)
    parts = [each.clone() for each in parts] if length < 2 else parts
    for reach in (1 << bit for bit in range(max(length - 1, 0).bit_length())):
        joined = combine(*(shapes.strided(x, axis, start, length - reach) for start in (0, reach) for x in parts))
        parts = [shapes.cat([shapes.strided(x, axis, 0, reach), y], axis) for x, y in zip(parts, joined, strict=True)]
    return parts


def _looped(combine: Callable[..., Sequence[Tensor]], parts: Sequence[Tensor], axis: int) -> Sequence[Tensor]:
    rows = [shapes.movedim(each, axis, 0) for each in parts]

    def step(*values: Tensor) -> Any:
        *both, position = values
        joined = [where(position == 0, x, y) for x, y in zip(both[len(rows) :], combine(*both), strict=True)]
        return joined, joined

    start = [creation.zeros(each._type.shape[1:], dtype=each.dtype) for each in rows]
    _, stacked = control.scan(step, start, [*rows, dispatch.apply("iota", length=rows[0]._type.shape[0])])
    return [shapes.movedim(each, 0, axis) for each in stacked]


def _products(x: Tensor, dim: int) -> Tensor:
    return _running(lambda a, b: [a * b], [x], dim)[0]


def _levelled(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """With factors above 1, a run inside a prefix may overflow or vanish though no prefix does.

    So powers of 2, which round nothing, keep each prefix near 1. It gives those prefixes, and their exponents.
    """
    logs = x.detach().abs().log() / math.log(2)
    exponents = _running(lambda a, b: [a + b], [where(logs.isfinite(), logs, 0)], axis)[0].round()
    earlier, _ = _neighbours(padding.pad(exponents, [(int(each == axis), 0) for each in range(x.ndim)]), axis)
    return _products(times_power_of_2(x, earlier - exponents), axis), exponents


def _levelled_products(x: Tensor, axis: int) -> Tensor:
    """The first 0 is multiplied in last, so that the gradient meets it before anything that overflows."""
    is_zero = x == 0
    if dispatch.on_host(x) and not is_zero.any():
        return times_power_of_2(*_levelled(x, axis))
    zeros = is_zero.cumsum(axis)
    is_first = is_zero & (zeros == 1)
    factor = where(zeros > 0, where(is_first, x, 0).sum(axis, True), 1)
    levelled, exponents = _levelled(where(is_first, 1, x), axis)
    rest = times_power_of_2(levelled, exponents)
    overflows = (zeros > 0) & rest.isinf()
    return where(overflows, times_power_of_2(factor * levelled.detach(), exponents), factor * where(overflows, 0, rest))


def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running product."""
    x = summable(input, dtype)
    if x.ndim and x.dtype.is_floating_point and not (dispatch.on_host(x) and (x.detach().abs() <= 1).all()):
        return converted(_levelled_products(widened(x), shapes.axis_of(dim, x.ndim)), x.dtype)
    return converted(_products(widened(x), dim), x.dtype)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))`, without overflow."""
    return converted(_running(lambda a, b: [logaddexp(a, b)], [widened(input)], dim)[0], input.dtype)


def _running_extreme(x: Tensor, dim: int, beats: Callable[[Tensor, Tensor], Tensor]) -> ValuesAndIndices:
    def combine(best: Tensor, at: Tensor, later: Tensor, later_at: Tensor) -> Sequence[Tensor]:
        wins = beats(later, best) | later.isnan()
        return where(wins, later, best), where(wins, later_at, at)

    shape = x._type.shape or (1,)
    places = shapes.expand(indexing.positions(shape, shapes.axis_of(dim, len(shape))).to(x.device), shape)
    indices = _running(combine, [x.detach(), shapes.view_as(places, x)], dim)[1]
    return ValuesAndIndices(indexing.gather(x, dim, indices) if x.ndim else x.clone(), indices)


def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running maximum, and where it last occurred."""
    return _running_extreme(input, dim, lambda a, b: a >= b)


def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running minimum, and where it last occurred."""
    return _running_extreme(input, dim, lambda a, b: a <= b)


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    key = (slice(None),) * shapes.axis_of(dim, x.ndim)
    later = x[(*key, slice(1, None))]
    return shapes.strided(x, len(key), 0, maximum(later._type.shape[len(key)], 0)), later


def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element less the one before it, `n` times over.

    >>> hy.tensor([1, 4, 9]).diff()
    tensor([3, 5])
    """
    if n < 0:
        raise ArgumentError(f"diff: expected n >= 0, got {n}")
    x = shapes.cat([each for each in (prepend, input, append) if each is not None] if n else [input], dim)
    for _ in range(n):
        earlier, later = _neighbours(x, dim)
        x = later ^ earlier if x.dtype is bool_ else later - earlier
    return x


def _trapezoids(y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> Tensor:
    if x is not None and dx is not None:
        raise ArgumentError("trapezoid: expected x or dx, not both")
    axis = shapes.axis_of(dim, y.ndim) - y.ndim
    earlier, later = _neighbours(y, axis)
    if x is None:
        return (earlier + later) * ((1 if dx is None else dx) / 2)
    if x.ndim == 1:
        shapes.require_shape("trapezoid: x", x, [y._type.shape[axis]])
        x = shapes.view(x, -1, *[1] * (-axis - 1))
    return (earlier + later) * diff(x, dim=axis) / 2


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """The integral by the trapezoid rule, over the points `x` or in steps of `dx`."""
    return _trapezoids(y, x, dx, dim).sum(shapes.axis_of(dim, y.ndim) - y.ndim)


def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """`trapezoid` up to each point after the first."""
    return _trapezoids(y, x, dx, dim).cumsum(shapes.axis_of(dim, y.ndim) - y.ndim)
