"""Writes a GGUF file to a stream, a few rows at a time."""

from __future__ import annotations

import struct
from typing import Any, BinaryIO

from hybrid.ir.ops.gguf_types import ENCODINGS
from hybrid.text.files import views
from hybrid.text.files.gguf_file import ALIGNMENT, LIST, TEXT, GgufFile
from hybrid.text.files.tensor_data import stored_bytes

# llama.cpp insists on each key's type. These are the ones that it has for the settings and for the tokenizer.
_SINGLE = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}
_LISTED = _SINGLE | {int: (5, "i")}


def write_gguf(stream: BinaryIO, file: GgufFile) -> None:
    header = [b"GGUF", struct.pack("<IQQ", 3, len(file.tensors), len(file.metadata))]
    header += [_text(key) + _value(value) for key, value in file.metadata.items()]
    offset = 0
    for name, tensor in file.tensors.items():
        place = len(tensor.shape), *reversed(tensor.shape), ENCODINGS[tensor.kind].number, offset
        header.append(_text(name) + struct.pack(f"<I{len(tensor.shape)}QIQ", *place))
        offset += stored_bytes(tensor) + -stored_bytes(tensor) % ALIGNMENT
    stream.writelines(header)
    stream.write(bytes(-stream.tell() % ALIGNMENT))
    for tensor in file.tensors.values():
        stream.writelines(tensor.rows(*span).data for span in views.pieces(tensor))
        stream.write(bytes(-stream.tell() % ALIGNMENT))


def _text(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", TEXT) + _text(value)
    if not isinstance(value, list):
        number, code = (_SINGLE if value >= 0 else _LISTED)[type(value)]
        return struct.pack(f"<I{code}", number, value)
    if not value or isinstance(value[0], str):
        return struct.pack("<IIQ", LIST, TEXT, len(value)) + b"".join(map(_text, value))
    number, code = _LISTED[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{code}", LIST, number, len(value), *value)
