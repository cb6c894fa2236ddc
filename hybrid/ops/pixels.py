"""Moving an image's elements between its channels and its pixels. Tensors are [batch, channels, *spatial]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hybrid.core.dispatch import apply
from hybrid.ir.base.sizes import Size
from hybrid.ir.ops.type_rules import window_count
from hybrid.ops import padding
from hybrid.ops.shapes import movedim, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def pixel_shuffle(x: Tensor, factor: int, channels_first: bool = True) -> Tensor:
    """Channels become squares of pixels. Unless `channels_first`, the place in the square is the slower index."""
    batch, depth, height, width = x._type.shape
    channels = depth // (factor * factor)
    if channels_first:
        blocks = view(x, batch, channels, factor, factor, height, width).permute(0, 1, 4, 2, 5, 3)
    else:
        blocks = view(x, batch, factor, factor, channels, height, width).permute(0, 3, 4, 1, 5, 2)
    return view(blocks, batch, channels, height * factor, width * factor)


def pixel_unshuffle(x: Tensor, factor: int, channels_first: bool = True) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    batch, channels, height, width = x._type.shape
    rows, columns = height // factor, width // factor
    order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    blocks = view(x, batch, channels, rows, factor, columns, factor).permute(order)
    return view(blocks, batch, channels * factor * factor, rows, columns)


def fold(
    x: Tensor,
    extents: Sequence[Size],
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: padding.Pads,
    dilations: Sequence[int],
) -> Tensor:
    """Adds up sliding windows, given as [batch, channels * taps, windows], into an image."""
    batch, rows, _ = x._type.shape
    padded = [extent + sum(pad) for extent, pad in zip(extents, pads, strict=True)]
    image = view(x, batch, rows // math.prod(kernel), *kernel, *map(window_count, padded, kernel, strides, dilations))
    for axis in reversed(range(len(kernel))):  # each turn joins the last kernel axis left to its positions
        last, steps = 2 + 2 * axis + 1, {"stride": strides[axis], "dilation": dilations[axis]}
        image = apply("overlap_add", movedim(image, 2 + axis, last), axis=last - 1, extent=padded[axis], **steps)
    return padding.pad(image, [(0, 0), (0, 0), *((-before, -after) for before, after in pads)])
