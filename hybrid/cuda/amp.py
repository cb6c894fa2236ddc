"""Mixed precision for CUDA, which is absent. So these warn and change nothing, as PyTorch's do without it."""

from __future__ import annotations

from typing import Any

from hybrid import amp
from hybrid.ir.base.dtypes import DType

__all__ = ["GradScaler", "autocast"]


class autocast(amp.autocast):
    """`hybrid.autocast("cuda")`."""

    def __init__(self, enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    """`hybrid.GradScaler("cuda")`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__("cuda", *args, **options)
