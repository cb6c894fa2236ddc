"""Aligned memory, and the arena that temporaries share."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from hybrid.ir.base.dtypes import Array

ALIGNMENT = 64

Key = TypeVar("Key")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A vector that straddles two cache lines costs two accesses, and NumPy aligns to 16 bytes only."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % ALIGNMENT)


def plan_arena(lifetimes: Mapping[Key, tuple[int, int]], sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """Offsets at which buffers that live at the same time do not overlap, and the arena's size.

    Buffers come in the order of their first use, and each takes the smallest gap that holds it.
    """
    offsets: dict[Key, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, end) in address order, all below `top`
    ending: list[tuple[int, int, int]] = []
    top = peak = 0
    for key, (first, last) in lifetimes.items():
        while ending and ending[0][0] < first:
            _, start, end = heapq.heappop(ending)
            position = bisect.bisect(gaps, (start, end))
            if position < len(gaps) and gaps[position][0] == end:
                end = gaps.pop(position)[1]
            if position and gaps[position - 1][1] == start:
                position -= 1
                start = gaps.pop(position)[0]
            if end == top:
                top = start
            else:
                gaps.insert(position, (start, end))
        size = aligned(max(sizes[key], 1))
        fitting = [(end - start, position) for position, (start, end) in enumerate(gaps) if end - start >= size]
        if fitting:
            position = min(fitting)[1]
            start, end = gaps[position]
            gaps[position : position + 1] = [(start + size, end)] if end - start > size else []
        else:
            start, top = top, top + size
        offsets[key], peak = start, max(peak, top)
        heapq.heappush(ending, (last, start, start + size))
    return offsets, peak
