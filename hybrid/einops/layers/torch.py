"""The layers of einops, as our modules."""

from __future__ import annotations

from typing import Any

from hybrid.einops import rearrange, reduce
from hybrid.nn.module import Module

__all__ = ["Rearrange", "Reduce"]


class Rearrange(Module):
    """`einops.rearrange` as a layer."""

    def __init__(self, pattern: str, **axes_lengths: int) -> None:
        self.pattern, self.axes_lengths = pattern, axes_lengths

    def forward(self, input: Any) -> Any:
        return rearrange(input, self.pattern, **self.axes_lengths)


class Reduce(Module):
    """`einops.reduce` as a layer."""

    def __init__(self, pattern: str, reduction: str, **axes_lengths: int) -> None:
        self.pattern, self.reduction, self.axes_lengths = pattern, reduction, axes_lengths

    def forward(self, input: Any) -> Any:
        return reduce(input, self.pattern, self.reduction, **self.axes_lengths)
