"""Views, copies, joining and splitting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hybrid.core import dispatch
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, int64
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size
from hybrid.ir.base.types import replaced, require_at_least
from hybrid.ops import indexing, matrices, shapes
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, expand, strided, view
from hybrid.pytorch.operators.registry import ON_EACH_PART, Examples, operator, operators
from hybrid.pytorch.sizes import simplified
from hybrid.pytorch.values import shape_of
from hybrid.tensors import Tensor

_TO_THE_END = 1 << 62

# The interpreter makes the conversions among these.
_UNCHANGED = "alias clone contiguous detach lift_fresh lift_fresh_copy _to_copy to type_as prims.convert_element_type"
_VIEWS: dict[str, Callable[..., Tensor]] = {
    _UNCHANGED: lambda x, *_, **__: x,
    "view.default _unsafe_view reshape": view,
    "view_as reshape_as": lambda x, other: view(x, shape_of(other)),
    "expand broadcast_to": expand,
    "expand_as": shapes.expand_as,
    "permute": shapes.permute,
    "transpose.int swapaxes": shapes.transpose,
    "t": shapes.t,
    "numpy_T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "movedim.int": shapes.movedim,
    "flatten.using_ints": shapes.flatten,
    "unflatten.int": shapes.unflatten,
    "unsqueeze": shapes.unsqueeze,
    "squeeze": shapes.squeeze,
    "narrow.default": shapes.narrow,
    "flip": shapes.flip,
    "roll": lambda x, shifts, dims: shapes.roll(x, shifts, dims or None),
    "repeat": shapes.repeat,
    "diagonal.default": matrices.diagonal,
    "unfold": shapes.unfold,
    "tril": matrices.tril,
    "triu": matrices.triu,
}
operators(_VIEWS)
ON_EACH_PART.update(name.partition(".")[0] for names in _VIEWS for name in names.split())
ON_EACH_PART.update(("slice", "select", "index", "index_select", "neg", "sum", "mean"))

operators(
    {
        "cat concat concatenate": shapes.cat,
        "stack": shapes.stack,
        "split_with_sizes split.sizes": shapes.split,
        "unbind.int": shapes.unbind,
        "copy": lambda x, source, _: expand(converted(source, x.dtype), shape_of(x)),
        "sym_size.int": lambda x, dim: shape_of(x)[dim],
        "sym_numel": lambda x: x._type.numel,
    }
)


@operator("split.Tensor chunk", examples=True)
def _split(x: Tensor, _: Size, dim: int, examples: Examples) -> Sequence[Tensor]:
    return shapes.split(x, [examples.size(part.shape[dim]) for part in examples.result], dim)


@operator("sym_stride.int sym_storage_offset", examples=True)
def _layout_number(*_: Any, examples: Examples) -> Size:
    return examples.size(examples.result)


@operator("sym_is_contiguous", examples=True)
def _is_contiguous(*_: Any, examples: Examples) -> bool:
    if statically_known_true(examples.result) or statically_known_true(examples.result == False):  # noqa: E712
        return bool(examples.result)
    raise UnsupportedError("whether the tensor is contiguous depends on its sizes")


@operator("view.dtype")
def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"{x.dtype} can be viewed only as a type of the same size, not as {dtype}")
    return dispatch.apply("bitcast", x, dtype=dtype)


@operator("prims.broadcast_in_dim")
def _broadcast_in_dim(x: Tensor, shape: Sequence[Size], axes: Sequence[int]) -> Tensor:
    own = dict(zip(axes, shape_of(x), strict=True))
    return expand(view(x, [own.get(axis, 1) for axis in range(len(shape))]), shape)


def _bounds(size: Size, start: Size | None, end: Size | None, step: int) -> tuple[Size, Size]:
    end = None if isinstance(end, int) and end >= _TO_THE_END else end
    first, count = indexing.slice_bounds(size, start, end, step)
    return simplified(first), simplified(count)


@operator("slice.Tensor")
def _slice(x: Tensor, dim: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return strided(x, axis, *_bounds(shape_of(x)[axis], start, end, step), step)


@operator("select.int")
def _select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return view(strided(x, axis, _position(index, shape_of(x)[axis]), 1), replaced(shape_of(x), axis))


def _position(index: Size, size: Size) -> Size:
    """A negative index counts from the end."""
    return simplified(index + size * sizes.minimum(sizes.maximum(-index, 0), 1))


def _placed(x: Tensor, part: Tensor, axis: int, first: Size, step: int) -> Tensor:
    starts, steps = replaced((0,) * x.ndim, axis, first), replaced((1,) * x.ndim, axis, step)
    return dispatch.apply("place", x, converted(part, x.dtype), starts=starts, steps=steps)


@operator("slice_scatter")
def _slice_scatter(x: Tensor, part: Tensor, dim: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    axis = axis_of(dim, x.ndim)
    first, count = _bounds(shape_of(x)[axis], start, end, step)
    return _placed(x, expand(part, replaced(shape_of(x), axis, count)), axis, first, step)


@operator("select_scatter")
def _select_scatter(x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return _placed(x, part.unsqueeze(axis), axis, _position(index, shape_of(x)[axis]), 1)


@operator("resize", examples=True)
def _resize(x: Tensor, shape: Sequence[Size], examples: Examples) -> Tensor:
    """New elements, which PyTorch leaves undefined, are 0."""
    if not is_contiguous_or_false(examples.operands[0]):
        raise UnsupportedError("only a contiguous tensor can be resized")
    flat, count = view(x, x._type.numel), sizes.product(shape)
    grown = shapes.cat([flat, flat.new_zeros(sizes.maximum(count - x._type.numel, 0))])
    return view(strided(grown, 0, 0, count), shape)


def _offsets(shape: Sequence[Size], strides: Sequence[Size], first: Size) -> Tensor:
    offsets = dispatch.scalar_tensor(first, int64)
    for axis, stride in enumerate(strides):
        offsets = offsets + indexing.positions(shape, axis) * stride
    return offsets


@operator("as_strided", examples=True)
def _as_strided(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None, examples: Examples
) -> Tensor:
    """Reads the memory as PyTorch lays it out. A place that is no element of `x` raises an IndexError."""
    own = [examples.size(stride) for stride in examples.operands[0].stride()]
    first = 0 if offset is None else offset - examples.size(examples.operands[0].storage_offset())
    require_at_least(first, 0, lambda: "as_strided starts before its operand")
    wanted, count = _offsets(shape, strides, first), x._type.numel
    if any(n != 1 and own[a] != sizes.product(shape_of(x)[a + 1 :]) for a, n in enumerate(shape_of(x))):
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape_of(x), own, strict=True))
        numbers, gaps = dispatch.apply("iota", length=count), expand(dispatch.scalar_tensor(-1, int64), extent)
        places = view(_offsets(shape_of(x), own, 0), count)
        memory = dispatch.apply("scatter", gaps, places, numbers, axis=0, combine="set")
        wanted = dispatch.apply("take", memory, wanted, axis=0)
    return dispatch.apply("take", view(x, count), wanted, axis=0)


@operator("as_strided_scatter", examples=True)
def _as_strided_scatter(x: Tensor, part: Tensor, *layout: Any, examples: Examples) -> Tensor:
    count = x._type.numel
    places = _as_strided(view(dispatch.apply("iota", length=count), shape_of(x)), *layout, examples=examples)  # type: ignore[misc]
    written = dispatch.apply("scatter", view(x, count), places, converted(part, x.dtype), axis=0, combine="set")
    return view(written, shape_of(x))


@operator("pixel_shuffle")
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = shape_of(x)
    blocks = view(x, sizes.product(batch), channels // factor**2, factor, factor, height, width)
    return view(blocks.permute(0, 1, 4, 2, 5, 3), *batch, channels // factor**2, height * factor, width * factor)
