"""Eager tensors on the GPU: their operations, their writes, and their moves between devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch, tape
from hybrid.core.storage import Storage
from hybrid.ir.dtypes import Array
from hybrid.ir.errors import DeviceError
from hybrid.ir.types import TensorType
from hybrid.runtime.gpu.resident import Resident

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor

_INDEXED = ("take", "scatter")  # their second operand may be on the CPU, as in PyTorch


def holds(tensor: Tensor) -> bool:
    return type(tensor._storage.data) is Resident


def share_the_gpu(storages: Sequence[Storage]) -> bool:
    """Whether a compiled step's tensors are on the GPU. If one is, all but single numbers must be."""
    if all(type(each.data) is not Resident for each in storages):
        return False
    for each in storages:
        if type(each.data) is not Resident and not each.placeless and each.type.shape:
            raise _mixed("jit", each.type)
    return True


def _mixed(op: str, on_cpu: TensorType) -> DeviceError:
    return DeviceError(
        f"{op}: expected all tensors on one device, got {on_cpu} on the CPU beside tensors on the GPU; "
        "move it with .to('gpu')"
    )


def host_copy(value: Resident) -> Array:
    """Read-only, since a write would not reach the tensor."""
    array = np.asarray(value)
    array.flags.writeable = False
    return array


def view(op: str, value: Resident, attrs: Mapping[str, Any]) -> Resident:
    from hybrid.runtime.gpu import eager

    return eager.run(op, [value], attrs)


def run(
    op: str, operands: Sequence[Tensor], values: Sequence[Any], attrs: Mapping[str, Any], result: TensorType
) -> Resident:
    """An operation with an operand on the GPU. Numbers, and what is made from them alone, follow it there."""
    from hybrid.runtime.gpu import eager

    residents = []
    for number, (operand, value) in enumerate(zip(operands, values, strict=True)):
        if type(value) is not Resident:
            is_index, is_filler = (
                op in _INDEXED and number == 1,
                op == "scatter" and number == 2 and not any(value.strides),
            )
            if value.ndim and not (operand._storage.placeless or is_index or is_filler):
                raise _mixed(op, operand._type)
            value = eager.resident(value)
        residents.append(value)
    return eager.run(op, residents, attrs, result)


def overwrite(storage: Storage, value: Tensor) -> None:
    """Arrays on the GPU never change, so a write gives the storage a new one."""
    from hybrid.runtime.gpu import eager

    storage.data = Resident(eager.row_major(dispatch.value_of(value)))
    storage.version += 1


def moved(tensor: Tensor, to_gpu: bool) -> Tensor:
    """The tensor itself if it is there already, and otherwise a copy, whose gradient makes the way back."""
    if holds(tensor) == to_gpu:
        tensor._storage.placeless = False
        return tensor
    from hybrid.runtime.gpu import arrays

    value = dispatch.value_of(tensor)
    copy = Resident(arrays.upload(value)) if to_gpu else np.asarray(value)
    result = dispatch.over(Storage(copy, tensor._type), tensor._type)
    if tape.grad_mode.get() and (history := tape.record_of(tensor)):
        result._record = _Move(history, to_gpu)
    return result


class _Move(tape.Record):
    __slots__ = ("_to_gpu",)

    def __init__(self, history: tape.Record, to_gpu: bool) -> None:
        super().__init__("to", [history])
        self._to_gpu = to_gpu

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
        return [moved(gradient, not self._to_gpu)]
