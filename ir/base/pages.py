"""Memory for weights, which goes back to the operating system as soon as its array dies.

`malloc` keeps freed blocks of a few megabytes for itself, so a model would stay resident after it was packed.
"""

from __future__ import annotations

import errno
import math
import mmap
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array

_MAPPED_BYTES = 1 << 17  # from this size


class Pages:
    """One mapping for many arrays. It can use huge pages, so it fills faster than a mapping for each."""

    def __init__(self, size: int) -> None:
        try:
            self._map = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes") if error.errno == errno.ENOMEM else error from None
        self.whole = memoryview(self._map)[:size]
        self._advise("MADV_HUGEPAGE")

    def part(self, start: int, end: int) -> Array:
        """Read-only bytes of the filled mapping. Parts must not overlap, as each takes its pages along when it dies."""
        array = np.frombuffer(self.whole[start:end].toreadonly(), np.uint8)
        if end - start >= _MAPPED_BYTES:
            first = start + -start % mmap.PAGESIZE
            weakref.finalize(array, self._discard, first, end - end % mmap.PAGESIZE - first).atexit = False
        return array

    def _discard(self, start: int, length: int) -> None:
        self._advise("MADV_NOHUGEPAGE")  # or the system would fill the holes again
        self._advise("MADV_DONTNEED", start, length)

    def _advise(self, advice: str, *span: int) -> None:
        if hasattr(mmap, advice):
            with suppress(OSError):  # a kernel without huge pages
                self._map.madvise(getattr(mmap, advice), *span)


def paged_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED_BYTES:
        return np.empty(shape, dtype)
    return np.frombuffer(Pages(size).whole, np.uint8).view(dtype).reshape(shape)


def paged_copy(source: Any) -> Array:
    array = np.asarray(source)
    copy = paged_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
