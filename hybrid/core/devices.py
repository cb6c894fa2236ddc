"""Where tensors live. Every factory, `to` and `device` comes through this module."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from hybrid.core import gpu_tensors
from hybrid.ir.errors import DeviceError

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor

_KINDS = ("cpu", "gpu")


@dataclass(frozen=True, init=False, repr=False)
class Device:
    """A place for tensors, named by a string."""

    type: str

    def __init__(self, type: str | Device) -> None:
        name = type.type if isinstance(type, Device) else type
        if name not in _KINDS:
            raise DeviceError(f"expected the device {' or '.join(map(repr, _KINDS))}, got {name!r}")
        object.__setattr__(self, "type", name)

    def __str__(self) -> str:
        return self.type

    def __repr__(self) -> str:
        return f"device(type={self.type!r})"


DeviceLike: TypeAlias = Device | str | None

CPU, GPU = Device("cpu"), Device("gpu")
_default = CPU


def set_default_device(device: DeviceLike) -> None:
    """Chooses where factories put tensors when they are given no device. None means the CPU."""
    global _default
    _default = CPU if device is None else Device(device)


def get_default_device() -> Device:
    return _default


def resolve(device: DeviceLike) -> Device:
    return _default if device is None else device if isinstance(device, Device) else Device(device)


def device_of(tensor: Tensor) -> Device:
    return GPU if gpu_tensors.holds(tensor) else CPU


def moved(tensor: Tensor, device: DeviceLike) -> Tensor:
    """The tensor on `device`, or on the default device for None: itself, if it is there already."""
    return gpu_tensors.moved(tensor, resolve(device).type == "gpu")
