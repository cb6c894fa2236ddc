"""Stored weights on the GPU: as many bytes as in the file, which the kernels that read them decode."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array, bfloat16, float32, int32
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.ops.packing import Field, Integer, Packing
from hybrid.runtime.gpu.arrays import DeviceArray, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.text.files.stored import StoredTensor

PIECE_BYTES = 128 << 20  # one binding, on any adapter


class _Kind(NamedTuple):
    """A block in the file is the packing's codes, with its factors put in after `factors_at` bytes."""

    packing: Packing
    factors_at: int = 0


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
_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_Q2_SCALE, _Q2_MINIMUM = (Integer((_field(4, 0, (16, 8), bit=bit),)) for bit in (0, 4))
_Q3_SCALE = Integer((_nibbles(96, 1, 8), _field(2, 104, (4, 2), (4, 8))), 32)
_Q6_SCALE = Integer((_field(8, 192, (16, 8)),), signed=True)
# Eight scales and eight minima, of six bits each, share twelve bytes.
_SCALE = Integer((_field(4, 0, (2, 64), (4, 8)), _field(2, 0, (2, 2), (4, 8), bit=4)))
_MINIMUM = Integer((_field(4, 4, (2, 36), (4, 8)), _field(2, 4, (2, 2), (4, 8), bit=4)))

KINDS = {
    "F32": _Kind(Packing(factor=float32)),
    "F16": _Kind(Packing()),
    "BF16": _Kind(Packing(factor=bfloat16)),
    "Q8_0": _Kind(Packing(32, 8, ((Integer((_field(8, 0, (32, 8)),), signed=True),),))),
    "Q4_0": _Kind(Packing(32, 4, ((Integer(_FOUR_BITS, 8),),))),
    "Q4_1": _Kind(Packing(32, 4, ((Integer(_FOUR_BITS),), ()))),
    "Q5_0": _Kind(Packing(32, 5, ((Integer(_FIVE_BITS, 16),),))),
    "Q5_1": _Kind(Packing(32, 5, ((Integer(_FIVE_BITS),), ()))),
    "IQ4_NL": _Kind(Packing(32, 4, ((Integer(_FOUR_BITS, table=_LEVELS),),))),
    "Q2_K": _Kind(Packing(256, 20, ((_Q2_SCALE, Integer((_bit_pairs(16),))), (_Q2_MINIMUM,)), True), 80),
    "Q3_K": _Kind(Packing(256, 27, ((_Q3_SCALE, Integer((_bit_pairs(32), _single_bits(0)), 4)),)), 108),
    "Q4_K": _Kind(Packing(256, 35, ((_SCALE, Integer((_nibbles(12, 4, 32),))), (_MINIMUM,)), True)),
    "Q5_K": _Kind(Packing(256, 43, ((_SCALE, Integer((_nibbles(44, 4, 32), _single_bits(12)))), (_MINIMUM,)), True)),
    "Q6_K": _Kind(Packing(256, 52, ((_Q6_SCALE, Integer((_nibbles(0, 2, 64), _bit_pairs(128)), 32)),)), 208),
}


class Piece(NamedTuple):
    """Some rows of a matrix, or those rows of each expert's. Rows of zeros fill its last vector."""

    words: DeviceArray
    rows: range


def uploaded(tensor: StoredTensor) -> list[Piece]:
    """The host holds one piece at a time."""
    if tensor.kind not in KINDS:
        raise UnsupportedError(f"the GPU cannot read weights of the type {tensor.kind}; it reads {', '.join(KINDS)}")
    *experts, count, length = tensor.shape
    row_bytes = 4 * math.prod(experts) * KINDS[tensor.kind].packing.row_words(length)
    step = max(PIECE_BYTES // row_bytes // 4, 1) * 4
    parts = (range(start, min(start + step, count)) for start in range(0, count, step))
    return [Piece(_uploaded_exactly(packed_words(tensor, rows)), rows) for rows in parts]


def packed_words(tensor: StoredTensor, rows: range) -> Array:
    """Those rows, laid out as `unpack` takes them."""
    (packing, start), (*experts, count, length) = KINDS[tensor.kind], tensor.shape
    stop, blocks = start + len(packing.terms) * packing.factor.itemsize, length // packing.block
    words = np.zeros((*experts, packing.row_words(length), -(-len(rows) // 4) * 4), int32.numpy)
    for expert, target in enumerate(words.reshape(-1, *words.shape[-2:])):
        stored = tensor.rows(expert * count + rows.start, expert * count + rows.stop).reshape(len(rows), blocks, -1)
        parts = [
            each.reshape(len(rows), -1) for each in (stored[..., :start], stored[..., stop:], stored[..., start:stop])
        ]
        padding = np.zeros((len(rows), -stored[0].size % 4), np.uint8)
        target[:, : len(rows)] = np.hstack([*parts, padding]).view(words.dtype).T
    return words


def _uploaded_exactly(words: Array) -> DeviceArray:
    """A size class would add up to an eighth."""
    with (device := shared_device()).lock:
        array = upload(words, device.memory.take(words.nbytes))
        device.queue.read([])  # until then, the driver keeps a second copy
    return array
