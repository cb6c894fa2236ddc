"""Digests that say whether a model, an entry of the cache or our own source is what it was. None is a signature."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import BinaryIO

from xxhash import xxh3_128

from hybrid.ir.base import version
from hybrid.runtime.base.parallel import in_parallel

_PIECE_BYTES = 4 << 20  # that one thread takes
_BUFFER_BYTES = 256 << 10  # stays in the second cache
_SOURCE_BYTES = 1 << 16
_LOWER_PACKAGES = ("codegen", "ir", "runtime")


@cache
def source_digest(*packages: str) -> str:
    """Of the Python files in these folders of `hybrid`, such as "codegen/cpu", or else of all."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(version.__file__)))
    # In a checkout the lower packages stand beside `hybrid`, and an installation has them inside it.
    top = root if os.path.exists(os.path.join(root, "py.typed")) else os.path.join(root, "hybrid")
    folders = [os.path.join(root, each) for each in packages or _LOWER_PACKAGES] + ([] if packages else [top])
    digest = xxh3_128(version.__version__.encode())
    for folder in folders:
        for path in _sources(folder):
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
        elif name.isidentifier() and name not in ("__pycache__", *_LOWER_PACKAGES):
            yield from _sources(f"{folder}/{name}")


def memory_digest(content: memoryview) -> bytes:
    """The same as `file_digest` gives for these bytes."""
    return _joined(lambda start: xxh3_128(content[start : start + _PIECE_BYTES]).digest(), len(content))


def file_digest(path: str) -> bytes:
    """The file is read, as a mapping of it would end the process if it shrank meanwhile."""

    def piece(start: int) -> bytes:
        digest, buffer, left = xxh3_128(), memoryview(bytearray(min(size, _BUFFER_BYTES))), _PIECE_BYTES
        with open(path, "rb", buffering=0) as stream:
            stream.seek(start)
            while count := stream.readinto(buffer[:left]):
                digest.update(buffer[:count])
                left -= count
        return digest.digest()

    return _joined(piece, size := os.path.getsize(path))


def copied(source: BinaryIO, destination: BinaryIO) -> bytes:
    """The digest of what was written."""
    pieces = []
    while piece := source.read(_PIECE_BYTES):
        destination.write(piece)
        pieces.append(xxh3_128(piece).digest())
    return xxh3_128(b"".join(pieces)).digest()


def _joined(piece: Callable[[int], bytes], size: int) -> bytes:
    return xxh3_128(b"".join(in_parallel(piece, range(0, size, _PIECE_BYTES)))).digest()
