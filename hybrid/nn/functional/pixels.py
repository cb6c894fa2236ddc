"""Moving an image's elements between its pixels and its channels."""

from __future__ import annotations

import math
from collections.abc import Callable

from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.sizes import Size, product
from hybrid.ir.base.types import require_equal
from hybrid.ir.ops.type_rules import window_count
from hybrid.nn.functional.windows import Ints, per_axis
from hybrid.ops import pixels, spatial
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor


def _require_multiple(name: str, input: Tensor, axis: int, factor: int) -> None:
    if factor < 1:
        raise ArgumentError(f"{name}: expected a positive factor, got {factor}")
    if input.ndim < 3:
        raise ShapeError(f"{name}: expected 3 or more axes, got shape {list(input.shape)}")
    size: Size = input._type.shape[axis]
    require_equal(size % factor, 0, lambda: f"{name}: {factor} does not divide {size} in shape {list(input.shape)}")


def _each_image(function: Callable[[Tensor, int], Tensor], input: Tensor, factor: int) -> Tensor:
    result = function(input.reshape(product(input._type.shape[:-3]), *input.shape[-3:]), factor)
    return result.view(*input.shape[:-3], *result.shape[1:]).clone()


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Turns [..., channels * r * r, height, width] into [..., channels, height * r, width * r].

    >>> F.pixel_shuffle(hy.ones(1, 8, 3, 3), 2).shape
    (1, 2, 6, 6)
    """
    _require_multiple("pixel_shuffle", input, -3, upscale_factor * abs(upscale_factor))
    return _each_image(pixels.pixel_shuffle, input, upscale_factor)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    for axis in (-2, -1):
        _require_multiple("pixel_unshuffle", input, axis, downscale_factor)
    return _each_image(pixels.pixel_unshuffle, input, downscale_factor)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleaves equal groups of channels."""
    _require_multiple("channel_shuffle", input, 1, groups)
    return input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2).flatten(1, 2).clone()


def _geometry(
    kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]], tuple[int, ...]]:
    kernel, pads = per_axis("kernel_size", kernel_size, 2), per_axis("padding", padding, 2, 0)
    return kernel, per_axis("stride", stride, 2), [(each, each) for each in pads], per_axis("dilation", dilation, 2)


def unfold(input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Tensor:
    """An image's sliding windows, as [batch, channels * taps, windows].

    >>> F.unfold(hy.ones(1, 2, 4, 4), kernel_size=3).shape
    (1, 18, 4)
    """
    if input.ndim == 3:
        return unfold(input.unsqueeze(0), kernel_size, dilation, padding, stride).squeeze(0)
    if input.ndim != 4:
        raise ShapeError(f"unfold: expected 3 or 4 axes, got shape {list(input.shape)}")
    windows = spatial.pooling_windows(input, *_geometry(kernel_size, dilation, padding, stride), False, 0)
    return windows.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3).clone()


def fold(
    input: Tensor, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """Adds up the windows that `unfold` gives into an image."""
    if input.ndim == 2:
        return fold(input.unsqueeze(0), output_size, kernel_size, dilation, padding, stride).squeeze(0)
    kernel, strides, pads, dilations = _geometry(kernel_size, dilation, padding, stride)
    _require_multiple("fold", input, 1, math.prod(kernel))
    extents = per_axis("output_size", output_size, 2)
    padded = [extent + sum(pad) for extent, pad in zip(extents, pads, strict=True)]
    count = product(map(window_count, padded, kernel, strides, dilations))
    require_shape("fold: the windows", input, (*input.shape[:2], count))
    return pixels.fold(input, extents, kernel, strides, pads, dilations)
