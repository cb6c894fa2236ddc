"""Pooling and unpooling, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from hybrid.core import dispatch, fused, tape
from hybrid.core.storage import Order
from hybrid.core.traced_size import as_shape
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Size, ceildiv, product
from hybrid.nn.functional.half import narrowed
from hybrid.nn.functional.windows import Ints, image_order, in_each_rank, per_axis
from hybrid.ops import shapes, spatial
from hybrid.ops.promotion import widened
from hybrid.tensors import Tensor


def _pooling_order(x: Tensor, pool: Callable[..., Tensor], *_: object) -> Order:
    by_rows = x.ndim == 3 and pool is spatial.max_pool and not (x.requires_grad and tape.grad_mode.get())
    return None if by_rows else image_order(x)


@fused.fused(fused.all_but_channels, fused.many_passes, _pooling_order)
def _pool(x: Tensor, pool: Callable[..., Tensor], geometry: tuple[Any, ...]) -> Tensor:
    return pool(x, *geometry)


def _pooling(x: Tensor, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints) -> tuple[Any, ...]:
    rank = x.ndim - 2
    kernel, pads = per_axis("kernel_size", kernel_size, rank), per_axis("padding", padding, rank, 0)
    if any(2 * each > length for each, length in zip(pads, kernel, strict=True)):
        raise ArgumentError(f"padding may be at most half the kernel size, got {padding} for {kernel_size}")
    unset = stride is None or (isinstance(stride, tuple | list) and not stride)
    strides = kernel if unset else per_axis("stride", stride, rank)
    return kernel, strides, tuple((each, each) for each in pads), per_axis("dilation", dilation, rank)


def _max_pool(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window, and on request its offset in its channel."""
    geometry: Any = (*_pooling(input, kernel_size, stride, padding, dilation), ceil_mode)
    maxima = _pool(input, spatial.max_pool, geometry)
    if not return_indices:
        return maxima
    return maxima, spatial.places_of_maxima(input.detach(), maxima.detach(), *geometry) % product(input._type.shape[2:])


def _avg_pool(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window."""
    if not input.dtype.is_floating_point:
        raise DTypeError(f"avg_pool: expected a floating-point tensor, got {input.dtype}")
    geometry = _pooling(input, kernel_size, stride, padding, 1)
    if divisor_override is not None:
        if divisor_override == 0:
            raise ArgumentError("avg_pool: divisor_override must not be 0")
        windows = spatial.pooling_windows(widened(input), *geometry, ceil_mode, 0)  # type: ignore[call-arg]
        return narrowed(windows.sum(range(input.ndim, windows.ndim)) / divisor_override, input)
    return _pool(input, spatial.average_pool, (*geometry, ceil_mode, count_include_pad))


def _adaptive(x: Tensor, output_size: Any, reduce: Callable[[Tensor, tuple[int, ...]], Tensor]) -> Tensor:
    """Reduces each cell of an even grid, the last axis first. Neighbouring cells may overlap."""
    rank = x.ndim - 2
    counts = tuple(output_size) if isinstance(output_size, tuple | list) else (output_size,) * rank
    if len(counts) != rank:
        raise ArgumentError(f"output_size: expected one integer or {rank}, got {output_size!r}")
    per_axis("output_size", [1 if count is None else count for count in counts], rank)
    if set(counts) == {1}:
        return reduce(x, tuple(range(2, x.ndim)))
    if set(counts) == {None}:
        return x.clone()
    for axis, count in reversed(list(enumerate(counts, 2))):
        size = x._type.shape[axis]
        if count is not None and isinstance(size, int) and size % count == 0:
            x = reduce(x.unflatten(axis, (count, size // count)), (axis + 1,)).squeeze(axis + 1)
        elif count is not None:
            x = shapes.cat([reduce(x.narrow(axis, *cell), (axis,)) for cell in _cells(size, count)], axis)
    return x


def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
    """The mean of each cell of an even grid."""
    return dispatch.laid_out(_adaptive(input, output_size, lambda x, axes: x.mean(axes, True)), image_order(input))


def _cells(size: Size, count: int) -> list[tuple[Size, Size]]:
    """The start and the length of each."""
    return [(start := cell * size // count, ceildiv((cell + 1) * size, count) - start) for cell in range(count)]


def _adaptive_max_pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """The largest element of each cell of an even grid, and on request its offset in its channel."""
    maxima = dispatch.laid_out(_adaptive(input, output_size, spatial.window_max), image_order(input))
    if not return_indices:
        return maxima
    x, extents = input.detach(), input._type.shape[2:]
    places = dispatch.apply("iota", length=product(extents)).to(x.device).view(extents).expand_as(x)
    for axis in reversed(range(2, x.ndim)):
        cells = _cells(x._type.shape[axis], maxima.shape[axis])
        best = shapes.cat([x.narrow(axis, *cell).argmax(axis, True) + cell[0] for cell in cells], axis)
        x, places = x.gather(axis, best), places.gather(axis, best)
    return maxima, places


def _lp_pool(
    input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """The root of the sum of each window's powers."""
    if norm_type == 0 or math.isinf(norm_type):
        raise ArgumentError(f"lp_pool: expected a finite norm_type other than 0, got {norm_type}")
    taps = math.prod(per_axis("kernel_size", kernel_size, input.ndim - 2))
    sums = _avg_pool(widened(input) ** norm_type, kernel_size, stride, 0, ceil_mode) * taps
    return narrowed(sums.masked_fill(sums == 0, 0) ** (1 / norm_type), input)  # a window of zeros gets no gradient


def _max_unpool(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each maximum back at the place that pooling reported."""
    kernel, strides, pads, _ = _pooling(input, kernel_size, stride, padding, 1)
    shapes.require_shape("max_unpool: indices", indices, input._type.shape[-max(indices.ndim, input.ndim - 1) :])
    axes = zip(input._type.shape[2:], kernel, strides, pads, strict=True)
    extents = tuple((size - 1) * step + length - sum(pad) for size, length, step, pad in axes)
    if output_size is not None:
        if not len(kernel) <= len(output_size) <= input.ndim:
            raise ShapeError(f"max_unpool: expected {len(kernel)} sizes as output_size, got {list(output_size)}")
        extents = as_shape([output_size])[-len(kernel) :]
    values, places = input.flatten(2), indices.reshape_as(input).flatten(2)
    blank = input.new_zeros(*input.shape[:2], product(extents))
    # Windows that overlap may share a place. As in PyTorch, each of them gets its gradient.
    placed = blank.scatter(2, places, values.detach())
    if input.requires_grad:
        placed = placed.scatter_add(2, places, (values - values.detach()).nan_to_num())
    return placed.unflatten(2, extents)


max_pool1d, max_pool2d, max_pool3d = in_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = in_each_rank(_avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = in_each_rank(_lp_pool)
max_unpool1d, max_unpool2d, max_unpool3d = in_each_rank(_max_unpool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = in_each_rank(adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = in_each_rank(_adaptive_max_pool)
