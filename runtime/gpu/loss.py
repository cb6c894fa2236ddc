"""A lost device. wgpu only logs the loss, and then fails later calls with errors that seem to have other causes."""

from __future__ import annotations

import threading
from types import TracebackType
from typing import Any

import wgpu

from hybrid.ir.base.errors import DeviceError

_LOST = (
    "the GPU device is lost, as after a reset of its driver; its tensors and programs are gone, "
    "and only a new process can use the GPU again"
)


def raise_if_lost(handle: Any) -> None:
    """wgpu has no query for it, but refuses to make anything."""
    handle.create_buffer(size=0, usage=wgpu.BufferUsage.COPY_DST)


class DeviceLock:
    """A reentrant lock on the device. Once that is lost, whatever takes the lock or fails under it says so."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._lock, self._is_lost = handle, threading.RLock(), False

    def loss(self) -> str | None:
        """What to tell the user if the device is lost. This waits neither for the lock nor for the GPU."""
        if not self._is_lost:
            try:
                raise_if_lost(self._handle)
            except wgpu.GPUError as error:
                self._is_lost = "lost" in str(error)
        return _LOST if self._is_lost else None

    def __enter__(self) -> None:
        if self._is_lost:
            raise DeviceError(_LOST)
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lock.release()
        if isinstance(error, wgpu.GPUError | RuntimeError) and self.loss():
            raise DeviceError(_LOST) from None
