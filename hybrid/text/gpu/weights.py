"""Stored weights on the GPU: as many bytes as in the file, which the kernels that read them decode."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array, int32
from hybrid.ir.ops.gguf_types import FLOATS, NONLINEAR_LEVELS, RUNNABLE
from hybrid.ir.ops.packing import Field, Integer, Packing
from hybrid.runtime.gpu.arrays import DeviceArray, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.text.files.stored import StoredTensor

PIECE_BYTES = 128 << 20  # one binding, on any adapter


def _packing(kind: str, *terms: tuple[Integer, ...], subtracts: bool = False) -> Packing:
    """Places in the terms count from the start of a block's codes."""
    encoding = RUNNABLE[kind]
    return Packing(encoding.elements, (encoding.codes.stop - encoding.codes.start) // 4, terms, subtracts)


def _field(bits: int, byte: int, *digits: tuple[int, int], bit: int = 0) -> Field:
    return Field(bits, 8 * byte + bit, digits)


def _nibbles(byte: int, runs: int, run: int) -> Field:
    """In each run of bytes, the low halves come before the high ones."""
    return _field(4, byte, (runs, 8 * run), (2, 4), (run, 8))


def _bit_pairs(byte: int) -> Field:
    return _field(2, byte, (2, 256), (4, 2), (32, 8))


def _single_bits(byte: int) -> Field:
    return _field(1, byte, (8, 1), (32, 8))


_FOUR_BITS = (_nibbles(0, 1, 16),)
_FIVE_BITS = (_nibbles(4, 1, 16), _field(1, 0, (32, 1)))
_Q2_SCALE, _Q2_MINIMUM = (Integer((_field(4, 0, (16, 8), bit=bit),)) for bit in (0, 4))
_Q3_SCALE = Integer((_nibbles(96, 1, 8), _field(2, 104, (4, 2), (4, 8))), 32)
_Q6_SCALE = Integer((_field(8, 192, (16, 8)),), signed=True)
# Eight scales and eight minima, of six bits each, share twelve bytes.
_SCALE = Integer((_field(4, 0, (2, 64), (4, 8)), _field(2, 0, (2, 2), (4, 8), bit=4)))
_MINIMUM = Integer((_field(4, 4, (2, 36), (4, 8)), _field(2, 4, (2, 2), (4, 8), bit=4)))

PACKINGS = {kind: Packing(factor=dtype) for kind, dtype in FLOATS.items()} | {
    "Q8_0": _packing("Q8_0", (Integer((_field(8, 0, (32, 8)),), signed=True),)),
    "Q4_0": _packing("Q4_0", (Integer(_FOUR_BITS, 8),)),
    "Q4_1": _packing("Q4_1", (Integer(_FOUR_BITS),), ()),
    "Q5_0": _packing("Q5_0", (Integer(_FIVE_BITS, 16),)),
    "Q5_1": _packing("Q5_1", (Integer(_FIVE_BITS),), ()),
    "IQ4_NL": _packing("IQ4_NL", (Integer(_FOUR_BITS, table=NONLINEAR_LEVELS),)),
    "Q2_K": _packing("Q2_K", (_Q2_SCALE, Integer((_bit_pairs(16),))), (_Q2_MINIMUM,), subtracts=True),
    "Q3_K": _packing("Q3_K", (_Q3_SCALE, Integer((_bit_pairs(32), _single_bits(0)), 4))),
    "Q4_K": _packing("Q4_K", (_SCALE, Integer((_nibbles(12, 4, 32),))), (_MINIMUM,), subtracts=True),
    "Q5_K": _packing("Q5_K", (_SCALE, Integer((_nibbles(44, 4, 32), _single_bits(12)))), (_MINIMUM,), subtracts=True),
    "Q6_K": _packing("Q6_K", (_Q6_SCALE, Integer((_nibbles(0, 2, 64), _bit_pairs(128)), 32))),
}


class Piece(NamedTuple):
    """Some rows of a matrix, or those rows of each expert's. Rows of zeros fill its last vector."""

    words: DeviceArray
    rows: range


def uploaded(tensor: StoredTensor) -> list[Piece]:
    """The host holds one piece at a time."""
    *experts, count, length = tensor.shape
    row_bytes = 4 * math.prod(experts) * PACKINGS[tensor.kind].row_words(length)
    step = max(PIECE_BYTES // row_bytes // 4, 1) * 4
    parts = (range(start, min(start + step, count)) for start in range(0, count, step))
    return [Piece(_uploaded_exactly(packed_words(tensor, rows)), rows) for rows in parts]


def packed_words(tensor: StoredTensor, rows: range) -> Array:
    """Those rows, laid out as `unpack` takes them."""
    encoding, packing = RUNNABLE[tensor.kind], PACKINGS[tensor.kind]
    *experts, count, length = tensor.shape
    words = np.zeros((*experts, packing.row_words(length), -(-len(rows) // 4) * 4), int32.numpy)
    for expert, target in enumerate(words.reshape(-1, *words.shape[-2:])):
        stored = tensor.rows(expert * count + rows.start, expert * count + rows.stop)
        blocks = stored.reshape(len(rows), -1, encoding.size)
        parts = [blocks[..., part].reshape(len(rows), -1) for part in (encoding.codes, encoding.factors)]
        padding = np.zeros((len(rows), -stored.shape[1] % 4), np.uint8)
        target[:, : len(rows)] = np.hstack([*parts, padding]).view(words.dtype).T
    return words


def _uploaded_exactly(words: Array) -> DeviceArray:
    """A size class would add up to an eighth."""
    with (device := shared_device()).lock:
        array = upload(words, device.memory.take(words.nbytes))
        device.queue.read([])  # until then, the driver keeps a second copy
    return array
