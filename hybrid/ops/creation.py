"""Making tensors."""

from __future__ import annotations

import math
import operator
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import devices, dispatch, layout
from hybrid.core.capture import active_trace, outside_trace
from hybrid.core.devices import DeviceLike
from hybrid.core.size import Size
from hybrid.core.traced_size import TracedSize, as_shape, as_size, is_from_data
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import Array, DType, as_dtype
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Sym, ceildiv, maximum
from hybrid.ops.formats import MemoryFormat, order_for
from hybrid.ops.promotion import converted, get_default_dtype, native, promoted
from hybrid.runtime.cpu.memory import aligned_empty

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_WORTH_ALIGNING = 1024


def _finished(x: Tensor, dtype: DType | None, device: DeviceLike, requires_grad: bool) -> Tensor:
    x = devices.moved(x if dtype is None else converted(x, as_dtype(dtype)), device)
    return x.requires_grad_() if requires_grad else x


def like(model: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """A factory's options, with the type and device of `model` for those not given."""
    return {**options, "dtype": options.get("dtype") or model.dtype, "device": options.get("device") or model.device}


def _elements(data: Any, found: set[Any]) -> Any:
    """Nested sequences with each tensor in them as its one number, as in PyTorch. Notes the types that it meets."""
    if not isinstance(data, list | tuple):
        if dispatch.is_tensor(data) and data.numel() != 1:
            raise ShapeError(f"expected numbers in a list, got a tensor of shape {list(data.shape)}; use hybrid.stack")
        found.add(getattr(data, "dtype", None))
        return dispatch.array_of(data).reshape(()) if dispatch.is_tensor(data) else data
    plain = {int, float, bool}.issuperset(map(type, data))
    return data if plain else [_elements(each, found) for each in data]


def to_array(data: Any) -> Array:
    """Nested sequences of numbers, or an array, as an array of one of our types."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"expected nested lists of equal lengths: {error}") from None
    if array.dtype.kind in "OSU":
        raise DTypeError(f"expected numbers that fit in 64 bits, got {type(data).__name__} of {array.dtype}")
    return array


def tensor(data: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A tensor with a copy of a number, nested lists or an array. Python's floats become float32, the default type;
    an array keeps its type.

    >>> hy.tensor([[1, 2], [3, 4]])
    tensor([[1, 2],
            [3, 4]])
    >>> hy.tensor([0.5], requires_grad=True)
    tensor([0.5], requires_grad=True)
    """
    if dispatch.is_tensor(data):
        return _finished(data.detach().clone(), dtype, device or data.device, requires_grad)
    if isinstance(data, TracedSize):
        return _finished(promoted(data)[0], dtype, device, requires_grad)
    found: set[Any] = set()
    array = to_array(_elements(data, found))
    if dtype is None and array.dtype == np.float64 and not any(str(each).endswith("float64") for each in found):
        dtype = get_default_dtype()
    return _as_it_lies(array, _finished(dispatch.from_array(native(array)), dtype, device, requires_grad))


def _as_it_lies(array: Array, x: Tensor) -> Tensor:
    return x if array.flags.c_contiguous else dispatch.laid_out(x, layout.order_of(array.shape, array.strides))


def typed(data: tuple[Any, ...], dtype: DType, device: DeviceLike = None) -> Tensor:
    """PyTorch's old constructors take either sizes or one sequence of elements."""
    if len(data) != 1 or dtypes.is_integer(data[0]) or isinstance(data[0], Size | TracedSize):
        return zeros(*data or [0], dtype=dtype, device=device)
    return as_tensor(data[0], dtype, device)


def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`as_tensor`, or with `copy=True` a copy."""
    if copy is False:
        raise ArgumentError("asarray: copy=False is not supported; from_numpy always shares memory")
    x = as_tensor(obj, dtype, device)
    return _finished(x.clone() if copy else x, None, x.device, requires_grad)


def scalar_tensor(s: Any, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """A number as a tensor without axes, of the default type unless another is given."""
    return full((), s, dtype=dtype or get_default_dtype(), **options)


def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """Like `tensor`, but shares memory and history where it can."""
    if isinstance(data, np.ndarray) and data.dtype.isnative:
        return _finished(from_numpy(data), dtype, device, False)
    return data.to(dtype=dtype, device=device) if dispatch.is_tensor(data) else tensor(data, dtype=dtype, device=device)


def from_numpy(ndarray: Array) -> Tensor:
    """A tensor that shares the array's memory.

    >>> array = np.zeros(2, np.float32)
    >>> x = hy.from_numpy(array)
    >>> array[0] = 5
    >>> x
    tensor([5., 0.])
    """
    if not isinstance(ndarray, np.ndarray):
        raise ArgumentError(f"from_numpy: expected a NumPy array, got {type(ndarray).__name__}")
    if not ndarray.dtype.isnative:
        raise DTypeError("from_numpy cannot share a byte-swapped array; hybrid.tensor copies it")
    array = np.asarray(ndarray)
    if (trace := active_trace.get()) and trace.inference:
        return _as_it_lies(array, dispatch.from_array(array.copy()))
    with outside_trace():
        x = _as_it_lies(array, dispatch.from_array(array.view()))
    x._storage.shared, x._storage.loan = True, weakref.ref(x._storage.data)  # nobody can tell when this loan ends
    return x


def _aligned_copy(x: Tensor) -> Tensor:
    """Weights and moments start as filled tensors, and compiled steps read whole cache lines of them faster."""
    if x.requires_grad or not dispatch.on_host(x) or x.numel() < _WORTH_ALIGNING:
        return x.clone()
    return dispatch.from_array(aligned_empty(x.shape, x.dtype.numpy)).copy_(x)


def full(
    size: Any, fill_value: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of this shape with `fill_value` throughout, by default in that value's type.

    >>> hy.full((3,), 7)
    tensor([7, 7, 7])
    """
    shape: Any = as_shape([size])
    is_plain = type(fill_value) in (int, float) and dtype in (None, dtypes.float32, dtypes.float64)
    if is_plain and not active_trace.get() and min(shape, default=0) >= 0 and math.prod(shape) < _WORTH_ALIGNING:
        own = dtype or (get_default_dtype() if type(fill_value) is float else dtypes.int64)
        (array := np.empty(shape, own.numpy))[...] = dispatch.value_of(dispatch.scalar_tensor(fill_value, own))
        return _finished(dispatch.from_array(array), None, device, requires_grad)
    value = promoted(fill_value)[0] if dtype is None or dispatch.is_tensor(fill_value) else None
    if value is None:
        value = dispatch.scalar_tensor(fill_value, as_dtype(dtype))
    filled = dispatch.apply("broadcast", _finished(value, dtype, device, False), shape=shape)
    return _finished(_aligned_copy(filled), dtype, device, requires_grad)


def zeros(*size: Any, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A tensor of zeros. Give the sizes one by one, or as a tuple.

    >>> hy.zeros(2, 3).shape
    (2, 3)
    """
    return full(as_shape(size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(*size: Any, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A tensor of ones. Give the sizes one by one, or as a tuple."""
    return full(as_shape(size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def empty(*size: Any, memory_format: MemoryFormat | None = None, **options: Any) -> Tensor:
    """A tensor to be filled in later. It starts as zeros, so it never shows memory that nothing wrote."""
    x = zeros(*size, **options)
    return dispatch.laid_out(x, order_for(x, memory_format))


def full_like(input: Tensor, fill_value: Any, *, memory_format: MemoryFormat | None = None, **options: Any) -> Tensor:
    """`full`, with the shape of `input` and by default its type and device."""
    filled = full(input._type.shape, fill_value, **like(input, options))
    return dispatch.laid_out(filled, order_for(input, memory_format))


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """`zeros`, with the shape of `input` and by default its type and device."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """`ones`, with the shape of `input` and by default its type and device."""
    return full_like(input, 1, **options)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """`empty`, with the shape of `input` and by default its type and device."""
    return zeros_like(input, **options)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of another library's array."""
    if not hasattr(ext_tensor, "__dlpack__"):
        raise ArgumentError(f"from_dlpack: expected an object with __dlpack__, got {type(ext_tensor).__name__}")
    return from_numpy(np.from_dlpack(ext_tensor))


def eye(
    n: Any, m: Any = None, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """The identity matrix, with `n` rows and `m` or `n` columns."""
    rows, columns = (dispatch.apply("iota", length=as_size(size)) for size in (n, n if m is None else m))
    return _finished(rows.unsqueeze(1) == columns, dtype or get_default_dtype(), device, requires_grad)


def _ends(start: Any, end: Any, dtype: DType | None) -> tuple[float, float]:
    """As in PyTorch, an integer type takes whole ends."""
    ends = float(start), float(end)
    return (math.trunc(ends[0]), math.trunc(ends[1])) if dtype and as_dtype(dtype).is_integer else ends


def linspace(
    start: Any,
    end: Any,
    steps: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, with both ends.

    >>> hy.linspace(0, 1, 3)
    tensor([0. , 0.5, 1. ])
    """
    if operator.index(steps) < 0:
        raise ArgumentError(f"linspace: expected steps >= 0, got {steps}")
    array = np.linspace(*_ends(start, end, dtype), steps)
    return tensor(array, dtype=dtype or get_default_dtype(), device=device, requires_grad=requires_grad)


def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: DType | None = None, **options: Any
) -> Tensor:
    """`base` to the power of `linspace(start, end, steps)`."""
    if steps < 0:
        raise ArgumentError(f"logspace: expected steps >= 0, got {steps}")
    array = np.logspace(*_ends(start, end, dtype if steps > 1 else None), steps, base=base)
    return tensor(array, dtype=dtype or get_default_dtype(), **options)


def arange(
    start: Any,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The numbers from `start` up to but without `end`, as in `range`. Floats are allowed too, and an
    integer `dtype` cuts off their fractions first.

    >>> hy.arange(4), hy.arange(1, 2, 0.5)
    (tensor([0, 1, 2, 3]), tensor([1. , 1.5]))
    """
    bounds = [0, start, step] if end is None else [start, end, step]
    start, end, step = (as_size(x) if is_from_data(x) else x.item() if dispatch.is_tensor(x) else x for x in bounds)
    if not dtypes.is_number(step) or step == 0:
        raise ArgumentError(f"arange: expected a fixed step other than 0, got {step}")
    if all(dtypes.is_integer(each) or isinstance(each, Sym | TracedSize) for each in (start, end, step)):
        start, end, step = as_size(start), as_size(end), int(step)
        count = maximum(ceildiv(end - start, step) if step > 0 else ceildiv(start - end, -step), 0)
        values = dispatch.apply("iota", length=count)
        return _finished(values if (start, step) == (0, 1) else values * step + start, dtype, device, requires_grad)
    start, end, step = float(start), float(end), float(step)
    if not math.isfinite(start + end + step):
        raise ArgumentError(f"arange: expected finite numbers, got {start}, {end} and {step}")
    length = math.ceil((end - start) / step)
    if dtype and as_dtype(dtype).is_integer:
        if abs(step) < 1:
            raise ArgumentError(f"arange: a step of {step} is 0 in {dtype}")
        start, end, step = int(start), int(end), int(step)
        if as_dtype(dtype) is dtypes.int64:  # for narrower types, PyTorch counts with the fractions
            length = -((start - end) // step)
    array = start + step * np.arange(max(length, 0))
    return tensor(array, dtype=dtype or get_default_dtype(), device=device, requires_grad=requires_grad)
