"""Convolution and pooling over any number of spatial axes, with uneven padding allowed.

Tensors are [batch, channels, *spatial], except where a name says channels last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch
from hybrid.core.stops import with_own_gradient
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import Number
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.sizes import Size
from hybrid.ops import shapes
from hybrid.ops.padding import Pads, pad
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import widened

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def patches(x: Tensor, first: int, kernel: Sequence[Any], strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
    """A view of the sliding windows along the axes from `first`; positions inside a window come last."""
    for axis, (length, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), first):
        windows = dispatch.apply("window", x, axis=axis, length=length, stride=stride, dilation=dilation)
        x = shapes.movedim(windows, axis + 1, -1)
    return x


def _channels_last_weight(x: Tensor, weight: Tensor, rank: int) -> Tensor:
    if not x.ndim == weight.ndim == rank + 2:
        raise ShapeError(
            f"a {rank}-D convolution expects {rank + 2} axes, got an input of shape {list(x._type.shape)} "
            f"and a weight of shape {list(weight._type.shape)}"
        )
    return weight.permute(*range(2, rank + 2), 1, 0)


def convolve(
    x: Tensor, weight: Tensor, strides: Sequence[int], pads: Pads, dilations: Sequence[int], groups: int
) -> Tensor:
    """The weight is [outputs, inputs / groups, *kernel]."""
    weight = _channels_last_weight(x, weight, len(strides))
    attrs = {"strides": tuple(strides), "pads": tuple(map(tuple, pads)), "dilations": tuple(dilations)}
    return shapes.movedim(dispatch.apply("conv", shapes.movedim(x, 1, -1), weight, **attrs, groups=groups), -1, 1)


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    extents: Sequence[Size],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """The transpose of `convolve` on an input whose spatial sizes are `extents`."""
    weight = _channels_last_weight(x, weight, len(strides))
    spread = spread_channels_last(shapes.movedim(x, 1, -1), weight, extents, strides, pads, dilations, groups)
    return shapes.movedim(spread, -1, 1)


def spread_channels_last(
    x: Tensor,
    weight: Tensor,
    extents: Sequence[Size],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """The transpose of the `conv` primitive: each position spreads its weighted window over the result."""
    *kernel, group_channels, channels = weight.shape
    rank, positions = len(kernel), x._type.shape[:-1]
    if x._type.shape[-1] != channels and isinstance(x._type.shape[-1], int):
        raise ShapeError(f"a transposed convolution expected {channels} input channels, got {x._type.shape[-1]}")
    grouped = weight.unflatten(-1, (groups, channels // groups))
    spans = [(length - 1) * dilation for length, dilation in zip(kernel, dilations, strict=True)]
    if group_channels == 1 and channels == groups and set(strides) != {1}:  # depthwise: multiplying zeros costs little
        reach = [(count - 1) * stride + 1 for count, stride in zip(positions[1:], strides, strict=True)]
        canvas = shapes.expand(dispatch.scalar_tensor(0, x.dtype), positions[0], *reach, channels)
        x = dispatch.apply("place", canvas, x, starts=(0,) * x.ndim, steps=(1, *strides, 1))
        return spread_channels_last(x, weight, extents, (1,) * rank, pads, dilations, groups)
    if set(strides) == {1}:  # a convolution with the mirrored kernel
        mirrored = grouped.flip(*range(rank)).transpose(-1, -3).flatten(-2)
        margins = [
            (span - before, extent + before - count)
            for span, (before, _), extent, count in zip(spans, pads, extents, positions[1:], strict=True)
        ]
        x = pad(x, [(0, 0), *((sizes.minimum(low, 0), sizes.minimum(high, 0)) for low, high in margins), (0, 0)])
        grown = tuple((sizes.maximum(low, 0), sizes.maximum(high, 0)) for low, high in margins)
        return dispatch.apply(
            "conv", x, mirrored, strides=tuple(strides), pads=grown, dilations=tuple(dilations), groups=groups
        )
    rows = x.reshape(sizes.product(positions), groups, channels // groups).transpose(0, 1)
    columns = grouped.reshape(math.prod(kernel) * group_channels, groups, channels // groups).permute(1, 2, 0)
    windows = shapes.movedim((rows @ columns).reshape(groups, *positions, *kernel, group_channels), 0, -2).flatten(-2)
    crops = []
    for axis in range(rank):
        reach = (positions[axis + 1] - 1) * strides[axis] + spans[axis] + 1
        windows = shapes.movedim(windows, rank + 1, axis + 2)
        attrs = {"extent": reach, "stride": strides[axis], "dilation": dilations[axis]}
        windows = dispatch.apply("overlap_add", windows, axis=axis + 1, **attrs)
        crops.append((-pads[axis][0], extents[axis] + pads[axis][0] - reach))
    return pad(windows, [(0, 0), *crops, (0, 0)])


def pooling_windows(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    ceil_mode: bool,
    fill: Number,
) -> Tensor:
    """[batch, channels, *positions, *kernel]. With `ceil_mode` a last window may overhang, if it starts on data."""
    return patches(_padded_to_pool(x, kernel, strides, pads, dilations, ceil_mode, fill), 2, kernel, strides, dilations)


def _padded_to_pool(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    ceil_mode: bool,
    fill: Number,
) -> Tensor:
    if x.ndim != len(kernel) + 2:
        raise ShapeError(f"{len(kernel)}-D pooling expects {len(kernel) + 2} axes, got shape {list(x._type.shape)}")
    pads = list(pads)
    for axis, (before, after) in enumerate(pads if ceil_mode else ()):
        size, stride, span = x._type.shape[axis + 2], strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        last = sizes.minimum(sizes.ceildiv(size + before + after - span, stride), (size + before - 1) // stride)
        pads[axis] = (before, last * stride + span - size - before)
    return pad(x, [(0, 0), (0, 0), *pads], fill)


@with_own_gradient
def window_max(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Keeps the axes. As in PyTorch's pooling, the first of equal values takes the whole gradient."""
    return dispatch.apply("pooled_max", x, axes=axes) if x.requires_grad else x.amax(axes, True)


@with_own_gradient
def max_pool(
    x: Tensor, kernel: Sequence[int], strides: Sequence[int], pads: Pads, dilations: Sequence[int], ceil_mode: bool
) -> Tensor:
    padded = _padded_to_pool(x, kernel, strides, pads, dilations, ceil_mode, x.dtype.limits[0])
    if not x.requires_grad:
        return patches(padded, 2, kernel, strides, dilations).amax(range(x.ndim, x.ndim + len(kernel)))
    # Channels last, with each window's taps beside its position: the gradient is then laid out as a convolution's.
    windows, taps = shapes.movedim(padded, 1, -1), tuple(range(2, 2 * len(kernel) + 1, 2))
    for tap, length, stride, dilation in zip(taps, kernel, strides, dilations, strict=True):
        windows = dispatch.apply("window", windows, axis=tap - 1, length=length, stride=stride, dilation=dilation)
    return shapes.movedim(window_max(windows, taps).squeeze(taps), -1, 1)


def places_of_maxima(
    x: Tensor,
    maxima: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    """For a result of `max_pool`, the row-major offset in all of `x` of each window's first maximum."""
    count, geometry = x._type.numel, (kernel, strides, pads, dilations, ceil_mode)
    values = pooling_windows(x, *geometry, x.dtype.limits[0])
    offsets = pooling_windows(shapes.view(dispatch.apply("iota", length=count), x._type.shape), *geometry, -1)
    best = (values == shapes.view(maxima, maxima._type.shape + (1,) * (x.ndim - 2))) | values.isnan()
    return where(best & (offsets >= 0), offsets, count).amin(range(x.ndim, values.ndim))


def max_unpool(maxima: Tensor, offsets: Tensor, shape: Sequence[Size]) -> Tensor:
    """Zeros, with each maximum back at its offset."""
    zeros = shapes.expand(dispatch.scalar_tensor(0, maxima.dtype), sizes.product(shape))
    return shapes.view(dispatch.apply("scatter", zeros, offsets, maxima, axis=0, combine="set"), shape)


def lp_pool(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    ceil_mode: bool,
    power: float,
) -> Tensor:
    windows = pooling_windows(x.abs() ** power, kernel, strides, pads, dilations, ceil_mode, 0)
    return windows.sum(range(x.ndim, windows.ndim)) ** (1 / power)


def local_response_norm(x: Tensor, reach: tuple[int, int], alpha: float, beta: float, k: float) -> Tensor:
    """Divides by a power of the mean square over the channels that `reach` counts before and after each."""
    size, pads = sum(reach) + 1, [reach if axis == 1 else (0, 0) for axis in range(x.ndim)]
    neighbours = patches(pad(widened(x), pads), 1, [size], [1], [1])
    result: Tensor = x / (k + alpha / size * neighbours.square().sum(-1)) ** beta
    return result.to(x.dtype) if x.dtype.is_half else result


def average_pool(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
) -> Tensor:
    windows = pooling_windows(x, kernel, strides, pads, dilations, ceil_mode, 0)
    taps = range(x.ndim, windows.ndim)
    if not ceil_mode and (count_padding or all(pair == (0, 0) for pair in pads)):
        return windows.mean(taps)
    sums = widened(windows).sum(taps)
    counted = shapes.expand(dispatch.scalar_tensor(1, sums.dtype), 1, 1, *x._type.shape[2:])
    if count_padding:  # the declared padding counts, but the overhang of ceil_mode does not
        counted, pads = pad(counted, [(0, 0), (0, 0), *pads], 1), [(0, 0)] * len(kernel)
    counts = pooling_windows(counted, kernel, strides, pads, dilations, ceil_mode, 0).sum(taps)
    for axis in range(2, x.ndim):
        counts = counts.narrow(axis, 0, windows._type.shape[axis])
    return (sums / counts).to(x.dtype) if x.dtype.is_half else sums / counts
