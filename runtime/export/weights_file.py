"""The weights of a library, packed as its kernels read them.

The file starts with `MAGIC`, the version, the file's size and a SHA-256 that names the export, in 64 bytes. Pieces
follow, each a whole number of rows. Only the library knows where they lie, and it holds the header to compare.
"""

from __future__ import annotations

import struct
from hashlib import sha256
from typing import BinaryIO

import numpy as np

from hybrid.codegen.cpu.library.opening import ROW_BYTES
from hybrid.codegen.cpu.library.tables import Piece
from hybrid.ir.base.dtypes import Array
from hybrid.runtime.cpu.constants import Wanted, length_of, pack_into

MAGIC, VERSION = b"HYBRIDW\n", 1
_HEADER = struct.Struct("<8sQQ32s8x")


class WeightsFile:
    """It holds one piece in memory at a time. Pieces with equal bytes are stored once."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.size = stream, _HEADER.size
        self._by_content: dict[bytes, Piece] = {}
        self._by_source: dict[Wanted, Piece] = {}
        self._name = sha256()
        stream.write(bytes(_HEADER.size))

    def packed(self, wanted: Wanted) -> Piece:
        if wanted not in self._by_source:
            pack_into(values := np.zeros(length_of(wanted), wanted[0].dtype), wanted)
            self._by_source[wanted] = self.add(values)
        return self._by_source[wanted]

    def add(self, values: Array) -> Piece:
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if len(content) % ROW_BYTES or not len(content):
            content = np.concatenate([content, np.zeros(ROW_BYTES - len(content) % ROW_BYTES, np.uint8)])
        self._name.update(digest := sha256(content.data).digest())
        if digest not in self._by_content:
            totals = np.cumsum(content.view(np.int64).reshape(-1, ROW_BYTES // 8).sum(1))  # these wrap round
            self._by_content[digest] = Piece(self.size, len(content), int(totals[-1]), int(totals.sum()))
            self._stream.write(content.data)
            self.size += len(content)
        return self._by_content[digest]

    def finish(self, description: str) -> bytes:
        """Writes the header, and gives it. The description tells apart models whose weights are equal."""
        self._name.update(description.encode(errors="backslashreplace"))
        self._stream.seek(0)
        self._stream.write(header := _HEADER.pack(MAGIC, VERSION, self.size, self._name.digest()))
        return header
