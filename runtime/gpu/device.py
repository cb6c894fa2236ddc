"""The one shared device, made on first use."""

from __future__ import annotations

import os
import threading

from hybrid.codegen.wgsl.language.module import Target
from hybrid.ir.base.errors import ArgumentError, DeviceError
from hybrid.runtime.gpu.adapters import BASELINE_LIMITS, Adapter, choose, find_adapters
from hybrid.runtime.gpu.loss import DeviceLock
from hybrid.runtime.gpu.memory import Memory
from hybrid.runtime.gpu.pipelines import Pipelines
from hybrid.runtime.gpu.queue import Queue

# WebGPU does not tell how many cores an adapter has, so its kind stands in.
_BUSY_THREADS = {"discrete": 1 << 15, "integrated": 1 << 12, "other": 1 << 12, "software": 1 << 7}
_MAX_PAGE_BYTES = 1 << 30
_MAX_TENSOR_BYTES = 1 << 32  # offsets are 32-bit signed integers, and the smallest element takes two bytes


class Device:
    """Everything here is used under `lock`."""

    def __init__(self, adapter: Adapter, baseline_limits: bool) -> None:
        self.adapter, self.baseline_limits = adapter, baseline_limits
        try:
            self.handle = adapter._handle.request_device_sync(
                required_features=sorted(adapter.features & {"timestamp-query"}),
                required_limits=BASELINE_LIMITS if baseline_limits else {},
            )
        except RuntimeError as error:
            raise DeviceError(f"cannot open {adapter.name}: {error}") from None
        self.limits: dict[str, int] = dict(self.handle.limits)
        page_bytes = min(1 << self.limits["max-storage-buffer-binding-size"].bit_length() - 1, _MAX_PAGE_BYTES)
        self.target = Target(_BUSY_THREADS[adapter.kind], page_bytes)
        # Mesa's software driver silently ends loops after this many turns. Elsewhere the limit keeps counters in range.
        self.max_trips = 65535 if "llvmpipe" in adapter.name else 1 << 21
        self.lock = DeviceLock(self.handle)
        self.queue = Queue(self.handle)
        self.memory = Memory(self.handle, self.queue, min(self.limits["max-buffer-size"], _MAX_TENSOR_BYTES - 256))
        self.pipelines = Pipelines(self.handle, self.target, self.memory, self.queue)


_opening = threading.Lock()
_device: Device | None = None
_opened_by = 0


def _default_adapter() -> Adapter:
    return choose(find_adapters(), os.environ.get("HYBRID_GPU") or None)


def chosen_adapter() -> Adapter:
    """The adapter that is in use, or that will be."""
    return _device.adapter if _device else _default_adapter()


def open_device(wanted: Adapter | int | str | None, baseline_limits: bool) -> Device:
    global _device, _opened_by
    if not isinstance(baseline_limits, bool):
        raise ArgumentError(f"baseline_limits: expected True or False, got {baseline_limits!r}")
    adapter = chosen_adapter() if wanted is None else choose(find_adapters(), wanted)
    with _opening:
        if _device is None:
            _device, _opened_by = Device(adapter, baseline_limits), os.getpid()
    if (_device.adapter, _device.baseline_limits) != (adapter, baseline_limits):
        raise DeviceError(
            f"{_device.adapter.name} is already in use, with baseline_limits={_device.baseline_limits}; "
            "select an adapter before the first use of the GPU"
        )
    return _device


def shared_device() -> Device:
    if _device is None:
        return open_device(None, baseline_limits=False)
    if _opened_by != os.getpid():
        raise DeviceError("a GPU driver does not survive a fork; start processes with multiprocessing's 'spawn' method")
    return _device
