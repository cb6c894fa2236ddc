"""Triangles and diagonals."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hybrid.core import dispatch, layout
from hybrid.core.traced_size import SizeLike, as_size
from hybrid.ir.base import sizes
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ops import indexing, padding, shapes

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _diagonal_numbers(name: str, x: Tensor) -> Tensor:
    """Which diagonal each element of a matrix is on: 0 for the main one, and more above it."""
    if x.ndim < 2:
        raise ShapeError(f"{name}: expected at least 2 axes, got shape {list(x.shape)}")
    matrix = x._type.shape[-2:]
    return indexing.positions(matrix, 1) - indexing.positions(matrix, 0)


def tril(input: Tensor, diagonal: SizeLike = 0) -> Tensor:
    """A copy with zeros above a diagonal of the last two axes. 0 is the main diagonal, and 1 the one above it.

    >>> hy.tril(hy.ones(3, 3, dtype=hy.int64))
    tensor([[1, 0, 0],
            [1, 1, 0],
            [1, 1, 1]])
    """
    return input.masked_fill(_diagonal_numbers("tril", input) > diagonal, 0)


def triu(input: Tensor, diagonal: SizeLike = 0) -> Tensor:
    """A copy with zeros below a diagonal of the last two axes. 0 is the main diagonal, and 1 the one above it."""
    return input.masked_fill(_diagonal_numbers("triu", input) < diagonal, 0)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of one diagonal, as the last axis."""
    pair = shapes.axis_of(dim1, input.ndim), shapes.axis_of(dim2, input.ndim)
    if pair[0] == pair[1]:
        raise ArgumentError(f"diagonal: expected two different dims, got {dim1} and {dim2}")
    strides = layout.strides_of(input)
    if layout.order_of((2, 2), (strides[pair[0]], strides[pair[1]])):  # taken as it lies, a matrix flattens for free
        pair, offset = (pair[1], pair[0]), -offset
    matrices = input.permute(*(axis for axis in range(input.ndim) if axis not in pair), *pair)
    *batch, rows, columns = matrices._type.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = sizes.maximum(sizes.minimum(rows - row, columns - column), 0)
    flat = shapes.view(matrices, (*batch, rows * columns))
    first = row * columns + column
    if isinstance(columns, int):
        result = shapes.strided(flat, len(batch), first, count, columns + 1)
    else:
        result = dispatch.picked(flat, indexing.positions([count], 0) * (columns + 1) + first, len(batch))
    return layout.pinned(result, (*layout.strides_of(matrices)[:-2], strides[pair[0]] + strides[pair[1]]))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix's diagonal, or the matrix that has a vector as its diagonal."""
    if input.ndim == 2:
        return input.diagonal(diagonal).clone()
    if input.ndim != 1:
        raise ShapeError(f"diag: expected 1 or 2 axes, got shape {list(input.shape)}")
    row = padding.pad(input, [(max(diagonal, 0), max(-diagonal, 0))])
    square = shapes.expand(row, as_size(row.shape[0]), -1)
    return square.masked_fill(_diagonal_numbers("diag", square) != diagonal, 0)
