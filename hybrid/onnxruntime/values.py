"""Values that stay wrapped between calls, and bindings of them to a session's ports. All are in host memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.onnx.element_types import CODES, STRING, dtype_of, tensor_type_name
from hybrid.onnxruntime import errors


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise errors.NotImplemented(f"values are kept on 'cpu', not on {device_type!r}")


def _numpy_type(element_type: Any) -> np.dtype[Any]:
    """Of one of NumPy's types, or of one of ONNX's numbers for them."""
    return (dtype_of(element_type) if isinstance(element_type, int) else as_dtype(element_type)).numpy


def _memory_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _numpy_type(element_type)
    if not (count := math.prod(shape)):
        return np.empty(shape, dtype)
    if not address:
        raise errors.InvalidArgument("the buffer's address is null")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * (count * dtype.itemsize)).from_address(address)))


class OrtValue:
    """A tensor, which shares the memory of the array that it was made from; or any other result of a call."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Wraps an array, and shares its memory unless it is not contiguous."""
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same size, such as bfloat16."""
        if (dtype := _numpy_type(onnx_element_type)).itemsize != data.itemsize:
            raise errors.InvalidArgument(f"{data.dtype} cannot be read as {dtype}, whose size differs")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A tensor of zeros."""
        _check_device(device_type)
        return cls(np.zeros(shape, _numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of anything that has `__dlpack__`."""
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        """The tensor's own memory."""
        if not isinstance(self._value, np.ndarray):
            raise RuntimeError("only a tensor can become an array")
        return self._value

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrites the elements with as many of the same type."""
        own, new = self.numpy(), unwrapped(data)
        if (own.dtype, own.size) != (new.dtype, new.size):
            raise RuntimeError(f"expected {own.size} elements of {own.dtype}, got {new.size} of {new.dtype}")
        own[...] = new.reshape(own.shape)

    def shape(self) -> list[int]:
        """The tensor's sizes."""
        return list(self.numpy().shape)

    def element_type(self) -> int:
        """ONNX's number for the tensor's type."""
        return STRING if (dtype := self.numpy().dtype).kind in "OU" else CODES[as_dtype(dtype)]

    def data_type(self) -> str:
        """The type as ONNX spells it, such as "tensor(float)"."""
        return tensor_type_name(self.element_type())

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """The bytes that all elements take together."""
        return self.numpy().nbytes

    def device_name(self) -> str:
        """Where the value is, which is always "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """Whether it holds anything, which an empty optional does not."""
        return self._value is not None

    def is_tensor(self) -> bool:
        """Whether `numpy` gives an array."""
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        """Whether it is a list of tensors."""
        return isinstance(self._value, list) and all(isinstance(each, np.ndarray) for each in self._value)

    def is_sparse_tensor(self) -> bool:
        """False, since no value here is sparse."""
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def unwrapped(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value


class IOBinding:
    """The inputs of the next `run_with_iobinding`, and where its outputs go. Bound memory must outlive the call."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._destinations: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an array to an input. Each call reads what the array holds by then."""
        if all(each.name != name for each in self._session.get_inputs() + self._session.get_overridable_initializers()):
            raise RuntimeError(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds a value to an input. Each call reads what the value holds by then."""
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Binds the memory at an address to an input."""
        _check_device(device_type)
        self.bind_cpu_input(name, _memory_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to the memory at an address, or without one to new memory at each call."""
        _check_device(device_type)
        if buffer_ptr is None:
            self._destinations[name] = None
        elif element_type is None or shape is None:
            raise ValueError("an output at an address needs `element_type` and `shape`")
        else:
            self._destinations[name] = OrtValue(_memory_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an output to a value of its type and shape, which each call overwrites."""
        self._destinations[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The last call's outputs, in the order of binding."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the last call's outputs."""
        return [each._value.copy() if each.has_value() else None for each in self._results]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._destinations, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """Does nothing, since inputs in host memory are always up to date."""

    def synchronize_outputs(self) -> None:
        """Does nothing, since outputs in host memory are always up to date."""

    def _deliver(self, results: Sequence[Any]) -> None:
        """Nothing is written unless all fit."""
        triples = [(name, x, result) for (name, x), result in zip(self._destinations.items(), results, strict=True)]
        for name, value, result in triples:
            if value and (value.numpy().dtype, value.numpy().shape) != (result.dtype, result.shape):
                bound = f"{value.numpy().dtype}{value.shape()}"
                raise RuntimeError(f"the output {name!r} is {result.dtype}{list(result.shape)}, but {bound} is bound")
        for _, value, result in triples:
            if value:
                value.numpy()[...] = result
        self._results = [value or OrtValue(result) for _, value, result in triples]
