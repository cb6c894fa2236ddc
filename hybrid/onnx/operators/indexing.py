"""Gathers, scatters and masks. In all of them a negative index counts from the end."""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.core.dispatch import apply, from_node, scalar_tensor, value_of
from hybrid.ir.base.dtypes import bool_, float64, int64
from hybrid.ir.base.errors import OutOfRangeError, ShapeError
from hybrid.ir.base.sizes import Size, Sym, nonnegative, product
from hybrid.ir.base.types import replaced, require_at_least, require_equal
from hybrid.onnx.known import fixed_size, formula_of, shape_of, small_constant
from hybrid.onnx.operators.registry import chosen, operator
from hybrid.onnx.run_time_sizes import Counts, as_count, entry_of
from hybrid.ops import indexing
from hybrid.ops.indexing import as_index, flat_index, positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, expand, strided, unbind, view
from hybrid.tensors import Tensor

_COMBINE = {"none": "set", "add": "add", "mul": "mul", "max": "maximum", "min": "minimum", "mean": "mean"}


def _wrapped(index: Tensor, size: Size) -> Tensor:
    source, known = value_of(index), small_constant(index)
    while source.kind == "view":
        source = source.inputs[0]
    from_the_start = source.op == "iota" or (known is not None and (known >= 0).all())
    return as_index(index) if from_the_start else indexing.wrapped(index, size)


def _per_axis(indices: Tensor) -> Sequence[Tensor]:
    """Exporters stack one index for each axis into tuples. Those that they stacked need never be in memory."""
    node, (*outer, length) = value_of(indices), shape_of(indices)
    if node.op == "concat" and all(part.shape == (*outer, 1) for part in node.inputs) and length == len(node.inputs):
        return [view(from_node(part), outer) for part in node.inputs]
    return unbind(indices, -1)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    size, known = shape_of(x)[axis], formula_of(as_index(indices)) if indices._type.numel == 1 else None
    if known is not None and size == 1 and isinstance(index := known.item(), Sym):  # as `save` writes a check
        require_at_least(index, -1, lambda: f"index {index} is out of range for a size of 1")
        require_at_least(0, index, lambda: f"index {index} is out of range for a size of 1")
        return view(x, replaced(shape_of(x), axis, *shape_of(indices)))
    if known is None or not (nonnegative(index := known.item()) or nonnegative(-index - 1)):
        return apply("take", x, _wrapped(indices, size), axis=axis)
    position = index if nonnegative(index) else index + size
    if isinstance(size, int) and isinstance(position, int) and not 0 <= position < size:
        raise OutOfRangeError(f"index {index} is out of range for a size of {size}")
    return view(strided(x, axis, position, 1), replaced(shape_of(x), axis, *shape_of(indices)))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.gather(x, axis, _wrapped(indices, shape_of(x)[axis_of(axis, x.ndim)]))


def _rows_and_offsets(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """`x` with the axes that index tuples address made one, and each tuple's offset along it."""
    shape, (*outer, length) = shape_of(x), shape_of(indices)
    used = batch_dims + fixed_size(length, "the length of an index tuple")
    if not 0 <= batch_dims <= len(outer) or used > x.ndim:
        raise ShapeError(f"indices of shape {list(shape_of(indices))} do not fit a tensor of shape {list(shape)}")
    for axis in range(batch_dims):
        require_equal(shape[axis], outer[axis], lambda: f"the batch axes of {list(shape)} and {outer} differ")
    parts = [positions(outer, axis) for axis in range(batch_dims)]
    parts += map(_wrapped, _per_axis(indices), shape[batch_dims:])
    offsets = flat_index(parts, shape[:used]) if parts else scalar_tensor(0, int64)
    return view(x, product(shape[:used]), *shape[used:]), expand(offsets, outer)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return apply("take", *_rows_and_offsets(x, indices, batch_dims), axis=0)


def _scattered(rows: Tensor, offsets: Tensor, updates: Tensor, reduction: str) -> Tensor:
    combine = chosen("reduction", reduction, _COMBINE)
    if rows.dtype is bool_:
        combine = {"add": "maximum", "mul": "minimum"}.get(combine, combine)
    if combine != "mean":
        return apply("scatter", rows, offsets, updates, axis=0, combine=combine)
    one = scalar_tensor(1, int64)
    counts = _scattered(expand(one, shape_of(rows)), offsets, expand(one, shape_of(updates)), "add")
    if rows.dtype.is_floating_point:
        total = _scattered(converted(rows, float64), offsets, converted(updates, float64), "add")
        return converted(total / counts, rows.dtype)
    # Quotients and remainders are added apart, so that no sum overflows.
    wide = rows.dtype if rows.dtype.itemsize == 8 else int64
    base, more, counts = (converted(each, wide) for each in (rows, updates, counts))
    shares = apply("take", counts, offsets, axis=0)
    rests = _scattered(base % counts, offsets, more % shares, "add")
    return converted(_scattered(base // counts, offsets, more // shares, "add") + rests // counts, rows.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    offsets = indexing.element_offsets(x, axis, _wrapped(indices, shape_of(x)[axis_of(axis, x.ndim)]))
    return view(_scattered(view(x, x._type.numel), offsets, updates, reduction), shape_of(x))


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return view(_scattered(*_rows_and_offsets(x, indices, 0), updates, reduction), shape_of(x))


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    index = positions(shape_of(update), axis)
    if write_indices is not None:
        index = index + view(as_index(write_indices), shape_of(write_indices) + (1,) * (cache.ndim - 1))
    if chosen("mode", mode, {"linear": False, "circular": True}):
        index = index % shape_of(cache)[axis]
    return indexing.scatter(cache, axis, expand(index, shape_of(update)), update)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Counts, values: Tensor, *, axis: int = -1) -> Tensor:
    count = as_count(entry_of(converted(depth, int64) if isinstance(depth, Tensor) else depth))
    index = _wrapped(converted(indices, int64), count).unsqueeze(axis)
    axis = axis_of(axis, index.ndim)
    off, on = unbind(view(values, 2))
    return where(index == positions(replaced(shape_of(index), axis, count), axis), on, off)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    row, column = (positions(shape_of(x), axis_of(axis, x.ndim)) for axis in (-2, -1))
    diagonal = row if k is None else row + view(k, ())
    return where(diagonal <= column if upper else column <= diagonal, x, scalar_tensor(0, x.dtype))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    shape = shape_of(x)
    lengths = view(as_index(sequence_lens), replaced((1,) * x.ndim, batch_axis, shape[batch_axis]))
    time = positions(shape, time_axis)
    return indexing.gather(x, time_axis, expand(where(time < lengths, lengths - 1 - time, time), shape))
