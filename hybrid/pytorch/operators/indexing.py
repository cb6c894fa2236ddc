"""Reading and writing by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hybrid.core import dispatch
from hybrid.core.traced_size import for_user
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bool_, uint8
from hybrid.ir.base.sizes import Size
from hybrid.ir.base.types import inverse_order
from hybrid.nn import functional as F
from hybrid.nn.functional.lookups import steered
from hybrid.ops import creation, indexing, scattering, searching, selection, shapes
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, expand, view
from hybrid.pytorch.operators.registry import operator, operators
from hybrid.pytorch.values import shape_of
from hybrid.tensors import Tensor

operators(
    {
        "index_select.default": indexing.index_select,
        "gather.default": indexing.gather,
        "scatter.src scatter.value": indexing.scatter,
        "scatter_add.default": indexing.scatter_add,
        "scatter_reduce.two": scattering.scatter_reduce,
        "nonzero": selection.nonzero,
        "nonzero_numpy where.default": lambda x: selection.nonzero(x, as_tuple=True),
        "masked_select": selection.masked_select,
        "one_hot": lambda x, count: F.one_hot(x, for_user(selection.size_of(x.max() + 1)) if count == -1 else count),
        "repeat_interleave.self_int repeat_interleave.self_Tensor": lambda x, repeats, dim, output_size=None: (
            indexing.repeat_interleave(x, repeats, dim)
        ),
        "repeat_interleave.Tensor": lambda counts, output_size=None: selection.repeated_positions(counts.long()),
        "searchsorted.Tensor": searching.searchsorted,
        "bucketize.Tensor": searching.bucketize,
        "unique_dim": lambda x, dim, *_: selection.unique(x, True, True, True, dim),
    }
)


@operator("embedding")
def _embedding(table: Tensor, index: Tensor, padding: int, by_frequency: bool, _sparse: bool) -> Tensor:
    rows = dispatch.apply("take", table, index := indexing.as_index(index), axis=0)
    if padding < 0 and not by_frequency:
        return rows
    return steered(rows, index, table.shape[0], None if padding < 0 else padding, by_frequency)


@operator("_unique2")
def _unique(x: Tensor, _sorted: bool, with_inverse: bool, with_counts: bool) -> list[Tensor | None]:
    values, inverse, counts = selection.unique(x, True, True, True)
    return [values, inverse if with_inverse else None, counts if with_counts else None]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (bool_, uint8)


def _merged(x: Tensor, key: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, int, Sequence[int]]:
    """`x` with its indexed axes made one, the offsets along that axis, the axis, and the order that `x` was put in."""
    spread: list[Tensor | None] = []
    for index in key:
        if index is not None and _is_mask(index):
            shapes.require_shape("a mask", index, shape_of(x)[len(spread) : len(spread) + index.ndim])
            spread += selection.nonzero(index, as_tuple=True)
        else:
            spread.append(index)
    indices = {a: indexing.wrapped(index, shape_of(x)[a]) for a, index in enumerate(spread) if index is not None}
    axes, order = list(indices), list(range(x.ndim))
    if len(axes) == 1:
        return x, indices[axes[0]], axes[0], order
    first, extents = axes[0], [shape_of(x)[axis] for axis in axes]
    if axes[-1] - first >= len(axes):  # as in NumPy, separated index axes move to the front
        first, order = 0, axes + [axis for axis in order if axis not in axes]
    offsets = indexing.flat_index(list(indices.values()), extents)
    return x.permute(order).flatten(first, first + len(axes) - 1), offsets, first, order


@operator("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, key: Sequence[Tensor | None]) -> Tensor:
    merged, offsets, axis, _ = _merged(x, key)
    return dispatch.apply("take", merged, offsets, axis=axis)


@operator("index_put.default _unsafe_index_put")
def _index_put(x: Tensor, key: Sequence[Any], values: Tensor, accumulate: bool) -> Tensor:
    values = converted(values, x.dtype)
    if _is_mask(key[-1]) and all(each is None for each in key[:-1]) and values._type.numel == 1:
        mask, value = converted(key[-1], bool_), view(values, ())  # no size then depends on the data
        mask = view(mask, shape_of(mask) + (1,) * (x.ndim - mask.ndim - len(key) + 1))
        return where(mask, x + value if accumulate else value, x)
    merged, offsets, axis, order = _merged(x, key)
    shape = (*shape_of(merged)[:axis], *shape_of(offsets), *shape_of(merged)[axis + 1 :])
    values = expand(view(values, shape_of(values)[max(values.ndim - len(shape), 0) :]), shape)
    combine = "set" if not accumulate else "maximum" if x.dtype is bool_ else "add"
    written = dispatch.apply("scatter", merged, offsets, values, axis=axis, combine=combine)
    return view(written, [shape_of(x)[each] for each in order]).permute(inverse_order(order))


@operator("index_add.default")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1, combine: str = "add") -> Tensor:
    if x.ndim == 0:
        return view(_index_add(view(x, 1), 0, index, view(source, -1), alpha, combine), ())
    index, source = indexing.as_index(index).flatten(), source if alpha == 1 else source * alpha
    return dispatch.apply("scatter", x, index, source, axis=axis_of(dim, x.ndim), combine=combine)


@operator("index_copy.default")
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _index_add(x, dim, index, source, combine="set")


@operator("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = shapes.broadcast_tensors(x, mask)
    padded = shapes.cat([source.new_zeros(1), source.flatten()])  # the places that keep their value read the first
    counted = view(mask.flatten().cumsum(0), shape_of(x))
    return where(mask, dispatch.apply("take", padded, counted, axis=0), x)


@operator("_embedding_bag _embedding_bag_forward_only embedding_bag.default")
def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int = -1,
) -> list[Tensor | None]:
    """The other results serve only PyTorch's own gradient."""
    index, count = indexing.as_index(index), shape_of(index)[0]
    bags: Size = shape_of(offsets)[0] - has_last_offset

    def gathered(start: Tensor, places: Tensor, values: Tensor, combine: str = "add") -> Tensor:
        return dispatch.apply("scatter", start, places, values, axis=0, combine=combine)

    starts = gathered(index.new_zeros(count + 1), offsets.long(), creation.ones_like(offsets.long()))
    bag = shapes.strided(starts.cumsum(0) - 1, 0, 0, count)
    bag = bag if padding < 0 else where(index == padding, bags, bag)  # a last bag takes the rest
    rows = _embedding(table, index, -1, by_frequency, False)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    start = table.new_full((bags + 1, shape_of(table)[1]), table.dtype.limits[0] if mode == 2 else 0)
    totals = gathered(start, bag, rows, "maximum" if mode == 2 else "add")
    counts = gathered(index.new_zeros(bags + 1), bag, creation.ones_like(bag)).unsqueeze(1)
    result = (totals, totals / counts.maximum(1), where(counts > 0, totals, 0))[mode]
    return [shapes.strided(result, 0, 0, sizes.maximum(bags, 0)), None, None, None]


@operator("embedding_bag.padding_idx")
def _padded_embedding_bag(table: Tensor, *given: Any) -> list[Tensor | None]:
    """Here a negative index counts from the end. For the other overloads it means that there is no padding."""
    arguments: list[Any] = [*given[:-1], -1 if given[-1] is None else given[-1] % shape_of(table)[0]]
    return _embedding_bag(table, *arguments)
