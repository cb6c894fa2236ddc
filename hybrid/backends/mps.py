"""Questions about PyTorch's back end for Apple's Metal, which is absent."""

from hybrid.cuda import is_available

__all__ = ["is_available", "is_built"]

is_built = is_available
