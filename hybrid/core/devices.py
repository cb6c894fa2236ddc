"""Where tensors live. Every factory, `to` and `device` comes through this module."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from hybrid.core import dispatch, gpu_tensors, tape
from hybrid.core.capture import active_trace
from hybrid.core.storage import Storage
from hybrid.ir.base.errors import DeviceError
from hybrid.runtime.gpu.transfers import placed

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_KINDS = ("cpu", "gpu")
_ABSENT = re.compile(r"(cuda|mps|xpu)(?::(\d{1,4}))?")  # scripts name these before they ask whether one is there


def _refusal(name: object) -> DeviceError:
    return DeviceError(f"expected the device {' or '.join(map(repr, _KINDS))}, got {name!r}")


@dataclass(frozen=True, init=False, repr=False)
class Device:
    """A place for tensors, named by a string. One of PyTorch's, such as "cuda", can be named but not used."""

    type: str
    index: int | None = None  # of ours there is one each

    def __init__(self, type: str | Device, index: int | None = None) -> None:
        if not isinstance(type, str | Device):
            raise _refusal(type)
        name = str(type) if index is None else f"{type}:{index}"
        if name.removesuffix(":0") in _KINDS:
            vars(self).update(type=name.removesuffix(":0"), index=None)
        elif absent := _ABSENT.fullmatch(name):
            vars(self).update(type=absent[1], index=int(absent[2]) if absent[2] else None)
        else:
            raise _refusal(name)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"


DeviceLike: TypeAlias = Device | str | None

CPU, GPU = Device("cpu"), Device("gpu")
_default = CPU


def set_default_device(device: DeviceLike) -> None:
    """Chooses where factories put tensors when they are given no device. None means the CPU."""
    global _default
    _default = CPU if device is None else resolve(device)


def get_default_device() -> Device:
    """Where new tensors go when they are given no device."""
    return _default


def resolve(device: DeviceLike) -> Device:
    """The device to put a tensor on."""
    found = _default if device is None else device if isinstance(device, Device) else Device(device)
    if found.type not in _KINDS:
        raise _refusal(str(found))
    return found


def device_of(tensor: Tensor) -> Device:
    return GPU if gpu_tensors.holds(tensor) else CPU


def moved(tensor: Tensor, device: DeviceLike) -> Tensor:
    """The tensor on `device`, or on the default device for None: itself, if it is there already."""
    return moved_to(tensor, resolve(device).type == "gpu")


def moved_to(tensor: Tensor, to_gpu: bool) -> Tensor:
    """The tensor itself if it is there already, and otherwise a copy, whose gradient makes the way back."""
    trace = active_trace.get()
    if gpu_tensors.holds(tensor) == to_gpu:
        tensor._storage.placeless = False
        return tensor
    if trace is None:
        result = dispatch.over(Storage(placed(dispatch.value_of(tensor), to_gpu), tensor._type), tensor._type)
    elif node := trace.moved(tensor, to_gpu):
        result = dispatch.from_node(node)
    else:
        return tensor
    if tape.grad_mode.get() and (history := dispatch.record_of(tensor)):
        result._record = _Move(history, to_gpu)
    return result


class _Move(tape.Record):
    __slots__ = ("_to_gpu",)

    def __init__(self, history: tape.Record, to_gpu: bool) -> None:
        super().__init__("to", [history])
        self._to_gpu = to_gpu

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
        return [moved_to(gradient, not self._to_gpu)]
