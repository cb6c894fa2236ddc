"""What every stored file needs: a checked path, a write that is whole or absent, and safetensors' type names."""

from __future__ import annotations

import errno
import itertools
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

from hybrid.ir.base.dtypes import DTYPES
from hybrid.ir.base.errors import ArgumentError

if sys.platform != "win32":
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str]

SAFETENSORS_TYPES = {"BOOL": DTYPES["bool"], "BF16": DTYPES["bfloat16"]} | {
    f"{name[0].upper()}{8 * dtype.itemsize}": dtype for name, dtype in DTYPES.items() if name[0] != "b"
}

_ALWAYS_SWEPT = 8  # how many of a file's draft names each save looks at, even where the earlier ones are free


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, got {type(path).__name__}")
    return Path(path)


@contextmanager
def replacing(path: PathLike, durable: bool = True, private: bool = False) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends without an error.

    If `durable`, even a power cut leaves either the old content or all of the new. Permissions stay as they were.
    If `private`, they are for the user alone, and a link at `path` is replaced and not followed.
    The hidden draft that a killed process leaves is removed by the next write of the same path.
    """
    target = as_path(path) if private else Path(os.path.realpath(as_path(path)))
    if not private and target.exists() and not target.is_file():  # a device would be replaced, not written to
        raise ArgumentError(f"cannot write {path}: it exists, and is no regular file")
    try:
        draft, stream = _new_draft(target, 0o600 if private else 0o666)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    with stream:  # its lock lasts until the draft's name is free again
        identity = os.fstat(stream.fileno())
        try:
            if not private:
                _copy_permissions(target, draft, also=0o200)  # a sweep must be able to open it
            yield stream
            stream.flush()
            if durable:
                _flush_to_drive(stream.fileno())
            if not _names(draft, identity):
                raise FileNotFoundError(errno.ENOENT, "another program removed the unfinished file", os.fspath(path))
            if not private:
                _copy_permissions(target, draft)
            if sys.platform == "win32":
                stream.close()
            draft.replace(target)
        except BaseException:
            if sys.platform == "win32":
                with suppress(OSError):
                    stream.close()
            if _names(draft, identity):
                draft.unlink()
            raise
    if durable:
        with suppress(OSError), _opened(target.parent, os.O_RDONLY) as folder:  # not every system can flush a folder
            _flush_to_drive(folder)


def _new_draft(target: Path, mode: int) -> tuple[Path, BinaryIO]:
    """Drafts are numbered, so that those of killed processes are found without listing a folder that may be huge."""
    stem = f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}"
    for number in itertools.count():
        if not os.path.lexists(draft := target.with_name(f"{stem}.{number}")) and number >= _ALWAYS_SWEPT:
            break
        _remove_if_abandoned(draft)
    for number in itertools.count():
        with suppress(FileExistsError):
            draft = target.with_name(f"{stem}.{number}")
            stream = open(draft, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
            if sys.platform != "win32":
                with suppress(OSError):  # where there are no locks, nothing is swept either
                    fcntl.flock(stream, fcntl.LOCK_EX)
            if _names(draft, os.fstat(stream.fileno())):
                break
            stream.close()  # a sweep came before the lock
    return draft, stream


def _remove_if_abandoned(draft: Path) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            draft.unlink()  # fails while its writer has it open
        else:
            with _opened(draft, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _names(draft, os.fstat(descriptor)):
                    draft.unlink()


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _names(path: Path, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), file)
    except FileNotFoundError:
        return False


def _copy_permissions(source: Path, draft: Path, also: int = 0) -> None:
    with suppress(OSError):  # there is no old file, or its file system has no permissions
        draft.chmod(source.stat().st_mode & 0o777 | also)


def _flush_to_drive(descriptor: int) -> None:
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync stops at the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):  # as on a network
                raise
    os.fsync(descriptor)
