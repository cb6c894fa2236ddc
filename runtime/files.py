"""What every stored file needs: a checked path, a write that is whole or absent, and safetensors' type names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from hybrid.ir.dtypes import DTYPES
from hybrid.ir.errors import ArgumentError

PathLike: TypeAlias = str | os.PathLike[str]

SAFETENSORS_TYPES = {"BOOL": DTYPES["bool"], "BF16": DTYPES["bfloat16"]} | {
    f"{name[0].upper()}{8 * dtype.itemsize}": dtype for name, dtype in DTYPES.items() if name[0] != "b"
}


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, got {type(path).__name__}")
    return Path(path)


@contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends without an error.

    If `durable`, even a power cut leaves either the old content or all of the new. Permissions stay as they were.
    """
    target = Path(os.path.realpath(as_path(path)))  # a link keeps pointing at the file
    if target.exists() and not target.is_file():  # a device or a pipe would be replaced, not written to
        raise ArgumentError(f"cannot write {path}: it exists, and is no regular file")
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}")
    try:
        stream = draft.open("xb")
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    try:
        with stream:
            with suppress(OSError):  # there is no old file, or its file system has no permissions
                draft.chmod(target.stat().st_mode & 0o777)
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
