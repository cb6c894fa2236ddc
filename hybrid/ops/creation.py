"""Making tensors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch
from hybrid.core.capture import active_trace
from hybrid.core.traced_size import TracedSize, as_shape, as_size
from hybrid.ir import dtypes
from hybrid.ir.dtypes import Array, DType, as_dtype
from hybrid.ir.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.sizes import Sym, ceildiv, maximum
from hybrid.ops.promotion import converted, native, promoted

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor


def _finished(x: Tensor, dtype: DType | None, requires_grad: bool) -> Tensor:
    x = x if dtype is None else converted(x, as_dtype(dtype))
    return x.requires_grad_() if requires_grad else x


def to_array(data: Any) -> Array:
    """Nested sequences of numbers, or an array, as an array of one of our types."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"expected nested lists of equal lengths: {error}") from None
    if array.dtype.kind in "OSU":
        raise DTypeError(f"expected numbers that fit in 64 bits, got {type(data).__name__} of {array.dtype}")
    return array


def tensor(data: Any, *, dtype: DType | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data`. Python floats become float32; arrays keep their type."""
    if dispatch.is_tensor(data):
        return _finished(data.detach().clone(), dtype, requires_grad)
    if isinstance(data, TracedSize):
        return _finished(promoted(data)[0], dtype, requires_grad)
    array = to_array(data)
    if dtype is None and array.dtype == np.float64 and not _holds_numpy(data):
        dtype = dtypes.float32
    return _finished(dispatch.from_array(native(array)), dtype, requires_grad)


def _holds_numpy(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype") and data.dtype != dtypes.float32


def as_tensor(data: Any, dtype: DType | None = None) -> Tensor:
    """Like `tensor`, but shares memory and history where it can."""
    if isinstance(data, np.ndarray) and data.dtype.isnative:
        data = from_numpy(data)
    return _finished(data, dtype, False) if dispatch.is_tensor(data) else tensor(data, dtype=dtype)


def from_numpy(ndarray: Array) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(ndarray, np.ndarray):
        raise ArgumentError(f"from_numpy: expected a NumPy array, got {type(ndarray).__name__}")
    if not ndarray.dtype.isnative:
        raise DTypeError("from_numpy cannot share a byte-swapped array; hybrid.tensor copies it")
    array = np.asarray(ndarray)
    return dispatch.from_array(array.copy() if active_trace.get() else array.view())


def full(size: Any, fill_value: Any, *, dtype: DType | None = None, requires_grad: bool = False) -> Tensor:
    value = promoted(fill_value)[0] if dtype is None or dispatch.is_tensor(fill_value) else None
    if value is None:
        value = dispatch.scalar_tensor(fill_value, as_dtype(dtype))
    return _finished(dispatch.apply("broadcast", value, shape=as_shape([size])).clone(), dtype, requires_grad)


def zeros(*size: Any, dtype: DType | None = None, requires_grad: bool = False) -> Tensor:
    return full(as_shape(size), 0.0, dtype=dtype, requires_grad=requires_grad)


def ones(*size: Any, dtype: DType | None = None, requires_grad: bool = False) -> Tensor:
    return full(as_shape(size), 1.0, dtype=dtype, requires_grad=requires_grad)


def full_like(input: Tensor, fill_value: Any, *, dtype: DType | None = None, requires_grad: bool = False) -> Tensor:
    return full(input._type.shape, fill_value, dtype=dtype or input.dtype, requires_grad=requires_grad)


def zeros_like(input: Tensor, *, dtype: DType | None = None, requires_grad: bool = False) -> Tensor:
    return full_like(input, 0, dtype=dtype, requires_grad=requires_grad)


def ones_like(input: Tensor, *, dtype: DType | None = None, requires_grad: bool = False) -> Tensor:
    return full_like(input, 1, dtype=dtype, requires_grad=requires_grad)


def arange(
    start: Any, end: Any = None, step: Any = 1, *, dtype: DType | None = None, requires_grad: bool = False
) -> Tensor:
    bounds = [0, start, step] if end is None else [start, end, step]
    start, end, step = (each.item() if dispatch.is_tensor(each) else each for each in bounds)
    if not dtypes.is_number(step) or step == 0:
        raise ArgumentError(f"arange: expected a fixed step other than 0, got {step}")
    if all(dtypes.is_integer(each) or isinstance(each, Sym | TracedSize) for each in (start, end, step)):
        start, end, step = as_size(start), as_size(end), int(step)
        count = maximum(ceildiv(end - start, step) if step > 0 else ceildiv(start - end, -step), 0)
        values = dispatch.apply("iota", length=count)
        return _finished(values if (start, step) == (0, 1) else values * step + start, dtype, requires_grad)
    array = float(start) + float(step) * np.arange(max(math.ceil((float(end) - float(start)) / step), 0))
    return tensor(array, dtype=dtype or dtypes.float32, requires_grad=requires_grad)
