"""What PyTorch scripts ask about its back end for Apple's Metal. There is none here; use the device "gpu"."""

from hybrid.cuda import device_count, empty_cache, is_available, manual_seed, synchronize

__all__ = ["device_count", "empty_cache", "is_available", "manual_seed", "synchronize"]
