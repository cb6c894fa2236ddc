"""Results whose sizes depend on the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hybrid.core import devices, dispatch
from hybrid.core.capture import active_trace
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bool_, int64
from hybrid.ir.base.errors import DTypeError
from hybrid.ir.base.sizes import Size
from hybrid.ops import control, creation, shapes
from hybrid.ops.pointwise import where

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _is_traced(x: Tensor) -> bool:
    """Whether only the compiled program will know the elements."""
    trace = active_trace.get()
    return trace is not None and trace.inference and dispatch.known_array(x) is None


def size_of(scalar: Tensor) -> Size:
    """The one integer in a tensor, as a size. A compiled program raises an IndexError if it is negative."""
    scalar = shapes.view(scalar.long(), ())
    if not _is_traced(scalar):
        return int(scalar)
    trace = active_trace.get()
    assert trace is not None
    return trace.size_of(dispatch.value_of(scalar))


def _scattered(length: Size, index: Tensor, values: Tensor, combine: str) -> Tensor:
    """Zeros with the values at their indices. Those at `length` itself are dropped."""
    zeros = creation.zeros(length + 1, dtype=values.dtype, device=values.device)
    return shapes.strided(dispatch.apply("scatter", zeros, index, values, axis=0, combine=combine), 0, 0, length)


def true_positions(mask: Tensor) -> Tensor:
    """Where a mask is true, as offsets in row-major order."""
    if not _is_traced(mask):
        found = dispatch.array_of(mask).ravel().nonzero()[0]
        return devices.moved(dispatch.from_array(found.astype(np.int64, copy=False)), mask.device)
    flat = shapes.flat(mask)
    count = size_of(flat.sum())
    slots = where(flat, flat.cumsum(0) - 1, dispatch.scalar_tensor(count, int64))
    return _scattered(count, slots, dispatch.apply("iota", length=mask._type.numel), "set")


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The index of each element that is not 0, as a row, or with `as_tuple` as one tensor for each axis.

    >>> hy.tensor([0, 5, 0, 7]).nonzero().tolist()
    [[1], [3]]
    """
    offsets, columns = true_positions(input if input.dtype is bool_ else input != 0), []
    for size in reversed(input._type.shape[1:]):
        divisor = dispatch.scalar_tensor(sizes.maximum(size, 1), int64)
        columns.append(dispatch.apply("fmod", offsets, divisor))
        offsets = dispatch.apply("div", offsets, divisor)
    columns = [dispatch.unlinked(offsets), *reversed(columns)]
    if as_tuple:
        return tuple(columns)
    return shapes.stack(columns, 1) if input.ndim else offsets.new_zeros((offsets._type.numel, 0))


def argwhere(input: Tensor) -> Tensor:
    """The index of each element that is not 0, as a row."""
    rows: Tensor = nonzero(input)
    return rows


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where the mask is true, along one axis. The two broadcast against each other."""
    if not dispatch.is_tensor(mask) or mask.dtype is not bool_:
        raise DTypeError(f"masked_select: expected a bool mask, got {getattr(mask, 'dtype', type(mask).__name__)}")
    input, mask = shapes.broadcast_tensors(input, mask)
    return _take(shapes.flat(input), true_positions(mask))


def repeated_positions(counts: Tensor) -> Tensor:
    """Each position of a 1-D tensor, as often as the tensor says."""
    counts = dispatch.checked(counts, counts >= 0, "repeat_interleave: expected counts >= 0")
    return _scattered(size_of(counts.sum()), counts.cumsum(0), creation.ones_like(counts), "add").cumsum(0)


def _take(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    return dispatch.apply("take", x, index, axis=axis)


def _positions(count: Size, like: Tensor) -> Tensor:
    return dispatch.apply("iota", length=count).to(like.device)


def _row_order(rows: Tensor) -> Tensor:
    """The stable order of a matrix's rows, as in a dictionary: by the last column first, and then each before it."""
    count, width = rows._type.shape
    if width == 1:
        return shapes.view(rows, count).argsort()

    def by_column(order: Tensor, column: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [_take(order, _take(column, order).argsort())], []

    return control.scan(by_column, [_positions(count, rows)], [shapes.reversed_along(rows.t(), 0)])[0][0]


class Groups(NamedTuple):
    """Of equal entries along an axis."""

    firsts: Tensor  # where each group's first entry is
    inverse: Tensor  # which group each entry is in
    counts: Tensor


def _as_rows(x: Tensor, axis: int) -> Tensor:
    moved = shapes.movedim(x.detach(), axis, 0)
    return shapes.view(moved, moved._type.shape[0], sizes.product(moved._type.shape[1:]))


def _runs(x: Tensor, axis: int) -> Groups:
    """The runs of equal entries along an axis."""
    rows = _as_rows(x, axis)
    positions = _positions(rows._type.shape[0], x)
    is_first = (rows != _take(rows, (positions - 1).clamp(min=0))).any(1) | (positions == 0)
    starts, inverse = true_positions(is_first), is_first.cumsum(0) - 1
    counts = _scattered(starts._type.numel, inverse, creation.ones_like(inverse), "add")
    return Groups(starts, inverse, dispatch.unlinked(counts))


def distinct(x: Tensor, axis: int) -> Groups:
    """The distinct entries along an axis, in sorted order."""
    rows = _as_rows(x, axis)
    order = _row_order(rows)
    runs = _runs(_take(rows, order), 0)
    inverse = _scattered(rows._type.shape[0], order, runs.inverse, "set")
    return Groups(_take(order, runs.firsts), dispatch.unlinked(inverse), runs.counts)


def _one_of_each(
    grouping: Callable[[Tensor, int], Groups], input: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> Any:
    x, axis = (shapes.flat(input), 0) if dim is None else (input, shapes.axis_of(dim, input.ndim))
    firsts, inverse, counts = grouping(x, axis)
    results = [_take(x, firsts, axis)]
    if return_inverse:
        results.append(shapes.view(inverse, input._type.shape) if dim is None else inverse)
    if return_counts:
        results.append(counts)
    return tuple(results) if len(results) > 1 else results[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or entries along `dim`, always sorted. Each NaN counts as distinct.

    On request it also gives which of them each element is, and how often each occurs.

    >>> hy.unique(hy.tensor([3, 1, 3]), return_counts=True)
    (tensor([1, 3]), tensor([1, 2]))
    """
    return _one_of_each(distinct, input, return_inverse, return_counts, dim)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """The first of each run of equal elements, or entries along `dim`; on request also each one's run, and counts."""
    return _one_of_each(_runs, input, return_inverse, return_counts, dim)
