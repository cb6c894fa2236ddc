"""Reading and writing by index: `x[...]`, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from hybrid.core import devices, dispatch, fused, gpu_tensors, layout, mutation
from hybrid.core.storage import Order, reshaped_strides
from hybrid.core.traced_size import TracedSize, as_size, is_from_data
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bool_, int64, is_integer, uint8
from hybrid.ir.base.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from hybrid.ir.base.sizes import Shape, Size, Sym
from hybrid.ir.base.types import broadcast_shapes, replaced, require_at_least, require_equal
from hybrid.ops import creation, pointwise, selection, shapes
from hybrid.ops.promotion import Operand, converted

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def as_index(index: Tensor) -> Tensor:
    if not dispatch.is_tensor(index) or not index.dtype.is_integer:
        raise DTypeError(
            f"expected an integer tensor as the index, got {getattr(index, 'dtype', type(index).__name__)}"
        )
    return converted(index, int64)


def wrapped(index: Tensor, size: Size) -> Tensor:
    """Negative indices count from the end. One that is still out of range stays as it came, for the message."""
    index = as_index(index)
    return where((index < 0) & (index >= -size), index + size, index)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition is true, and else `other`. Without those two, `nonzero(condition, as_tuple=True)`."""
    if input is None and other is None and dispatch.is_tensor(condition):
        return selection.nonzero(condition, as_tuple=True)
    return pointwise.where(condition, input, other)


def flat_index(indices: Sequence[Tensor], shape: Sequence[Size]) -> Tensor:
    """Row-major offsets from one index tensor per axis, each checked against its own axis."""
    offset = dispatch.apply("bounded", indices[0], limit=shape[0])
    for index, size in zip(indices[1:], shape[1:], strict=True):
        offset = offset * size + dispatch.apply("bounded", index, limit=size)
    return offset


def positions(shape: Sequence[Size], axis: int) -> Tensor:
    """Each element's position along one axis, shaped to broadcast."""
    return shapes.view(dispatch.apply("iota", length=shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices at these positions along an axis, as a copy."""
    if index.ndim > 1:
        raise ShapeError(f"index_select: expected a 1-D index, got shape {list(index.shape)}")
    if input.ndim == 0:
        return shapes.view(index_select(shapes.view(input, 1), dim, index), ())
    return dispatch.apply("take", input, as_index(index).flatten(), axis=shapes.axis_of(dim, input.ndim))


def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    """Each element so many times in a row. Given counts alone, it repeats their positions."""
    if repeats is None:
        input, repeats = positions(input._type.shape[:1], 0).to(input.device, input.dtype), input
    if output_size is not None:
        result = repeat_interleave(input, repeats, dim)
        count = result._type.shape[dim or 0]
        require_equal(count, as_size(output_size), lambda: f"repeat_interleave: output_size should be {count}")
        return result
    x, axis = (input.flatten(), 0) if dim is None else (input, shapes.axis_of(dim, input.ndim))
    shape = x._type.shape
    if not dispatch.is_tensor(repeats):
        copies = shapes.expand(x.unsqueeze(axis + 1), replaced(shape, axis, shape[axis], as_size(repeats)))
        return dispatch.unlinked(shapes.view(copies, replaced(shape, axis, shape[axis] * as_size(repeats))))
    counts = shapes.expand(as_index(repeats), shape[axis])
    return index_select(x, axis, selection.repeated_positions(counts).to(x.device))


def _element_key(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, ...]:
    """For each axis of `x`, the positions of the elements that `gather` reads and `scatter` writes."""
    shape, picked = x._type.shape or (1,), index._type.shape or (1,)
    axis = shapes.axis_of(dim, len(shape))
    message = f"an index of shape {list(picked)} does not fit a tensor of shape {list(shape)} along dim {dim}"
    if len(picked) != len(shape):
        raise ShapeError(message)
    for other in set(range(len(shape))) - {axis}:
        require_at_least(shape[other], picked[other], lambda: message)
    along = dispatch.apply("bounded", as_index(index), limit=shape[axis])
    return tuple(along if other == axis else positions(picked, other) for other in range(len(shape)))


def element_offsets(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Offsets into flattened `x` of the elements that `gather` reads and `scatter` writes."""
    if 0 in index._type.shape:  # it need not fit, as it picks nothing
        return as_index(index)
    key, shape = _element_key(x, dim, index), x._type.shape
    axis = shapes.axis_of(dim, len(key))
    offsets = key[axis] * sizes.product(shape[axis + 1 :])
    for other in range(len(key)):
        if other != axis:
            offsets = offsets + key[other] * sizes.product(shape[other + 1 :])
    return offsets


def _indexing_work(x: Tensor, axis: int, index: Tensor, *_: object) -> int:
    return 4 * fused.largest(index)


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each element of `index`, the input's element at that position along `dim`, and at its own along the
    others.

    >>> hy.tensor([[1, 2], [3, 4]]).gather(1, hy.tensor([[1], [0]]))
    tensor([[2],
            [3]])
    """
    return _gathered(input, dim, index)


@fused.fused(fused.all_axes, _indexing_work)
def _gathered(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return dispatch.apply("take", _flat(input), element_offsets(input, dim, index), axis=0)


def _flat(x: Tensor) -> Tensor:
    return shapes.view(x, x._type.numel)


def scattered_values(x: Tensor, index: Tensor, source: Any) -> Tensor:
    shape = index._type.shape
    if not dispatch.is_tensor(source) or 0 in shape:
        return shapes.expand(dispatch.scalar_tensor(0 if 0 in shape else source, x.dtype), shape)
    if source.dtype is not x.dtype:
        raise DTypeError(f"scatter: expected a source of {x.dtype}, got {source.dtype}")
    picked = shape or (1,)
    source = source if source.ndim else _flat(source)
    source = dispatch.apply("slice", source, starts=(0,) * len(picked), steps=(1,) * len(picked), shape=picked)
    return source if shape else shapes.view(source, ())


def scatter_elements(x: Tensor, dim: int, index: Tensor, source: Any, combine: str) -> Tensor:
    return _scattered(x, dim, index, scattered_values(x, index, source), combine)


@fused.fused(fused.all_axes, _indexing_work)
def _scattered(x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str) -> Tensor:
    offsets = element_offsets(x, dim, index)
    return shapes.view(dispatch.apply("scatter", _flat(x), offsets, source, axis=0, combine=combine), x._type.shape)


def _combining(reduce: str | None) -> str:
    if reduce not in (None, "add", "multiply"):
        raise ArgumentError(f"scatter: expected None, 'add' or 'multiply' to reduce by, got {reduce!r}")
    return "mul" if reduce == "multiply" else reduce or "set"


def scatter(input: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    """A copy with the elements of `src`, or one number, written where `gather` would read.

    >>> hy.zeros(4).scatter(0, hy.tensor([2, 0]), hy.tensor([5.0, 7.0]))
    tensor([7., 0., 5., 0.])
    """
    return scatter_elements(input, dim, index, src, _combining(reduce))


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter` that adds to what is there, so that repeated positions sum up."""
    return scatter_elements(input, dim, index, src, "add")


def _scatter_in_place(x: Tensor, dim: int, index: Tensor, source: Any, combine: str) -> Tensor:
    if combine != "mul" and dispatch.on_host(x) and x.ndim and index.ndim and index.numel():
        values = scattered_values(x, index, source)
        if mutation.write_at(x, _element_key(x, dim, index), values, adds=combine == "add"):
            return x
    return mutation.write(x, scatter_elements(x, dim, index, source, combine))


def scatter_(input: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    """`scatter`, written in place."""
    return _scatter_in_place(input, dim, index, src, _combining(reduce))


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add`, written in place."""
    return _scatter_in_place(input, dim, index, src, "add")


def _counts_from_end(bound: Size) -> bool:
    """A bound of either sign, such as `1 - n`, does if it is negative for short and long axes alike."""
    if sizes.nonnegative(bound):
        return False
    samples = (sizes.substitute(bound, dict.fromkeys(sizes.leaves(bound), length)) for length in (2, 1 << 20))
    return sizes.nonnegative(-bound) or all(sizes.nonnegative(-each - 1) for each in samples)


def slice_bounds(size: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
    """The first position and the count of a Python slice over `size` elements."""
    if step == 1 and start in (None, 0) and stop in (None, size):  # clamping would hide that the size is the same
        return 0, size
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if _counts_from_end(bound):
            if isinstance(bound, Sym):
                require_at_least(-bound, 1, lambda: f"the slice bound {bound} must be negative, to count from the end")
            return sizes.maximum(bound + size, low)
        require_at_least(bound, 0, lambda: f"the slice bound {bound} must not be negative")
        return sizes.minimum(bound, high)

    first, end = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    lowest = 0 if start is None else start
    if Sym in (type(size), type(lowest)) and step == 1 and stop in ((None, size) if lowest == -1 else (lowest + 1,)):
        # Only a literal 1 broadcasts, so x[i : i + 1] and x[-1:] must be known to hold an element.
        first = lowest + size if sizes.nonnegative(-lowest - 1) else lowest
        for room in (first, size - 1 - first):
            require_at_least(room, 0, lambda: "a slice of one element lies outside its axis")
        return first, 1
    return first, sizes.ceildiv(sizes.maximum(end - first if step > 0 else first - end, 0), abs(step))


def _bound(value: Any, size: Size, step: int) -> Size | None:
    """A size from data is never negative, so a tensor is first counted from the start."""
    if is_from_data(value) and step > 0:
        value = as_index(value)
        value = where(value < 0, value + size, value).clamp(0, size)
    return None if value is None else as_size(value)


def _single_position(index: Size, size: Size) -> Size:
    position = index + size if sizes.nonnegative(-index - 1) else index
    if isinstance(position, int) and isinstance(size, int) and not 0 <= position < size:
        raise OutOfRangeError(f"index {index} is out of range for a size of {size}")
    return position


class _Flag(NamedTuple):
    """In a key, a True or False that only the compiled program will know."""

    mask: Tensor


def _entry(entry: Any) -> Any:
    """One part of a key. A 0-d tensor counts as the integer that it holds, so it picks a view."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, bool | np.bool_):
        return bool(entry)
    if is_integer(entry) or isinstance(entry, Sym | TracedSize):
        return as_size(entry)
    if isinstance(entry, list | tuple | range | np.ndarray):
        entry = creation.tensor(entry)
        entry = entry if entry.numel() or entry.dtype is bool_ else entry.long()
    if not dispatch.is_tensor(entry):
        raise ArgumentError(f"expected integers, slices, None, ... or tensors in an index, got {entry!r}")
    if entry.dtype is uint8:
        raise DTypeError("PyTorch takes a uint8 index for a mask, and NumPy for positions; use bool() or long()")
    if entry.ndim == 0 and entry.dtype is bool_:
        return _Flag(entry) if dispatch.known_array(entry) is None else bool(entry)
    return entry if entry.ndim or (known := dispatch.known_array(as_index(entry))) is None else int(known)


def _takes_an_axis(entry: Any) -> bool:
    return entry is not None and entry is not ... and not isinstance(entry, bool | _Flag)


def _parsed(x: Tensor, key: Any) -> list[Any]:
    """The key with a slice, a size or an integer tensor for each axis, and its None, True and False between them."""
    if isinstance(key, list) and len(key) < 32 and any(hasattr(each, "__len__") for each in key):
        raise ArgumentError(
            "PyTorch takes a short list of sequences or tensors for one index on each axis, and NumPy for a single "
            "index; use a tuple or a tensor"
        )
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    is_mask = [dispatch.is_tensor(entry) and entry.dtype is bool_ for entry in entries]
    used = sum(e.ndim if mask else _takes_an_axis(e) for e, mask in zip(entries, is_mask, strict=True))
    ellipses = sum(entry is ... for entry in entries)
    if used > x.ndim or ellipses > 1:
        raise OutOfRangeError(f"too many indices for a tensor of shape {list(x._type.shape)}")
    expanded: list[Any] = []
    for entry, mask in zip([*entries, ...], [*is_mask, False], strict=True):
        if entry is ...:
            expanded, used = expanded + [slice(None)] * (x.ndim - used), x.ndim
        elif mask:
            axis = sum(map(_takes_an_axis, expanded))
            problem = f"a mask of shape {list(entry.shape)} does not fit {list(x.shape)} at axis {axis}"
            for size, expected in zip(entry._type.shape, x._type.shape[axis:], strict=False):
                require_equal(size, expected, problem.__str__)
            expanded += selection.nonzero(entry, as_tuple=True)
        else:
            expanded.append(entry)
    return expanded


def _basic_view(x: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the key's slices and integers pick, and the index tensors left for its axes."""
    extents = iter(x._type.shape)
    picks: list[tuple[Size, int, Size]] = []
    shape: list[Size] = []
    sources: list[tuple[int, int]] = []  # for each axis of the view, one of `x` and the step, or 0 for a new axis
    indices: dict[int, Tensor] = {}
    for entry in _parsed(x, key):
        if isinstance(entry, bool):  # a mask over a new axis
            indices[len(shape)] = dispatch.apply("iota", length=int(entry))
        elif isinstance(entry, _Flag):
            indices[len(shape)] = selection.true_positions(entry.mask)
        if not _takes_an_axis(entry):
            shape.append(1)
            sources.append((len(picks), 0))
            continue
        size = next(extents)
        if dispatch.is_tensor(entry) and entry.ndim == 0:
            x = dispatch.picked(x, wrapped(entry, size), len(picks))
            continue
        if isinstance(entry, int | Sym):
            picks.append((_single_position(entry, size), 1, 1))
            continue
        if dispatch.is_tensor(entry):
            indices[len(shape)], entry = wrapped(entry, size), slice(None)
        step = 1 if entry.step is None else as_size(entry.step)
        if isinstance(step, Sym) or step == 0:
            raise ArgumentError(f"expected a fixed slice step other than 0, got {step}")
        first, count = slice_bounds(size, _bound(entry.start, size, step), _bound(entry.stop, size, step), step)
        sources.append((len(picks), step))
        picks.append((first, step, count))
        shape.append(count)
    starts, steps, counts = zip(*picks, strict=True) if picks else ((), (), ())
    view = dispatch.apply("slice", x, starts=starts, steps=steps, shape=counts)
    if tuple(shape) != counts:
        view = shapes.view(view, shape)
        if layout.is_turned(x):
            strides = layout.strides_of(x)
            layout.pinned(view, tuple(strides[a] * by if by else layout.new_axis_stride(x, a) for a, by in sources))
    return view, indices


def _merged_axes(view: Tensor, indices: dict[int, Tensor]) -> tuple[Tensor, Tensor, int]:
    """The view with its indexed axes made one, the offsets along that axis, and the axis."""
    axes = list(indices)
    if len(axes) == 1:
        return view, indices[axes[0]], axes[0]
    offsets = flat_index(list(indices.values()), [view._type.shape[axis] for axis in axes])
    first = axes[0]
    if axes[-1] - first >= len(axes):  # as in NumPy, separated index axes move to the front
        view, first = view.permute(*axes, *(axis for axis in range(view.ndim) if axis not in axes)), 0
    shape = view._type.shape
    merged = sizes.product(shape[first : first + len(axes)])
    return shapes.view(view, (*shape[:first], merged, *shape[first + len(axes) :])), offsets, first


def _picked_shape(view: Tensor, indices: dict[int, Tensor]) -> tuple[Shape, int, Shape]:
    """The sizes of the axes that are not indexed, where among them the indices' axes go, and the sizes of those."""
    axes = list(indices)
    kept = tuple(size for axis, size in enumerate(view._type.shape) if axis not in indices)
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return kept, first, broadcast_shapes([index._type.shape for index in indices.values()])


def _picked_order(view: Tensor, indices: dict[int, Tensor]) -> Order:
    """The axes that are not indexed keep their order in memory, and the others take that of the indices."""
    if not any(map(layout.is_turned, (view, *indices.values()))):
        return None
    kept, first, middle = _picked_shape(view, indices)
    strides = tuple(stride for axis, stride in enumerate(layout.strides_of(view)) if axis not in indices)
    after = len(kept) - first
    source = (*kept[:first], *middle, *kept[first:]), (*strides[:first], *(0,) * len(middle), *strides[first:])
    picks = []
    for index in indices.values():
        shape = (1,) * (first + len(middle) - index.ndim) + index._type.shape + (1,) * after
        picks.append((shape, reshaped_strides(index._type.shape, layout.strides_of(index), shape) or ()))
    return layout.order_among((source, *picks))


def getitem(x: Tensor, key: Any) -> Tensor:
    view, indices = _basic_view(x, key)
    if not indices:
        return view
    merged, offsets, axis = _merged_axes(view, indices)
    return dispatch.laid_out(dispatch.apply("take", merged, offsets, axis=axis), _picked_order(view, indices))


def setitem(x: Tensor, key: Any, value: Any) -> None:
    if not dispatch.is_tensor(value):
        value = creation.tensor(value, dtype=x.dtype)
    value = converted(value, x.dtype)
    if dispatch.is_tensor(key) and key.dtype is bool_ and key._type.shape == x._type.shape and value.ndim == 0:
        mutation.write(x, where(key, value, x))  # no size depends on the data
        return
    if key is False:  # as in PyTorch, the value need not fit
        return
    view, indices = _basic_view(x, key)
    if not indices:
        mutation.write(view, _without_leading_ones(value, view.ndim))
        return
    kept, first, middle = _picked_shape(view, indices)
    shape = (*kept[:first], *middle, *kept[first:])
    if value.ndim == 0 and gpu_tensors.holds(view):  # once expanded, it would no longer pass for a number
        value = devices.moved_to(value, True)
    updates = shapes.expand(_without_leading_ones(value, len(shape)), shape)
    if dispatch.on_host(view):
        places = (
            dispatch.apply("bounded", indices[axis], limit=size) if axis in indices else slice(None)
            for axis, size in enumerate(view._type.shape)
        )
        if mutation.write_at(view, tuple(places), updates):
            return
    view, offsets, axis = _merged_axes(view, indices)
    mutation.write(view, dispatch.apply("scatter", view, offsets, updates, axis=axis, combine="set"))


def _without_leading_ones(value: Tensor, rank: int) -> Tensor:
    shape = value._type.shape
    surplus = len(shape) - rank
    return shapes.view(value, shape[surplus:]) if surplus > 0 and shape[:surplus] == (1,) * surplus else value
