"""Each primitive's result type. A rule refuses all that would let a kernel leave its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hybrid.ir.base.dtypes import DType, bfloat16, bool_, float32, int8, int32, int64, uint8
from hybrid.ir.base.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from hybrid.ir.base.sizes import Shape, Size, maximum, minimum, nonnegative, product
from hybrid.ir.base.types import (
    TensorType,
    broadcast_shapes,
    listed,
    replaced,
    require_at_least,
    require_equal,
    with_rank,
)

FLOATS = ("float",)
INTEGERS = ("int", "uint")
NUMBERS = FLOATS + INTEGERS
BITS = ("bool", *INTEGERS)
ANY = ("bool", *NUMBERS)
MAX_RANK = 32


def _common_dtype(operands: Sequence[TensorType], kinds: tuple[str, ...] = ANY) -> DType:
    dtype = operands[0].dtype
    for operand in operands:
        if operand.dtype is not dtype:
            raise DTypeError(f"expected operands of one type, got {dtype} and {operand.dtype}")
    if dtype.kind not in kinds:
        raise DTypeError(f"expected {' or '.join(kinds)} operands, got {dtype}")
    return dtype


def _check_axis(x: TensorType, axis: int) -> None:
    if not 0 <= axis < len(x.shape):
        raise OutOfRangeError(f"axis {axis} is out of range for shape {list(x.shape)}")


def _checked(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes, got {len(shape)}")
    for size in shape:
        if not nonnegative(size):
            require_at_least(size, 0, lambda: f"sizes cannot be negative, got {list(shape)}")
    return shape


def _same_shape(a: Shape, b: Shape, message: Callable[[], str]) -> Shape:
    if len(a) != len(b):
        raise ShapeError(message())
    return tuple(require_equal(p, q, message) for p, q in zip(a, b, strict=True))


def size(value: Size) -> TensorType:
    return TensorType(int64, ())


def iota(length: Size) -> TensorType:
    return TensorType(int64, _checked((length,)))


def pointwise(arity: int, kinds: tuple[str, ...], result: DType | None = None) -> Callable[..., TensorType]:
    def rule(*operands: TensorType) -> TensorType:
        if len(operands) != arity:
            raise ArgumentError(f"expected {arity} operands, got {len(operands)}")
        dtype = _common_dtype(operands, kinds)
        return TensorType(result or dtype, broadcast_shapes([operand.shape for operand in operands]))

    return rule


def where(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    _common_dtype([condition], ("bool",))
    return TensorType(_common_dtype([a, b]), broadcast_shapes([condition.shape, a.shape, b.shape]))


def cast(x: TensorType, dtype: DType, flush: bool = False) -> TensorType:
    return TensorType(dtype, x.shape)


def bitcast(x: TensorType, dtype: DType) -> TensorType:
    if dtype.itemsize != x.dtype.itemsize or bool_ in (dtype, x.dtype):
        raise DTypeError(f"cannot read the bits of {x.dtype} as {dtype}")
    return TensorType(dtype, x.shape)


def bounded(index: TensorType, limit: Size) -> TensorType:
    _common_dtype([index, TensorType(int64, ())])
    return index


def reshape(x: TensorType, shape: Shape) -> TensorType:
    require_equal(x.numel, product(_checked(shape)), lambda: f"cannot reshape {list(x.shape)} to {list(shape)}")
    return TensorType(x.dtype, shape)


def permute(x: TensorType, order: tuple[int, ...]) -> TensorType:
    if sorted(order) != list(range(len(x.shape))):
        raise ShapeError(f"expected an order of the {len(x.shape)} axes of {list(x.shape)}, got {list(order)}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in order))


def broadcast(x: TensorType, shape: Shape) -> TensorType:
    source = with_rank(x.shape, len(_checked(shape)))
    stretched = tuple(new if old == 1 else old for old, new in zip(source, shape, strict=False))
    _same_shape(stretched + source[len(shape) :], shape, lambda: f"cannot expand {list(x.shape)} to {list(shape)}")
    return TensorType(x.dtype, shape)


def slice_(x: TensorType, starts: Shape, steps: tuple[int, ...], shape: Shape) -> TensorType:
    def message() -> str:
        return f"a slice of shape {list(shape)} from {list(starts)} by {list(steps)} does not fit {list(x.shape)}"

    if not len(x.shape) == len(starts) == len(steps) == len(_checked(shape)) or 0 in steps:
        raise ShapeError(message())
    for extent, start, step, count in zip(x.shape, starts, steps, shape, strict=True):
        if (start, step, count) != (0, 1, extent):
            low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
            require_at_least(maximum(minimum(low, extent - 1 - high), -count), 0, message)
    return TensorType(x.dtype, shape)


def window(x: TensorType, axis: int, length: int, stride: int, dilation: int) -> TensorType:
    _check_axis(x, axis)
    count = window_count(x.shape[axis], length, stride, dilation)
    return TensorType(x.dtype, _checked(replaced(x.shape, axis, count, length)))


def window_count(extent: Size, length: int, stride: int, dilation: int) -> Size:
    if min(length, stride, dilation) < 1:
        raise ArgumentError(f"kernel size, stride and dilation must be positive, got {length}, {stride}, {dilation}")
    span = (length - 1) * dilation + 1
    require_at_least(extent, span, lambda: f"a window that spans {span} does not fit a padded size of {extent}")
    return (extent - span) // stride + 1


def place(base: TensorType, x: TensorType, starts: Shape, steps: tuple[int, ...]) -> TensorType:
    _common_dtype([base, x])
    slice_(base, starts, steps, x.shape)
    return base


def concat(*parts: TensorType, axis: int) -> TensorType:
    def message() -> str:
        return f"cannot concatenate {listed([part.shape for part in parts])} along axis {axis}"

    _check_axis(parts[0], axis)
    others = replaced(parts[0].shape, axis, 0)
    for part in parts:
        if len(part.shape) != len(others):
            raise ShapeError(message())
        others = _same_shape(others, replaced(part.shape, axis, 0), message)
    return TensorType(_common_dtype(parts), replaced(others, axis, sum(part.shape[axis] for part in parts)))


def reduction(kinds: tuple[str, ...]) -> Callable[..., TensorType]:
    def rule(x: TensorType, axes: tuple[int, ...]) -> TensorType:
        for axis in axes:
            _check_axis(x, axis)
        if list(axes) != sorted(set(axes)):
            raise ArgumentError(f"expected distinct axes in order, got {list(axes)}")
        return TensorType(_common_dtype([x], kinds), tuple(1 if a in axes else n for a, n in enumerate(x.shape)))

    return rule


def cumsum(x: TensorType, axis: int) -> TensorType:
    _check_axis(x, axis)
    return TensorType(_common_dtype([x], NUMBERS), x.shape)


def argsort(x: TensorType, axis: int, descending: bool, keep: Size | None = None) -> TensorType:
    _check_axis(x, axis)
    if keep is None:
        return TensorType(int64, x.shape)
    require_at_least(x.shape[axis], keep, lambda: f"cannot keep {keep} along axis {axis} of {list(x.shape)}")
    return TensorType(int64, replaced(x.shape, axis, keep))


def _product_dtype(a: TensorType, b: TensorType, sums: DType | None, depthwise: bool = False) -> DType:
    if sums is None:
        return _common_dtype([a, b], NUMBERS)
    group = 1 if depthwise else 4 // a.dtype.itemsize or 1
    allowed = [(bfloat16, bfloat16, float32), (uint8, int8, int32)]
    if depthwise:
        allowed = [(bfloat16, float32, float32), (uint8, float32, float32)]
    if (a.dtype, b.dtype, sums) not in allowed or b.shape[-2] % group != 0:
        raise DTypeError(f"cannot sum products of {a} and {b} in {sums}")
    return sums


def matmul(
    a: TensorType, b: TensorType, dtype: DType | None = None, coarse: bool = False, small_quads: bool = False
) -> TensorType:
    def message() -> str:
        return f"cannot multiply matrices of {listed([a.shape, b.shape])}"

    if min(len(a.shape), len(b.shape)) < 2:
        raise ShapeError(message())
    require_equal(a.shape[-1], b.shape[-2], message)
    try:
        batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    except ShapeError:
        raise ShapeError(message()) from None
    return TensorType(_product_dtype(a, b, dtype), (*batch, a.shape[-2], b.shape[-1]))


def conv(
    x: TensorType,
    weight: TensorType,
    strides: tuple[int, ...],
    pads: tuple[tuple[Size, Size], ...],
    dilations: tuple[int, ...],
    groups: int,
    dtype: DType | None = None,
    fill: int | None = None,
    small_sums: bool = False,
) -> TensorType:
    """Only the CPU's rewrites give the last three; `kernels.Contraction` describes them."""
    rank = len(strides)
    if not (len(x.shape) == len(weight.shape) == rank + 2 and len(pads) == len(dilations) == rank):
        raise ShapeError(f"expected {rank + 2} axes in the input and the weight, got {listed([x.shape, weight.shape])}")
    fixed = [size for size in weight.shape if isinstance(size, int)]
    if len(fixed) != rank + 2:
        raise ShapeError(f"expected a weight of fixed shape, got {list(weight.shape)}")
    *kernel, group_channels, channels = fixed
    if groups < 1 or channels % groups:
        raise ArgumentError(f"{channels} output channels do not divide into {groups} groups")
    expected = group_channels * groups
    require_equal(x.shape[-1], expected, lambda: f"expected {expected} input channels, got {x.shape[-1]}")
    spatial = [
        window_count(extent + sum(_checked(pad)), length, stride, dilation)
        for extent, pad, length, stride, dilation in zip(x.shape[1:-1], pads, kernel, strides, dilations, strict=True)
    ]
    return TensorType(_product_dtype(x, weight, dtype, group_channels == 1 < groups), (x.shape[0], *spatial, channels))


def attend(scores: TensorType, values: TensorType, zero_nan_rows: bool = False, narrow: bool = False) -> TensorType:
    _common_dtype([scores], FLOATS)
    return matmul(scores, values)


def take(x: TensorType, index: TensorType, axis: int) -> TensorType:
    _check_axis(x, axis)
    bounded(index, x.shape[axis])
    return TensorType(x.dtype, _checked(replaced(x.shape, axis, *index.shape)))


def scatter(base: TensorType, index: TensorType, updates: TensorType, axis: int, combine: str) -> TensorType:
    if combine not in ("set", "add", "mul", "maximum", "minimum"):
        raise ArgumentError(f"expected set, add, mul, maximum or minimum, got {combine!r}")
    _common_dtype([base, updates], NUMBERS if combine in ("add", "mul") else ANY)
    expected = take(base, index, axis).shape
    _same_shape(expected, updates.shape, lambda: f"expected updates of {list(expected)}, got {list(updates.shape)}")
    return base


def filter_gradient(x: TensorType, gradient: TensorType, parts: int, **_: Size) -> TensorType:
    return TensorType(x.dtype, (parts, x.shape[-1], 9, gradient.shape[-1]))
