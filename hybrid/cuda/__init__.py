"""What PyTorch scripts ask about CUDA. There is none here; the device for graphics hardware is "gpu"."""

import importlib
from typing import Any

__all__ = [
    "device_count", "empty_cache", "is_available", "is_bf16_supported", "is_initialized", "manual_seed",
    "manual_seed_all", "max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved",
    "reset_peak_memory_stats", "synchronize",
]  # fmt: skip


def is_available() -> bool:
    """False, as there is no CUDA here. `hybrid.gpu.is_available` asks about the GPU."""
    return False


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """False, as there is no CUDA device."""
    return False


def device_count() -> int:
    """0, as there is no CUDA device."""
    return 0


def manual_seed(seed: int) -> None:
    """There is no generator to seed. `hybrid.manual_seed` seeds the one that all devices share."""


def synchronize(device: Any = None) -> None:
    """There is no CUDA work to wait for, and no memory to free or count."""


def memory_allocated(device: Any = None) -> int:
    """0 bytes, as there is no CUDA device."""
    return 0


is_initialized, manual_seed_all = is_available, manual_seed
empty_cache = reset_peak_memory_stats = synchronize
max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated


def __getattr__(name: str) -> Any:
    if name != "amp":
        raise AttributeError(f"module 'hybrid.cuda' has no attribute {name!r}, since there is no CUDA here")
    return importlib.import_module("hybrid.cuda.amp")
