"""Aligned memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A vector that straddles two cache lines costs two accesses, and NumPy aligns to 16 bytes only."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % ALIGNMENT)


def as_aligned(array: Array) -> Array:
    """Itself, or else a copy."""
    if not array.__array_interface__["data"][0] % ALIGNMENT:
        return array
    np.copyto(copy := aligned_empty(array.shape, array.dtype), array)
    return copy
