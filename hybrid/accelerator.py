"""What PyTorch scripts ask about accelerators. They hear of none, so they use the "gpu" device only by its name."""

from hybrid.cuda import device_count, empty_cache, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "empty_cache", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> None:
    """None. To use graphics hardware, name the device "gpu"."""
