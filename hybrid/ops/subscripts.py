"""Reading and writing `x[...]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hybrid.core import devices, dispatch, gpu_tensors, layout, mutation, shortcuts
from hybrid.core.storage import Order, reshaped_strides
from hybrid.core.traced_size import TracedSize, as_size, is_from_data
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bool_, is_integer, uint8
from hybrid.ir.base.errors import ArgumentError, DTypeError, OutOfRangeError
from hybrid.ir.base.sizes import Shape, Size, Sym
from hybrid.ir.base.types import broadcast_shapes, require_equal
from hybrid.ops import creation, selection, shapes
from hybrid.ops.indexing import as_index, flat_index, slice_bounds, wrapped
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


_BOUNDS = frozenset({int, type(None)})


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
    if (view := _plain_view(x, key if type(key) is tuple else (key,))) is not None:
        return view, {}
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
    is_whole = picks == [(0, 1, size) for size in x._type.shape] and sources == [(axis, 1) for axis in range(x.ndim)]
    if indices and is_whole:
        return x, indices
    return _sliced(x, picks, tuple(shape), sources), indices


def _plain_view(x: Tensor, key: tuple[Any, ...]) -> Tensor | None:
    """`_basic_view` at fixed sizes, for the usual key: integers in range, slices without a step, None and `...`."""
    extents: Any = x._type.shape
    spare = len(extents) - len([each for each in key if each is not None and each is not ...])
    if spare < 0 or Sym in map(type, extents):
        return None
    picks: list[Any] = []
    shape, sources, has_ellipsis = [], [], False
    for entry in key:
        axis = len(picks)
        if type(entry) is int and -extents[axis] <= entry < extents[axis]:
            picks.append((entry % extents[axis], 1, 1))
        elif type(entry) is slice and {type(entry.start), type(entry.stop)} <= _BOUNDS and entry.step is None:
            start, stop, _ = entry.indices(extents[axis])
            picks.append((start, 1, count := max(stop - start, 0)))
            shape.append(count)
            sources.append((axis, 1))
        elif entry is None:
            shape.append(1)
            sources.append((axis, 0))
        elif entry is ... and not has_ellipsis:
            has_ellipsis, whole = True, extents[axis : axis + spare]
            picks += [(0, 1, size) for size in whole]
            shape += whole
            sources += [(each, 1) for each in range(axis, len(picks))]
        else:
            return None
    for axis in range(len(picks), len(extents)):
        picks.append((0, 1, extents[axis]))
        shape.append(extents[axis])
        sources.append((axis, 1))
    return _sliced(x, picks, tuple(shape), sources)


def _sliced(x: Tensor, picks: Sequence[Any], shape: Shape, sources: Sequence[tuple[int, int]]) -> Tensor:
    starts, steps, counts = zip(*picks, strict=True) if picks else ((), (), ())
    view = dispatch.apply("slice", x, starts=starts, steps=steps, shape=counts)
    if shape != counts:
        view = dispatch.apply("reshape", view, shape=shape)
        if layout.is_turned(x):
            strides = layout.strides_of(x)
            layout.pinned(view, tuple(strides[a] * by if by else layout.new_axis_stride(x, a) for a, by in sources))
    return view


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
    entries = key if type(key) is tuple else (key,)
    for each in entries:
        if dispatch.is_tensor(each) and each._type.shape:
            if each is key and _is_plain_mask(x, key):
                rows = shapes.view(x, (key._type.numel, *x._type.shape[key.ndim :]))
                return dispatch.apply("take", rows, selection.true_positions(key), axis=0)
            return shortcuts.call(_picked_by_tuple, (x, *entries))  # type: ignore[no-any-return]
    return _picked(x, key)


def _is_plain_mask(x: Tensor, key: Tensor) -> bool:
    return key._type == (bool_, x._type.shape[: key.ndim]) and dispatch.on_host(x) and not layout.is_turned(x)


def _picked_by_tuple(x: Tensor, *key: Any) -> Tensor:
    return _picked(x, key)


def _picked(x: Tensor, key: Any) -> Tensor:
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
