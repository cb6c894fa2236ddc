"""The cache on disk. It only saves time: whatever goes wrong with it counts as a miss.

An entry is one file: a payload that can be mapped, a note, and the note's length and checksum. It is never changed,
only replaced or deleted, so a process that has mapped it keeps what it saw.
"""

from __future__ import annotations

import mmap
import os
import re
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_128

from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.base.digests import ALL_PACKAGES, source_digest
from hybrid.runtime.base.files import replacing

Kind: TypeAlias = Literal["o", "model", "program"]

DEFAULT_BYTES, MAX_ENTRIES = 4 << 30, 20_000
_LARGE_BYTES = 1 << 20  # a smaller entry is read, and so holds no file open
_BLOCK_BYTES = 4096  # that the smallest file takes
_END = struct.Struct("<Q16s")
_OURS = r"\.?[0-9a-f]{32,64}\.(o|model|program)(\.[0-9a-f]{8}\.\d+)?"  # entries and their drafts
_FOR_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


class Key(NamedTuple):
    """An entry takes the place of one with the same name, and serves only those who ask for its version."""

    name: str
    kind: Kind = "o"
    version: str = ""

    @property
    def path(self) -> Path:
        return cache_folder() / f"{xxh3_128(ascii(self.name).encode()).hexdigest()}.{self.kind}"

    def checksum(self, payload_bytes: int, note: bytes) -> bytes:
        return xxh3_128(ascii((*self, payload_bytes)).encode() + note).digest()


class Entry(NamedTuple):
    """The note is whole. The payload is not checked, so a note carries the digests of its parts."""

    note: bytes
    payload: memoryview


def key_of(name: object, content: object = None, kind: Kind = "program", packages: Sequence[str] = ALL_PACKAGES) -> Key:
    """For an entry that any code in these packages of ours may have shaped. Each installation has its own.

    `name` says which one it is, and `content` what it was made from.
    """
    installation = os.path.dirname(__file__), sys.platform, sys.implementation.cache_tag, np.__version__
    return Key(repr((name, installation)), kind, repr((content, source_digest(packages), object.__basicsize__)))


def cache_folder() -> Path:
    if chosen := os.environ.get("HYBRID_CACHE_DIR"):
        return Path(chosen)
    from platformdirs import user_cache_path  # takes longer to import than a small model takes to load

    return user_cache_path("hybrid", appauthor=False)


def limit_bytes() -> int:
    text = os.environ.get("HYBRID_CACHE_BYTES") or str(DEFAULT_BYTES)
    if not text.isdecimal():
        raise ArgumentError(f"HYBRID_CACHE_BYTES: expected a count of bytes, got {text!r}")
    return int(text)


def read(key: Key) -> Entry | None:
    try:
        with open(path := key.path, "rb", 0, opener=lambda path, _: os.open(path, _FOR_READING)) as stream:
            if not _is_private(status := os.fstat(stream.fileno())) or status.st_size < _END.size:
                return None
            is_large = status.st_size >= _LARGE_BYTES
            content = memoryview(_mapped(stream.fileno()) if is_large else stream.read())
        length, checksum = _END.unpack(content[-_END.size :])
    except (OSError, ValueError, struct.error):
        return None
    payload, note = content[: -_END.size - length], bytes(content[-_END.size - length : -_END.size])
    if checksum != key.checksum(len(payload), note):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by this
    return Entry(note, payload)


def _mapped(descriptor: int) -> mmap.mmap:
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    with suppress(OSError, AttributeError):  # only Linux has these, which then hold what comes from the disk
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _is_private(file: os.stat_result) -> bool:
    """Whoever can write an entry can run code here. Windows keeps others out of a user's own folders."""
    return sys.platform == "win32" or (file.st_uid in (os.geteuid(), 0) and not file.st_mode & 0o022)


def write(key: Key, note: bytes) -> bool:
    """Whether the entry is now there."""
    return write_with_payload(key, len(note), lambda _: note)


def write_with_payload(key: Key, size: int, fill: Callable[[BinaryIO], bytes]) -> bool:
    """`fill` writes about `size` bytes and gives the note. It gives up by raising an `OSError`."""
    if size >= limit_bytes():
        return False
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        # Listing a full folder takes longer than compiling a kernel, so small entries do it about once in a megabyte.
        if size >= int(key.path.name[:2], 16) * _BLOCK_BYTES or limit_bytes() < 256 * _LARGE_BYTES:
            _make_room(size, key.path)
        with replacing(key.path, durable=False, private=True) as stream:
            note = fill(stream)
            stream.write(note + _END.pack(len(note), key.checksum(stream.tell(), note)))
    except OSError:
        return False
    return True


def remove(key: Key) -> None:
    with suppress(OSError):
        key.path.unlink()


def entries() -> list[tuple[Path, os.stat_result]]:
    """Those that were used last come first. The folder may hold other files, which are none of our business."""
    found = []
    with suppress(OSError):
        for path in cache_folder().iterdir():
            if re.fullmatch(_OURS, path.name):
                with suppress(OSError):  # another process has evicted it
                    found.append((path, path.lstat()))
    return sorted(found, key=lambda each: -each[1].st_mtime_ns)


def _make_room(size: int, replaced: Path) -> None:
    from shutil import disk_usage

    left = limit_bytes() - size - _BLOCK_BYTES
    for number, (path, status) in enumerate(each for each in entries() if each[0] != replaced):
        left -= status.st_size + -status.st_size % _BLOCK_BYTES
        if left < 0 or number >= MAX_ENTRIES:
            with suppress(OSError):  # Windows keeps one that is mapped
                path.unlink()
    if disk_usage(cache_folder()).free < 2 * size:
        raise OSError("the user needs what is left of the disk")
