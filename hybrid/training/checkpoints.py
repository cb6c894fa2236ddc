"""`save` and `load`: checkpoints as safetensors files, with their nesting as JSON in the metadata."""

from __future__ import annotations

import json
import math
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from hybrid.core import devices
from hybrid.core.capture import note_effect
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import ArgumentError, FormatError
from hybrid.nn.module import Parameter
from hybrid.ops.creation import from_numpy
from hybrid.runtime.base.files import PathLike, as_path, replacing
from hybrid.tensors import Tensor
from hybrid.training import tensor_file
from hybrid.training.tensor_file import Entry

VERSION = "1"
MAX_DEPTH = 64


def save(obj: Any, f: PathLike) -> None:
    """Writes tensors, arrays, numbers, strings and None, in any nesting of dictionaries, lists and tuples.

    A flat dictionary of tensors keeps its names, so any safetensors reader can use the file.
    """
    note_effect("saving")
    arrays: dict[str, Tensor | Array] = {}
    tree = json.dumps(_encoded(obj, (), arrays), allow_nan=False)
    entries = {name: _entry(each) for name, each in arrays.items()}
    metadata = {"format": "pt", "hybrid.version": VERSION, "hybrid.tree": tree, "hybrid.crc32": "0" * 8}
    _, positions = tensor_file.header(entries, metadata)
    total = zlib.crc32(tree.encode())
    with replacing(f) as stream:
        for name, each in sorted(arrays.items()):  # one at a time, so that a GPU's tensors need not fit on the host
            array = each.detach().cpu().numpy() if isinstance(each, Tensor) else np.asarray(each)
            total = zlib.crc32(_label(name, entries[name]), total)
            stream.seek(positions[name])
            for piece in tensor_file.pieces(array, entries[name].dtype.numpy):
                total = zlib.crc32(piece, total)
                stream.write(piece)
        stream.seek(0)
        stream.write(tensor_file.header(entries, metadata | {"hybrid.crc32": f"{total:08x}"})[0])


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


def _encoded(value: Any, path: tuple[Any, ...], arrays: dict[str, Tensor | Array]) -> Any:
    if len(path) > MAX_DEPTH:
        raise ArgumentError(f"a checkpoint nests at most {MAX_DEPTH} deep; does it contain itself?")
    if isinstance(value, Tensor | np.ndarray) and not hasattr(value, "mask"):  # a masked array would lose its mask
        name = ".".join(map(str, path)) or "tensor"
        while name in arrays or name == "__metadata__":
            name += "'"
        arrays[name] = value
        if not isinstance(value, Tensor):
            return {"array": name}
        marks = {"parameter": isinstance(value, Parameter), "requires_grad": value.requires_grad}
        return {"tensor": name} | {mark: True for mark, holds in marks.items() if holds}
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, int | str) for key in value):
        node = {"dict": [[key, _encoded(item, (*path, key), arrays)] for key, item in value.items()]}
        if isinstance(value, OrderedDict) and "_metadata" in vars(value):  # the versions of a state's modules
            node["metadata"] = _encoded(vars(value)["_metadata"], (*path, "_metadata"), arrays)
        return node
    if isinstance(value, list | tuple):
        items = [_encoded(item, (*path, number), arrays) for number, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    raise ArgumentError(
        f"cannot save the {type(value).__name__} at {list(path)}: expected tensors, arrays, numbers, strings, None, "
        "lists, tuples, and dictionaries with string or integer keys; for a model or optimizer, save its state_dict()"
    )


def load(f: PathLike, map_location: DeviceLike = None, *, weights_only: bool = True) -> Any:
    """What `save` wrote, or the tensors of any other safetensors file. They go to `map_location`, or the CPU."""
    if not weights_only:
        raise ArgumentError("load never runs code from a file, so weights_only must be True")
    path, device = as_path(f), devices.Device(map_location or "cpu")
    with path.open("rb") as stream:
        try:
            return _read(stream, device)
        except FormatError as error:
            raise FormatError(f"{path} {error}") from None


def _read(stream: BinaryIO, device: DeviceLike) -> Any:
    entries, metadata = tensor_file.read_header(stream)
    ours, tree = any(key.startswith("hybrid.") for key in metadata), metadata.get("hybrid.tree", "")
    if ours and (version := metadata.get("hybrid.version")) != VERSION:
        raise FormatError(f"has another format: expected version {VERSION}, got {version!r}")
    arrays = tensor_file.read_arrays(stream, entries)
    if ours and metadata.get("hybrid.crc32") != _checksum(tree, arrays):
        raise FormatError("is damaged: its contents do not match its checksum")
    for array in arrays.values():
        if array.dtype == np.bool_:  # compiled code counts on 0 and 1
            np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))
    if not ours:
        return {name: from_numpy(array).to(device) for name, array in arrays.items()}
    try:
        return _decoded(json.loads(tree), arrays, device, 0)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise FormatError(f"has a malformed structure ({error})") from None


def _decoded(node: Any, arrays: Mapping[str, Array], device: DeviceLike, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    match node:
        case int() | float() | str() | None:
            return node
        case {"tensor": name}:
            tensor = from_numpy(arrays[name]).to(device)
            tensor = Parameter(tensor, requires_grad=False) if node.get("parameter") else tensor
            return tensor.requires_grad_(bool(node.get("requires_grad")))
        case {"array": name}:
            return arrays[name]
        case {"float": text}:
            return float(text)
        case {"dict": pairs, "metadata": {"dict": _} as versions}:
            state = OrderedDict(_decoded({"dict": pairs}, arrays, device, depth))
            vars(state)["_metadata"] = _decoded(versions, arrays, device, depth + 1)
            return state
        case {"dict": pairs}:
            return {key: _decoded(item, arrays, device, depth + 1) for key, item in pairs}
        case {"list": items}:
            return [_decoded(item, arrays, device, depth + 1) for item in items]
        case {"tuple": items}:
            return tuple(_decoded(item, arrays, device, depth + 1) for item in items)
    raise ValueError(f"unknown entry {str(node)[:40]}")
