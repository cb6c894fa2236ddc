"""Copies of model files in the cache.

A kept program needs its graph only when it is saved or inspected, and by then the user may have rewritten the file. So
the graph is read from a copy. Whether a file is still the same is decided by all its bytes, and never by its dates.
"""

from __future__ import annotations

import mmap
import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from hybrid.ir.base.errors import FormatError
from hybrid.runtime.base.digests import LOWER_PACKAGES, file_digest, memory_digest, stream_digest
from hybrid.runtime.cpu import cache as disk

ITSELF = ""  # among the locations of a model's files, which are relative to its folder


class _Part(NamedTuple):
    start: int
    size: int
    digest: bytes


def _file(model: str, location: str) -> str:
    return model if location == ITSELF else os.path.join(os.path.dirname(model), location)


def _key(model: str) -> disk.Key:
    return disk.key_of(model, kind="model", packages=LOWER_PACKAGES)


def _stamp(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


class Copy:
    """A model's files as the cache has them. It stays readable when its entry is replaced or evicted."""

    def __init__(self, model: str, entry: disk.Entry) -> None:
        self.model, self._payload = model, entry.payload
        self._parts: dict[str, _Part] = pickle.loads(entry.note)
        self.digests = {location: part.digest for location, part in self._parts.items()}

    @staticmethod
    def of(model: str) -> Copy | None:
        """For an absolute path, if the files there now have just these contents."""
        if entry := disk.read(_key(model)):
            copy = Copy(model, entry)
            with suppress(OSError):
                if all(_holds(_file(model, location), part) for location, part in copy._parts.items()):
                    return copy
        return None

    def keep(self, program_bytes: int) -> bool:
        """Whether a program has room beside it."""
        return len(self._payload) + program_bytes < disk.limit_bytes()

    def contents(self) -> dict[str, memoryview]:
        """By location. The user's file stands in for a part that is damaged."""
        return {location: self._content(location, part) for location, part in self._parts.items()}

    def _content(self, location: str, part: _Part) -> memoryview:
        if memory_digest(content := self._payload[part.start : part.start + part.size]) == part.digest:
            if isinstance(content.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                content.obj.madvise(mmap.MADV_DONTNEED)  # most of it will not be read again
            return content
        disk.remove(_key(self.model))
        with suppress(OSError), open(_file(self.model, location), "rb") as stream:
            if memory_digest(content := memoryview(stream.read(part.size))) == part.digest:
                return content
        raise FormatError(f"{self.model} has changed since it was loaded, and the cache's copy is damaged")


def _holds(path: str, part: _Part) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) == part.size and file_digest(path) == part.digest


class Original:
    """A model's files, as they were just before they were read."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.digests: dict[str, bytes] = {}
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._can_keep = True
        self.note([ITSELF])

    def note(self, locations: Iterable[str]) -> None:
        """More files that are about to be read."""
        limit = disk.limit_bytes()
        try:
            for location in locations:
                self._stamps[location] = _stamp(path := _file(self.model, location))
                # A file without a name, such as a model that was decrypted into memory, must stay off the disk.
                self._can_keep &= os.path.isfile(path) and os.stat(path).st_nlink > 0 and self._size < limit
                if self._can_keep:
                    self.digests[location] = file_digest(path)
        except (OSError, ValueError):  # the reader will say what is wrong
            self._can_keep = False

    @property
    def _size(self) -> int:
        return sum(stamp[0] for stamp in self._stamps.values())

    def looks_unchanged(self) -> bool:
        """By the files' dates, which show even a change that was undone. False if they are not to be kept at all."""
        try:
            return self._can_keep and all(_stamp(_file(self.model, x)) == stamp for x, stamp in self._stamps.items())
        except OSError:
            return False

    def is_unchanged(self) -> bool:
        """By their bytes too."""
        with suppress(OSError):
            same = (file_digest(_file(self.model, location)) == each for location, each in self.digests.items())
            return self.looks_unchanged() and all(same)
        return False

    def keep(self, program_bytes: int) -> bool:
        """Whether the cache now has a copy, with room for a program beside it.

        It gets none if a file changed while it was read, or has changed since.
        """
        if self._size + program_bytes >= disk.limit_bytes() or not self.looks_unchanged():
            return False
        is_there = (copy := Copy.of(self.model)) is not None and copy.digests == self.digests
        return is_there or disk.write_with_payload(_key(self.model), self._size, self._fill)

    def _fill(self, stream: BinaryIO) -> bytes:
        parts = {}
        for location, digest in self.digests.items():
            stream.write(bytes(-stream.tell() % mmap.PAGESIZE))
            start = stream.tell()
            with open(_file(self.model, location), "rb") as source:
                if stream_digest(source, self._stamps[location][0], stream.write) != digest:
                    raise OSError("the file has changed")
            parts[location] = _Part(start, stream.tell() - start, digest)
        return pickle.dumps(parts)
