"""A static library of one object file, with the index of symbols that linkers need."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import accumulate

SIGNATURE = b"!<arch>\n"
MEMBER = "hybrid-model.o"
_HEADER_BYTES = 60


def _header(name: str, size: int) -> bytes:
    """With no date or owner, so equal exports give equal files."""
    return f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode()


def _padded(content: bytes, multiple: int) -> bytes:
    return content + bytes(-len(content) % multiple)


def archive_ends(size: int, symbols: Sequence[str], container: str) -> tuple[bytes, bytes]:
    """What goes before and after an object file of this size. Linkers of ELF and of COFF read the same form."""
    if container == "macho":
        return _darwin_ends(size, symbols)
    names = _padded(b"".join(symbol.encode() + b"\0" for symbol in symbols), 2)
    position = len(SIGNATURE) + _HEADER_BYTES + 4 * (1 + len(symbols)) + len(names)
    index = struct.pack(">I", len(symbols)) + struct.pack(">I", position) * len(symbols) + names
    return SIGNATURE + _header("/", len(index)) + index + _header(f"{MEMBER}/", size), b"\n" * (size % 2)


def _darwin_ends(size: int, symbols: Sequence[str]) -> tuple[bytes, bytes]:
    """A member's name follows its header, and is padded so that the content lies at a multiple of 8."""

    def start(name: str, content_size: int) -> bytes:
        spelled = name.encode().ljust(20, b"\0")
        return _header(f"#1/{len(spelled)}", len(spelled) + content_size) + spelled

    spellings = [f"_{symbol}\0".encode() for symbol in sorted(symbols)]
    names, offsets = _padded(b"".join(spellings), 8), list(accumulate(map(len, spellings), initial=0))[:-1]
    index_size = 8 + 8 * len(symbols) + len(names)
    head = SIGNATURE + start("__.SYMDEF SORTED", index_size)
    entries = b"".join(struct.pack("<II", offset, len(head) + index_size) for offset in offsets)
    index = struct.pack("<I", len(entries)) + entries + struct.pack("<I", len(names)) + names
    return head + index + start(MEMBER, size + -size % 8), b"\n" * (-size % 8)
