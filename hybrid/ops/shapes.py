"""Views, and joining and splitting tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch, layout
from hybrid.core.parts import unbound
from hybrid.core.storage import reshaped_strides
from hybrid.core.traced_size import SizeLike, as_shape, as_size, for_user
from hybrid.ir.base.dtypes import DTYPES, DType
from hybrid.ir.base.errors import ArgumentError, OutOfRangeError, ShapeError
from hybrid.ir.base.sizes import Shape, Size, ceildiv, maximum, minimum, product
from hybrid.ir.base.types import broadcast_shapes, listed, replaced, require_equal, with_rank
from hybrid.ops.formats import MemoryFormat, order_for
from hybrid.ops.promotion import converted, promote_types

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def axis_of(dim: int, rank: int) -> int:
    """The axis that `dim` names, counting from the end if it is negative."""
    axis = dim if type(dim) is int else as_size(dim)
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise OutOfRangeError(f"expected a dim from {-rank} to {rank - 1}, got {dim}")
    return axis % rank


def require_shape(what: str, x: Tensor, expected: Sequence[SizeLike]) -> None:
    def message() -> str:
        return f"{what}: expected shape {list(expected)}, got {list(x._type.shape)}"

    if x.ndim != len(expected):
        raise ShapeError(message())
    for actual, size in zip(x._type.shape, expected, strict=True):
        require_equal(actual, as_size(size), message)


def _resolved(x: Tensor, shape: Shape) -> Shape:
    """The shape with its -1 worked out."""
    if -1 not in shape:
        return shape
    known, total = product(size for size in shape if size != -1), x._type.numel
    if shape.count(-1) > 1 or known == 0 or (isinstance(total, int) and isinstance(known, int) and total % known):
        raise ShapeError(f"cannot reshape {list(x._type.shape)} to {list(shape)}")
    return replaced(shape, shape.index(-1), total // known)


def view(input: Tensor, *shape: Any) -> Tensor:
    """The same elements in another shape, in which one size may be -1. A write to either tensor shows in both."""
    if len(shape) == 1 and type(shape[0]) is DType:
        return _bits_as(input, shape[0])
    return dispatch.apply("reshape", input, shape=_resolved(input, as_shape(shape)))


def flat(x: Tensor) -> Tensor:
    """A view along one axis, whatever the layout. `flatten` copies where PyTorch's does."""
    return view(x, x._type.numel)


def read_only(copy: Tensor) -> Tensor:
    """For a copy that would be a view in PyTorch, so that a write to it is an error and is not lost."""
    return dispatch.apply("broadcast", copy, shape=copy._type.shape)


def _bits_as(x: Tensor, dtype: DType) -> Tensor:
    """The last axis grows or shrinks, if the types differ in size. The lowest byte comes first."""
    if dtype is x.dtype:
        return view(x, x._type.shape)
    old, new = (DTYPES[f"uint{8 * each.itemsize}"] for each in (x.dtype, dtype))
    bits = x.to(old) if x.dtype.kind == "bool" else dispatch.apply("bitcast", x.detach(), dtype=old)
    narrow, wide = sorted((old, new), key=lambda each: each.itemsize)
    count = wide.itemsize // narrow.itemsize
    shifts = (dispatch.apply("iota", length=count) * (8 * narrow.itemsize)).to(wide)
    if old is not new and not x.ndim:
        raise ShapeError(f"view: a 0-d tensor of {x.dtype} cannot be read as {dtype}, which has another size")
    if old.itemsize > new.itemsize:
        bits = (bits.unsqueeze(-1) >> shifts).to(new).flatten(-2)
    elif old is not new:
        bits = (unflatten(bits, -1, (-1, count)).to(new) << shifts).sum(-1, dtype=new)
    return read_only(bits != 0 if dtype.kind == "bool" else dispatch.apply("bitcast", bits, dtype=dtype))


def reshape(input: Tensor, *shape: Any) -> Tensor:
    """The elements in another shape, in which one size may be -1. It is a view if it can be, and else a copy.

    >>> hy.arange(6).reshape(2, -1).shape
    (2, 3)
    """
    result = view(input, *shape)
    is_plain = input._step is None and input._storage.order is None and not input._storage.shared
    if not is_plain and reshaped_strides(input._type.shape, layout.strides_of(input), result._type.shape) is None:
        result = dispatch.unlinked(result)
        layout.note_copy(input, result, result._type.shape)
    return layout.note_choice(input, result)


def stride(input: Tensor, dim: int | None = None) -> Any:
    """The strides that decide what aliases. The elements may lie otherwise until `numpy()` shows them."""
    strides = tuple(map(for_user, layout.strides_of(input)))
    return strides if dim is None else strides[axis_of(dim, len(strides))]


def is_contiguous(input: Tensor, memory_format: MemoryFormat | None = None) -> bool:
    """Whether the elements lie side by side in row-major order, or in that of `memory_format`."""
    order = memory_format.value or None if isinstance(memory_format, MemoryFormat) else None
    fits = order is None or len(order) == input.ndim
    return fits and layout.is_dense(input._type.shape, layout.strides_of(input), order)


def contiguous(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """The tensor itself if `is_contiguous`, and else a copy that is."""
    order = None if memory_format is None else order_for(input, memory_format)
    if layout.is_dense(input._type.shape, layout.strides_of(input), order):
        return layout.note_choice(input, input)
    result = dispatch.laid_out(input.clone(), order)
    layout.note_copy(input, result)
    return layout.note_choice(input, result)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Joins the axes from `start_dim` to `end_dim` into one.

    >>> hy.ones(2, 3, 4).flatten(1).shape
    (2, 12)
    """
    shape = input._type.shape or (1,)
    first, last = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape))
    if first > last:
        raise ArgumentError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[SizeLike]) -> Tensor:
    """A view with one axis split into several, of which one size may be -1."""
    shape, parts = input._type.shape, as_shape([sizes])
    axis = axis_of(dim, len(shape))
    if parts.count(-1) == 1:
        parts = replaced(parts, parts.index(-1), shape[axis] // -product(parts))
    return view(input, replaced(shape, axis, *parts))


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new axis of size 1 at `dim`."""
    shape = input._type.shape
    axis = axis_of(dim, len(shape) + 1)
    result = view(input, (*shape[:axis], 1, *shape[axis:]))
    if not layout.is_turned(input):
        return result
    strides = layout.strides_of(input)
    return layout.pinned(result, (*strides[:axis], layout.new_axis_stride(input, axis), *strides[axis:]))


def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Drops axes of size 1. A dynamic axis is kept, and each call checks that it is not 1.

    >>> hy.ones(1, 3, 1).squeeze(0).shape
    (3, 1)
    """
    shape = input._type.shape
    axes = range(len(shape)) if dim is None else [axis_of(each, len(shape) or 1) for each in as_shape([dim])]  # type: ignore[arg-type]
    for size in (size for axis, size in enumerate(shape) if axis in axes and not isinstance(size, int)):
        require_equal(
            minimum((size - 1) * (size - 1), 1), 1, lambda: f"squeeze: a dynamic size of {list(shape)} cannot be 1"
        )
    kept = [axis for axis, size in enumerate(shape) if size != 1 or axis not in axes]
    result = view(input, [shape[axis] for axis in kept])
    if len(kept) == len(shape) or not layout.is_turned(input):
        return result
    return layout.pinned(result, tuple(layout.strides_of(input)[axis] for axis in kept))


def permute(input: Tensor, *dims: Any) -> Tensor:
    """A view with the axes in another order: axis `i` of the result is axis `dims[i]` of the input.

    >>> hy.ones(2, 3, 4).permute(2, 0, 1).shape
    (4, 2, 3)
    """
    return dispatch.apply("permute", input, order=tuple(axis_of(dim, input.ndim) for dim in as_shape(dims)))  # type: ignore[arg-type]


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two axes swapped."""
    order = list(range(input.ndim or 1))
    first, second = axis_of(dim0, len(order)), axis_of(dim1, len(order))
    order[first], order[second] = second, first
    return dispatch.apply("permute", input, order=tuple(order[: input.ndim]))


def t(input: Tensor) -> Tensor:
    """A view of a matrix with rows and columns swapped."""
    if input.ndim > 2:
        raise ShapeError(f"t: expected at most 2 axes, got shape {list(input.shape)}")
    return input.T


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the axes `source` at the places `destination`. The others keep their order."""
    rank = input.ndim or 1
    old, new = ([axis_of(dim, rank) for dim in (x if isinstance(x, Sequence) else [x])] for x in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ArgumentError(f"movedim: expected as many distinct dims in {source} as in {destination}")
    order = [axis for axis in range(rank) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return dispatch.apply("permute", input, order=tuple(order[: input.ndim]))


def expand(input: Tensor, *sizes: Any) -> Tensor:
    """A view in which axes of size 1 repeat to these sizes, without a copy. -1 keeps a size."""
    shape = as_shape(sizes)
    if -1 in shape and shape.index(-1) < len(shape) - input.ndim:
        raise ShapeError(f"expand: a new axis has no size to keep, in {list(shape)} for {list(input._type.shape)}")
    pairs = zip(with_rank(input._type.shape, len(shape)), shape, strict=False)
    shape = tuple(old if new == -1 else new for old, new in pairs)
    stretches = with_rank(input._type.shape, len(shape)) != shape  # if not, it can be written through
    return dispatch.apply("broadcast" if stretches else "reshape", input, shape=shape)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all expanded to one shape."""
    shape = broadcast_shapes([each._type.shape for each in tensors])
    return tuple(each if each._type.shape == shape else expand(each, shape) for each in tensors)


def repeat(input: Tensor, *repeats: Any) -> Tensor:
    """A copy with the whole tensor so many times along each axis.

    >>> hy.tensor([1, 2]).repeat(2)
    tensor([1, 2, 1, 2])
    """
    counts = as_shape(repeats)
    if len(counts) < input.ndim:
        raise ShapeError(f"repeat: expected a count for each axis of {list(input.shape)}, got {list(counts)}")
    return dispatch.unlinked(tiled(input, counts))


def tiled(input: Tensor, counts: Sequence[Size]) -> Tensor:
    """The whole tensor `counts[axis]` times along each axis, as a view."""
    pairs = list(zip(counts, with_rank(input._type.shape, len(counts)), strict=True))
    copies = expand(view(input, [n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    return view(copies, [count * size for count, size in pairs])


def strided(input: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    """`count` positions along one axis, all of which must exist."""
    shape = input._type.shape
    starts, steps = replaced((0,) * len(shape), axis, start), replaced((1,) * len(shape), axis, step)
    return dispatch.apply("slice", input, starts=starts, steps=steps, shape=replaced(shape, axis, count))


def repeated(x: Tensor, axis: int, count: Size) -> Tensor:
    """Each element `count` times in a row along one axis, as a view."""
    before, size, after = x._type.shape[:axis], x._type.shape[axis], x._type.shape[axis + 1 :]
    copies = dispatch.apply("broadcast", x.unsqueeze(axis + 1), shape=(*before, size, count, *after))
    return view(copies, (*before, size * count, *after))


def reversed_along(x: Tensor, axis: int) -> Tensor:
    return strided(x, axis, x._type.shape[axis] - 1, x._type.shape[axis], -1)


def narrow(input: Tensor, dim: int, start: SizeLike, length: SizeLike) -> Tensor:
    """A view of `length` positions along an axis, from `start` on."""
    axis, first = axis_of(dim, input.ndim), as_size(start)
    if isinstance(first, int) and first < 0:
        first += input._type.shape[axis]
    return strided(input, axis, first, as_size(length))


def flip(input: Tensor, *dims: Any) -> Tensor:
    """A copy with these axes reversed."""
    axes, flipped = [axis_of(dim, input.ndim or 1) for dim in as_shape(dims)], input  # type: ignore[arg-type]
    if len(set(axes)) != len(axes):
        raise ArgumentError(f"flip: expected each dim once, got {list(as_shape(dims))}")
    for axis in axes if input.ndim else ():
        flipped = reversed_along(flipped, axis)
    return dispatch.laid_out(flipped.clone(), layout.preserved(input))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis that they have. Their other sizes must agree.

    >>> hy.cat([hy.ones(2, 3), hy.ones(4, 3)]).shape
    (6, 3)
    """
    if dispatch.is_tensor(tensors) or not tensors or not all(map(dispatch.is_tensor, tensors)):
        raise ArgumentError("cat: expected a list of one or more tensors")
    dtype = reduce(promote_types, (each.dtype for each in tensors))
    parts = [each for each in tensors if each._type.shape != (0,)] or tensors  # PyTorch lets `tensor([])` join anything
    joined = dispatch.apply("concat", *(converted(part, dtype) for part in parts), axis=axis_of(dim, parts[0].ndim))
    return dispatch.laid_out(joined, layout.CHANNELS_LAST if all(map(layout.like_image, tensors)) else None)


def _are_plain_and_alike(tensors: Sequence[Tensor]) -> bool:
    if type(tensors) not in (list, tuple) or len({each._type for each in tensors}) != 1:
        return False
    return dispatch.on_host(tensors[0]) and not any(map(layout.is_turned, tensors))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis.

    >>> hy.stack([hy.ones(3), hy.ones(3)]).shape
    (2, 3)
    """
    if _are_plain_and_alike(tensors):  # one join, with no view of each part
        shape = tensors[0]._type.shape
        if (axis := axis_of(dim, len(shape) + 1)) < len(shape):
            joined = dispatch.apply("concat", *tensors, axis=axis)
            return view(joined, (*shape[:axis], len(tensors), *shape[axis:]))
    if len({each.ndim for each in tensors}) > 1:
        raise ShapeError(f"cannot stack {listed([each._type.shape for each in tensors])}")
    stacked = cat([unsqueeze(each, dim) for each in tensors], dim)
    axis = axis_of(dim, stacked.ndim)
    if axis == stacked.ndim - 1:
        return stacked
    if not all(map(layout.like_image, tensors)):
        return dispatch.laid_out(stacked, None)
    # PyTorch joins images along that axis, and then splits it.
    parts = ([each, each + 1] if each == axis else [each + (each > axis)] for each in layout.CHANNELS_LAST)
    return dispatch.laid_out(stacked, tuple(each for part in parts for each in part))


def split(tensor: Tensor, split_size_or_sections: SizeLike | Sequence[SizeLike], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of parts along an axis: of one size, but for a smaller last one, or of the listed sizes.

    >>> hy.arange(5).split(3)
    (tensor([0, 1, 2]), tensor([3, 4]))
    """
    axis = axis_of(dim, tensor.ndim)
    total = tensor._type.shape[axis]
    if isinstance(split_size_or_sections, Sequence):
        sizes = as_shape([split_size_or_sections])
        require_equal(sum(sizes), total, lambda: f"split: sections {list(sizes)} do not add up to {total}")
    else:
        each = as_size(split_size_or_sections)
        if isinstance(each, int) and each < (total != 0):
            raise ArgumentError(f"split: expected a positive size, got {each}")
        count = max(operator.index(for_user(ceildiv(total, each))), 1)
        sizes = (each,) * (count - 1) + (total - each * (count - 1),)
    parts, start = [], as_size(0)
    for size in sizes:
        parts.append(strided(tensor, axis, start, size))
        start += size
    return tuple(parts)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` parts along an axis, all of one size but for a smaller last one."""
    if chunks < 1:
        raise ArgumentError(f"chunk: expected a positive count, got {chunks}")
    total = input._type.shape[axis_of(dim, input.ndim)]
    return split(input, [0] * chunks if total == 0 else ceildiv(total, chunks), dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each position along an axis, without that axis."""
    axis = axis_of(dim, input.ndim)
    if dispatch.on_host(input):
        return unbound(input, axis)
    rest = replaced(input._type.shape, axis)
    return tuple(view(strided(input, axis, position, 1), rest) for position in range(input.shape[axis]))


def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view`, with another tensor's shape."""
    return view(input, other._type.shape)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape`, with another tensor's shape."""
    return reshape(input, other._type.shape)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand`, to another tensor's shape."""
    return expand(input, other._type.shape)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the sliding windows along one axis; positions inside a window come last.

    >>> hy.arange(5).unfold(0, 3, 2).tolist()
    [[0, 1, 2], [2, 3, 4]]
    """
    if input.ndim == 0:
        return narrow(view(input, 1), dimension, 0, size)
    axis = axis_of(dimension, input.ndim)
    if size == 0 and step > 0:
        shape = input._type.shape
        return view(strided(input, axis, 0, 0), (*replaced(shape, axis, shape[axis] // step + 1), 0))
    return movedim(dispatch.apply("window", input, axis=axis, length=size, stride=step, dilation=1), axis + 1, -1)


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """Shifts the elements along axes. Those that fall off one end come in at the other."""
    if dims is None:
        return view_as(roll(flat(input), shifts, 0), input)
    moves, axes = as_shape([shifts]), as_shape([dims])
    if len(moves) != len(axes):
        raise ArgumentError(f"roll: expected a shift for each dim, got {shifts} for {dims}")
    for shift, dim in zip(moves, axes, strict=True):
        axis = axis_of(dim, input.ndim)  # type: ignore[arg-type]
        size = input._type.shape[axis]
        tail = minimum(shift % maximum(size, 1), size)
        input = cat([strided(input, axis, size - tail, tail), strided(input, axis, 0, size - tail)], axis)
    return input
