"""The sizes of stored tensors, and reading their rows from a file."""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from pathlib import Path

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError, OutOfRangeError
from hybrid.ir.ops.gguf_types import ENCODINGS
from hybrid.text.files.stored import StoredTensor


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
