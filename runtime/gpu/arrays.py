"""Arrays in GPU memory, and their way there and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid.codegen.wgsl.language.scalars import fitting, is_checked
from hybrid.codegen.wgsl.language.storage import register_type, stored_bytes
from hybrid.ir.base.dtypes import Array, DType, as_dtype
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.memory import Block
from hybrid.runtime.gpu.queue import Region

_WORDS = {"f32": np.float32, "i32": np.int32, "u32": np.uint32, "bool": np.uint32}


class DeviceArray(NamedTuple):
    """Elements in row-major order. They never change, unless they are state that only one program holds."""

    block: Block
    dtype: DType
    shape: tuple[int, ...]
    peak: float = math.inf  # no element's magnitude is larger

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * stored_bytes(self.dtype)


def _stored_type(dtype: DType) -> Any:
    return dtype.numpy if dtype.is_half else _WORDS[register_type(dtype)]


def upload(array: Array, into: Block | None = None) -> DeviceArray:
    device, dtype = shared_device(), as_dtype(array.dtype)
    stored = _stored_type(dtype)
    peak = math.inf
    if is_checked(dtype) and array.size:
        peak = max(abs(fitting(int(each))) for each in (array.min(), array.max()))
    with device.lock:
        block = into or device.memory.take(device.memory.size_class(array.size * stored_bytes(dtype)))
        if array.size:
            data = np.ascontiguousarray(array, stored).reshape(-1).view(np.uint8)
            device.queue.write(block.buffer, np.pad(data, (0, 2)) if len(data) % 4 else data)
    return DeviceArray(block, dtype, array.shape, peak)


def copied(array: DeviceArray) -> DeviceArray:
    with (device := shared_device()).lock:
        block = device.memory.take(device.memory.size_class(array.nbytes))
        device.queue.copy(array.block.buffer, block.buffer, array.nbytes)
    return array._replace(block=block)


def download(arrays: Sequence[DeviceArray]) -> list[Array]:
    device = shared_device()
    with device.lock:
        parts = device.queue.read([Region(array.block.buffer, array.nbytes) for array in arrays])
    return [
        part.view(_stored_type(array.dtype)).astype(array.dtype.numpy, copy=False).reshape(array.shape)
        for part, array in zip(parts, arrays, strict=True)
    ]
