"""The two containers of `torch.save`: a zip archive, and before PyTorch 1.6 five pickles and the storages in a row."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import DTYPES, Array, DType
from hybrid.ir.base.errors import FormatError
from hybrid.tensors import Tensor
from hybrid.training import tensor_file
from hybrid.training.pickles import Call, Global, Persistent, Pickle, read_pickle
from hybrid.training.torch_values import Block, Values

MAX_INFLATION = 100  # of a compressed archive; PyTorch itself compresses nothing

_ZIP, _MAGIC, _LEGACY_VERSION = b"PK\x03\x04", 0x1950A86A20F9469CFC6C, 1001
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
}


class _Storage(NamedTuple):
    key: str
    dtype: DType
    location: str
    nbytes: int


def is_pytorchs(start: bytes) -> bool:
    """From a file's first nine bytes. A safetensors file starts with a length, which may look like anything."""
    return start.startswith((_ZIP, b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")) and start[4:9] != b"\0\0\0\0{"


def read(stream: BinaryIO, mapped: Array | None, place: Callable[[Tensor, str], Tensor], records: bool) -> Any:
    """The saved object, from a stream that can seek. With `mapped`, the whole file, tensors use its bytes."""
    size, origin = tensor_file.bytes_left(stream), stream.tell()
    is_zip = stream.read(4) == _ZIP
    stream.seek(origin)
    pickle, contents = (_read_zip if is_zip else _read_legacy)(stream, size, mapped)
    blocks: dict[Persistent, Any] = {}
    storages = _storages(pickle)
    for reference in pickle.references:
        if storage := _storage(reference):
            if storage.key not in contents or len(contents[storage.key]) != storage.nbytes:
                raise FormatError(f"is damaged: the storage {storage.key!r} lacks its {storage.nbytes:,} bytes")
            if storage.nbytes and storage.dtype is not storages[storage.key].dtype:
                raise FormatError(f"is damaged: the storage {storage.key!r} has two types")
            blocks[reference] = Block(contents[storage.key], storage.dtype, storage.location)
        else:
            blocks[reference] = reference.key[1]
    for key in (key for key, storage in storages.items() if storage.dtype.kind == "bool"):
        tensor_file.make_boolean(contents[key])
    return Values(blocks, place, records, 16 * size + (1 << 24)).whole(pickle.value)


def _storage(reference: Persistent) -> _Storage | None:
    """None for a module's class, which the old container lists with its source code."""
    match reference.key:
        case ("storage", Global(name), str(key), str(location), int(count), *view) if (
            0 <= count < 1 << 63 and view in ([], [None]) and len(key) < 256
        ):
            kind = name.rpartition(".")[2].removesuffix("Storage")
            if kind not in _STORAGES:
                raise FormatError(f"has a {name!r}; expected tensors of the types {', '.join(DTYPES)}")
            dtype = DTYPES[_STORAGES[kind]]
            return _Storage(key, dtype, location, count * dtype.itemsize)
        case ("module", Global(), *_):
            return None
    raise FormatError("is damaged: it refers to something that is no storage")


def _storages(pickle: Pickle) -> dict[str, _Storage]:
    return {each.key: each for each in map(_storage, pickle.references) if each}


def _read_legacy(stream: BinaryIO, size: int, mapped: Array | None) -> tuple[Pickle, dict[str, Array]]:
    end = stream.tell() + size
    if read_pickle(stream, size).value != _MAGIC or read_pickle(stream, size).value != _LEGACY_VERSION:
        raise FormatError("is a pickle, but not one from torch.save")
    system = read_pickle(stream, size).value
    if type(system) is not Call or ("little_endian", True) not in system.pairs:
        raise FormatError("does not come from a little-endian machine")
    pickle, keys = read_pickle(stream, size), read_pickle(stream, size).value
    storages, contents = _storages(pickle), {}
    if type(keys) is not list or not all(type(key) is str and key in storages for key in keys):
        raise FormatError("is damaged: its list of storages does not fit its tensors")
    for key in keys:
        storage = storages[key]
        count = int.from_bytes(stream.read(8), "little")
        if count * storage.dtype.itemsize != storage.nbytes or stream.tell() + storage.nbytes > end:
            raise FormatError(f"is damaged: the storage {key!r} is cut short, or has another size than its tensors")
        contents[key] = tensor_file.read_bytes(stream, storage.nbytes, mapped, storage.dtype.itemsize)
    return pickle, contents


def _read_zip(stream: BinaryIO, size: int, mapped: Array | None) -> tuple[Pickle, dict[str, Array]]:
    end = stream.tell() + size
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            _check_archive(entries, size)

            def content(name: str, mapped: Array | None = None) -> Array:
                if name not in entries:
                    raise zipfile.BadZipFile(f"it lacks {name!r}")
                return _content(archive, stream, entries[name], end, mapped)

            if "byteorder" in entries and content("byteorder").tobytes() != b"little":
                raise FormatError("does not come from a little-endian machine")
            text = content("data.pkl").tobytes()
            pickle = read_pickle(io.BytesIO(text), len(text))
            return pickle, {key: content(f"data/{key}", mapped) for key in _storages(pickle)}
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise FormatError(f"is a zip archive that is damaged or cut short ({error})") from None


def _check_archive(entries: dict[str, zipfile.ZipInfo], size: int) -> None:
    if "constants.pkl" in entries:
        raise FormatError("is a TorchScript archive; save torch.jit.load(path).state_dict() instead")
    if "archive_format" in entries:
        raise FormatError("is an exported program; compile it, or give hybrid.trace what torch.export.load returns")
    if "data.pkl" not in entries:
        raise FormatError("is a zip archive, but not one from torch.save")
    compressed = any(each.compress_type != zipfile.ZIP_STORED for each in entries.values())
    if sum(each.file_size for each in entries.values()) > size * (MAX_INFLATION if compressed else 1):
        raise FormatError(f"claims more data than {size:,} bytes hold, or is compressed over {MAX_INFLATION} times")


def _content(
    archive: zipfile.ZipFile, stream: BinaryIO, entry: zipfile.ZipInfo, end: int, mapped: Array | None
) -> Array:
    """`zipfile` would copy a stored entry twice, and refuses one that PyTorch was told to give no checksum."""
    if not 0 <= entry.header_offset < end or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{entry.filename!r} has no valid place and compression")
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        with archive.open(entry) as inner:
            return np.frombuffer(bytearray(inner.read(entry.file_size)), np.uint8)
    stream.seek(entry.header_offset)
    signature, *skipped = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if signature != _ZIP or stream.seek(sum(skipped), io.SEEK_CUR) + entry.file_size > end:
        raise zipfile.BadZipFile(f"{entry.filename!r} is not in its place")
    content = tensor_file.read_bytes(stream, entry.file_size, mapped, 8)
    if mapped is None and entry.CRC not in (0, zlib.crc32(content.data)):
        raise zipfile.BadZipFile(f"{entry.filename!r} does not match its checksum")
    return content
