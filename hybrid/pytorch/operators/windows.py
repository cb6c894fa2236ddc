"""Padding, convolution, pooling and resampling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from hybrid.core import dispatch
from hybrid.ir.base import sizes
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size
from hybrid.ir.passes.patterns import ANY, op
from hybrid.nn import functional as F
from hybrid.ops import indexing, spatial
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import movedim, view
from hybrid.pytorch.operators.registry import operator, operators
from hybrid.pytorch.values import shape_of
from hybrid.tensors import Tensor

Ints: TypeAlias = int | Sequence[int]
_PADDED = op.place(op.broadcast(0), ANY.named("inner"))
_SMOOTH = ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")


def _each(value: Ints, rank: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (rank // len(values))


def _batched(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """For inputs with or without a batch axis."""

    def call(x: Tensor, *args: Any) -> Any:
        if x.ndim == rank + 2:
            return function(x, *args)
        result = function(x.unsqueeze(0), *args)
        return result.squeeze(0) if isinstance(result, Tensor) else [each.squeeze(0) for each in result]

    return call


def _without_zeros(x: Tensor) -> tuple[Tensor, Sequence[tuple[Size, Size]]]:
    """An image as it was before `pad`, and the margins. No pass moves these into a model's first convolution."""
    node = dispatch.value_of(x)
    if found := _PADDED.match(node):
        inner = found["inner"]
        if set(node.attrs["steps"]) == {1} and inner.shape[:2] == node.shape[:2] and not x.requires_grad:
            axes = zip(node.attrs["starts"], inner.shape, node.shape, strict=True)
            margins = [(start, whole - size - start) for start, size, whole in axes][2:]
            if all(isinstance(each, int) for pair in margins for each in pair):
                return dispatch.from_node(inner), margins
    return x, [(0, 0)] * (x.ndim - 2)


@operator("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Tensor:
    rank = weight.ndim - 2
    strides, dilations = _each(stride, rank), _each(dilation, rank)
    spans = [(length - 1) * step for length, step in zip(weight.shape[2:], dilations, strict=True)]
    if isinstance(padding, str):
        pads = [(span // 2, span - span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        pads = [(each, each) for each in _each(padding, rank)]
    if transposed:
        axes = zip(shape_of(x)[2:], strides, spans, pads, _each(extra, rank), strict=True)
        extents = [(size - 1) * step + span + 1 - sum(pair) + more for size, step, span, pair, more in axes]
        y = spatial.convolve_transposed(x, weight, extents, strides, pads, dilations, groups)
    else:
        x, margins = _without_zeros(x)
        both = [(a + c, b + d) for (a, b), (c, d) in zip(pads, margins, strict=True)]
        y = spatial.convolve(x, weight, strides, both, dilations, groups)
    return y if bias is None else y + view(bias, -1, *[1] * rank)


def _geometry(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> tuple[Any, Any, Any, Any]:
    """The lengths, strides, pads and dilations, one for each axis."""
    rank = x.ndim - 2
    pads = [(each, each) for each in _each(padding, rank)]
    return _each(kernel, rank), _each(stride or kernel, rank), pads, _each(dilation, rank)


def _max_pool(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Tensor:
    return spatial.max_pool(x, *_geometry(x, kernel, stride, padding, dilation), ceil_mode)


def _max_pool_with_indices(
    x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Sequence[Tensor]:
    geometry = (*_geometry(x, kernel, stride, padding, dilation), ceil_mode)
    maxima, area = spatial.max_pool(x, *geometry), sizes.product(shape_of(x)[2:])
    planes = view(dispatch.apply("iota", length=sizes.product(shape_of(x)[:2])), *shape_of(x)[:2], *[1] * (x.ndim - 2))
    return maxima, spatial.places_of_maxima(x, maxima, *geometry) - planes * area


def _average_pool(
    x: Tensor, kernel: Ints, stride: Ints, padding: Ints, ceil_mode: bool, count_padding: bool, divisor: Any = None
) -> Tensor:
    lengths, strides, pads, dilations = _geometry(x, kernel, stride, padding, 1)
    geometry = lengths, strides, pads, dilations, ceil_mode
    if divisor is None:
        return spatial.average_pool(x, *geometry, count_padding)
    wide = x.float() if x.dtype.is_half else x
    return spatial.pooling_windows(wide, *geometry, 0).sum(range(x.ndim, 2 * x.ndim - 2)).div(divisor)


def _adaptive(x: Tensor, counts: Sequence[Size], largest: bool) -> Tensor:
    """Reduces each cell of an even grid. Neighbouring cells may overlap."""
    reduce = Tensor.amax if largest else Tensor.mean
    if set(counts) == {1}:
        return reduce(x, range(x.ndim - len(counts), x.ndim), True)
    for axis, count in zip(range(x.ndim - 1, -1, -1), reversed(counts), strict=False):
        size = shape_of(x)[axis]
        if size // count * count == size:
            x = reduce(x.unflatten(axis, (count, size // count)), axis + 1)
            continue
        shape = (count, sizes.ceildiv(size, count) + 1, *[1] * (x.ndim - 1 - axis))
        cell = indexing.positions(shape, 0)
        start, end = cell * size // count, ((cell + 1) * size + (count - 1)) // count
        places = start + indexing.positions(shape, 1)
        cells = dispatch.apply("take", x, view(places.minimum(end - 1), shape[:2]), axis=axis)
        x = reduce(cells, axis + 1) if largest else (where(places < end, cells, 0) / (end - start)).sum(axis + 1)
    return x


def _adaptive_max_pool(x: Tensor, counts: Sequence[Size]) -> Sequence[Tensor]:
    """The place of each maximum is that of its cell's first element with this value."""
    maxima, rank = _adaptive(x, counts, True), len(counts)
    extents = shape_of(x)[-rank:]
    found = view(x, *shape_of(x)[:-rank], *[1] * rank, *extents) == view(maxima, *shape_of(maxima), *[1] * rank)
    for axis, (count, size) in enumerate(zip(counts, extents, strict=True)):
        cell, place = (indexing.positions((*counts, *extents), each) for each in (axis, rank + axis))
        found = found & (place >= cell * size // count) & (place * count < (cell + 1) * size)
    return maxima, found.flatten(-rank).long().argmax(-1)


for _rank in (1, 2, 3):
    _functions: dict[str, Callable[..., Any]] = {
        "conv{}d": lambda x, w, b, stride, pad, dilation, groups: convolution(
            x, w, b, stride, pad, dilation, False, 0, groups
        ),
        "conv_transpose{}d": lambda x, w, b, stride, pad, extra, groups, dilation: convolution(
            x, w, b, stride, pad, dilation, True, extra, groups
        ),
        "max_pool{}d": _max_pool,
        "max_pool{}d_with_indices": _max_pool_with_indices,
        "avg_pool{}d": _average_pool,
        "adaptive_avg_pool{0}d _adaptive_avg_pool{0}d": partial(_adaptive, largest=False),
        "adaptive_max_pool{}d": _adaptive_max_pool,
    }
    operators({name.format(_rank): _batched(function, _rank) for name, function in _functions.items()})
    operator(f"reflection_pad{_rank}d")(partial(F.pad, mode="reflect"))
    operator(f"replication_pad{_rank}d")(partial(F.pad, mode="replicate"))


def _resized(
    mode: str, antialias: bool, x: Tensor, size: Any, corners: bool | None, scales: Sequence[float] | None
) -> Tensor:
    y = x if x.dtype.is_floating_point or corners is None else x.float()
    y = F.interpolate(y, size, scales, mode, corners, antialias=antialias)
    return y if y.dtype is x.dtype else y.round().clamp(*x.dtype.limits)


def _resizing(name: str, mode: str, antialias: bool = False) -> None:
    """The plain overload has the size, and beside it the scales that place the samples."""

    def vec(x: Tensor, size: Any, *rest: Any) -> Tensor:
        return _resized(mode, antialias, x, size, rest[0] if len(rest) == 2 else None, rest[-1])

    def plain(x: Tensor, size: Any, *rest: Any) -> Tensor:
        corners, scales = rest[: -len(size)], rest[-len(size) :]
        if None in scales and any(scales):
            raise UnsupportedError("scales for only some of the axes are not supported")
        return vec(x, size, *corners, None) if None in scales else vec(x, None, *corners, scales)

    operators({f"{name}.vec": vec, f"{name}.default": plain})


for _rank in (1, 2, 3):
    _resizing(f"upsample_nearest{_rank}d", "nearest")
    _resizing(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
for _name in _SMOOTH:
    _resizing(f"upsample_{_name}", _name[:-2])
for _name in ("bilinear", "bicubic"):
    _resizing(f"_upsample_{_name}2d_aa", _name, antialias=True)


@operator("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], corners)


def _im2col(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    lengths, strides, pads, dilations = _geometry(x, kernel, stride, padding, dilation)
    windows = spatial.pooling_windows(x, lengths, strides, pads, dilations, False, 0)
    return windows.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)


def _col2im(x: Tensor, size: Sequence[Size], kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    lengths, dilations, pads, strides = (_each(each, 2) for each in (kernel, dilation, padding, stride))
    extents = [each + 2 * pad for each, pad in zip(size, pads, strict=True)]
    counts = [(extents[a] - (lengths[a] - 1) * dilations[a] - 1) // strides[a] + 1 for a in (0, 1)]
    windows = view(x, shape_of(x)[0], shape_of(x)[1] // math.prod(lengths), *lengths, *counts)
    windows = movedim(movedim(windows, 4, 2), 5, 4)
    for axis in (1, 0):
        attrs = {"extent": extents[axis], "stride": strides[axis], "dilation": dilations[axis]}
        windows = dispatch.apply("overlap_add", windows, axis=2 + 2 * axis, **attrs)
    return F.pad(windows, [-pads[1], -pads[1], -pads[0], -pads[0]])


operators(
    {
        "pad": F.pad,
        "constant_pad_nd": lambda x, pads, value: F.pad(x, pads, value=value),
        "affine_grid_generator": F.affine_grid,
        "im2col": _batched(_im2col, 2),
        "col2im": _batched(_col2im, 1),
    }
)
