"""Sparse tensors in coordinate form, and their products with dense ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch, fused
from hybrid.core.devices import Device, DeviceLike
from hybrid.core.size import Size
from hybrid.core.traced_size import as_size
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from hybrid.ir.base.types import require_equal
from hybrid.ops import contractions, creation, formats, indexing, reductions, selection, shapes
from hybrid.ops.scattering import index_add, scatter_reduce

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

__all__ = ["FloatTensor", "addmm", "mm", "softmax", "sum"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)  # as a record, it can be an argument of a compiled step
class SparseTensor:
    """Values at listed places, and 0 elsewhere. Those at one place add up. `sparse_coo_tensor` makes one."""

    _places: Tensor  # a row for each sparse axis, and a column for each value
    _entries: Tensor
    shape: Size
    _coalesced: bool = False

    is_sparse, is_cuda, layout, __array_ufunc__ = True, False, formats.sparse_coo, None

    @property
    def dtype(self) -> DType:
        return self._entries.dtype

    @property
    def device(self) -> Device:
        return self._entries.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[shapes.axis_of(dim, self.ndim)]

    def sparse_dim(self) -> int:
        return len(self._places)

    def dense_dim(self) -> int:
        return self._entries.ndim - 1

    def _nnz(self) -> Any:
        return self._entries.shape[0]

    def _indices(self) -> Tensor:
        return self._places

    def _values(self) -> Tensor:
        return self._entries.detach()

    def _merged(self) -> SparseTensor:
        if not self._coalesced:
            raise ArgumentError("this sparse tensor may list a place twice; call coalesce() first")
        return self

    def indices(self) -> Tensor:
        """The places of a coalesced tensor, as columns."""
        return self._merged()._places

    def values(self) -> Tensor:
        """The values of a coalesced tensor, with their history."""
        return self._merged()._entries

    def is_coalesced(self) -> bool:
        return self._coalesced

    def _offsets(self) -> Tensor:
        return indexing.flat_index(self._places.unbind(), self.shape[: self.sparse_dim()])

    def _sums(self, count: Any, groups: Tensor) -> Tensor:
        entries = self._entries.long() if self.dtype is dtypes.bool_ else self._entries
        return index_add(entries.new_zeros(count, *entries.shape[1:]), 0, groups, entries).to(self.dtype)

    def coalesce(self) -> SparseTensor:
        """The same tensor with each place once, in order."""
        if self._coalesced:
            return self
        firsts, groups, _ = selection.distinct(self._offsets(), 0)
        return SparseTensor(self._places.index_select(1, firsts), self._sums(firsts.shape[0], groups), self.shape, True)

    def to_dense(self) -> Tensor:
        return self._sums(math.prod(self.shape[: self.sparse_dim()]), self._offsets()).view(self.shape)

    def to_sparse(self) -> SparseTensor:
        return self

    def _with(self, entries: Tensor) -> SparseTensor:
        return dataclasses.replace(self, _places=self._places.to(entries.device), _entries=entries)

    def to(self, *targets: Any, **options: Any) -> SparseTensor:
        return self._with(self._entries.to(*targets, **options))

    def cpu(self) -> SparseTensor:
        return self.to("cpu")

    def cuda(self) -> SparseTensor:
        return self.to("cuda")

    def detach(self) -> SparseTensor:
        return self._with(self._entries.detach())

    def clone(self) -> SparseTensor:
        return dataclasses.replace(self, _places=self._places.clone(), _entries=self._entries.clone())

    @property
    def requires_grad(self) -> bool:
        return self._entries.requires_grad

    def transpose(self, dim0: int, dim1: int) -> SparseTensor:
        order = list(range(self.ndim))
        first, second = shapes.axis_of(dim0, self.ndim), shapes.axis_of(dim1, self.ndim)
        if max(first, second) >= self.sparse_dim():
            raise UnsupportedError("only the sparse axes of a sparse tensor can be transposed")
        order[first], order[second] = second, first
        places = shapes.stack([self._places[axis] for axis in order[: self.sparse_dim()]])
        return SparseTensor(places, self._entries, Size(self.shape[axis] for axis in order))

    def t(self) -> SparseTensor:
        return _matrix(self).transpose(0, 1)

    T = property(t)

    def __matmul__(self, other: Any) -> Any:
        return mm(self, other.unsqueeze(1)).squeeze(1) if other.ndim == 1 else mm(self, other)

    def __rmatmul__(self, other: Tensor) -> Any:
        return (self.t() @ other.t()).t()

    mm = matmul = __matmul__

    def __add__(self, other: Any) -> Any:
        if dispatch.is_tensor(other):
            return other + self.to_dense()
        if not isinstance(other, SparseTensor):
            return NotImplemented
        if (self.shape, self.sparse_dim()) != (other.shape, other.sparse_dim()):
            raise ShapeError(f"cannot add sparse tensors of shapes {list(self.shape)} and {list(other.shape)}")
        places, entries = shapes.cat([self._places, other._places], 1), shapes.cat([self._entries, other._entries])
        return SparseTensor(places, entries, self.shape).coalesce()

    def __mul__(self, other: Any) -> Any:
        if dispatch.is_tensor(other) and other.ndim:
            return self._with(self._entries * other.expand(self.shape)[self._places.unbind()])
        return NotImplemented if isinstance(other, SparseTensor) else self._with(self._entries * other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> SparseTensor:
        return self._with(-self._entries)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return NotImplemented if getattr(other, "ndim", 0) else self._with(self._entries / other)

    def __repr__(self) -> str:
        return f"sparse_coo_tensor(indices={self._places}, values={self._entries}, size={self.shape})"

    def sum(self, dim: Any = None) -> Any:
        return sum(self, dim)

    def float(self) -> SparseTensor:
        return self.to(dtypes.float32)

    def double(self) -> SparseTensor:
        return self.to(dtypes.float64)


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> SparseTensor:
    """A sparse tensor with `values[n]` at the place `indices[:, n]`. Places are always checked when they are used.

    >>> hy.sparse_coo_tensor(hy.tensor([[0, 1], [1, 0]]), hy.tensor([5, 7]), (2, 2)).to_dense().tolist()
    [[0, 5], [7, 0]]
    """
    if requires_grad:
        raise UnsupportedError("sparse_coo_tensor: a sparse tensor has no grad; let the values require a gradient")
    entries = creation.as_tensor(values, dtype, device)
    places = creation.as_tensor(indices, dtypes.int64, entries.device)
    if places.ndim != 2 or entries.ndim == 0 or len(places) == 0:
        raise ShapeError(f"expected [axes, n] indices and n values, got {list(places.shape)} and {list(entries.shape)}")
    count = places._type.shape[1]
    if size is None:
        size = (*((places.amax(1) + 1).tolist() if count else [0] * len(places)), *entries.shape[1:])
    if len(size) < len(places):
        raise ShapeError(f"sparse_coo_tensor: indices for {len(places)} axes do not fit the size {list(size)}")
    shapes.require_shape("sparse_coo_tensor: values", entries, (count, *size[len(places) :]))
    return SparseTensor(places, entries, Size(size), count in (0, 1))


def FloatTensor(indices: Any, values: Any, size: Sequence[int] | None = None) -> SparseTensor:
    """The old spelling of `sparse_coo_tensor`, which also leaves the values' type as it is."""
    return sparse_coo_tensor(indices, values, size)


def to_sparse(input: Tensor, sparse_dim: int | None = None) -> SparseTensor:
    """The elements that are not 0; or, along the first `sparse_dim` axes, the slices that have one."""
    count = input.ndim if sparse_dim is None else sparse_dim
    if not 1 <= count <= input.ndim:
        raise ArgumentError(f"to_sparse: expected 1 to {input.ndim} sparse axes, got {count}")
    key = selection.nonzero((input != 0).any(list(range(count, input.ndim))), as_tuple=True)
    return SparseTensor(shapes.stack(key), input[key], input.shape, True)


def to_dense(input: Tensor) -> Tensor:
    """A dense tensor is itself."""
    return input


def _matrix(x: SparseTensor) -> SparseTensor:
    if (x.ndim, x.sparse_dim()) != (2, 2):
        raise ShapeError(f"expected a matrix with two sparse axes, got shape {list(x.shape)}")
    return x


@fused.fused(fused.all_axes, lambda entries, rows, columns, dense, _: entries.numel() * dense.shape[1])
def _product(entries: Tensor, rows: Tensor, columns: Tensor, dense: Tensor, zeros: Tensor) -> Tensor:
    return index_add(zeros, 0, rows, entries.unsqueeze(1) * dense.index_select(0, columns))


def mm(mat1: Any, mat2: Any) -> Any:
    """The product of two matrices, of which one may be sparse. The result is dense."""
    if not isinstance(mat1, SparseTensor):
        return mat1.mm(mat2)
    if not dispatch.is_tensor(mat2):
        raise UnsupportedError(f"a sparse matrix multiplies a dense tensor, got {type(mat2).__name__}")
    message = f"cannot multiply a sparse {list(mat1.shape)} by {list(mat2.shape)}"
    if mat2.ndim != 2:
        raise ShapeError(message)
    require_equal(as_size(_matrix(mat1).shape[1]), mat2._type.shape[0], lambda: message)
    if mat1.dtype is not mat2.dtype:
        raise DTypeError(f"cannot multiply a sparse matrix of {mat1.dtype} by one of {mat2.dtype}")
    dense = mat2.float() if mat2.dtype.is_half else mat2
    zeros = dense.new_zeros(mat1.shape[0], mat2.shape[1])
    rows, columns = mat1._places.unbind()
    return _product(mat1._entries.to(dense.dtype), rows, columns, dense, zeros).to(mat2.dtype)


def addmm(mat: Tensor, mat1: Any, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * mat + alpha * mm(mat1, mat2)`."""
    return contractions.addmm(mat, mat1, mat2, beta=beta, alpha=alpha)


def sum(input: SparseTensor, dim: reductions.Dims = None, dtype: DType | None = None) -> Any:
    """The sum along some axes. It is sparse while a sparse axis is left."""
    axes, count = reductions.axes_of(dim, input.ndim), input.sparse_dim()
    entries = input._entries.to(dtype or (input.dtype if input.dtype.is_floating_point else dtypes.int64))
    if inner := [axis - count + 1 for axis in axes if axis >= count]:
        entries = entries.sum(inner)
    if not (kept := [input._places[axis] for axis in range(count) if axis not in axes]):
        return entries.sum(0)
    shape = Size(size for axis, size in enumerate(input.shape) if axis not in axes)
    return SparseTensor(shapes.stack(kept), entries, shape).coalesce()


def softmax(input: SparseTensor, dim: int) -> SparseTensor:
    """`softmax` along one axis, among the listed elements alone."""
    x, axis = input.coalesce(), shapes.axis_of(dim, input.ndim)
    if axis >= x.sparse_dim():
        return x._with(x._entries.softmax(axis - x.sparse_dim() + 1))
    places = x._places.clone()
    places[axis] = 0
    groups = selection.distinct(dataclasses.replace(x, _places=places)._offsets(), 0)[1]
    blank, spread = creation.zeros_like(x._entries), groups.view(-1, *[1] * x.dense_dim()).expand_as(x._entries)
    grown = (x._entries - scatter_reduce(blank, 0, spread, x._values(), "amax", include_self=False)[groups]).exp()
    return x._with(grown / index_add(blank, 0, groups, grown)[groups])
