"""The safetensors format, streamed. The library's writer copies all data twice, and its reader maps or copies it."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array, DType
from hybrid.ir.base.errors import ArgumentError, FormatError
from hybrid.runtime.base.files import SAFETENSORS_TYPES

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_PIECE_BYTES = 1 << 20
_TYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_TYPES.items()}


class Entry(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file, and each tensor's position in the file. Wide types come first, so that all are aligned."""
    names = sorted(entries, key=lambda name: (-entries[name].dtype.itemsize, name))
    starts = dict(zip(names, accumulate((entries[name].nbytes for name in names), initial=0), strict=False))
    fields: dict[str, Any] = {"__metadata__": metadata}
    for name, start in starts.items():
        entry = entries[name]
        span = start, start + entry.nbytes
        fields[name] = {"dtype": _TYPE_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": span}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ArgumentError(f"all but the tensors must fit in {MAX_HEADER_BYTES:,} bytes; save long lists as arrays")
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}


def pieces(array: Array, dtype: np.dtype[Any]) -> Iterator[memoryview]:
    """The bytes of the elements as `dtype`, in row-major order. Only a piece at a time is ever copied."""
    if array.size * dtype.itemsize <= _PIECE_BYTES:
        yield np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from pieces(array[0], dtype)
    else:
        yield from pieces(array[: len(array) // 2], dtype)
        yield from pieces(array[len(array) // 2 :], dtype)


def read_header(stream: BinaryIO) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors in the order of their data, and the metadata. No data is read."""
    start = stream.read(9)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or not 2 <= length <= MAX_HEADER_BYTES:
        if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):
            raise FormatError("is a pickle from torch.save; write it with safetensors.torch.save_file instead")
        raise _damaged("it does not start with a header")
    file_bytes = os.fstat(stream.fileno()).st_size if stream.seekable() else None
    if file_bytes is not None and 8 + length > file_bytes:
        raise _damaged("its header is cut short")
    try:
        fields = json.loads((start[8:] + stream.read(length - 1)).decode())
    except (ValueError, RecursionError) as error:
        raise _damaged(f"its header is no JSON ({error})") from None
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _damaged("its metadata is not all text")
    entries, reached = {}, 0
    for begin, end, name, entry in sorted(_placed(name, field) for name, field in fields.items()):
        if (begin, end) != (reached, reached + entry.nbytes):
            raise _damaged(f"the place of {name} does not fit its shape or the other tensors")
        entries[name], reached = entry, end
    if file_bytes not in (None, 8 + length + reached):
        raise _damaged(f"it has {file_bytes:,} bytes, and its header describes {8 + length + reached:,}")
    return entries, metadata


def _placed(name: str, field: Any) -> tuple[int, int, str, Entry]:
    match field:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [begin, end]} if len(shape) <= 64 and all(
            type(each) is int and 0 <= each < 1 << 63 for each in (*shape, begin, end)
        ):
            if kind not in SAFETENSORS_TYPES:
                raise FormatError(f"has {name} as {kind}; expected one of the types {', '.join(SAFETENSORS_TYPES)}")
            return begin, end, name, Entry(SAFETENSORS_TYPES[kind], tuple(shape))
    raise _damaged(f"{name} has no valid type, shape and place")


def read_arrays(stream: BinaryIO, entries: Mapping[str, Entry]) -> dict[str, Array]:
    """What follows the header, in name order, read straight into the arrays."""
    arrays = {}
    for name, entry in entries.items():
        try:
            array = arrays[name] = np.empty(entry.shape, entry.dtype.numpy)
        except ValueError as error:
            raise _damaged(f"{name} has an impossible shape ({error})") from None
        if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:  # type: ignore[attr-defined]
            raise _damaged(f"{name} is cut short")
    return dict(sorted(arrays.items()))


def _damaged(cause: str) -> FormatError:
    return FormatError(f"is damaged, or is no safetensors file: {cause}")
