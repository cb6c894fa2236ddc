"""Protocol Buffers' wire format, read in place.

The onnx package takes over half a second to import, and holds three copies of the weights while it
parses. This reader only notes where each field lies, so a weight is copied once: from the file to its array.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError

Buffer: TypeAlias = bytes | memoryview | mmap.mmap

_VARINT, _FIXED64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)
_RUN = 8  # added to an encoding, for many values that are read at once
_LONG_RUN = 64
_FIXED_ENCODINGS = {4: _FIXED32, 8: _FIXED64}
_MAX_UINT32 = (1 << 32) - 1


class TruncatedError(FormatError):
    """A field runs past the end of its message."""


class Message:
    """One message's fields by number, read as Protocol Buffers reads them.

    Of a single number or text, the last counts; the parts of a single message merge. A group, and a field whose
    encoding does not fit its type, are unknown fields, and are skipped.
    """

    __slots__ = ("_fields", "_keys", "buffer")

    def __init__(self, buffer: Buffer, *parts: slice) -> None:
        self.buffer = buffer
        self._fields: dict[int, list[tuple[int, Any]]] = {}  # each value with its encoding: an integer, or a span
        self._keys: list[int] = []
        for part in parts:
            self._read(part.start, part.stop)

    def _read(self, position: int, end: int) -> None:
        buffer = self.buffer
        groups: list[int] = []
        last = repeats = 0
        while position < end:
            if repeats >= _LONG_RUN and last < 128 and last & 7 in (_VARINT, _FIXED32) and not groups:
                values, position = _run(buffer, position, min(position + 16 * repeats, end), last)
                self._fields[last >> 3].append((_RUN + (last & 7), values))
                repeats += len(values)
            key, position = _varint(buffer, position, end)
            number, encoding = key >> 3, key & 7
            last, repeats = key, repeats + 1 if key == last else 0
            if number == 0 or key > _MAX_UINT32 or encoding > _FIXED32:
                raise FormatError(f"byte {position - 1} starts no Protocol Buffers field")
            value: int | slice
            if encoding == _VARINT:
                value, position = _varint(buffer, position, end)
            elif encoding == _GROUP_START:
                groups.append(number)
                continue
            elif encoding == _GROUP_END:
                if not groups or groups.pop() != number:
                    raise FormatError(f"byte {position - 1} ends a group that is not open")
                continue
            else:
                length = 8 if encoding == _FIXED64 else 4
                if encoding == _DELIMITED:
                    length, position = _varint(buffer, position, end)
                if length > end - position:
                    raise TruncatedError(f"the field at byte {position} has {end - position} of its {length} bytes")
                value, position = slice(position, position + length), position + length
            if not groups:
                self._fields.setdefault(number, []).append((encoding, value))
                self._keys.append(key)
        if groups:
            raise TruncatedError(f"a group is still open at byte {end}")

    def _values(self, number: int, *encodings: int) -> list[Any]:
        return [value for encoding, value in self._fields.get(number, ()) if encoding in encodings]

    def has(self, number: int) -> bool:
        """Whether a message or a text is there."""
        return bool(self.spans(number))

    def one_of(self, delimited: Iterable[int], integers: Iterable[int] = ()) -> tuple[int, list[slice]]:
        """Which of the fields that exclude each other is set, or 0; and its spans since another last cleared it."""
        rivals = {number << 3 | _DELIMITED for number in delimited} | {number << 3 for number in integers}
        keys = [key >> 3 for key in reversed(self._keys) if key in rivals] or [0]
        return keys[0], self.spans(keys[0])[-len(list(takewhile(keys[0].__eq__, keys))) :]

    def spans(self, number: int) -> list[slice]:
        return self._values(number, _DELIMITED)

    def messages(self, number: int) -> list[Message]:
        return [Message(self.buffer, span) for span in self.spans(number)]

    def message(self, number: int) -> Message:
        """An absent message is an empty one."""
        return Message(self.buffer, *self.spans(number))

    def texts(self, number: int) -> list[str]:
        return [str(self.buffer[span], errors="backslashreplace") for span in self.spans(number)]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1] if number in self._fields else ""

    def integers(self, number: int) -> list[int]:
        values: list[int] = []
        for value in self._values(number, _VARINT, _DELIMITED, _RUN + _VARINT):
            if isinstance(value, int):
                values.append(_signed(value))
            else:
                values += (_packed_varints(self.buffer[value]) if isinstance(value, slice) else value).tolist()
        return values

    def integer(self, number: int) -> int:
        return _signed((self._values(number, _VARINT) or [0])[-1])

    def code(self, number: int, count: int = 1 << 32) -> int:
        """A field of 32 bits. If it is an enumeration of `count` values, any other makes it an unknown field."""
        codes = (value & _MAX_UINT32 for value in reversed(self._values(number, _VARINT)))
        return next((code for code in codes if code < count), 0)

    def real(self, number: int) -> float:
        spans = self._values(number, _FIXED32)
        return float(np.frombuffer(self.buffer[spans[-1]], "<f4")[0]) if spans else 0.0

    def integer_array(self, number: int) -> Array:
        values = self._values(number, _VARINT, _DELIMITED)
        if len(values) == 1 and isinstance(values[0], slice):
            return _packed_varints(self.buffer[values[0]])
        return np.array(self.integers(number), np.int64)

    def fixed_array(self, number: int, dtype: str) -> Array:
        width = np.dtype(dtype).itemsize
        values = self._values(number, _FIXED_ENCODINGS[width], _DELIMITED, _RUN + _FIXED_ENCODINGS[width])
        parts = [self.buffer[each] if isinstance(each, slice) else each.tobytes() for each in values]
        if any(len(part) % width for part in parts):
            raise FormatError(f"field {number} ends in the middle of a number")
        return np.frombuffer(b"".join(parts), dtype)


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end:
        byte = buffer[position]
        value, position, shift = value | (byte & 127) << shift, position + 1, shift + 7
        if byte < 128:
            return value & (1 << 64) - 1, position
        if shift > 63:
            raise FormatError(f"the integer before byte {position} is longer than 64 bits")
    raise TruncatedError(f"the integer before byte {position} is cut short")


def _run(buffer: Buffer, position: int, end: int, key: int) -> tuple[Array, int]:
    """The values of the next fields with this one-byte key, and where they end. A forest lists millions so.

    The last is left out, for those who want only the last to find.
    """
    octets = np.frombuffer(buffer[position:end], np.uint8)
    if key & 7 == _FIXED32:
        fields = octets[: len(octets) // 5 * 5].reshape(-1, 5)
        count = max(int(np.append(fields[:, 0] == key, False).argmin()) - 1, 0)
        return fields[:count, 1:], position + 5 * count
    starts = np.append(0, np.flatnonzero(octets < 128)[1::2] + 1)
    count = max(int(np.append(octets[starts[:-1]] == key, False).argmin()) - 1, 0)
    return _packed_varints(octets[: starts[count]].tobytes())[1::2], position + int(starts[count])


def _packed_varints(content: bytes | memoryview) -> Array:
    octets = np.frombuffer(content, np.uint8)
    lasts = np.flatnonzero(octets < 128)
    lengths = np.diff(lasts, prepend=-1)
    if octets.size and (octets[-1] >= 128 or lengths.max() > 10):
        raise FormatError("a list of integers is damaged")
    values = octets[lasts].astype(np.int64)
    for back in range(1, lengths.max(initial=0)):  # the last byte of each holds its highest bits
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << 7 | octets[lasts[longer] - back] & 127
    return values
