"""Object code on disk. The cache only saves time: whatever goes wrong with it counts as a miss."""

from __future__ import annotations

import contextlib
import os
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

from hybrid.runtime.base.files import replacing

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("HYBRID_CACHE_DIR") or user_cache_path("hybrid", appauthor=False))


def _path(key: str) -> Path:
    return cache_folder() / f"{sha256(key.encode()).hexdigest()}.o"


def _checksum(key: str, code: bytes) -> bytes:
    return sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    code = stored[_CHECKSUM_BYTES:]
    return code if stored[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(_path(key), durable=False) as stream:
            stream.write(_checksum(key, code) + code)
