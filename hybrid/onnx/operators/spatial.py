"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hybrid.core.dispatch import apply
from hybrid.ir.base.errors import FormatError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Size, ceildiv, maximum, product
from hybrid.ir.base.types import require_at_least
from hybrid.onnx.known import Fixed, fixed_size, integers_of, shape_of
from hybrid.onnx.limits import MAX_LIST
from hybrid.onnx.operators.normalization import per_channel
from hybrid.onnx.operators.reductions import mean, total
from hybrid.onnx.operators.registry import one_of, operator
from hybrid.onnx.run_time_sizes import Counts, counts_of
from hybrid.ops import pixels, spatial
from hybrid.ops.indexing import as_index
from hybrid.tensors import Tensor

Integers = Sequence[int] | None


class Sliding(NamedTuple):
    """How a window moves over the spatial axes, in the order that `hybrid.ops.spatial` takes."""

    strides: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    dilations: tuple[int, ...]


def _per_axis(name: str, values: Integers, count: int, least: int) -> tuple[int, ...]:
    given = (least,) * count if not values else integers_of(values)
    if len(given) != count or min(given, default=least) < least:
        raise FormatError(f"{name}: expected {count} integers of at least {least}, got {list(given)}")
    return given


def _halves(amount: Size, more_after: bool) -> tuple[Size, Size]:
    return (amount // 2, amount - amount // 2) if more_after else (amount - amount // 2, amount // 2)


def sliding(
    extents: Sequence[Size],
    kernel: Sequence[int],
    strides: Integers,
    pads: Integers,
    dilations: Integers,
    auto_pad: str,
) -> Sliding:
    rank = len(kernel)
    if len(extents) != rank:
        raise ShapeError(f"a kernel of shape {list(kernel)} does not fit the spatial sizes {list(extents)}")
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    steps, gaps = _per_axis("strides", strides, rank, 1), _per_axis("dilations", dilations, rank, 1)
    if not auto_pad.startswith("SAME"):
        counts = _per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
        return Sliding(steps, tuple(zip(counts[:rank], counts[rank:], strict=True)), gaps)
    missing = (
        maximum((ceildiv(extent, step) - 1) * step + (length - 1) * gap + 1 - extent, 0)
        for extent, length, step, gap in zip(extents, kernel, steps, gaps, strict=True)
    )
    return Sliding(steps, tuple(_halves(amount, auto_pad == "SAME_UPPER") for amount in missing), gaps)


def kernel_of(weight: Tensor, kernel_shape: Integers) -> list[int]:
    kernel = [fixed_size(size, "a kernel's size") for size in shape_of(weight)[2:]]
    if kernel_shape and list(kernel_shape) != kernel:
        raise ShapeError(f"kernel_shape is {list(kernel_shape)}, but the weight has shape {list(shape_of(weight))}")
    return kernel


@operator("Conv", widened=True)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    moves = sliding(shape_of(x)[2:], kernel_of(weight, kernel_shape), strides, pads, dilations, auto_pad)
    y = spatial.convolve(x, weight, *moves, group)
    return y if bias is None else y + per_channel(bias, y)


@operator("ConvTranspose", widened=True)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    output_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    kernel, counts = kernel_of(weight, kernel_shape), shape_of(x)[2:]
    steps, margins, gaps = sliding(counts, kernel, strides, pads, dilations, auto_pad)
    extras = _per_axis("output_padding", output_padding, len(kernel), 0)
    full = [
        (count - 1) * step + (length - 1) * gap + 1 + extra
        for count, step, length, gap, extra in zip(counts, steps, kernel, gaps, extras, strict=True)
    ]
    extents: Sequence[Size]
    if output_shape or auto_pad.startswith("SAME"):
        same = [count * step for count, step in zip(counts, steps, strict=True)]
        extents = integers_of(output_shape)[-len(kernel) :] if output_shape else same
        surplus = (maximum(size - extent, 0) for size, extent in zip(full, extents, strict=True))
        margins = tuple(_halves(amount, auto_pad == "SAME_UPPER") for amount in surplus)
    else:
        extents = [size - sum(margin) for size, margin in zip(full, margins, strict=True)]
    y = spatial.convolve_transposed(x, weight, extents, steps, margins, gaps, group)
    return y if bias is None else y + per_channel(bias, y)


def _rounds_up(ceil_mode: int, auto_pad: str) -> bool:
    """With automatic padding, the standard's formulas give the same size in either mode."""
    return bool(ceil_mode) and auto_pad in ("NOTSET", "")


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    storage_order: int = 0,
    strides: Integers = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    shape = shape_of(x)
    moves = sliding(shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    layout = (kernel_shape, *moves, _rounds_up(ceil_mode, auto_pad))
    y = spatial.max_pool(x, *layout)
    if outputs == 1:
        return (y,)
    first = spatial.places_of_maxima(x, y, *layout)
    if not storage_order:
        return y, first
    by_columns = first - first % product(shape[2:])
    for axis in range(2, x.ndim):
        by_columns = by_columns + first // product(shape[axis + 1 :]) % shape[axis] * product(shape[2:axis])
    return y, by_columns


@operator("AveragePool", widened=True, limits="not `ceil_mode` with both `dilations` and `count_include_pad`")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    moves = sliding(shape_of(x)[2:], kernel_shape, strides, pads, dilations, auto_pad)
    y = spatial.average_pool(x, kernel_shape, *moves, _rounds_up(ceil_mode, auto_pad), bool(count_include_pad))
    # Whether the overhang of ceil_mode counts: without dilations PyTorch says no, and exporters mean that.
    disputed = count_include_pad and max(moves.dilations) > 1
    if disputed and shape_of(y) != shape_of(spatial.average_pool(x, kernel_shape, *moves, False, True)):
        raise UnsupportedError(
            "ONNX's reference and ONNX Runtime disagree on what a dilated, overhanging window counts"
        )
    return y


@operator("LpPool", widened=True)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    p: int = 2,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    moves = sliding(shape_of(x)[2:], kernel_shape, strides, pads, dilations, auto_pad)
    return spatial.lp_pool(x, kernel_shape, *moves, _rounds_up(ceil_mode, auto_pad), p)


@operator("GlobalAveragePool", widened=True)
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, tuple(range(2, x.ndim)))


operator("GlobalMaxPool")(lambda x: apply("max", x, axes=tuple(range(2, x.ndim))))


@operator("GlobalLpPool", widened=True)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return total(x.abs() ** p, tuple(range(2, x.ndim))) ** (1 / p)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Counts | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    counts = shape_of(x)[2:]
    steps, margins, _ = sliding(counts, kernel_shape, strides, pads, None, "NOTSET")
    extents = (
        (count - 1) * step + length - sum(margin)
        for count, step, length, margin in zip(counts, steps, kernel_shape, margins, strict=True)
    )
    shape = (*shape_of(x)[:2], *extents) if output_shape is None else counts_of(output_shape)
    return spatial.max_unpool(x, as_index(indices), shape)


@operator("Col2Im", widened=True)
def columns_to_image(
    x: Tensor,
    image_shape: Counts,
    block_shape: Fixed,
    *,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    extents, kernel = counts_of(image_shape), integers_of(block_shape)
    require_at_least(MAX_LIST, max(kernel), lambda: f"a block's side is past the limit of {MAX_LIST}")
    return pixels.fold(x, extents, kernel, *sliding(extents, kernel, strides, pads, dilations, "NOTSET"))
