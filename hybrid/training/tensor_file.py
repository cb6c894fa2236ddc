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


def write_bytes(stream: BinaryIO, content: memoryview) -> None:
    """An unbuffered stream may take only a part at a time."""
    while len(content):
        written: int | None = stream.write(content)
        content = content[len(content) if written is None else written :]


def bytes_left(stream: BinaryIO) -> int:
    position, end = stream.tell(), stream.seek(0, os.SEEK_END)
    stream.seek(position)
    return end - position


def read_bytes(stream: BinaryIO, count: int, mapped: Array | None, alignment: int) -> Array:
    """The next bytes: straight into a new array, or a part of the `mapped` file if they are aligned there."""
    if mapped is not None and (position := stream.tell()) % alignment == 0:
        return mapped[position : stream.seek(count, os.SEEK_CUR)]
    content, filled = np.empty(count, np.uint8), 0
    while filled < count:
        if not (more := stream.readinto(content[filled:].data)):  # type: ignore[attr-defined]
            raise FormatError("is damaged: it is cut short")
        filled += more
    return content


def make_boolean(content: Array) -> None:
    """Compiled code counts on bytes of 0 and 1."""
    if content.max(initial=0) > 1:
        np.minimum(content, 1, out=content)


def read_header(stream: BinaryIO, start: bytes = b"") -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors in the order of their data, and the metadata. No data is read. `start` has been read already."""
    start += stream.read(9 - len(start))
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or not 2 <= length <= MAX_HEADER_BYTES:
        raise _damaged("it does not start with a header")
    file_bytes = len(start) + bytes_left(stream) if stream.seekable() else None
    if file_bytes is not None and 8 + length > file_bytes:
        raise _damaged("its header is cut short")
    text = start[8:] + read_bytes(stream, length - 1, None, 1).data
    try:
        fields = json.loads(text.decode())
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


def read_arrays(stream: BinaryIO, entries: Mapping[str, Entry], mapped: Array | None = None) -> dict[str, Array]:
    """What follows the header, in name order."""
    arrays = {}
    for name, entry in entries.items():
        try:
            content = read_bytes(stream, entry.nbytes, mapped, entry.dtype.itemsize)
            arrays[name] = content.view(entry.dtype.numpy).reshape(entry.shape)
        except ValueError as error:
            raise _damaged(f"{name} is cut short, or has an impossible shape ({error})") from None
    return dict(sorted(arrays.items()))


def _damaged(cause: str) -> FormatError:
    return FormatError(f"is damaged, or is no safetensors file: {cause}")
