"""Where a session reads its model from, each time that it needs another program."""

from __future__ import annotations

import os
import weakref
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.onnxruntime import errors
from hybrid.runtime.base.digests import file_digest, stream_digest
from hybrid.runtime.model_copies import ITSELF

if TYPE_CHECKING:
    from hybrid.onnx.model import Model


class HeldModel:
    """A model's bytes, or its file. That stays open, so a later variant finds it even if it is deleted or replaced."""

    def __init__(self, path_or_bytes: str | bytes | os.PathLike[str]) -> None:
        self.digests: dict[str, bytes] = {}  # of its files, if known; they show a change that keeps the date
        self._content = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        if not isinstance(path_or_bytes, bytes):
            self._path = Path(path_or_bytes).absolute()
            try:
                self._stream = self._path.open("rb")
            except OSError as error:
                raise errors.NoSuchFile(f"cannot load a model from {path_or_bytes}: {error.strerror}") from error
            weakref.finalize(self, self._stream.close)
            self._first = os.fstat(self._stream.fileno())

    def opened(self) -> AbstractContextManager[Model]:
        from hybrid.onnx.model import in_file, parse_model  # a kept program starts without the parser

        if self._content is not None:
            return nullcontext(parse_model(self._content))
        if self._has_changed():
            raise errors.Fail(f"this call needs another program, but {self._path} has changed since it was read")
        return in_file(self._stream, self._path)

    def _has_changed(self) -> bool:
        now = os.fstat(self._stream.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._first.st_size, self._first.st_mtime_ns):
            return True
        return any(self._digest(location) != digest for location, digest in self.digests.items())

    def _digest(self, location: str) -> bytes | None:
        if location == ITSELF:
            self._stream.seek(0)
            return stream_digest(self._stream, self._first.st_size)
        return file_digest(str(data)) if (data := self._path.parent / location).is_file() else None
