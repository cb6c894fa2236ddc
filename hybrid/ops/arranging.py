"""The rarer ways to view, join, split and build tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch
from hybrid.core.devices import DeviceLike
from hybrid.core.size import Size
from hybrid.core.traced_size import SizeLike, as_shape, for_user
from hybrid.ir.base import types
from hybrid.ir.base.dtypes import DType, int64, is_integer
from hybrid.ir.base.errors import ArgumentError, ShapeError, UnsupportedError
from hybrid.ir.base.types import replaced, require_equal, with_rank
from hybrid.ops import creation, indexing, padding, shapes
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import axis_of, cat, read_only, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _given(tensors: Sequence[Any]) -> list[Tensor]:
    """Tensors that came one by one, or as one sequence."""
    listed = list(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors)
    if not listed or not all(map(dispatch.is_tensor, listed)):
        raise ArgumentError("expected one or more tensors")
    return listed


def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    return Size(map(for_user, types.broadcast_shapes([(), *(as_shape([each]) for each in shapes)])))


def broadcast_to(input: Tensor, size: Sequence[SizeLike]) -> Tensor:
    """`expand`, with the shape as one argument."""
    return shapes.expand(input, size)


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """The sum over the axes that a tensor of this size would be broadcast along."""
    shape = as_shape(size)
    axes = [axis for axis, each in enumerate(with_rank(shape, input.ndim)) if each == 1]
    summed = input.sum(axes, True) if axes else input
    shapes.require_shape("sum_to_size", summed, with_rank(shape, input.ndim))
    return view(summed, shape)


def select(input: Tensor, dim: int, index: SizeLike) -> Tensor:
    """The view at one position along one axis."""
    return input[(*[slice(None)] * axis_of(dim, input.ndim), index)]


def ravel(input: Tensor) -> Tensor:
    """The elements side by side along one axis."""
    return input.contiguous().flatten()


def adjoint(input: Tensor) -> Tensor:
    """The last two axes swapped: a view, or for a complex tensor the conjugates."""
    return input.mH


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, by NumPy's name."""
    return shapes.transpose(input, axis0, axis1)


def tile(input: Tensor, *dims: Any) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    counts = as_shape(dims)
    return shapes.repeat(input, with_rank(counts, max(input.ndim, len(counts))))


def fliplr(input: Tensor) -> Tensor:
    """`flip` along the second axis."""
    return shapes.flip(input, axis_of(1, input.ndim))


def flipud(input: Tensor) -> Tensor:
    """`flip` along the first axis."""
    return shapes.flip(input, axis_of(0, input.ndim))


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turned by `k` quarters, from the first of two axes towards the second."""
    if len(dims) != 2 or axis_of(dims[0], input.ndim) == axis_of(dims[1], input.ndim):
        raise ArgumentError(f"rot90: expected two different dims, got {list(dims)}")
    flipped = shapes.flip(input, [[], [dims[1]], list(dims), [dims[0]]][k % 4])
    return shapes.transpose(flipped, *dims) if k % 2 else flipped


def as_strided(
    input: Tensor, size: Sequence[SizeLike], stride: Sequence[SizeLike], storage_offset: SizeLike | None = None
) -> Tensor:
    """The elements at these strides in a contiguous tensor's own memory, as a copy that refuses writes."""
    shape, steps = as_shape([size]), as_shape([stride])
    if len(shape) != len(steps):
        raise ArgumentError(f"as_strided: expected a stride for each of {list(shape)}, got {list(steps)}")
    if not input.is_contiguous() or (storage_offset is not None and input._type.numel != input._storage.type.numel):
        raise UnsupportedError("as_strided takes a contiguous tensor, and an offset only into a whole one; clone it")
    offsets = dispatch.scalar_tensor(0 if storage_offset is None else storage_offset, int64)
    for axis, step in enumerate(steps):
        offsets = offsets + indexing.positions(shape, axis) * step
    copy = dispatch.apply("take", shapes.flat(input), offsets, axis=0)
    return read_only(copy)


def _at_least(rank: int, tensors: Sequence[Any]) -> list[Tensor]:
    def raised(x: Tensor) -> Tensor:
        shape = with_rank(x._type.shape, min(rank, 2))
        return x if x.ndim >= rank else view(x, (*shape, 1)[:rank])

    return [raised(each) for each in _given(tensors)]


def _one_or_all(rank: int, tensors: Sequence[Any]) -> Any:
    raised = _at_least(rank, tensors)
    return raised[0] if len(tensors) == 1 and dispatch.is_tensor(tensors[0]) else tuple(raised)


def atleast_1d(*tensors: Tensor) -> Any:
    """Each tensor with at least one axis."""
    return _one_or_all(1, tensors)


def atleast_2d(*tensors: Tensor) -> Any:
    """Each tensor with at least two axes; a vector becomes a row."""
    return _one_or_all(2, tensors)


def atleast_3d(*tensors: Tensor) -> Any:
    """Each tensor with at least three axes; a matrix gets a last one."""
    return _one_or_all(3, tensors)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along the second axis, or vectors end to end."""
    parts = _at_least(1, [tensors])
    return cat(parts, 0 if parts[0].ndim == 1 else 1)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along the first axis, with vectors as rows."""
    return cat(_at_least(2, [tensors]))


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along the third axis."""
    return cat(_at_least(3, [tensors]), 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along the second axis, with vectors as columns."""
    return cat([x if x.ndim > 1 else view(x, x._type.numel, 1) for x in _given([tensors])], 1)


def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of so many nearly equal parts, or of the parts between these positions.

    >>> hy.arange(5).tensor_split(3)
    (tensor([0, 1]), tensor([2, 3]), tensor([4]))
    """
    axis = axis_of(dim, input.ndim)
    cuts = indices_or_sections.tolist() if dispatch.is_tensor(indices_or_sections) else indices_or_sections
    if not is_integer(cuts):
        return tuple(input[(*[slice(None)] * axis, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None]))
    if cuts < 1:
        raise ArgumentError(f"tensor_split: expected a positive count, got {cuts}")
    length, parts, start = input._type.shape[axis], [], 0
    for number in range(cuts):
        parts.append(shapes.strided(input, axis, start, count := (length + (cuts - 1 - number)) // cuts))
        start += count
    return tuple(parts)


def _split_evenly(name: str, x: Tensor, cuts: Any, dim: int) -> tuple[Tensor, ...]:
    parts = tensor_split(x, cuts, dim)
    if is_integer(cuts):
        require_equal(x._type.shape[dim] % cuts, 0, lambda: f"{name}: {cuts} does not divide dim {dim} of {x.shape}")
    return parts


def hsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """Splits along the second axis, or a vector along its only one."""
    return _split_evenly("hsplit", input, indices_or_sections, 0 if input.ndim == 1 else 1)


def vsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """Splits along the first axis."""
    return _split_evenly("vsplit", input, indices_or_sections, 0)


def dsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """Splits along the third axis."""
    return _split_evenly("dsplit", input, indices_or_sections, 2)


def meshgrid(*tensors: Tensor, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector spread over the grid that they span. With "xy", the first two axes are swapped.

    >>> rows, columns = hy.meshgrid(hy.arange(2), hy.arange(3), indexing="ij")
    >>> rows.tolist(), columns.tolist()
    ([[0, 0, 0], [1, 1, 1]], [[0, 1, 2], [0, 1, 2]])
    """
    vectors = _given(tensors)
    if indexing not in (None, "ij", "xy") or any(each.ndim > 1 for each in vectors):
        raise ArgumentError(f"meshgrid: expected vectors, and 'ij' or 'xy' as the indexing, got {indexing!r}")
    shape, ones = [each._type.numel for each in vectors], (1,) * len(vectors)
    grids = [shapes.expand(view(x, replaced(ones, axis, shape[axis])), shape) for axis, x in enumerate(vectors)]
    return tuple(each.transpose(0, 1) if indexing == "xy" and len(grids) > 1 else each for each in grids)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """Each choice of one element from each vector, as a row."""
    grids = meshgrid(*tensors)
    return grids[0] if len(grids) == 1 else shapes.stack([each.flatten() for each in grids], 1)


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """Each choice of `r` of a vector's elements, in order, as a row."""
    if input.ndim != 1 or r < 0:
        raise ArgumentError(f"combinations: expected a vector and r >= 0, got shape {list(input.shape)} and {r}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    picks = np.array(list(choose(range(len(input)), r)), np.int64)
    return input[creation.tensor(picks.reshape(-1, r) if r else picks.ravel(), device=input.device)]


def block_diag(*tensors: Tensor) -> Tensor:
    """The matrices along the diagonal of one, with zeros elsewhere."""
    blocks = _at_least(2, tensors)
    if any(each.ndim > 2 for each in blocks):
        raise ShapeError("block_diag: expected tensors of at most 2 axes")
    widths = [each._type.shape[1] for each in blocks]
    return cat([padding.pad(x, [(0, 0), (sum(widths[:n]), sum(widths[n + 1 :]))]) for n, x in enumerate(blocks)])


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices that have the last axis as a diagonal."""
    rows = padding.pad(input, [*[(0, 0)] * (input.ndim - 1), (max(offset, 0), max(-offset, 0))]).unsqueeze(-2)
    square = (rows._type.shape[-1],) * 2
    matrices = where(indexing.positions(square, 1) - indexing.positions(square, 0) == offset, rows, rows.new_zeros(()))
    return shapes.movedim(matrices, (-2, -1), (dim1, dim2))


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix that has all the elements as a diagonal."""
    return diag_embed(input.flatten(), offset)


def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DType = int64, device: DeviceLike = None) -> Tensor:
    """The rows and the columns of a matrix's lower triangle."""
    return creation.tensor(np.array(np.tril_indices(row, offset, col)), dtype=dtype, device=device)


def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DType = int64, device: DeviceLike = None) -> Tensor:
    """The rows and the columns of a matrix's upper triangle."""
    return creation.tensor(np.array(np.triu_indices(row, offset, col)), dtype=dtype, device=device)


def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    """The position along each axis of these row-major offsets."""
    offsets, places = indexing.as_index(indices), []
    for size in reversed(as_shape([shape])):
        places.append(offsets % size)
        offsets = offsets // size
    return tuple(reversed(places))
