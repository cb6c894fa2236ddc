"""The `.hyb` file: a safetensors container with a graph, its weights and machine code. See docs/hyb-format.md."""

from __future__ import annotations

import json
import os
import reprlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from hybrid.ir.dtypes import DTYPES, Array
from hybrid.ir.errors import FormatError, UnsupportedError
from hybrid.ir.graph import Graph
from hybrid.ir.stored import read_graph, write_graph
from hybrid.runtime.files import replacing

FORMAT, VERSION = "hybrid-program", "1"

_CODE = "code."
_TYPES = {"BOOL": DTYPES["bool"], "BF16": DTYPES["bfloat16"]} | {
    f"{name[0].upper()}{8 * dtype.itemsize}": dtype for name, dtype in DTYPES.items() if name[0] != "b"
}


class Contents(NamedTuple):
    graph: Graph
    device: str
    precision: str
    code: Mapping[str, bytes]  # object code, by the name that `cpu.stored_code` gives it


def write(path: Path, contents: Contents) -> None:
    graph, weights = write_graph(contents.graph)
    text = json.dumps(
        {"device": contents.device, "precision": contents.precision, "graph": graph}, separators=(",", ":")
    )
    try:
        read_graph(json.loads(text)["graph"], weights)
    except FormatError as error:
        raise UnsupportedError(f"the graph is past what a saved program can hold: {error}") from None
    tensors = weights | {_CODE + name: np.frombuffer(code, np.uint8) for name, code in contents.code.items()}
    metadata = {"format": FORMAT, "version": VERSION, "program": text, "crc32": checksum(text, tensors)}
    with replacing(path.resolve()) as stream:
        stream.write(safetensors.numpy.save(tensors, metadata))
        stream.flush()
        os.fsync(stream.fileno())


def checksum(text: str, tensors: Mapping[str, Array]) -> str:
    total = zlib.crc32(text.encode())
    for name, array in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def read(path: Path) -> Contents:
    try:
        text, tensors = _contents(path)
        match _parsed(text):
            case {"device": str(device), "precision": str(precision), "graph": graph}:
                code = {name.removeprefix(_CODE): x.tobytes() for name, x in tensors.items() if name.startswith(_CODE)}
                return Contents(read_graph(graph, tensors), device, precision, code)
        raise FormatError("its program lacks a device, a precision or a graph")
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"its program is no valid JSON ({error})") from None


def _contents(path: Path) -> tuple[str, dict[str, Array]]:
    _check_start(path)
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise FormatError(
                    "it is a safetensors file without a program; hybrid.load reads weights and checkpoints"
                )
            if (version := metadata.get("version")) != VERSION:
                raise FormatError(
                    f"it has format version {reprlib.repr(version)}, and this release reads {VERSION}; "
                    "it needs a newer hybrid"
                )
            tensors = {name: _tensor(file, name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is truncated or damaged ({error})") from None
    text = metadata.get("program", "")
    if metadata.get("crc32") != checksum(text, tensors):
        raise FormatError("it was altered or damaged: its contents do not match its checksum")
    return text, tensors


def _check_start(path: Path) -> None:
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer; `git lfs pull` fetches the file itself")
    if len(start) < 9:
        raise FormatError(f"it is truncated to {len(start)} bytes")
    if start[8:9] != b"{":
        raise FormatError("it is no saved program; for an ONNX file, use hybrid.onnx.load or `hybrid compile`")


def _tensor(file: Any, name: str) -> Array:
    if (code := file.get_slice(name).get_dtype()) not in _TYPES:
        raise FormatError(f"the tensor {reprlib.repr(name)} has the unsupported type {code}")
    dtype = _TYPES[code].numpy  # before the library asks NumPy for it, which lacks bfloat16 until then
    try:
        return np.asarray(file.get_tensor(name), dtype)
    except (ValueError, OverflowError) as error:
        raise FormatError(f"the tensor {reprlib.repr(name)} has an impossible shape ({error})") from None
