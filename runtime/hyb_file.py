"""The `.hyb` container: a safetensors file with a version and a checksum. See docs/hyb-format.md.

It is read in one piece, and tensors are parts of that, each of which frees its memory when it dies. The library would
copy them one by one, which takes several times as long. A mapping of the file would let whoever overwrites it change
a loaded program.
"""

from __future__ import annotations

import json
import math
import os
import reprlib
import zlib
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.pages import Pages
from hybrid.runtime.base.files import SAFETENSORS_TYPES, replacing

FORMAT, VERSION = "hybrid-program", "2"

_READABLE = ("1", VERSION)
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
_CHECKSUM_KEY, _NO_CHECKSUM = b'"crc32":"', "00000000"


class Contents(NamedTuple):
    program: Any  # JSON values
    tensors: dict[str, Array]


def write(path: Path, contents: Contents) -> None:
    import safetensors.numpy

    program = json.dumps(contents.program, separators=(",", ":"))
    metadata = {"format": FORMAT, "version": VERSION, "crc32": _NO_CHECKSUM, "program": program}
    try:
        content = safetensors.numpy.save(contents.tensors, metadata)
    except safetensors.SafetensorError as error:
        raise FormatError(f"cannot write {path}: {error}") from None
    start = content.index(_CHECKSUM_KEY) + len(_CHECKSUM_KEY)
    with replacing(path) as stream:
        stream.write(content)
        stream.seek(start)
        stream.write(b"%08x" % zlib.crc32(content))


def read(path: Path) -> Contents:
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        start = stream.read(8)
        text = stream.read(_header_bytes(start + stream.peek(16), size))
        entries, metadata = _header(text)
        pages = Pages(size - 8 - len(text))
        stream.readinto(pages.whole)
    tensors = {name: _tensor(name, entry, len(pages.whole), pages.part) for name, entry in entries.items()}
    spans = sorted(entry["data_offsets"] for entry in entries.values())
    if any(first[1] > second[0] for first, second in pairwise(spans)):
        raise FormatError("its header is damaged: two tensors overlap")
    claimed = _CHECKSUM_KEY + str(metadata.get("crc32")).encode(errors="replace")
    blank = text.replace(claimed, _CHECKSUM_KEY + _NO_CHECKSUM.encode(), 1)
    if metadata.get("crc32") != f"{zlib.crc32(pages.whole, zlib.crc32(start + blank)):08x}":
        raise FormatError("it was altered or damaged: its contents do not match its checksum")
    return Contents(_parsed(metadata.get("program")), tensors)


def read_again(content: memoryview) -> Contents:
    """Bytes that `read` has accepted before, and that cannot change. The tensors are parts of them."""
    end = 8 + int.from_bytes(content[:8], "little")
    (entries, metadata), body = _header(bytes(content[8:end])), np.frombuffer(content[end:], np.uint8)
    tensors = {name: _tensor(name, entry, len(body), lambda a, b: body[a:b]) for name, entry in entries.items()}
    return Contents(_parsed(metadata.get("program")), tensors)


def _header_bytes(start: bytes, size: int) -> int:
    length = int.from_bytes(start[:8], "little")
    if start.startswith(b"version https:"):
        raise FormatError("it is a Git LFS pointer; `git lfs pull` fetches the file itself")
    if size > 8 and (start[8:9] != b"{" or length > _MAX_HEADER_BYTES):
        raise FormatError("it is no saved program; for an ONNX file, use hybrid.onnx.load or `hybrid compile`")
    if size <= 8 or 8 + length > size:
        raise FormatError(f"it is truncated: it ends inside its header, after {size:,} bytes")
    return length


def _parsed(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"its header is damaged: {error}") from None


def _header(text: bytes) -> tuple[dict[Any, Any], dict[str, Any]]:
    match _parsed(text):
        case {"__metadata__": {"format": str(format)} as metadata, **entries} if format == FORMAT:
            if (version := metadata.get("version")) in _READABLE:
                return entries, metadata
            known = f"it has format version {reprlib.repr(version)}, and this release reads up to {VERSION}"
            raise FormatError(f"{known}; it needs a newer hybrid")
    raise FormatError("it is a safetensors file without a program; hybrid.load reads weights and checkpoints")


def _tensor(name: str, entry: Any, size: int, part: Callable[[int, int], Array]) -> Array:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
            code in SAFETENSORS_TYPES
        ):
            if end > size:
                raise FormatError(f"it is truncated: it ends before its tensor {reprlib.repr(name)} does")
            dtype = SAFETENSORS_TYPES[code]
            if len(shape) <= 32 and all(type(each) is int and each >= 0 for each in (*shape, start)):
                fits = math.prod(each or 1 for each in shape) < 1 << 56
                if fits and end - start == math.prod(shape) * dtype.itemsize and start % dtype.itemsize == 0:
                    return part(start, end).view(dtype.numpy).reshape(shape)
    raise FormatError(f"its header is damaged at the tensor {reprlib.repr(name)}")
