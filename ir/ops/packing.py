"""Matrices whose rows are packed in 32-bit words, as blocks of codes with their scales.

A row has the codes of all its blocks first, and then their factors. The words are stored as [..., word, row], so that
one vector load serves four rows. An element is a sum of terms, each a factor of its block times some small integers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array, DType, float16, float32
from hybrid.ir.base.types import TensorType


class Field(NamedTuple):
    """Bits in a block's codes. An element's number is written in `digits`, each of a count and a stride in bits.

    The first digit is the highest, and neighbours that agree in all digits share the field.
    """

    bits: int
    start: int
    digits: tuple[tuple[int, int], ...]

    def within_words(self) -> Iterator[tuple[int, int]]:
        """The digits, with each that runs through several words split in two."""
        for count, stride in self.digits:
            if stride < 32 < count * stride:
                yield from ((count * stride // 32, 32), (32 // stride, stride))
            else:
                yield count, stride


class Integer(NamedTuple):
    """Fields side by side, the lowest first. That number, or its entry in a `table`, counts from `zero`."""

    fields: tuple[Field, ...]
    zero: int = 0
    signed: bool = False
    table: tuple[int, ...] = ()

    @property
    def sign_bit(self) -> int:
        return self.signed << sum(field.bits for field in self.fields) - 1


class Packing(NamedTuple):
    """The default is for plain floats, which are blocks of one element with a factor and no codes."""

    block: int = 1  # elements
    code_words: int = 0  # of a block
    terms: tuple[tuple[Integer, ...], ...] = ((),)
    subtracts: bool = False  # the later terms from the first
    factor: DType = float16

    def row_words(self, length: int) -> int:
        return -(-length // self.block * (4 * self.code_words + len(self.terms) * self.factor.itemsize) // 4)

    def field_at(self, field: Field, element: Any) -> tuple[Any, Any]:
        """The word and the lowest bit, for an element's number in its row. That may be a size or an array."""
        word, bit, span = element // self.block * self.code_words + field.start // 32, field.start % 32, self.block
        for count, stride in field.within_words():
            span //= count
            digit = element // span - element // (span * count) * count
            word, bit = word + digit * (stride // 32), bit + digit * (stride % 32)
        return word, bit

    def factor_at(self, term: int, element: Any, length: int) -> tuple[Any, Any]:
        number, per_word = element // self.block * len(self.terms) + term, 4 // self.factor.itemsize
        return length // self.block * self.code_words + number // per_word, number % per_word * 16


def unpack_type(words: TensorType, packing: Packing, length: int) -> TensorType:
    return TensorType(float32, (*words.shape[:-2], words.shape[-1], length))


def unpack(words: Array, packing: Packing, length: int) -> Array:
    rows, elements = words.swapaxes(-1, -2), np.arange(length)

    def bits_at(word: Array, bit: Array) -> Array:
        return np.asarray(rows[..., word] >> bit)

    def value_of(integer: Integer) -> Array:
        code: Any = 0
        for field in reversed(integer.fields):
            code = code << field.bits | bits_at(*packing.field_at(field, elements)) & (1 << field.bits) - 1
        code = np.array(integer.table)[code] if integer.table else (code ^ integer.sign_bit) - integer.sign_bit
        return np.asarray(code - integer.zero, np.float32)

    def term(number: int) -> Array:
        factor = bits_at(*packing.factor_at(number, elements, length)).astype(f"u{packing.factor.itemsize}")
        return math.prod(map(value_of, packing.terms[number]), start=factor.view(packing.factor.numpy).astype("f4"))

    first, *others = map(term, range(len(packing.terms)))
    return first - sum(others) if packing.subtracts else first + sum(others)
