"""Switches for CUDA, which is absent."""

from contextlib import nullcontext
from types import SimpleNamespace

from hybrid.cuda import is_available as is_built

__all__ = ["enable_flash_sdp", "enable_math_sdp", "enable_mem_efficient_sdp", "is_built", "matmul", "sdp_kernel"]

matmul = SimpleNamespace(allow_tf32=False, fp32_precision="none")


def enable_flash_sdp(enabled: bool) -> None:
    """There are no CUDA kernels of attention to choose from."""


def sdp_kernel(*choices: bool, **named: bool) -> nullcontext[None]:
    """A `with` block that changes nothing, as there are no CUDA kernels of attention to choose from."""
    return nullcontext()


enable_math_sdp = enable_mem_efficient_sdp = enable_flash_sdp
