"""Operators that make a tensor from attributes and shapes. All but constants are views and counting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hybrid.core.dispatch import apply, from_array, scalar_tensor
from hybrid.ir.base.dtypes import float32, float64, int64
from hybrid.ir.base.errors import FormatError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Shape, Size, ceildiv, maximum
from hybrid.onnx.element_types import dtype_of
from hybrid.onnx.known import float_of, shape_of, small_constant
from hybrid.onnx.operators.registry import operator
from hybrid.onnx.run_time_sizes import Counts, Unknown, as_scalar, counts_of, entry_of
from hybrid.onnx.values import Value, strings
from hybrid.ops.indexing import positions
from hybrid.ops.promotion import converted
from hybrid.ops.selection import size_of
from hybrid.ops.shapes import expand, view
from hybrid.tensors import Tensor


@operator("Constant", limits="not sparse tensors")
def constant(
    *,
    value: Value = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Value:
    given: list[Any] = [value] if value is not None else []
    given += [from_array(np.array(each, np.int64)) for each in (value_int, value_ints) if each is not None]
    given += [from_array(np.array(each, np.float32)) for each in (value_float, value_floats) if each is not None]
    given += [strings(each) for each in (value_string, value_strings) if each is not None]
    if len(given) != 1 or isinstance(value, int | float | str | list):
        raise FormatError("expected one attribute that holds the value")
    return given[0]  # type: ignore[no-any-return]


def vector(sizes: Shape) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return from_array(np.array(sizes, np.int64))
    parts = [view(scalar_tensor(size, int64), 1) for size in sizes]
    return apply("concat", *parts, axis=0) if len(parts) > 1 else parts[0]


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return vector(shape_of(x)[start:end])


@operator("Size")
def size(x: Tensor) -> Tensor:
    return scalar_tensor(x._type.numel, int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Counts, *, value: Tensor | None = None) -> Tensor:
    if not isinstance(value, Tensor | None):
        raise UnsupportedError("its value must be a tensor of a supported type")
    fill = scalar_tensor(0, float32) if value is None else view(value, ())
    return apply("broadcast", fill, shape=counts_of(shape))


@operator("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = dtype_of(stash_type) if start.dtype.is_half else start.dtype
    first, end, step = (converted(view(each, ()), dtype) for each in (start, limit, delta))
    known_step = small_constant(step)
    if known_step is not None and known_step == 0:
        raise FormatError("delta cannot be 0")
    values = converted(apply("iota", length=_count(first, end, step)), dtype)
    if known_step is None or known_step != 1:
        values = values * step
    known_first = small_constant(first)
    return converted(values if known_first is not None and known_first == 0 else values + first, start.dtype)


def _count(start: Tensor, limit: Tensor, delta: Tensor) -> Size:
    if delta.dtype.is_integer:
        first, end, step = map(entry_of, (start, limit, delta))
        if isinstance(step, int) and not isinstance(first, Unknown) and not isinstance(end, Unknown):
            return maximum(ceildiv(end - first, step) if step > 0 else ceildiv(first - end, -step), 0)
        return size_of((-((as_scalar(first) - as_scalar(end)) // as_scalar(step))).maximum(0))
    steps = (converted(limit, float64) - converted(start, float64)) / converted(delta, float64)
    if small_constant(steps) is not None:
        return max(math.ceil(float_of(steps)), 0)
    count = entry_of(converted(steps.ceil(), int64))
    return size_of(converted(steps.ceil().clamp(0, 2**62), int64)) if isinstance(count, Unknown) else maximum(count, 0)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"expected a matrix, got shape {list(shape_of(x))}")
    diagonal = positions(shape_of(x), 1) - positions(shape_of(x), 0) == k
    return expand(converted(diagonal, x.dtype if dtype is None else dtype_of(dtype)), shape_of(x))
