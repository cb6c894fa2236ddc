"""Eager tensors on the GPU: their operations, their writes, and their moves between devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.core.storage import Storage
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import DeviceError
from hybrid.ir.base.types import TensorType
from hybrid.runtime.gpu.resident import Resident
from hybrid.runtime.gpu.transfers import placed

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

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
    array: Array = placed(value, False)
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


def overwrite(storage: Storage, value: Resident) -> None:
    """Arrays on the GPU never change, so a write gives the storage a new one."""
    from hybrid.runtime.gpu import eager

    storage.data = Resident(eager.row_major(value))
    storage.version += 1
