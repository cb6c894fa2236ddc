"""Operators that move elements without changing them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from hybrid.core.dispatch import apply
from hybrid.ir.base.errors import FormatError, OutOfRangeError, ShapeError
from hybrid.ir.base.sizes import Size, ceildiv, maximum, minimum, nonnegative, product
from hybrid.ir.base.types import broadcast_shapes, require_at_least, require_equal, with_rank
from hybrid.onnx.known import Fixed, integers_of, shape_of, simplified, sizes_of
from hybrid.onnx.limits import check_shape
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.ops import pixels, shapes, spatial
from hybrid.ops.indexing import slice_bounds
from hybrid.ops.shapes import axis_of, strided, view
from hybrid.tensors import Tensor

# Exporters write "to the end" as the largest 32- or 64-bit integer, or as a round number near the first.
_ENDLESS = 1_000_000_000
_CHANNELS_FIRST = {"DCR": False, "CRD": True}


def axes_of(axes: Fixed | None, rank: int) -> list[int]:
    """Distinct axes, in the order given. None means all."""
    resolved = list(range(rank)) if axes is None else [axis_of(axis, rank) for axis in integers_of(axes)]
    if len(set(resolved)) != len(resolved):
        raise FormatError(f"expected each axis once, got {resolved}")
    return resolved


@operator("Reshape")
def reshape(x: Tensor, shape: Fixed, *, allowzero: int = 0) -> Tensor:
    old, new = list(shape_of(x)), list(sizes_of(shape))
    check_shape(tuple(size for size in new if size != -1), "its result")
    if not allowzero:
        if 0 in new[len(old) :]:
            raise ShapeError(f"cannot reshape {old} to {new}, in which 0 copies a size")
        new = [old[axis] if size == 0 else size for axis, size in enumerate(new)]
    return view(x, new)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise OutOfRangeError(f"expected an axis from {-x.ndim} to {x.ndim}, got {axis}")
    return view(x, product(shape_of(x)[:axis]), product(shape_of(x)[axis:]))


@operator("Squeeze", limits="without axes, each call checks that no dynamic size is 1")
def squeeze(x: Tensor, axes: Fixed | None = None) -> Tensor:
    if axes is None:
        return shapes.squeeze(x)
    dropped, shape = axes_of(axes, x.ndim), shape_of(x)
    for axis in dropped:
        require_equal(shape[axis], 1, lambda: f"cannot squeeze the axes {dropped} of {list(shape)}")
    return view(x, [size for axis, size in enumerate(shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Fixed) -> Tensor:
    rank, old = x.ndim + len(sizes_of(axes)), iter(shape_of(x))
    added = axes_of(axes, rank)
    return view(x, [1 if axis in added else next(old) for axis in range(rank)])


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.T if perm is None else x.permute(perm)


@operator("Expand")
def expand(x: Tensor, shape: Fixed) -> Tensor:
    target = sizes_of(shape)
    rank = max(x.ndim, len(target))
    return apply("broadcast", x, shape=broadcast_shapes([with_rank(shape_of(x), rank), with_rank(target, rank)]))


@operator("Tile")
def tile(x: Tensor, repeats: Fixed) -> Tensor:
    counts = sizes_of(repeats)
    if len(counts) != x.ndim or any(isinstance(count, int) and count < 0 for count in counts):
        raise ShapeError(f"expected a count for each axis of {list(shape_of(x))}, got {list(counts)}")
    return shapes.tiled(x, counts)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, parts[0].ndim)
    filled = [part for part in parts if 0 not in shape_of(part)[axis : axis + 1]] or parts[:1]
    return apply("concat", *filled, axis=axis) if len(filled) > 1 else filled[0]


@operator("Split")
def split(
    x: Tensor, split: Fixed | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    total = shape_of(x)[axis]
    if split is not None:
        lengths = sizes_of(split)
    elif num_outputs is None:
        lengths = (total // outputs,) * outputs
    else:
        one_of("num_outputs", num_outputs, outputs)
        each = ceildiv(total, outputs)
        lengths = (each,) * (outputs - 1) + (total - each * (outputs - 1),)
    return tuple(sections(x, axis, lengths))


def sections(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    total = shape_of(x)[axis]
    require_equal(sum(lengths), total, lambda: f"the sections {list(lengths)} do not add up to {total}")
    return [strided(x, axis, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


@operator("Slice")
def slice_(x: Tensor, starts: Fixed, ends: Fixed, axes: Fixed | None = None, steps: Fixed | None = None) -> Tensor:
    firsts, stops = sizes_of(starts), sizes_of(ends)
    strides = (1,) * len(firsts) if steps is None else integers_of(steps)
    along = axes_of(range(len(firsts)) if axes is None else axes, x.ndim)
    for axis, start, stop, step in zip(along, firsts, stops, strides, strict=True):
        if step == 0:
            raise FormatError("a step cannot be 0")
        size = shape_of(x)[axis]
        start, stop = _bound(start, size), _bound(stop, size)
        if step < 0 and nonnegative(-start - 1):  # unlike Python, ONNX moves a start before the first element onto it
            start = maximum(start + size, 0)
        first, count = map(simplified, slice_bounds(size, start, stop, step))
        if (first, count, step) != (0, size, 1):
            x = strided(x, axis, first if count != 0 else 0, count, step if count not in (0, 1) else 1)
    return x


def _bound(bound: Size, size: Size) -> Size:
    """Keeps huge numbers out of size expressions, where they would hide that two sizes are equal."""
    if isinstance(size, int) or not isinstance(bound, int) or abs(bound) < _ENDLESS:
        return bound
    if abs(bound) < 1 << 62:
        require_at_least(abs(bound) - 1, size, lambda: f"a slice that ends at {bound} must cover the size {size}")
    return size if bound > 0 else -size - 1


@operator("Pad")
def pad(
    x: Tensor,
    pads: Fixed,
    constant_value: Tensor | None = None,
    axes: Fixed | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    along, counts = axes_of(axes, x.ndim), sizes_of(pads)
    if len(counts) != 2 * len(along):
        raise ShapeError(f"expected {2 * len(along)} pads, got {len(counts)}")
    given = {axis: (counts[number], counts[number + len(along)]) for number, axis in enumerate(along)}
    margins = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    added, cropped = ([(part(before, 0), part(after, 0)) for before, after in margins] for part in (maximum, minimum))
    if mode == "constant":  # a crop may reach into what the other side added
        return spatial.pad(
            spatial.pad(x, added, value if constant_value is None else view(constant_value, ())), cropped
        )
    x = spatial.pad(x, cropped)
    for axis, (before, after) in enumerate(added):
        x = spatial.extended(x, axis, before, after, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return pixels.pixel_shuffle(x, blocksize, chosen("mode", mode, _CHANNELS_FIRST))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return pixels.pixel_unshuffle(x, blocksize, chosen("mode", mode, _CHANNELS_FIRST))
