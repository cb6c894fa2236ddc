"""`save` and `load`: checkpoints as safetensors files, with their nesting as JSON in the metadata."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hybrid.core import devices
from hybrid.core.capture import refuse_in_trace
from hybrid.core.devices import DeviceLike
from hybrid.core.tensor import Tensor
from hybrid.ir.dtypes import Array
from hybrid.ir.errors import ArgumentError, FormatError
from hybrid.ops.creation import from_numpy
from hybrid.ops.promotion import native
from hybrid.runtime.files import SAFETENSORS_TYPES, PathLike, as_path, replacing

VERSION = "1"
MAX_DEPTH = 64


def save(obj: Any, f: PathLike) -> None:
    """Writes tensors, arrays, numbers, strings and None, in any nesting of dictionaries, lists and tuples.

    A flat dictionary of tensors keeps its names, so any safetensors reader can use the file.
    """
    refuse_in_trace("saving")
    arrays: dict[str, Array] = {}
    tree = json.dumps(_encoded(obj, (), arrays), allow_nan=False)
    metadata = {"format": "pt", "hybrid.version": VERSION, "hybrid.tree": tree, "hybrid.crc32": _checksum(tree, arrays)}
    with replacing(f) as stream:
        stream.write(safetensors.numpy.save(arrays, metadata))


def _checksum(tree: str, arrays: Mapping[str, Array]) -> str:
    total = zlib.crc32(tree.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _encoded(value: Any, path: tuple[Any, ...], arrays: dict[str, Array]) -> Any:
    if len(path) > MAX_DEPTH:
        raise ArgumentError(f"a checkpoint nests at most {MAX_DEPTH} deep; does it contain itself?")
    if isinstance(value, Tensor | np.ndarray):
        name = ".".join(map(str, path)) or "tensor"
        while name in arrays or name == "__metadata__":
            name += "'"
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else native(value)
        arrays[name] = np.asarray(array, order="C")
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, int | str) for key in value):
        return {"dict": [[key, _encoded(item, (*path, key), arrays)] for key, item in value.items()]}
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
    arrays, metadata = _read(path)
    if not any(key.startswith("hybrid.") for key in metadata):
        return {name: from_numpy(array).to(device) for name, array in arrays.items()}
    if (version := metadata.get("hybrid.version")) != VERSION:
        raise FormatError(f"{path}: expected format version {VERSION}, got {version!r}")
    tree = metadata.get("hybrid.tree", "")
    if metadata.get("hybrid.crc32") != _checksum(tree, arrays):
        raise FormatError(f"{path} is damaged: its contents do not match its checksum")
    try:
        return _decoded(json.loads(tree), arrays, device, 0)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path}: the checkpoint's structure is malformed ({error})") from None


def _read(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):
        raise FormatError(f"{path} is a pickle from torch.save; write it with safetensors.torch.save_file instead")
    try:
        entries = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path} is damaged, or is no safetensors file: {error}") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    arrays = {}
    for name, entry in sorted(entries):
        if entry["dtype"] not in SAFETENSORS_TYPES:
            known = ", ".join(SAFETENSORS_TYPES)
            raise FormatError(f"{path}: expected one of the types {known} for {name}, got {entry['dtype']}")
        try:
            arrays[name] = np.frombuffer(entry["data"], SAFETENSORS_TYPES[entry["dtype"]].numpy).reshape(entry["shape"])
        except ValueError as error:
            raise FormatError(f"{path}: {name} has an impossible shape ({error})") from None
    return arrays, header.get("__metadata__") or {}


def _decoded(node: Any, arrays: Mapping[str, Array], device: DeviceLike, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    match node:
        case int() | float() | str() | None:
            return node
        case {"tensor": name}:
            return from_numpy(arrays[name]).to(device)
        case {"array": name}:
            return arrays[name]
        case {"float": text}:
            return float(text)
        case {"dict": pairs}:
            return {key: _decoded(item, arrays, device, depth + 1) for key, item in pairs}
        case {"list": items}:
            return [_decoded(item, arrays, device, depth + 1) for item in items]
        case {"tuple": items}:
            return tuple(_decoded(item, arrays, device, depth + 1) for item in items)
    raise ValueError(f"unknown entry {str(node)[:40]}")
