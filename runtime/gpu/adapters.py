"""The adapters that this machine offers, and the choice among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from hybrid.ir.base.dtypes import is_integer
from hybrid.ir.base.errors import ArgumentError, DeviceError

# WebGPU guarantees these on every adapter.
BASELINE_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-workgroups-per-dimension": 65535,
    "min-storage-buffer-offset-alignment": 256,
}

_BACKENDS = ("Vulkan", "Metal", "D3D12")
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "other", "CPU": "software"}


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a driver that emulates one. `kind` is "discrete", "integrated", "other" or "software"."""

    name: str
    kind: str
    backend: str
    driver: str
    features: frozenset[str] = field(repr=False)
    limits: Mapping[str, int] = field(repr=False, compare=False)
    _handle: Any = field(repr=False)

    @property
    def is_hardware(self) -> bool:
        """Whether this is a real GPU, and no software driver."""
        return self.kind != "software"


@cache
def find_adapters() -> tuple[Adapter, ...]:
    import wgpu

    found = [
        Adapter(
            handle.info["device"],
            _KINDS.get(handle.info["adapter_type"], "other"),
            handle.info["backend_type"],
            handle.info["description"],
            frozenset(handle.features),
            dict(handle.limits),
            handle,
        )
        for handle in wgpu.gpu.enumerate_adapters_sync()
        if handle.info["backend_type"] in _BACKENDS
    ]
    return best_first(found)


def best_first(adapters: Sequence[Adapter]) -> tuple[Adapter, ...]:
    """Discrete GPUs, integrated ones, and last software drivers."""
    return tuple(sorted(adapters, key=lambda adapter: list(_KINDS.values()).index(adapter.kind)))


def choose(adapters: Sequence[Adapter], wanted: Adapter | int | str | None) -> Adapter:
    """The adapter itself, the one at that position, the first whose name contains that text, or the best."""
    if not is_integer(wanted) and not isinstance(wanted, Adapter | str | None):
        raise ArgumentError(f"expected an adapter, its position or a part of its name, got {wanted!r}")
    if not adapters:
        raise DeviceError(
            "no GPU adapter was found. Install your GPU's driver for Vulkan, Metal or DirectX 12; on Linux also the "
            "Vulkan loader (libvulkan1). Without a GPU, the package mesa-vulkan-drivers has a software driver"
        )
    for number, adapter in enumerate(adapters):
        by_name = isinstance(wanted, str) and not wanted.isdigit() and wanted.lower() in adapter.name.lower()
        if by_name or wanted in (None, adapter, number, str(number)):
            return adapter
    names = ", ".join(f"{number}: {adapter.name}" for number, adapter in enumerate(adapters))
    raise DeviceError(f"no GPU adapter matches {wanted!r}; there are {names}")
