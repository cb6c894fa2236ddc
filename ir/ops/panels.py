"""Weights in GGUF's block formats, laid out for the CPU, and the operations that read them.

A *panel* is 16 rows of a weight matrix, and so 16 columns of its product. Each block of a panel holds the fields of 16
of the file's blocks, interleaved, so that one load gives the same field of neighbouring columns. The size stays the
file's, and the layout is the same on every CPU.

A product takes its activations in *slices*, [slice, row, bytes]. For float weights, a slice is 8 floats. For codes it
is 32 elements in groups, each group with its levels of -127 to 127 and then the four words of `GroupFields`.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from hybrid.ir.base.dtypes import float32, uint8
from hybrid.ir.base.types import TensorType

WIDTH = 16
FLOAT_SLICE, CODE_SLICE = 8, 32
# An integer sum that starts from these bits is, read as a float, this number plus the sum. That saves converting it.
BIAS, BIAS_BITS = 1.5 * 2**23, 0x4B400000


class GroupFields(IntEnum):
    START = 0  # BIAS_BITS, less the codes' zero point times the sum of the levels
    SCALE = 1
    UNBIAS = 2  # -BIAS * scale, exactly
    SUM = 3  # of the levels, times the scale


class Format(NamedTuple):
    """One of GGUF's tensor types. A weight is `(code - zero) * scale + offset`, with a scale for each `group`."""

    block: int  # elements
    fields: tuple[tuple[int, int, int], ...]  # in the order of use: place in the file's block, item size, and bytes
    bits: int = 0  # of a decoded code, or 0 for floats. Those of 8 bits are signed, and `zero` makes them unsigned
    zero: int = 0
    group: int = 0
    fifth_bits: int | None = None  # the place of a word in which bit `4 * quad + byte` moves to `8 * byte + quad`

    @property
    def nbytes(self) -> int:
        return sum(length for _, _, length in self.fields)

    @property
    def slice(self) -> int:
        return CODE_SLICE if self.bits else FLOAT_SLICE

    def place(self, byte: int) -> int:
        """Where the first column's item lies in a panel's block, given its place in the file's."""
        before = 0
        for start, _, length in self.fields:
            if start <= byte < start + length:
                return (before + byte - start) * WIDTH
            before += length
        raise IndexError(byte)

    def panel_bytes(self, depth: int) -> int:
        return -(-depth // self.block) * self.nbytes * WIDTH

    def matrix_bytes(self, columns: int, depth: int) -> int:
        return -(-columns // WIDTH) * self.panel_bytes(depth)


_Q6_HALVES = ((128, 4, 32), (0, 4, 64), (160, 4, 32), (64, 4, 64))
FORMATS = {
    "F32": Format(8, ((0, 4, 32),)),
    "F16": Format(8, ((0, 2, 16),)),
    "BF16": Format(8, ((0, 4, 16),)),
    "Q8_0": Format(32, ((0, 2, 2), (2, 4, 32)), 8, 128, 32),
    "Q4_0": Format(32, ((0, 2, 2), (2, 4, 16)), 4, 8, 32),
    "Q4_1": Format(32, ((0, 2, 4), (4, 4, 16)), 4, 0, 32),
    "Q5_0": Format(32, ((0, 2, 2), (2, 4, 4), (6, 4, 16)), 5, 16, 32, fifth_bits=2),
    "Q5_1": Format(32, ((0, 2, 4), (4, 4, 4), (8, 4, 16)), 5, 0, 32, fifth_bits=4),
    "IQ4_NL": Format(32, ((0, 2, 2), (2, 4, 16)), 8, 128, 32),
    "Q2_K": Format(256, ((80, 2, 4), (0, 4, 80)), 2, 0, 16),
    "Q3_K": Format(256, ((108, 2, 2), (96, 4, 12), (0, 4, 96)), 3, 4, 16),
    "Q4_K": Format(256, ((0, 2, 4), (4, 4, 140)), 4, 0, 32),
    "Q5_K": Format(256, ((0, 2, 4), (4, 4, 172)), 5, 0, 32),
    "Q6_K": Format(256, ((208, 2, 2), (192, 4, 16), *_Q6_HALVES), 6, 32, 16),
}


def slice_bytes(group: int) -> int:
    """Of one row."""
    return CODE_SLICE // group * (group + 4 * len(GroupFields)) if group else 4 * FLOAT_SLICE


def slices_type(x: TensorType, *, group: int, zero: int) -> TensorType:
    """Of `x`, [rows, depth], for the formats that have this group and zero point."""
    count = (x.shape[1] + FLOAT_SLICE - 1) // FLOAT_SLICE if not group else x.shape[1] // CODE_SLICE
    return TensorType(uint8, (count, x.shape[0], slice_bytes(group)))


def product_type(slices: TensorType, panels: TensorType, *experts: TensorType, columns: int, **_: Any) -> TensorType:
    """With `experts`, sorted and one for each row, the panels are those of several matrices."""
    return TensorType(float32, (slices.shape[1], columns))


def lookup_type(panels: TensorType, ids: TensorType, *, kind: str, depth: int) -> TensorType:
    """The rows of the weight matrix that `ids` names. The caller answers for their range."""
    return TensorType(float32, (ids.shape[0], depth))
