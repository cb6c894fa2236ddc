"""Eager tensors on the GPU: their operations, their writes, and their moves between devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch, tape
from hybrid.core.capture import active_trace
from hybrid.core.storage import Storage
from hybrid.ir.dtypes import Array
from hybrid.ir.errors import DeviceError
from hybrid.ir.types import TensorType
from hybrid.runtime.gpu.resident import Resident, placed

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor

_INDEXED = ("take", "scatter")  # their second operand may be on the CPU, as in PyTorch


def holds(tensor: Tensor) -> bool:
    storage = tensor._storage
    return type(storage.data) is Resident if storage.owner is None else storage.owner.on_gpu(storage)


def check_company(op: str, on_cpu: Sequence[TensorType | None]) -> None:
    """For an operation on the GPU, with the type of each operand that is tied to the CPU."""
    for number, each in enumerate(on_cpu):
        if each is not None and each.shape and not (op in _INDEXED and number == 1):
            raise DeviceError(
                f"{op}: expected all tensors on one device, got {each} on the CPU beside tensors on the GPU; "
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

    if not all(type(value) is Resident for value in values):
        check_company(op, [None if holds(x) or x._storage.placeless else x._type for x in operands])
        values = [value if type(value) is Resident else eager.resident(value) for value in values]
    return eager.run(op, values, attrs, result)


def overwrite(storage: Storage, value: Tensor) -> None:
    """Arrays on the GPU never change, so a write gives the storage a new one."""
    from hybrid.runtime.gpu import eager

    storage.data = Resident(eager.row_major(dispatch.value_of(value)))
    storage.version += 1


def moved(tensor: Tensor, to_gpu: bool) -> Tensor:
    """The tensor itself if it is there already, and otherwise a copy, whose gradient makes the way back."""
    trace = active_trace.get()
    if holds(tensor) == to_gpu:
        tensor._storage.placeless = False
        return tensor
    if trace is None:
        result = dispatch.over(Storage(placed(dispatch.value_of(tensor), to_gpu), tensor._type), tensor._type)
    elif node := trace.moved(tensor, to_gpu):
        result = dispatch.from_node(node)
    else:
        return tensor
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
