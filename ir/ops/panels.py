"""Weights in GGUF's block formats, laid out for the CPU, and the operations that read them.

A *panel* is 16 rows of a weight matrix, and so 16 columns of its product. Each block of a panel holds the fields of 16
of the file's blocks, interleaved, so that one load gives the same field of neighbouring columns. The size stays the
file's, and the layout is the same on every CPU.

A product takes its activations in *slices*, [slice, row, bytes]. For float weights, a slice is 8 floats. For codes it
is 32 elements in groups, each group with its levels of -127 to 127 and then the four words of `GroupFields`.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from hybrid.ir.base.dtypes import float32, uint8
from hybrid.ir.base.types import TensorType
from hybrid.ir.ops.gguf_types import RUNNABLE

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


def _floats(kind: str, item: int) -> Format:
    return Format(FLOAT_SLICE, ((0, item, FLOAT_SLICE * RUNNABLE[kind].size),))


def _codes(kind: str, bits: int, zero: int, group: int, order: Sequence[slice] = ()) -> Format:
    """The factors come first, and then the codes: as in the file, or in the `order` in which a kernel reads them."""
    encoding = RUNNABLE[kind]
    parts = [(encoding.factors, 2), *((part, 4) for part in order or [encoding.codes])]
    fields = tuple((part.start, item, part.stop - part.start) for part, item in parts)
    return Format(encoding.elements, fields, bits, zero, group)


_Q6_ORDER = slice(192, 208), slice(128, 160), slice(0, 64), slice(160, 192), slice(64, 128)
FORMATS = {
    "F32": _floats("F32", item=4),
    "F16": _floats("F16", item=2),
    "BF16": _floats("BF16", item=4),
    "Q8_0": _codes("Q8_0", bits=8, zero=128, group=32),
    "Q4_0": _codes("Q4_0", bits=4, zero=8, group=32),
    "Q4_1": _codes("Q4_1", bits=4, zero=0, group=32),
    "Q5_0": _codes("Q5_0", bits=5, zero=16, group=32)._replace(fifth_bits=2),
    "Q5_1": _codes("Q5_1", bits=5, zero=0, group=32)._replace(fifth_bits=4),
    "IQ4_NL": _codes("IQ4_NL", bits=8, zero=128, group=32),
    "Q2_K": _codes("Q2_K", bits=2, zero=0, group=16),
    "Q3_K": _codes("Q3_K", bits=3, zero=4, group=16, order=(slice(96, 108), slice(0, 96))),
    "Q4_K": _codes("Q4_K", bits=4, zero=0, group=32),
    "Q5_K": _codes("Q5_K", bits=5, zero=0, group=32),
    "Q6_K": _codes("Q6_K", bits=6, zero=32, group=16, order=_Q6_ORDER),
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
