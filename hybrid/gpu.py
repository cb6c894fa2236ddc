"""The GPU: whether there is one, which one is used, and what it has done."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.runtime.gpu.adapters import Adapter, find_adapters

__all__ = [
    "Adapter",
    "Stats",
    "adapter",
    "adapters",
    "empty_cache",
    "is_available",
    "limits",
    "select",
    "stats",
    "synchronize",
]


def is_available() -> bool:
    """Whether there is any adapter. `adapter().is_hardware` tells a GPU from a software driver."""
    return bool(adapters())


def adapters() -> tuple[Adapter, ...]:
    """All adapters, best first: discrete GPUs, integrated ones, then software drivers."""
    return find_adapters()


def adapter() -> Adapter:
    """The adapter that is in use, or that will be: the one that `HYBRID_GPU` names, or else the best."""
    from hybrid.runtime.gpu.device import chosen_adapter

    return chosen_adapter()


def select(adapter: Adapter | int | str | None = None, *, baseline_limits: bool = False) -> Adapter:
    """Opens an adapter, given by its position in `adapters()` or a part of its name, before the GPU is first used.

    With `baseline_limits` the device has only what WebGPU guarantees everywhere.
    """
    from hybrid.runtime.gpu.device import open_device

    return open_device(adapter, baseline_limits).adapter


def limits() -> dict[str, int]:
    """The limits of the device in use, by their WebGPU names."""
    from hybrid.runtime.gpu.device import shared_device

    return dict(shared_device().limits)


def synchronize() -> None:
    """Waits until all queued work is done."""
    from hybrid.runtime.gpu.device import shared_device

    with (device := shared_device()).lock:
        device.queue.read([])


def empty_cache() -> None:
    """Gives back to the driver the memory that no tensor or program uses."""
    from hybrid.runtime.gpu.device import shared_device

    with (device := shared_device()).lock:
        device.memory.release_idle()


class Stats(NamedTuple):
    """Counts since the device was opened, and the memory that it holds now."""

    dispatches: int
    submissions: int
    readbacks: int
    pipelines: int
    bind_groups: int
    bytes_in_use: int
    bytes_cached: int


def stats() -> Stats:
    """What the device in use has done, and holds."""
    from hybrid.runtime.gpu.device import shared_device

    with (device := shared_device()).lock:
        queue, pipelines, idle = device.queue, device.pipelines, device.memory.idle_bytes
        counts = queue.dispatches, queue.submissions, queue.readbacks, pipelines.built, pipelines.bound
        return Stats(*counts, device.memory.held_bytes - idle, idle)
