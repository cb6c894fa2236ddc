"""The types of stored tensors, and reading their rows from a file."""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError, OutOfRangeError
from hybrid.text.files.stored import StoredTensor


class Encoding(NamedTuple):
    number: int  # in a GGUF file
    elements: int  # of a block
    size: int  # of a block, in bytes


ENCODINGS = {
    "F32": Encoding(0, 1, 4),
    "F16": Encoding(1, 1, 2),
    "Q4_0": Encoding(2, 32, 18),
    "Q4_1": Encoding(3, 32, 20),
    "Q5_0": Encoding(6, 32, 22),
    "Q5_1": Encoding(7, 32, 24),
    "Q8_0": Encoding(8, 32, 34),
    "Q2_K": Encoding(10, 256, 84),
    "Q3_K": Encoding(11, 256, 110),
    "Q4_K": Encoding(12, 256, 144),
    "Q5_K": Encoding(13, 256, 176),
    "Q6_K": Encoding(14, 256, 210),
    "Q8_K": Encoding(15, 256, 292),
    "IQ2_XXS": Encoding(16, 256, 66),
    "IQ2_XS": Encoding(17, 256, 74),
    "IQ3_XXS": Encoding(18, 256, 98),
    "IQ1_S": Encoding(19, 256, 50),
    "IQ4_NL": Encoding(20, 32, 18),
    "IQ3_S": Encoding(21, 256, 110),
    "IQ2_S": Encoding(22, 256, 82),
    "IQ4_XS": Encoding(23, 256, 136),
    "I8": Encoding(24, 1, 1),
    "I16": Encoding(25, 1, 2),
    "I32": Encoding(26, 1, 4),
    "I64": Encoding(27, 1, 8),
    "F64": Encoding(28, 1, 8),
    "IQ1_M": Encoding(29, 256, 56),
    "BF16": Encoding(30, 1, 2),
    "TQ1_0": Encoding(34, 256, 54),
    "TQ2_0": Encoding(35, 256, 66),
    "MXFP4": Encoding(39, 32, 17),
    "NVFP4": Encoding(40, 64, 36),
    "Q1_0": Encoding(41, 128, 18),
}


def row_bytes(kind: str, elements: int) -> int:
    return elements // ENCODINGS[kind].elements * ENCODINGS[kind].size


def stored_bytes(tensor: StoredTensor) -> int:
    """What the tensor takes in a file. It is 0 for a type that is known only by its number."""
    return row_bytes(tensor.kind, math.prod(tensor.shape)) if tensor.kind in ENCODINGS else 0


class DataFile:
    """A file that stays open while a tensor refers to it.

    It is read and not mapped: its pages then do not count as the process's, and cutting it gives an error, not a crash.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():  # opening a pipe would wait for a writer
            raise FormatError(f"{path} is no regular file")
        self.path, self.stream = path, path.open("rb", buffering=0)
        weakref.finalize(self, self.stream.close)
        self.size = os.fstat(self.stream.fileno()).st_size
        self._seeking = threading.Lock()

    def read(self, start: int, count: int) -> Array:
        result, done = np.empty(count, np.uint8), 0
        while done < count:
            if sys.platform == "win32":
                with self._seeking:
                    self.stream.seek(start + done)
                    got = self.stream.readinto(result.data[done:])
            else:
                got = os.preadv(self.stream.fileno(), [result.data[done:]], start + done)
            if not got:
                raise FormatError(f"{self.path} was cut short after it was opened")
            done += got
        return result

    def tensor(self, kind: str, shape: tuple[int, ...], offset: int, size: int) -> StoredTensor:
        """The one that takes `size` bytes from `offset` on."""
        count = math.prod(shape[:-1])
        width = size // max(count, 1)

        def rows(start: int, stop: int) -> Array:
            if not 0 <= start <= stop <= count:
                raise OutOfRangeError(f"rows {start} to {stop} lie outside a tensor of {count} rows")
            return self.read(offset + start * width, (stop - start) * width).reshape(stop - start, width)

        return StoredTensor(kind, shape, rows)
