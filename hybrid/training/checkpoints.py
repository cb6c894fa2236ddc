"""`save` and `load`: checkpoints as safetensors files, with their nesting as JSON in the metadata."""

from __future__ import annotations

import io
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from hybrid.core.capture import note_effect
from hybrid.core.devices import Device, DeviceLike
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import ArgumentError, FormatError
from hybrid.ops.creation import from_numpy
from hybrid.runtime.base.files import PathLike, as_path, replacing
from hybrid.tensors import Tensor
from hybrid.training import tensor_file, torch_files
from hybrid.training.tensor_file import Entry
from hybrid.training.trees import Decoder, Encoder

VERSIONS = ("1", "2")

Place: TypeAlias = Callable[[Tensor, str], Tensor]
MapLocation: TypeAlias = DeviceLike | Mapping[str, DeviceLike] | Callable[[Tensor, str], Tensor | None]


def save(
    obj: Any, f: PathLike | BinaryIO, *, pickle_protocol: int = 2, _use_new_zipfile_serialization: bool = True
) -> None:
    """Writes tensors, arrays, numbers, strings, None and whole modules, in any nesting, to a path or a binary file.

    A flat dictionary of tensors keeps its names, so any safetensors reader can use the file. The keywords are
    PyTorch's choices among its pickles, and have no effect.

    >>> hy.save({"epoch": 3, "weights": hy.ones(2)}, "run.safetensors")
    >>> hy.load("run.safetensors")
    {'epoch': 3, 'weights': tensor([1., 1.])}
    """
    note_effect("saving")
    encoder = Encoder()
    tree = json.dumps(encoder.encoded(obj), allow_nan=False)
    entries = {name: _entry(each) for name, each in encoder.arrays.items()}

    def pieces(name: str) -> Iterator[memoryview]:
        """One tensor at a time, so that a GPU's tensors need not fit on the host."""
        value = encoder.arrays[name]
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        return tensor_file.pieces(array, entries[name].dtype.numpy)

    total = zlib.crc32(tree.encode())
    for name in sorted(entries):  # beforehand, since a stream may be unable to go back to its header
        total = zlib.crc32(_label(name, entries[name]), total)
        for piece in pieces(name):
            total = zlib.crc32(piece, total)
    ours = {"hybrid.version": str(encoder.version), "hybrid.tree": tree, "hybrid.crc32": f"{total:08x}"}
    header, positions = tensor_file.header(entries, {"format": "pt", **ours})
    with _opened(f, "write", replacing) as stream:
        tensor_file.write_bytes(stream, memoryview(header))
        for name in positions:
            for piece in pieces(name):
                tensor_file.write_bytes(stream, piece)
        stream.flush()


def _opened(f: Any, method: str, open_path: Callable[[PathLike], Any]) -> AbstractContextManager[BinaryIO]:
    """A caller's file stays open."""
    if isinstance(f, str | os.PathLike):
        return open_path(f)  # type: ignore[no-any-return]
    if isinstance(f, io.TextIOBase) or not hasattr(f, method):
        raise ArgumentError(f"expected a path or a file in binary mode, got {type(f).__name__}")
    return nullcontext(f)


def _entry(value: Tensor | Array) -> Entry:
    if isinstance(value, Tensor):
        return Entry(value.dtype, tuple(map(int, value.shape)))
    return Entry(as_dtype(value.dtype if value.dtype.isnative else value.dtype.newbyteorder()), value.shape)


def _label(name: str, entry: Entry) -> bytes:
    return f"{name}{entry.dtype.numpy.name}{entry.shape}".encode(errors="surrogatepass")


def _checksum(tree: str, arrays: Mapping[str, Array]) -> str:
    total = zlib.crc32(tree.encode(errors="surrogatepass"))
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(_label(name, _entry(array)), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def load(
    f: PathLike | BinaryIO,
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = None,
) -> Any:
    """What `save` or `torch.save` wrote, or the tensors of any other safetensors file. It runs no code from the file.

    Tensors go to the CPU or to `map_location`: a device, a mapping from the saved devices' names to devices, or a
    function of a tensor and such a name. `weights_only=False` admits objects of more classes, but runs no code either.
    With `mmap`, tensors use the file's pages, and writes to them stay in memory.
    """
    place, is_path = _placement(map_location), isinstance(f, str | os.PathLike)
    if mmap and not is_path:
        raise ArgumentError("mmap needs a path, and not an open file")
    with _opened(f, "read", lambda path: as_path(path).open("rb")) as stream:
        try:
            return _read(stream, place, weights_only is not None and not weights_only, bool(mmap))
        except FormatError as error:
            raise FormatError(f"{f if is_path else getattr(f, 'name', 'the file')} {error}") from None


def _placement(map_location: MapLocation) -> Place:
    if isinstance(map_location, Mapping):
        devices = {str(saved): Device(each or "cpu") for saved, each in map_location.items()}
        return lambda tensor, location: tensor.to(devices.get(location, "cpu"))
    if callable(map_location):
        return lambda tensor, location: tensor if (moved := map_location(tensor, location)) is None else moved
    device = Device(map_location or "cpu")
    return lambda tensor, _: tensor.to(device)


def _read(stream: BinaryIO, place: Place, any_class: bool, mmap: bool) -> Any:
    start = stream.read(9)
    mapped = np.memmap(stream, np.uint8, "c").view(np.ndarray) if mmap and start else None
    if mapped is not None:
        stream.seek(len(start))
    if torch_files.is_pytorchs(start):
        if stream.seekable():
            stream.seek(-len(start), io.SEEK_CUR)
        else:
            stream = io.BytesIO(start + stream.read())
        return torch_files.read(stream, mapped, place, any_class)
    entries, metadata = tensor_file.read_header(stream, start)
    ours, tree = any(key.startswith("hybrid.") for key in metadata), metadata.get("hybrid.tree", "")
    if ours and (version := metadata.get("hybrid.version")) not in VERSIONS:
        raise FormatError(f"has another format: expected version {' or '.join(VERSIONS)}, got {version!r}")
    arrays = tensor_file.read_arrays(stream, entries, mapped)
    if ours and metadata.get("hybrid.crc32") != _checksum(tree, arrays):
        raise FormatError("is damaged: its contents do not match its checksum")
    for array in arrays.values():
        if array.dtype == np.bool_:
            tensor_file.make_boolean(array.reshape(-1).view(np.uint8))
    if not ours:
        return {name: place(from_numpy(array), "cpu") for name, array in arrays.items()}
    try:
        return Decoder(arrays, place, any_class).decoded(json.loads(tree))
    except FormatError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError(f"has a malformed structure ({error})") from None
