"""Moves mapped weights into huge pages once a program has started.

A file's pages are there at once, where fresh huge ones may take 2 ms for each megabyte. But if they are small, a
model that streams its weights runs up to 15% slower. Only Linux has the difference, and only on some file systems.
"""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from hybrid.ir.base.dtypes import Array

_DELAY_SECONDS = 1.0  # a process that ends sooner would gain nothing
_HUGE_BYTES = 2 << 20
_STEP_BYTES = 32 * _HUGE_BYTES  # that are there twice for a moment
_WANT_HUGE_PAGES, _MAY_MOVE_TO = 14, 3  # MADV_HUGEPAGE, and MREMAP_MAYMOVE | MREMAP_FIXED
_FAILED = ctypes.c_void_p(-1).value


def promote_soon(mapping: Array, size: int) -> None:
    """The first `size` bytes of a file's read-only mapping, if that is still in use then."""
    if sys.platform == "linux" and size >= 2 * _HUGE_BYTES:
        timer = threading.Timer(_DELAY_SECONDS, _promote, [weakref.ref(mapping), size])
        timer.daemon = True
        with suppress(RuntimeError):  # Python starts no thread once it has begun to exit
            timer.start()


def _promote(mapping: weakref.ref[Array], size: int) -> None:
    if (held := mapping()) is not None and _would_gain(block := held[:size]):
        start, end = block.ctypes.data, block.ctypes.data + block.nbytes
        end -= end % _HUGE_BYTES
        for first in range(start + -start % _HUGE_BYTES, end, _STEP_BYTES):
            _replace(first, min(_STEP_BYTES, end - first))


def _replace(first: int, length: int) -> None:
    """The copy takes the addresses of the original in one step, so calls may run meanwhile."""
    system, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    system.mmap.restype = system.mremap.restype = address
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if (room := system.mmap(None, size(length + _HUGE_BYTES), access, flags, -1, size(0))) == _FAILED:
        return
    copy = room + -room % _HUGE_BYTES
    system.madvise(address(copy), size(length), _WANT_HUGE_PAGES)
    ctypes.memmove(copy, first, length)
    if system.mremap(address(copy), size(length), size(length), _MAY_MOVE_TO, address(first)) == _FAILED:
        system.munmap(address(copy), size(length))
    system.munmap(address(room), size(copy - room))
    system.munmap(address(copy + length), size(room + _HUGE_BYTES - copy))


def _would_gain(block: Array) -> bool:
    try:
        setting = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        mappings = Path("/proc/self/smaps").read_text("latin-1")
    except OSError:
        return False
    huge = re.search(rf"^0*{block.ctypes.data:x}-.*?^FilePmdMapped: +(\d+) kB", mappings, re.MULTILINE | re.DOTALL)
    return "[never]" not in setting and (not huge or 1024 * int(huge[1]) < 0.75 * block.nbytes)
