"""What PyTorch scripts ask about CUDA. There is none here; the device for graphics hardware is "gpu"."""

__all__ = ["device_count", "is_available"]


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0
