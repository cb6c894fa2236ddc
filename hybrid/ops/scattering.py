"""The rarer ways to read and write by index. Each gives a new tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch
from hybrid.core.stops import with_own_gradient
from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.types import broadcast_shapes, replaced
from hybrid.ops import creation, indexing, shapes
from hybrid.ops.indexing import as_index
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import flat

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def _same_type(name: str, x: Tensor, source: Tensor) -> None:
    if source.dtype is not x.dtype:
        raise DTypeError(f"{name}: expected a source of {x.dtype}, got {source.dtype}")


def _slices_written(name: str, x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str) -> Tensor:
    if index.ndim > 1:
        raise ShapeError(f"{name}: expected a 1-D index, got shape {list(index.shape)}")
    _same_type(name, x, source)
    base, source = (each if each.ndim else flat(each) for each in (x, source))
    axis = shapes.axis_of(dim, base.ndim)
    result = dispatch.apply("scatter", base, flat(as_index(index)), source, axis=axis, combine=combine)
    return result if x.ndim else shapes.view(result, ())


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """With each slice of `source`, times `alpha`, added to the slice that `index` names.

    >>> hy.zeros(3).index_add(0, hy.tensor([2, 2]), hy.ones(2))
    tensor([0., 0., 2.])
    """
    return _slices_written("index_add", input, dim, index, source if alpha == 1 else source * alpha, "add")


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """With each slice of `source` in place of the slice that `index` names."""
    return _slices_written("index_copy", input, dim, index, source, "set")


def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """With `value` throughout the slices that `index` names."""
    shape = input._type.shape or (1,)
    axis = shapes.axis_of(dim, len(shape))
    index = indexing.wrapped(index, shape[axis])
    marks = creation.zeros(shape[axis], dtype=index.dtype, device=index.device)
    chosen = _slices_written("index_fill", marks, 0, index, creation.ones_like(index), "set") == 1
    return input.masked_fill(shapes.view(chosen, replaced((1,) * len(shape), axis, -1)[: input.ndim]), value)


def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """With `values` written at `input[indices]`, or added there."""
    _same_type("index_put", input, values)
    key = tuple(slice(None) if each is None else each for each in indices)
    if not accumulate:
        result = input.clone()
        result[key] = values
        return result
    offsets = shapes.view(dispatch.apply("iota", length=input._type.numel).to(input.device), input._type.shape)[key]
    added = dispatch.apply("scatter", flat(input), offsets, shapes.expand_as(values, offsets), axis=0, combine="add")
    return shapes.view_as(added, input)


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at these row-major offsets."""
    return dispatch.apply("take", flat(input), indexing.wrapped(index, input._type.numel), axis=0)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """With the elements of `source` written, or added, at these row-major offsets."""
    offsets, combine = flat(indexing.wrapped(index, input._type.numel)), "add" if accumulate else "set"
    return shapes.view_as(_slices_written("put", flat(input), 0, offsets, flat(source), combine), input)


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other axes broadcast. Without a dim, both tensors are flattened."""
    if dim is None:
        return take(input, flat(indices))
    if input.ndim != indices.ndim:
        raise ShapeError(f"take_along_dim: indices of shape {list(indices.shape)} do not fit {list(input.shape)}")
    axis = shapes.axis_of(dim, input.ndim)
    shared = broadcast_shapes([replaced(each._type.shape, axis, 1) for each in (input, indices)])
    x, index = (shapes.expand(each, replaced(shared, axis, each._type.shape[axis])) for each in (input, indices))
    return indexing.gather(x, axis, indexing.wrapped(index, x._type.shape[axis]))


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """With the first elements of `source`, in order, where the mask is true."""
    if mask.dtype is not bool_:
        raise DTypeError(f"masked_scatter: expected a bool mask, got {mask.dtype}")
    _same_type("masked_scatter", input, source)
    x, mask = shapes.broadcast_tensors(input, mask)
    padded = shapes.cat([source.new_zeros(1), flat(source)])  # so that an empty source has an element to read
    return where(mask, dispatch.apply("take", padded, shapes.view_as(flat(mask).cumsum(0), mask), axis=0), x)


@with_own_gradient
def _extremes(base: Tensor, offsets: Tensor, values: Tensor, combine: str, original: Tensor) -> Tensor:
    """Equal extremes share the gradient. As in PyTorch, an original that equals one counts, though left out."""
    best = dispatch.apply("scatter", base.detach(), offsets, values.detach(), axis=0, combine=combine)
    if not (base.requires_grad or values.requires_grad):
        return best

    def moves(x: Tensor, wins: Tensor) -> Tensor:
        return where(wins & x.isfinite(), x - x.detach(), 0)

    wins = values == best[offsets]
    ties = index_add((original == best).to(best.dtype), 0, offsets, wins.to(best.dtype))
    return best + index_add(moves(base, base == best), 0, offsets, moves(values, wins)) / ties.clamp(min=1)


@with_own_gradient
def _products(base: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
    """The gradient comes from each factor's ratio to itself. That of a lone 0 is the product of the rest."""
    if not (base.requires_grad or values.requires_grad):
        return dispatch.apply("scatter", base, offsets, values, axis=0, combine="mul")
    is_zero, blank = values == 0, creation.zeros_like(base)
    safe = where(is_zero, 1, values)
    rest = _products(creation.ones_like(base), offsets, safe.detach())
    drift = index_add(blank, 0, offsets, (safe / safe.detach()).log()).exp()
    zeros = index_add(blank, 0, offsets, is_zero.to(base.dtype))
    lone = index_add(blank, 0, offsets, where(is_zero, values, 0))
    return base * rest * drift * where(zeros == 0, 1, where(zeros == 1, lone, 0))


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, where elements that meet are combined by "sum", "prod", "mean", "amax" or "amin".

    >>> hy.zeros(2).scatter_reduce(0, hy.tensor([0, 1, 1]), hy.tensor([4.0, 9.0, 5.0]), "amax")
    tensor([4., 9.])
    """
    low, high = input.dtype.limits
    neutral = {"sum": 0, "mean": 0, "prod": 1, "amax": low, "amin": high}
    if reduce not in neutral:
        raise ArgumentError(f"scatter_reduce: expected one of {', '.join(neutral)} to reduce by, got {reduce!r}")
    offsets = flat(indexing.element_offsets(input, dim, index))
    x, values = flat(input), flat(indexing.scattered_values(input, index, src))
    counts = index_add(creation.zeros_like(x, dtype=offsets.dtype), 0, offsets, creation.ones_like(offsets))
    base = x if include_self else x.masked_fill(counts > 0, neutral[reduce])
    if reduce == "prod":
        result = _products(base, offsets, values)
    elif reduce in ("amax", "amin"):
        result = _extremes(base, offsets, values, "maximum" if reduce == "amax" else "minimum", x)
    else:
        result = index_add(base, 0, offsets, values)
    if reduce == "mean":
        counts = (counts + int(include_self)).clamp(min=1)
        result = (result / counts if x.dtype.is_floating_point else result // counts).to(x.dtype)
    return shapes.view_as(result, input)


def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` of whole slices."""
    axis = shapes.axis_of(dim, input.ndim)
    shapes.require_shape("index_reduce", source, replaced(input._type.shape, axis, index._type.numel))
    spread = shapes.expand_as(shapes.view(index, replaced((1,) * input.ndim, axis, index._type.numel)), source)
    return scatter_reduce(input, dim, spread, source, reduce, include_self=include_self)


def _with_part(name: str, copy: Tensor, part: Tensor, source: Tensor) -> Tensor:
    shapes.require_shape(name, source, part._type.shape)
    part.copy_(source)
    return copy


def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    """With `src` in place of a slice along one axis."""
    copy, key = input.clone(), (slice(None),) * shapes.axis_of(dim, input.ndim)
    return _with_part("slice_scatter", copy, copy[(*key, slice(start, end, step))], src)


def select_scatter(input: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    """With `src` in place of one position along one axis."""
    copy, key = input.clone(), (slice(None),) * shapes.axis_of(dim, input.ndim)
    return _with_part("select_scatter", copy, copy[(*key, index)], src)


def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """With `src` in place of a diagonal."""
    copy = input.clone()
    return _with_part("diagonal_scatter", copy, copy.diagonal(offset, dim1, dim2), src)
