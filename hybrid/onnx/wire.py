"""Protocol Buffers' wire format, read in place.

The onnx package takes over half a second to import, and holds three copies of the weights while it
parses. This reader only notes where each field lies, so a weight is copied once: from the file to its array.
"""

from __future__ import annotations

import mmap
from typing import TypeAlias

import numpy as np

from hybrid.ir.dtypes import Array
from hybrid.ir.errors import FormatError

Buffer: TypeAlias = bytes | mmap.mmap

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class TruncatedError(FormatError):
    """A field runs past the end of its message."""


class Message:
    """One message's fields by number. As in Protocol Buffers, the last of a repeated scalar counts."""

    __slots__ = ("_fields", "buffer")

    def __init__(self, buffer: Buffer, span: slice) -> None:
        self.buffer = buffer
        self._fields: dict[int, list[int | slice]] = {}
        position, end = span.start, span.stop
        while position < end:
            key, position = _varint(buffer, position, end)
            number, encoding = key >> 3, key & 7
            if number == 0 or encoding not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
                raise FormatError(f"byte {position - 1} starts no Protocol Buffers field")
            value: int | slice
            if encoding == _VARINT:
                value, position = _varint(buffer, position, end)
            else:
                length = 8 if encoding == _FIXED64 else 4
                if encoding == _DELIMITED:
                    length, position = _varint(buffer, position, end)
                if length > end - position:
                    raise TruncatedError(f"the field at byte {position} has {end - position} of its {length} bytes")
                value, position = slice(position, position + length), position + length
            self._fields.setdefault(number, []).append(value)

    def has(self, number: int) -> bool:
        return number in self._fields

    def spans(self, number: int) -> list[slice]:
        values = self._fields.get(number, [])
        spans = [value for value in values if isinstance(value, slice)]
        if len(spans) != len(values):
            raise FormatError(f"field {number} holds an integer where bytes belong")
        return spans

    def messages(self, number: int) -> list[Message]:
        return [Message(self.buffer, span) for span in self.spans(number)]

    def message(self, number: int) -> Message:
        """An absent message is an empty one."""
        return Message(self.buffer, (self.spans(number) or [slice(0, 0)])[-1])

    def texts(self, number: int) -> list[str]:
        return [self.buffer[span].decode(errors="backslashreplace") for span in self.spans(number)]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if number in self._fields else ""

    def integers(self, number: int) -> list[int]:
        values: list[int] = []
        for value in self._fields.get(number, ()):
            if isinstance(value, slice):
                values += _packed_varints(self.buffer[value]).tolist()
            else:
                values.append(value - (value >> 63 << 64))
        return values

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def integer_array(self, number: int) -> Array:
        values = self._fields.get(number, [])
        if len(values) == 1 and isinstance(values[0], slice):
            return _packed_varints(self.buffer[values[0]])
        return np.array(self.integers(number), np.int64)

    def fixed_array(self, number: int, dtype: str) -> Array:
        content = b"".join(self.buffer[span] for span in self.spans(number))
        if len(content) % np.dtype(dtype).itemsize:
            raise FormatError(f"field {number} ends in the middle of a number")
        return np.frombuffer(content, dtype)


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


def _packed_varints(content: bytes) -> Array:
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
