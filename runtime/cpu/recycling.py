"""Memory for large results, taken back when their last array is gone.

The system's allocator returns large blocks to the kernel, and touching fresh pages can take several
times as long as the kernel that fills them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hybrid.ir.dtypes import Array
from hybrid.runtime.cpu.memory import aligned_empty

MAX_IDLE_BYTES = 256 << 20
_SMALLEST_BYTES = 128 << 10


class _Shelf:
    """Idle blocks by size. It takes no lock, since a block may come back in the middle of any other code."""

    def __init__(self) -> None:
        self.blocks: dict[int, list[tuple[Array, dict[str, Any]]]] = {}

    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self.blocks.copy().items())

    def take(self, size: int) -> tuple[Array, dict[str, Any]]:
        try:
            return self.blocks[size].pop()
        except LookupError:
            block = aligned_empty((size,), np.dtype(np.uint8))
            return block, block.__array_interface__

    def put(self, block: Array, interface: dict[str, Any], limit: int = MAX_IDLE_BYTES) -> None:
        if self.idle_bytes() + len(block) > limit:
            self.blocks = {}  # sizes that are no longer asked for go too
        else:
            self.blocks.setdefault(len(block), []).append((block, interface))


class _Loan:
    """The base of a result and of all its views."""

    shelf = _Shelf()

    def __init__(self, size: int) -> None:
        self.block, self.__array_interface__ = self.shelf.take(size)

    def __del__(self) -> None:
        if hasattr(self, "block"):  # there is none if memory ran out
            self.shelf.put(self.block, self.__array_interface__)


def recycled_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An aligned array. Sizes round up by at most an eighth, so that similar ones share blocks."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_BYTES:
        return aligned_empty(shape, dtype)
    grain = 1 << (size.bit_length() - 4)
    return np.ndarray(shape, dtype, np.asarray(_Loan(-(-size // grain) * grain)))
