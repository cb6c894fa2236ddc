"""Operators that move elements without changing them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base.errors import FormatError, OutOfRangeError, ShapeError
from hybrid.ir.base.sizes import Size, Sym, ceildiv, maximum, minimum, nonnegative, product
from hybrid.ir.base.types import broadcast_shapes, replaced, require_at_least, require_equal, with_rank
from hybrid.onnx.known import Fixed, integers_of, shape_of, simplified, sizes_of
from hybrid.onnx.limits import check_shape
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.run_time_sizes import Counts, Entry, Unknown, as_scalar, counts_of, entries_of
from hybrid.ops import padding, pixels, shapes
from hybrid.ops.indexing import slice_bounds
from hybrid.ops.pointwise import where
from hybrid.ops.selection import size_of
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
def reshape(x: Tensor, shape: Counts, *, allowzero: int = 0) -> Tensor:
    old, new = list(shape_of(x)), entries_of(shape)
    if not allowzero:
        if 0 in new[len(old) :]:
            raise ShapeError(f"cannot reshape {old} to {new}, in which 0 copies a size")
        new = [old[axis] if size == 0 else size for axis, size in enumerate(new)]
    read = {axis: as_scalar(size) for axis, size in enumerate(new) if isinstance(size, Unknown)}
    known = tuple(size for size in new if size != -1 and not isinstance(size, Unknown))
    check_shape(known, "its result")
    if not allowzero:
        read = {axis: where(size == 0, old[axis], size) if axis < x.ndim else size for axis, size in read.items()}
    if read and -1 not in new:  # the data may hold the -1
        others = reduce(Tensor.mul, read.values()).abs() * product(known)
        rest = apply("div", as_scalar(x._type.numel), others)
        read = {axis: where(size == -1, rest, size) for axis, size in read.items()}
    return view(x, [size_of(read[axis]) if axis in read else size for axis, size in enumerate(new)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.ndim <= axis <= x.ndim:
        raise OutOfRangeError(f"expected an axis from {-x.ndim} to {x.ndim}, got {axis}")
    return view(x, product(shape_of(x)[:axis]), product(shape_of(x)[axis:]))


@operator("Squeeze", limits="without axes, each call checks that no dynamic size is 1")
def squeeze(x: Tensor, axes: Fixed | None = None) -> Tensor:
    if axes is None or not sizes_of(axes):  # ONNX Runtime takes an empty list for none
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
def expand(x: Tensor, shape: Counts) -> Tensor:
    target = counts_of(shape)
    rank = max(x.ndim, len(target))
    own, wanted = with_rank(shape_of(x), rank), list(with_rank(target, rank))
    for axis, entry in enumerate(entries_of(shape), rank - len(target)):
        if isinstance(entry, Unknown) and own[axis] != 1:  # a 1 among the data keeps the size
            fits = (wanted[axis] - 1) * (wanted[axis] - own[axis])
            require_equal(fits, 0, lambda: f"cannot expand {list(own)} to {list(target)}")
            wanted[axis] = 1
    return apply("broadcast", x, shape=broadcast_shapes([own, tuple(wanted)]))


@operator("Tile")
def tile(x: Tensor, repeats: Counts) -> Tensor:
    counts = counts_of(repeats)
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
    x: Tensor, split: Counts | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    total = shape_of(x)[axis]
    if split is not None:
        lengths = counts_of(split)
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
def slice_(x: Tensor, starts: Counts, ends: Counts, axes: Fixed | None = None, steps: Fixed | None = None) -> Tensor:
    firsts, stops = entries_of(starts), entries_of(ends)
    strides = (1,) * len(firsts) if steps is None else integers_of(steps)
    along = axes_of(range(len(firsts)) if axes is None else axes, x.ndim)
    for axis, start, stop, step in zip(along, firsts, stops, strides, strict=True):
        if step == 0:
            raise FormatError("a step cannot be 0")
        size = shape_of(x)[axis]
        if isinstance(start, Unknown) or isinstance(stop, Unknown) or any(map(_has_either_sign, (start, stop))):
            first, count = _span_from_data(size, start, stop, step)
        else:
            start, stop = _bound(start, size), _bound(stop, size)
            if step < 0 and nonnegative(-start - 1):  # unlike Python, ONNX moves a start before the first onto it
                start = maximum(start + size, 0)
            first, count = map(simplified, slice_bounds(size, start, stop, step))
        if (first, count, step) != (0, size, 1):
            x = strided(x, axis, first if count != 0 else 0, count, step if count not in (0, 1) else 1)
    return x


def _has_either_sign(bound: Size) -> bool:
    """Whether sizes choose between "to the end" and a count from the end."""
    return isinstance(bound, Sym) and any(abs(factor) >= _ENDLESS for _, factor in bound.terms)


def _span_from_data(size: Size, start: Entry, stop: Entry, step: int) -> tuple[Size, Size]:
    """The first position and the count of a slice, where the signs of its bounds are not known."""
    if isinstance(start, Unknown) and step == 1 and stop == replace(start, offset=start.offset + 1):
        index = as_scalar(start)  # only a literal 1 broadcasts, so the element must exist; x[-1:0] has none
        return size_of(where(index < -1, index + size, index)), 1

    def position(bound: Entry, low: Size, high: Size) -> Tensor:
        if isinstance(bound, int):  # "to the end" is too large for a GPU's integers
            known = _bound(bound, size)
            return as_scalar(minimum(maximum(known + size if bound < 0 else known, low), high))
        index = as_scalar(bound)
        return where(index < 0, index + size, index).maximum(low).minimum(high)

    high = size if step > 0 else size - 1
    first, end = position(start, 0, high), position(stop, 0 if step > 0 else -1, high)
    span = size_of((end - first if step > 0 else first - end).maximum(0))
    return 0 if start == 0 else size_of(first.maximum(0)), ceildiv(span, abs(step))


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
    pads: Counts,
    constant_value: Tensor | None = None,
    axes: Fixed | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    along, counts = axes_of(axes, x.ndim), entries_of(pads)
    if len(counts) != 2 * len(along):
        raise ShapeError(f"expected {2 * len(along)} pads, got {len(counts)}")
    given = {axis: (counts[number], counts[number + len(along)]) for number, axis in enumerate(along)}
    fill = scalar_tensor(value, x.dtype) if constant_value is None else view(constant_value, ())
    mode, margins = {"edge": "replicate", "wrap": "circular"}.get(mode, mode), []
    for axis in range(x.ndim):
        before, after = given.get(axis, (0, 0))
        if isinstance(before, Unknown) or isinstance(after, Unknown):
            x, before, after = _padded_by_data(x, axis, as_scalar(before), as_scalar(after), mode, fill), 0, 0
        margins.append((before, after))
    added, cropped = ([(part(before, 0), part(after, 0)) for before, after in margins] for part in (maximum, minimum))
    if mode == "constant":  # a crop may reach into what the other side added
        return padding.pad(padding.pad(x, added, fill), cropped)
    x = padding.pad(x, cropped)
    for axis, (before, after) in enumerate(added):
        x = padding.extended(x, axis, before, after, mode)
    return x


def _padded_by_data(x: Tensor, axis: int, before: Tensor, after: Tensor, mode: str, fill: Tensor) -> Tensor:
    """Each length is read as a whole, so that the result's size is one dimension."""

    def cropped(x: Tensor) -> Tensor:
        kept = before.minimum(0) + after.minimum(0) + shape_of(x)[axis]
        return strided(x, axis, size_of(-before.minimum(0)), size_of(kept))

    x = x if mode == "constant" else cropped(x)
    shape, start = shape_of(x), size_of(before.maximum(0))
    length = size_of(before.maximum(0) + after.maximum(0) + shape[axis])
    if mode != "constant":
        return padding.extended(x, axis, start, length - start - shape[axis], mode)
    canvas = shapes.expand(fill, replaced(shape, axis, length))
    return cropped(apply("place", canvas, x, starts=replaced((0,) * x.ndim, axis, start), steps=(1,) * x.ndim))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return pixels.pixel_shuffle(x, blocksize, chosen("mode", mode, _CHANNELS_FIRST))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return pixels.pixel_unshuffle(x, blocksize, chosen("mode", mode, _CHANNELS_FIRST))
