"""Padding and convolution, with PyTorch's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hybrid.core import dispatch, fused, layout
from hybrid.core.storage import Order
from hybrid.core.traced_size import as_shape
from hybrid.ir.base.dtypes import is_integer
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.sizes import Size
from hybrid.ops import padding, spatial
from hybrid.tensors import Tensor

Ints: TypeAlias = int | Sequence[int]


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each spatial axis."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank) or not all(is_integer(each) and each >= least for each in values):
        raise ArgumentError(f"{name}: expected one integer or {rank}, each at least {least}, got {value!r}")
    return tuple(map(int, values)) * (rank // len(values))


def in_each_rank(function: Callable[..., Any]) -> list[Callable[..., Tensor]]:
    return [_spatial(function, rank) for rank in (1, 2, 3)]


def _spatial(function: Callable[..., Any], rank: int) -> Callable[..., Tensor]:
    """The function for one count of spatial axes, on inputs with or without a batch axis."""
    name = f"{function.__name__.lstrip('_')}{rank}d"

    def call(input: Tensor, *args: Any, **options: Any) -> Any:
        if input.ndim == rank + 1:
            result = call(input.unsqueeze(0), *args, **options)
            return tuple(each.squeeze(0) for each in result) if isinstance(result, tuple) else result.squeeze(0)
        if input.ndim != rank + 2:
            raise ShapeError(f"{name}: expected {rank + 1} or {rank + 2} axes, got shape {list(input.shape)}")
        return function(input, *args, **options)

    functools.update_wrapper(call, function)
    call.__name__ = call.__qualname__ = name
    return call


def pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Tensor:
    """Adds elements at the edges. `pad` is (before, after) for the last axis, then for the one before it, and so on.

    `mode` is "constant", "reflect", "replicate" or "circular".

    >>> F.pad(hy.tensor([1, 2]), (2, 1), value=9)
    tensor([9, 9, 1, 2, 9])
    """
    counts = as_shape([pad])
    if len(counts) % 2 or len(counts) > 2 * input.ndim:
        raise ArgumentError(f"pad: expected a pair of counts for up to {input.ndim} axes, got {list(counts)}")
    pairs: list[tuple[Size, Size]] = [(0, 0)] * (input.ndim - len(counts) // 2)
    pairs += reversed(list(zip(counts[::2], counts[1::2], strict=True)))
    if mode == "constant":
        padded = padding.pad(input, pairs, value or 0)
        cropped = padded._storage is input._storage
        return padded.clone() if cropped else dispatch.laid_out(padded, layout.like_image(input))
    if mode not in ("reflect", "replicate", "circular") or value:
        raise ArgumentError(
            f"pad: expected 'constant', or with no value 'reflect', 'replicate' or 'circular': {mode!r}"
        )
    return _with_own_elements(input, tuple(pairs), mode)


@fused.fused(
    fused.all_axes, fused.many_passes, lambda x, pairs, mode: None if mode == "circular" else layout.like_image(x)
)
def _with_own_elements(x: Tensor, pairs: padding.Pads, mode: str) -> Tensor:
    result = x
    for axis, (before, after) in enumerate(pairs):
        if (before, after) != (0, 0):
            result = padding.padded_with_own(result, axis, before, after, mode)
    return x.clone() if result is x else result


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
    return tuple(weight.shape[2:])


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
    """Slides a weight of `[outputs, inputs / groups, *kernel]` over the input."""
    kernel = _kernel_of(weight, input)
    strides, dilations = per_axis("stride", stride, len(kernel)), per_axis("dilation", dilation, len(kernel))
    pads = convolution_pads(padding, kernel, strides, dilations)
    return _convolution(input, weight, bias, spatial.convolve, (strides, tuple(pads), dilations, groups))


def _convolution_work(x: Tensor, weight: Tensor, *_: object) -> float:
    return float(x.numel() * weight.numel() / max(x.shape[1], 1) / 8)


def image_order(x: Tensor) -> Order:
    """A sequence counts as an image of one row."""
    if x.ndim != 3 or not layout.is_turned(x):
        return layout.like_image(x)
    (batch, channels, length), (outer, middle, inner) = x._type.shape, layout.strides_of(x)
    return layout.image_order((batch, channels, 1, length), (outer, middle, length * inner, inner)) and (0, 2, 1)


def _convolution_order(x: Tensor, weight: Tensor, *_: object) -> Order:
    kept = layout.is_turned(x) and (x.ndim == 4 or x.is_contiguous())  # PyTorch first makes a sequence contiguous
    return (image_order(x) if kept else None) or image_order(weight)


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
    """The transpose of a convolution, with a weight of `[inputs, outputs / groups, *kernel]`."""
    kernel = _kernel_of(weight, input)
    strides, dilations = per_axis("stride", stride, len(kernel)), per_axis("dilation", dilation, len(kernel))
    pads = per_axis("padding", padding, len(kernel), 0)
    extras = per_axis("output_padding", output_padding, len(kernel), 0)
    if groups < 1 or weight.shape[0] % groups:
        raise ArgumentError(f"{weight.shape[0]} input channels do not divide into {groups} groups")
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True)):
        raise ArgumentError(f"output_padding must be below the stride or the dilation, got {output_padding}")
    return _convolution(input, weight, bias, _transposed, (strides, pads, extras, dilations, groups))


def _transposed(x: Tensor, weight: Tensor, strides: Any, pads: Any, extras: Any, dilations: Any, groups: int) -> Tensor:
    axes = zip(x._type.shape[2:], weight.shape[2:], strides, pads, extras, dilations, strict=True)
    extents = [
        (n - 1) * stride + (k - 1) * dilation + 1 - 2 * pad + extra for n, k, stride, pad, extra, dilation in axes
    ]
    return spatial.convolve_transposed(x, weight, extents, strides, [(each, each) for each in pads], dilations, groups)


conv1d, conv2d, conv3d = in_each_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = in_each_rank(_conv_transpose)
