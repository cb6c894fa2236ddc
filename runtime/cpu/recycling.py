"""Memory for large results, taken back when their last array is gone.

The system's allocator returns large blocks to the kernel, and touching fresh pages can take several
times as long as the kernel that fills them.

No Python code runs when a block comes back: Python would swallow a Ctrl-C that arrived there.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.runtime.cpu.memory import aligned_empty

MAX_KEPT_BYTES = 256 << 20
_SMALLEST_BYTES = 128 << 10


class _Loan:
    """The base of a result and of all its views."""

    def __init__(self, block: Array, interface: dict[str, Any]) -> None:
        self.block, self.__array_interface__ = block, interface


class _Shelf:
    """The blocks that were lent last, in use or not. It needs no lock: only one thread can pop a ticket."""

    def __init__(self) -> None:
        self._blocks: dict[weakref.ref[_Loan], tuple[Array, dict[str, Any]]] = {}  # by ticket, oldest first
        self._returned: dict[int, list[weakref.ref[_Loan]]] = {}  # by size

    def lend(self, size: int) -> _Loan:
        returned, entry = self._returned.setdefault(size, []), None
        while entry is None:
            try:
                entry = self._blocks.pop(returned.pop(), None)
            except IndexError:
                entry = self._new_block(size)
        loan = _Loan(*entry)
        self._blocks[weakref.ref(loan, returned.append)] = entry
        return loan

    def _new_block(self, size: int) -> tuple[Array, dict[str, Any]]:
        """Makes room by forgetting the oldest. One that is still in use is then freed with its last array."""
        kept = self._blocks.copy()
        excess = size + sum([len(block) for block, _ in kept.values()]) - MAX_KEPT_BYTES
        for ticket, (block, _) in kept.items():
            if excess <= 0:
                break
            self._blocks.pop(ticket, None)
            excess -= len(block)
        block = aligned_empty((size,), np.dtype(np.uint8))
        return block, block.__array_interface__


_shelf = _Shelf()


def recycled_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An aligned array. Sizes round up by at most an eighth, so that similar ones share blocks."""
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST_BYTES <= size <= MAX_KEPT_BYTES:
        return aligned_empty(shape, dtype)
    grain = 1 << (size.bit_length() - 4)
    return np.ndarray(shape, dtype, np.asarray(_shelf.lend(-(-size // grain) * grain)))
