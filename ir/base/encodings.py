"""Ways to hold elements in fewer bytes than their type has."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array

_BYTE = np.dtype(np.uint8)


class Bits(NamedTuple):
    """Integers of 2, 4 or 8 bits, which are int8 or uint8 when decoded. The first of a byte's is in its lowest bits."""

    bits: int

    @property
    def name(self) -> str:
        return f"bits{self.bits}"

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    def nbytes(self, count: int) -> int:
        return -(-count // self.per_byte)

    def encode(self, elements: Array) -> Array:
        return self.joined(elements.reshape(-1), 0)

    def decode(self, content: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return self.parted(content, 0, math.prod(shape), dtype).reshape(shape)

    def joined(self, elements: Array, axis: int, word: np.dtype[Any] = _BYTE) -> Array:
        """Unsigned words that each hold neighbours along an axis."""
        lines, count = np.moveaxis(elements.view(np.uint8), axis, 0), word.itemsize * self.per_byte
        mask = word.type((1 << self.bits) - 1)
        content = lines[::count] & mask
        for place in range(1, count):
            part = lines[place::count]
            content[: len(part)] |= (part & mask) * word.type(1 << place * self.bits)
        return np.asarray(np.moveaxis(content, 0, axis))

    def parted(self, content: Array, axis: int, length: int, dtype: np.dtype[Any]) -> Array:
        """The inverse of `joined`, for an axis that had this length."""
        elements = np.empty((*content.shape[:axis], length, *content.shape[axis + 1 :]), dtype)
        lines, source = np.moveaxis(elements, axis, 0), np.moveaxis(content, axis, 0)
        count = content.itemsize * self.per_byte
        for place in range(count):
            part = lines[place::count]
            lowest = (source[: len(part)] >> place * self.bits).astype(np.uint8, copy=False)
            part[...] = (lowest * (1 << 8 - self.bits)).view(dtype) >> 8 - self.bits
        return elements


ENCODINGS = {each.name: each for each in (Bits(2), Bits(4))}
