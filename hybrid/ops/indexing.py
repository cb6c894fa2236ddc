"""Gathers, scatters, and the arithmetic of positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from hybrid.core import dispatch, fused, mutation
from hybrid.core.traced_size import as_size
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Size, Sym
from hybrid.ir.base.types import replaced, require_at_least, require_equal
from hybrid.ops import pointwise, selection, shapes
from hybrid.ops.promotion import Operand, converted
from hybrid.ops.shapes import flat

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
    """`input` where the condition is true, and else `other`. Without those two, `nonzero(condition, as_tuple=True)`.

    >>> x = hy.tensor([-1, 2, -3])
    >>> hy.where(x > 0, x, 0)
    tensor([0, 2, 0])
    """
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
    """Each element so many times in a row. Given counts alone, it repeats their positions.

    >>> hy.tensor([1, 2]).repeat_interleave(2)
    tensor([1, 1, 2, 2])
    """
    if repeats is None:
        input, repeats = positions(input._type.shape[:1], 0).to(input.device, input.dtype), input
    if output_size is not None:
        result = repeat_interleave(input, repeats, dim)
        count = result._type.shape[dim or 0]
        require_equal(count, as_size(output_size), lambda: f"repeat_interleave: output_size should be {count}")
        return result
    x, axis = (input.flatten(), 0) if dim is None else (input, shapes.axis_of(dim, input.ndim))
    if not dispatch.is_tensor(repeats):
        return dispatch.unlinked(shapes.repeated(x, axis, as_size(repeats)))
    counts = shapes.expand(as_index(repeats), x._type.shape[axis])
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
    return dispatch.apply("take", flat(input), element_offsets(input, dim, index), axis=0)


def scattered_values(x: Tensor, index: Tensor, source: Any) -> Tensor:
    shape = index._type.shape
    if not dispatch.is_tensor(source) or 0 in shape:
        return shapes.expand(dispatch.scalar_tensor(0 if 0 in shape else source, x.dtype), shape)
    if source._type == (x._type.dtype, shape):
        return source
    if source.dtype is not x.dtype:
        raise DTypeError(f"scatter: expected a source of {x.dtype}, got {source.dtype}")
    picked = shape or (1,)
    source = source if source.ndim else flat(source)
    source = dispatch.apply("slice", source, starts=(0,) * len(picked), steps=(1,) * len(picked), shape=picked)
    return source if shape else shapes.view(source, ())


def scatter_elements(x: Tensor, dim: int, index: Tensor, source: Any, combine: str) -> Tensor:
    return _scattered(x, dim, index, scattered_values(x, index, source), combine)


@fused.fused(fused.all_axes, _indexing_work)
def _scattered(x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str) -> Tensor:
    offsets = element_offsets(x, dim, index)
    return shapes.view(dispatch.apply("scatter", flat(x), offsets, source, axis=0, combine=combine), x._type.shape)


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
