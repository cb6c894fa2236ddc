"""Switches for CUDA, which is absent."""

from types import SimpleNamespace

from hybrid.cuda import is_available as is_built

__all__ = ["enable_flash_sdp", "enable_math_sdp", "enable_mem_efficient_sdp", "is_built", "matmul"]

matmul = SimpleNamespace(allow_tf32=False, fp32_precision="none")


def enable_flash_sdp(enabled: bool) -> None:
    """There are no CUDA kernels of attention to choose from."""


enable_math_sdp = enable_mem_efficient_sdp = enable_flash_sdp
