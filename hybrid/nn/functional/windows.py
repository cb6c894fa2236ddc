"""Padding, convolution and pooling, with PyTorch's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hybrid.core import dispatch, fused, layout, tape
from hybrid.core.storage import Order
from hybrid.core.traced_size import as_shape
from hybrid.ir.base.dtypes import is_integer
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.sizes import Size, ceildiv, maximum, minimum
from hybrid.ir.base.types import require_at_least
from hybrid.ops import shapes, spatial
from hybrid.tensors import Tensor

Ints: TypeAlias = int | Sequence[int]


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each spatial axis."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank) or not all(is_integer(each) and each >= least for each in values):
        raise ArgumentError(f"{name}: expected one integer or {rank}, each at least {least}, got {value!r}")
    return tuple(map(int, values)) * (rank // len(values))


def _spatial(function: Callable[..., Tensor], rank: int) -> Callable[..., Tensor]:
    """The function for one count of spatial axes, on inputs with or without a batch axis."""
    name = f"{function.__name__.lstrip('_')}{rank}d"

    def call(input: Tensor, *args: Any, **options: Any) -> Tensor:
        if input.ndim == rank + 1:
            return call(input.unsqueeze(0), *args, **options).squeeze(0)
        if input.ndim != rank + 2:
            raise ShapeError(f"{name}: expected {rank + 1} or {rank + 2} axes, got shape {list(input.shape)}")
        return function(input, *args, **options)

    functools.update_wrapper(call, function)
    call.__name__ = call.__qualname__ = name
    return call


def pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` is (before, after) for the last axis, then for the one before it, and so on."""
    counts = as_shape([pad])
    if len(counts) % 2 or len(counts) > 2 * input.ndim:
        raise ArgumentError(f"pad: expected a pair of counts for up to {input.ndim} axes, got {list(counts)}")
    pairs: list[tuple[Size, Size]] = [(0, 0)] * (input.ndim - len(counts) // 2)
    pairs += reversed(list(zip(counts[::2], counts[1::2], strict=True)))
    if mode == "constant":
        padded = spatial.pad(input, pairs, value or 0)
        cropped = padded._storage is input._storage
        return padded.clone() if cropped else dispatch.laid_out(padded, layout.like_image(input))
    if mode not in ("reflect", "replicate", "circular") or value:
        raise ArgumentError(
            f"pad: expected 'constant', or with no value 'reflect', 'replicate' or 'circular': {mode!r}"
        )
    result = input
    for axis, (before, after) in enumerate(pairs):
        if (before, after) != (0, 0):
            result = _extended(result, axis, before, after, mode)
    return dispatch.laid_out(
        input.clone() if result is input else result, None if mode == "circular" else layout.like_image(input)
    )


def _extended(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    if mode == "circular":  # it wraps round what is left after cropping
        x = spatial.pad(x, [*[(0, 0)] * axis, (minimum(before, 0), minimum(after, 0))])
        before, after = maximum(before, 0), maximum(after, 0)
    size = x._type.shape[axis]
    room = {"reflect": size - 1, "circular": size}.get(mode)
    for count in (before, after) if room is not None else ():
        require_at_least(room or 0, count, lambda: f"pad: cannot {mode}-pad a size of {size} by {before} and {after}")
    return spatial.extended(x, axis, before, after, mode)


def convolution_pads(
    padding: Ints | str, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[tuple[int, int]]:
    if padding == "same":
        if set(strides) != {1}:
            raise ArgumentError(f"padding='same' needs a stride of 1, got {list(strides)}")
        spans = [(length - 1) * dilation for length, dilation in zip(kernel, dilations, strict=True)]
        return [(span // 2, span - span // 2) for span in spans]
    return [(each, each) for each in per_axis("padding", 0 if padding == "valid" else padding, len(kernel), 0)]


def _kernel_of(weight: Tensor, input: Tensor) -> tuple[int, ...]:
    if weight.ndim != input.ndim:
        raise ShapeError(f"expected a weight of {input.ndim} axes, got shape {list(weight.shape)}")
    return weight.shape[2:]


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.shape != x.shape[1:2]:
        raise ShapeError(f"expected a bias of shape [{x.shape[1]}], got {list(bias.shape)}")
    return x if bias is None else x + bias.view(-1, *[1] * (x.ndim - 2))


def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    kernel = _kernel_of(weight, input)
    strides, dilations = per_axis("stride", stride, len(kernel)), per_axis("dilation", dilation, len(kernel))
    pads = convolution_pads(padding, kernel, strides, dilations)
    return _convolution(input, weight, bias, spatial.convolve, (strides, tuple(pads), dilations, groups))


def _convolution_work(x: Tensor, weight: Tensor, *_: object) -> float:
    return float(x.numel() * weight.numel() / max(x.shape[1], 1) / 8)


def _image_order(x: Tensor) -> Order:
    """A sequence counts as an image of one row."""
    if x.ndim != 3 or not layout.is_turned(x):
        return layout.like_image(x)
    (batch, channels, length), (outer, middle, inner) = x._type.shape, layout.strides_of(x)
    return layout.image_order((batch, channels, 1, length), (outer, middle, length * inner, inner)) and (0, 2, 1)


def _convolution_order(x: Tensor, weight: Tensor, *_: object) -> Order:
    kept = layout.is_turned(x) and (x.ndim == 4 or x.is_contiguous())  # PyTorch first makes a sequence contiguous
    return (_image_order(x) if kept else None) or _image_order(weight)


def _pooling_order(x: Tensor, pool: Callable[..., Tensor], *_: object) -> Order:
    by_rows = x.ndim == 3 and pool is spatial.max_pool and not (x.requires_grad and tape.grad_mode.get())
    return None if by_rows else _image_order(x)


@fused.fused(fused.all_but_channels, _convolution_work, _convolution_order)
def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, convolve: Callable[..., Tensor], geometry: Any
) -> Tensor:
    return _with_bias(convolve(x, weight, *geometry), bias)


def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    kernel = _kernel_of(weight, input)
    strides, dilations = per_axis("stride", stride, len(kernel)), per_axis("dilation", dilation, len(kernel))
    pads, extras = (
        per_axis("padding", padding, len(kernel), 0),
        per_axis("output_padding", output_padding, len(kernel), 0),
    )
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True)):
        raise ArgumentError(f"output_padding must be below the stride or the dilation, got {output_padding}")
    return _convolution(input, weight, bias, _transposed, (strides, pads, extras, dilations, groups))


def _transposed(x: Tensor, weight: Tensor, strides: Any, pads: Any, extras: Any, dilations: Any, groups: int) -> Tensor:
    axes = zip(x._type.shape[2:], weight.shape[2:], strides, pads, extras, dilations, strict=True)
    extents = [
        (n - 1) * stride + (k - 1) * dilation + 1 - 2 * pad + extra for n, k, stride, pad, extra, dilation in axes
    ]
    return spatial.convolve_transposed(x, weight, extents, strides, [(each, each) for each in pads], dilations, groups)


@fused.fused(fused.all_but_channels, fused.many_passes, _pooling_order)
def _pool(x: Tensor, pool: Callable[..., Tensor], geometry: tuple[Any, ...]) -> Tensor:
    return pool(x, *geometry)


def _pooling(x: Tensor, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints) -> tuple[Any, ...]:
    rank = x.ndim - 2
    kernel, pads = per_axis("kernel_size", kernel_size, rank), per_axis("padding", padding, rank, 0)
    if any(2 * each > length for each, length in zip(pads, kernel, strict=True)):
        raise ArgumentError(f"padding may be at most half the kernel size, got {padding} for {kernel_size}")
    strides = kernel if stride is None else per_axis("stride", stride, rank)
    return kernel, strides, tuple((each, each) for each in pads), per_axis("dilation", dilation, rank)


def _max_pool(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return _pool(input, spatial.max_pool, (*_pooling(input, kernel_size, stride, padding, dilation), ceil_mode))


def _avg_pool(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    geometry = _pooling(input, kernel_size, stride, padding, 1)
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
            cells = [(cell * size // count, ceildiv((cell + 1) * size, count)) for cell in range(count)]
            x = shapes.cat([reduce(x.narrow(axis, start, end - start), (axis,)) for start, end in cells], axis)
    return x


def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
    return dispatch.laid_out(_adaptive(input, output_size, lambda x, axes: x.mean(axes, True)), _image_order(input))


def _adaptive_max_pool(input: Tensor, output_size: Any) -> Tensor:
    return dispatch.laid_out(_adaptive(input, output_size, spatial.window_max), _image_order(input))


conv1d, conv2d = _spatial(_conv, 1), _spatial(_conv, 2)
conv_transpose1d, conv_transpose2d = _spatial(_conv_transpose, 1), _spatial(_conv_transpose, 2)
max_pool1d, max_pool2d = _spatial(_max_pool, 1), _spatial(_max_pool, 2)
avg_pool1d, avg_pool2d = _spatial(_avg_pool, 1), _spatial(_avg_pool, 2)
adaptive_avg_pool1d, adaptive_avg_pool2d = _spatial(adaptive_avg_pool, 1), _spatial(adaptive_avg_pool, 2)
adaptive_max_pool1d, adaptive_max_pool2d = _spatial(_adaptive_max_pool, 1), _spatial(_adaptive_max_pool, 2)
