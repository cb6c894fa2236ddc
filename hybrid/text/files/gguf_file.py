"""A strict reader of GGUF files. The `gguf` package's reader takes seconds over a large vocabulary."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.ir.ops.gguf_types import ENCODINGS
from hybrid.runtime.base.files import PathLike, as_path
from hybrid.text.files.stored import StoredTensor
from hybrid.text.files.tensor_data import DataFile, row_bytes

MAX_HEADER_BYTES = 1 << 28
MAX_ENTRIES = 1 << 16  # of the metadata, and of the tensors
MAX_LIST_ITEMS = 1 << 23  # of all lists together
SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
ALIGNMENT = 32  # unless a file states another
TEXT, LIST = 8, 9  # among the types of values

_NUMBERS = dict(enumerate(("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?"))) | {10: "<u8", 11: "<i8", 12: "<f8"}
_KINDS = {encoding.number: kind for kind, encoding in ENCODINGS.items()}
_WINDOW = 1 << 17


class GgufFile(NamedTuple):
    """A file's metadata as plain values, and its tensors with their shapes outermost first."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_gguf(path: PathLike) -> GgufFile:
    """Reads the header, and no tensor's data. Any one shard stands for them all."""
    path = as_path(path)
    given = _read_one(path)
    count = given.metadata.get("split.count", 0)
    if count in (0, 1):
        return given
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count or path not in paths:
        raise FormatError(f"{path} is one of {count} shards, whose names must end like -00001-of-{count:0>5}.gguf")
    if missing := [each.name for each in paths if not each.exists()]:
        raise FormatError(f"{path} is one of {count} shards, and {missing[0]} is missing")
    shards = [given if each == path else _read_one(each) for each in paths]
    tensors: dict[str, StoredTensor] = {}
    for number, (each, shard) in enumerate(zip(paths, shards, strict=True)):
        if shard.metadata.get("split.no") != number or tensors.keys() & shard.tensors.keys():
            raise FormatError(f"{each} is not shard {number + 1} of the same model")
        tensors |= shard.tensors
    if (declared := shards[0].metadata.get("split.tensors.count")) != len(tensors):
        raise FormatError(f"the shards of {path} hold {len(tensors)} tensors, and should hold {declared}")
    return GgufFile(shards[0].metadata, tensors)


def shard_names(name: str) -> list[str]:
    """The names of all shards, from that of one. Any other name stands alone."""
    if not (match := SHARD_NAME.fullmatch(name)):
        return [name]
    stem, _, count, ending = match.groups()
    return [f"{stem}-{number:05}-of-{count}{ending}" for number in range(1, int(count) + 1)]


def _read_one(path: Path) -> GgufFile:
    header = _Header(DataFile(path))
    header.check_version()
    tensor_count, key_count = header.count("tensors", MAX_ENTRIES), header.count("metadata entries", MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := header.text()) in metadata:
            header.fail(f"it has {key!r:.80} twice")
        metadata[key] = header.value(header.integer(4))
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        header.fail(f"its alignment, {alignment!r:.80}, is no power of 2")
    return GgufFile(metadata, _tensors(header, [header.place() for _ in range(tensor_count)], alignment))


class _Place(NamedTuple):
    name: str
    shape: tuple[int, ...]
    number: int  # of its type
    offset: int


def _tensors(header: _Header, places: list[_Place], alignment: int) -> dict[str, StoredTensor]:
    file, start = header.file, header.at + -header.at % alignment
    tensors: dict[str, StoredTensor] = {}
    reached = 0
    for name, shape, number, offset in sorted(places, key=lambda place: place.offset):
        if name in tensors:
            header.fail(f"it has the tensor {name} twice")
        if offset < reached or offset % alignment:
            header.fail(f"the tensor {name} overlaps another, or is not aligned")
        if kind := _KINDS.get(number):
            if shape[-1] % ENCODINGS[kind].elements:
                header.fail(f"the rows of {name}, of {shape[-1]} elements, are not whole blocks of {kind}")
            size = row_bytes(kind, math.prod(shape))
            tensors[name] = file.tensor(kind, shape, start + offset, size)
        else:
            size, tensors[name] = 0, _of_unknown_type(name, shape, number)
        if start + (reached := offset + size) > file.size:
            raise FormatError(
                f"{file.path} is cut short or damaged: it has {file.size:,} bytes, "
                f"and the tensor {name} ends at {start + reached:,}"
            )
    return tensors


def _of_unknown_type(name: str, shape: tuple[int, ...], number: int) -> StoredTensor:
    def rows(start: int, stop: int) -> Array:
        raise UnsupportedError(f"the tensor {name} has the unknown type {number}")

    return StoredTensor(f"type {number}", shape, rows)


class _Header:
    """Reads values one after another, through a window onto the file."""

    def __init__(self, file: DataFile) -> None:
        self.file, self.at = file, 0
        self._window, self._window_at, self._items_left = b"", 0, MAX_LIST_ITEMS

    def fail(self, cause: str) -> NoReturn:
        raise FormatError(f"{self.file.path} is damaged: {cause}")

    def take(self, count: int) -> bytes:
        if (end := self.at + count) > self._window_at + len(self._window):
            if end > self.file.size:
                raise FormatError(f"{self.file.path} is cut short or damaged: its header goes past its end")
            if end > MAX_HEADER_BYTES:
                self.fail(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
            self._window, self._window_at = self._ahead(max(count, _WINDOW)).tobytes(), self.at
        self.at = end
        return self._window[end - count - self._window_at : end - self._window_at]

    def _ahead(self, count: int) -> Array:
        return self.file.read(self.at, min(count, min(self.file.size, MAX_HEADER_BYTES) - self.at))

    def check_version(self) -> None:
        path, start = self.file.path, self._ahead(32).tobytes()
        if start.startswith(b"version https://git-lfs"):
            raise FormatError(f"{path} is a pointer of Git LFS, and no GGUF file; run `git lfs pull`")
        if not start.startswith(b"GGUF"):
            raise FormatError(f"{path} is no GGUF file: it starts with {start[:8]!r}")
        self.take(4)
        if (version := self.integer(4)) in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{path} is big-endian; only little-endian GGUF files are supported")
        if version not in (2, 3):
            raise UnsupportedError(f"{path} has GGUF version {version}; versions 2 and 3 are supported")

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, most: int, size: int = 8) -> int:
        if (count := self.integer(size)) > most:
            self.fail(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self) -> str:
        return self._decoded(self.take(self.integer(8)))

    def _decoded(self, text: bytes) -> str:
        try:
            return text.decode()
        except UnicodeDecodeError:
            self.fail("its header has text that is not UTF-8")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind != LIST:
            return self.text() if kind == TEXT else self._numbers(kind, 1)[0]
        kind = self.integer(4)
        count = self.count("items in a list", min(self._items_left, MAX_ENTRIES if kind == LIST else MAX_LIST_ITEMS))
        self._items_left -= count * (64 if kind == LIST else 1)  # inner lists are that much slower to read
        if kind != LIST:
            return self._texts(count) if kind == TEXT else self._numbers(kind, count)
        if depth == 8:
            self.fail("its lists are nested more than 8 deep")
        return [self.value(LIST, depth + 1) for _ in range(count)]

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            self.fail(f"its metadata has a value of the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        numbers: list[Any] = np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        return numbers

    def _texts(self, count: int) -> list[str]:
        texts: list[str] = []
        while left := count - len(texts):
            run = self._plain_texts(left) if left > 256 else []
            texts += run
            if len(run) < 256:
                texts += [self.text() for _ in range(min(256, left - len(run)))]
        return texts

    def _plain_texts(self, most: int) -> list[str]:
        """The next texts all at once, up to the first that is empty or holds a zero byte.

        A length ends in zero bytes, so such a text starts where a run of zeros ends. The lengths then confirm that.
        """
        data = self._ahead(_WINDOW)
        zero = data == 0
        starts = (np.flatnonzero(zero[7:-1] & ~zero[8:]) + 8)[: most + 1]
        if len(starts) < 2 or starts[0] != 8:
            return []
        lengths = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))[starts[:-1] - 8]
        wrong = np.flatnonzero((np.diff(starts) - 8 != lengths) | (lengths < 1))
        if not (count := int(wrong[0]) if len(wrong) else len(lengths)):
            return []
        keep = np.ones(end := int(starts[count]) - 8, np.bool_)
        for back in range(2, 9):  # of each length, the last zero stays as a separator
            keep[starts[:count] - back] = False
        texts = self._decoded(data[:end][keep][1:].tobytes()).split("\0")
        if len(texts) != count:
            return []
        self.at += end
        return texts

    def place(self) -> _Place:
        name = self.text()
        shape = [self.count("elements along an axis", 1 << 40) for _ in range(self.count("axes of a tensor", 4, 4))]
        return _Place(name, tuple(reversed(shape)) or (1,), self.integer(4), self.integer(8))
