"""Digests that say whether a model, an entry of the cache or our own source is what it was. None is a signature."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, BinaryIO

from xxhash import xxh3_128

from hybrid.ir.base import version
from hybrid.runtime.base.parallel import THREADS, in_parallel

LOWER_PACKAGES = ("codegen", "ir", "runtime")  # they import nothing from the rest of `hybrid`
ALL_PACKAGES = (*LOWER_PACKAGES, "hybrid")

_PIECES, _LEAST_PIECE_BYTES = 4, 2 << 20
_BUFFER_BYTES = 256 << 10  # stays in the second cache
_SOURCE_BYTES = 1 << 16


def source_digest(packages: Sequence[str]) -> str:
    """Of the Python files in these folders of a checkout, such as "codegen/cpu"."""
    return " ".join(map(_package_digest, packages))


@cache
def _package_digest(package: str) -> str:
    root = os.path.dirname(os.path.dirname(os.path.dirname(version.__file__)))
    # In a checkout the lower packages stand beside `hybrid`, and an installation has them inside it.
    is_root = package == "hybrid" and os.path.exists(os.path.join(root, "py.typed"))
    digest = xxh3_128(version.__version__.encode())
    for path in _sources(root if is_root else os.path.join(root, package)):
        descriptor = os.open(path, os.O_RDONLY)  # a file object would take as long as all the rest
        try:
            while content := os.read(descriptor, _SOURCE_BYTES):
                digest.update(content)
        finally:
            os.close(descriptor)
    return digest.hexdigest()


def _sources(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        if name.endswith(".py"):
            yield f"{folder}/{name}"
        elif name.isidentifier() and name not in ("__pycache__", *LOWER_PACKAGES):
            yield from _sources(f"{folder}/{name}")


def memory_digest(content: memoryview) -> bytes:
    """The same as `file_digest` gives for these bytes."""
    return _joined(lambda start, end: xxh3_128(content[start:end]).digest(), len(content))


def file_digest(path: str) -> bytes:
    """The file is read, as a mapping of it would end the process if it shrank meanwhile."""

    def piece(start: int, end: int) -> bytes:
        with open(path, "rb", buffering=0) as stream:
            stream.seek(start)
            return _streamed(stream, end - start, len)

    return _joined(piece, os.path.getsize(path))


def stream_digest(stream: BinaryIO, size: int, use: Callable[[memoryview], object] = len) -> bytes:
    """Of up to `size` more bytes, which pass through `use` too."""
    return _joined(lambda start, end: _streamed(stream, end - start, use), size, threads=1)


def _streamed(stream: Any, left: int, use: Callable[[memoryview], object]) -> bytes:
    digest, buffer = xxh3_128(), memoryview(bytearray(min(left, _BUFFER_BYTES)))
    while count := stream.readinto(buffer[:left]):
        digest.update(buffer[:count])
        use(buffer[:count])
        left -= count
    return digest.digest()


def _joined(piece: Callable[[int, int], bytes], size: int, threads: int = THREADS) -> bytes:
    """Pieces are few, since a thread waits for the GIL after each."""
    step = max(-(-size // _PIECES), _LEAST_PIECE_BYTES)
    digests = in_parallel(lambda start: piece(start, min(start + step, size)), range(0, size, step), threads)
    return xxh3_128(b"".join(digests)).digest()
