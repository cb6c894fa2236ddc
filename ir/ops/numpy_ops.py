"""NumPy implementations of the primitives that are more than one NumPy call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hybrid.ir.base.dtypes import Array, DType, as_dtype
from hybrid.ir.base.errors import OutOfRangeError

_ERF_STEPS, _ERF_END, _ERF_DEGREE = 256, 6, 5
_PLAIN_SUM_LIMIT = 4096
_WIDE_UPDATE = 256  # elements at one index, from which a loop in Python is the faster


@cache
def _erf_series() -> Array:
    """Taylor coefficients of erf around each multiple of 1/256; its derivatives are Hermite polynomials."""
    centres = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    slope = 2 / math.sqrt(math.pi) * np.exp(-centres * centres)
    rows = [np.array([math.erf(centre) for centre in centres])]
    for n in range(1, _ERF_DEGREE + 1):
        rows.append(slope * np.polynomial.hermite.hermval(-centres, [0] * (n - 1) + [1]) / math.factorial(n))
    return np.stack(rows)


def erf(x: Array) -> Array:
    magnitude = np.minimum(np.abs(x, dtype=np.float64), _ERF_END)
    nearest = np.rint(np.fmin(magnitude, _ERF_END) * _ERF_STEPS).astype(np.intp)
    distance = magnitude - nearest / _ERF_STEPS
    total = np.zeros(x.shape)
    for coefficients in _erf_series()[::-1]:
        total = total * distance + coefficients[nearest]
    return np.asarray(np.copysign(total, x), x.dtype)


def div(a: Array, b: Array) -> Any:
    """Integers round towards zero, and give 0 for a divisor of 0."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind != "i":
        # With a 0-d exponent NumPy swaps in sqrt and its like, which differ at -0 and -infinity.
        return np.power(base, exponent + np.zeros(base.shape, base.dtype))
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def bounded(index: Array, limit: int) -> Array:
    unsigned = index.view(np.uint64) if index.dtype == np.int64 else index.astype(np.uint64)  # negative is now huge
    if index.size and np.maximum.reduce(unsigned, None) >= limit:
        culprit = index.min() if index.min() < 0 else index.max()
        raise OutOfRangeError(f"index {culprit} is out of range for a size of {limit}")
    return index


def region(starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    slices = (
        slice(start, stop if (stop := start + count * step) >= 0 else None, step) if count else slice(0, 0)
        for start, step, count in zip(starts, steps, shape, strict=True)
    )
    return (*slices, ...)


def broadcast(x: Array, shape: Sequence[int]) -> Any:
    if not (x.flags.c_contiguous and x.size):
        return np.broadcast_to(x, shape)
    strides = [0] * (len(shape) - x.ndim) + [step * (size != 1) for size, step in zip(x.shape, x.strides, strict=True)]
    view = np.ndarray(shape, x.dtype, x, 0, strides)  # in a fifth of the time
    view.setflags(write=False)
    return view


def slice_(x: Array, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Any:
    return x[region(starts, steps, shape)]


def place(base: Array, x: Array, starts: Sequence[int], steps: Sequence[int]) -> Array:
    result = base.copy()
    result[region(starts, steps, x.shape)] = x
    return result


def window(x: Array, axis: int, length: int, stride: int, dilation: int) -> Any:
    count, step = (x.shape[axis] - (length - 1) * dilation - 1) // stride + 1, x.strides[axis]
    shape = (*x.shape[:axis], count, length, *x.shape[axis + 1 :])
    strides = (*x.strides[:axis], step * stride, step * dilation, *x.strides[axis + 1 :])
    return as_strided(x, shape, strides, writeable=False)


def reduction(op: str, dtype: DType, shape: Sequence[Any], axes: tuple[int, ...]) -> Callable[[Array], Any]:
    """A sum, max or min, for operands of one type."""
    if op != "sum":
        fold, start = (np.maximum, dtype.limits[0]) if op == "max" else (np.minimum, dtype.limits[1])
        return lambda x: fold.reduce(x, axes, keepdims=True, initial=start)
    # NumPy adds in plain order along all but a contiguous axis, which loses long float32 sums.
    own = dtype.numpy
    if not (dtype.is_half or (dtype.is_floating_point and math.prod(shape[axis] for axis in axes) > _PLAIN_SUM_LIMIT)):
        return lambda x: np.add.reduce(x, axes, own, keepdims=True)
    in_pairs = not dtype.is_half and axes == tuple(range(len(shape) - len(axes), len(shape)))

    def long_sum(x: Array) -> Any:
        wide = own if in_pairs and x.flags.c_contiguous else np.float64
        return np.add.reduce(x, axes, wide, keepdims=True).astype(own, copy=False)

    return long_sum


def reducing(op: str) -> Callable[..., Any]:
    return lambda x, axes: reduction(op, as_dtype(x.dtype), x.shape, axes)(x)


def cumsum(x: Array, axis: int) -> Array:
    return np.cumsum(x, axis, np.float64 if as_dtype(x.dtype).is_floating_point else x.dtype).astype(x.dtype)


def argsort(x: Array, axis: int, descending: bool, keep: int | None = None) -> Any:
    """Stable in both directions; NaN counts as the largest value."""
    if keep is not None:
        return np.take(argsort(x, axis, descending), range(keep), axis)
    x = _widened(x)
    if descending:
        backwards = (slice(None),) * axis + (slice(None, None, -1),)
        return x.shape[axis] - 1 - argsort(x[backwards], axis, False)[backwards]
    return x.argsort(axis, "stable").astype(np.int64, copy=False)


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.itemsize == 2 and as_dtype(x.dtype).is_half else x


def matmul(a: Array, b: Array, dtype: DType | None = None, coarse: bool = False, small_quads: bool = False) -> Any:
    if dtype is not None:
        a, b = a.astype(dtype.numpy), b.astype(dtype.numpy)
    rows = a
    if b.ndim == 2 and a.ndim > 2:  # one large product is faster than a batch of small ones
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    result = np.matmul(_widened(rows), _widened(b)).astype(a.dtype, copy=False)
    return result if rows is a else result.reshape(*a.shape[:-1], b.shape[-1])


def conv(
    x: Array,
    weight: Array,
    strides: Sequence[int],
    pads: Sequence[Any],
    dilations: Sequence[int],
    groups: int,
    dtype: DType | None = None,
    fill: int | None = None,
    small_sums: bool = False,
) -> Any:
    *kernel, group_channels, channels = weight.shape
    rank, taps = len(kernel), math.prod(kernel)
    patches = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill or 0) if any(map(any, pads)) else x
    for axis in reversed(range(rank)):
        patches = window(patches, axis + 1, kernel[axis], strides[axis], dilations[axis])
    patches = patches.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
    positions = patches.shape[: rank + 1]
    rows = patches.reshape(math.prod(positions), taps, groups, group_channels).transpose(2, 0, 1, 3)
    columns = weight.reshape(taps * group_channels, groups, channels // groups).transpose(1, 0, 2)
    result = matmul(rows.reshape(groups, rows.shape[1], taps * group_channels), columns, dtype)
    return result.transpose(1, 0, 2).reshape(*positions, channels)


def filter_gradient(x: Array, gradient: Array, top: int, left: int, parts: int, **_: int) -> Array:
    """How the sum divides among the parts is left open."""
    height, width, columns = gradient.shape[1:]
    x = np.pad(x, [(0, 0), (top, height + 2), (left, width + 2), (0, 0)])
    result = np.zeros((parts, x.shape[-1], 9, columns), x.dtype)
    for tap, (i, j) in enumerate(np.ndindex(3, 3)):
        result[0, :, tap] = np.tensordot(x[:, i : i + height, j : j + width], gradient, ((0, 1, 2), (0, 1, 2)))
    return result


def attend(scores: Array, values: Array, zero_nan_rows: bool = False, narrow: bool = False) -> Any:
    wide = _widened(scores)
    weights = np.exp(wide - wide.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    if zero_nan_rows:
        weights[np.isnan(weights)] = 0
    return matmul(weights, values).astype(scores.dtype, copy=False)


def take(x: Array, index: Array, axis: int) -> Any:
    index = bounded(index, x.shape[axis])
    if x.flags.c_contiguous or not index.ndim:
        return x.take(index, axis)
    return x[(slice(None),) * axis + (index,)]  # np.take would first copy all of it


def scatter(base: Array, index: Array, updates: Array, axis: int, combine: str) -> Array:
    if combine in ("add", "mul") and as_dtype(base.dtype).is_half:  # rounded once, as in a kernel
        return scatter(base.astype(np.float32), index, updates.astype(np.float32), axis, combine).astype(base.dtype)
    result, where = base.copy(), (slice(None),) * axis + (bounded(index, base.shape[axis]),)
    if combine == "set":
        result[where] = updates
        return result
    fold = getattr(np, "multiply" if combine == "mul" else combine)
    outer, size, inner = math.prod(base.shape[:axis]), base.shape[axis], math.prod(base.shape[axis + 1 :])
    if outer * inner >= _WIDE_UPDATE:
        rows, parts = result.reshape(outer, size, inner), updates.reshape(outer, index.size, inner)
        for number, position in enumerate(index.flat):
            fold(rows[:, position], parts[:, number], out=rows[:, position])
        return result
    offsets = index.reshape(-1)  # `at` is many times as fast with one axis
    if outer * inner != 1:
        offsets = (np.arange(outer)[:, None, None] * size + offsets[:, None]) * inner + np.arange(inner)
    fold.at(result.reshape(-1), offsets.reshape(-1), updates.reshape(-1))
    return result
