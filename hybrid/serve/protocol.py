"""Inference requests of the Open Inference Protocol, with Triton's binary tensor extension."""

from __future__ import annotations

import math
import reprlib
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from hybrid.compiler.program import Program
from hybrid.ir.base.dtypes import Array, string
from hybrid.ir.graph.ports import Port
from hybrid.serve import json_text, tensors
from hybrid.serve.refusals import JSON_KINDS, Refusal
from hybrid.serve.sequences import Mark

JSON_LENGTH_HEADER = "inference-header-content-length"
MODEL_VERSION = "1"

# Extensions that would change a request's meaning. The protocol lets a server ignore other parameters.
_UNSUPPORTED = ("classification", "shared_memory_region")
_MAX_JSON_WITH_STRINGS = 2 << 20

Field = TypeVar("Field")


class Inference(NamedTuple):
    id: str | None
    inputs: list[Array]  # in the program's order
    outputs: dict[int, bool]  # which of the program's outputs to send, and whether as raw bytes
    mark: Mark | None = None


def _field(entry: Mapping[str, Any], name: str, kind: type[Field], default: Field | None = None) -> Field:
    """Generated clients write null for what they leave out."""
    value = default if entry.get(name) is None else entry[name]
    if type(value) is not kind:
        raise Refusal(
            f'expected "{name}" to be {JSON_KINDS[kind]}, got {reprlib.repr(value) if name in entry else "none"}'
        )
    return value


def _parameters(entry: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _field(entry, "parameters", dict, {})
    for name in _UNSUPPORTED:
        if parameters.get(name):
            raise Refusal(f"the parameter {name} is not supported")
    return parameters


def _mark(parameters: Mapping[str, Any]) -> Mark | None:
    """As in Triton's sequence extension, an id of 0 or "" is none."""
    id = parameters.get("sequence_id")
    if id is not None and type(id) not in (int, str):
        raise Refusal(f'expected "sequence_id" to be an integer or a string, got {reprlib.repr(id)}')
    start, end = (_field(parameters, name, bool, False) for name in ("sequence_start", "sequence_end"))
    if not id and (start or end):
        raise Refusal('sequence_start and sequence_end need a sequence_id other than 0 and ""')
    return Mark(id, start, end) if id else None


def _by_position(entries: list[Any], ports: Sequence[Port], role: str) -> dict[int, dict[str, Any]]:
    names, found = [port.name for port in ports], {}
    for entry in entries:
        if not isinstance(entry, dict):
            raise Refusal(f"expected each {role} to be an object, got {reprlib.repr(entry)}")
        if (name := _field(entry, "name", str)) not in names:
            raise Refusal(f"the model has no {role} {reprlib.repr(name)}; its {role}s are {names}")
        if (position := names.index(name)) in found:
            raise Refusal(f"the {role} {name!r} is named twice")
        found[position] = entry
    return found


def parse_request(program: Program, body: bytearray, json_length: int | None, max_elements: int) -> Inference:
    if json_length is not None and not 0 < json_length <= len(body):
        raise Refusal(f"{JSON_LENGTH_HEADER} is {json_length:,}, but the body has {len(body):,} bytes")
    start, end = len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0, json_length or len(body)
    raw, is_short = memoryview(body)[end:], end <= 2 * json_text.PIECE_BYTES
    if not is_short and any(port.dtype is string for port in program.inputs):  # pieces cannot be cut among strings
        if end > _MAX_JSON_WITH_STRINGS:
            raise Refusal(f"JSON with strings is limited to {_MAX_JSON_WITH_STRINGS:,} bytes; send binary data", 413)
        is_short = True
    request = json_text.parsed(body[start:end]) if is_short else json_text.parsed_without_data(body, start, end)
    if not isinstance(request, dict):
        raise Refusal(f"expected the body to be an object, got {reprlib.repr(request)}")
    given = _by_position(_field(request, "inputs", list), program.inputs, "input")
    if missing := [port.name for position, port in enumerate(program.inputs) if position not in given]:
        raise Refusal(f"the request lacks the inputs {missing}")
    arrays = {}
    for position, entry in given.items():
        try:
            arrays[position], raw = _input(program.inputs[position], entry, raw, max_elements)
        except Refusal as refusal:
            raise Refusal(f"input {entry['name']!r}: {refusal}", refusal.status) from None
    if raw:
        raise Refusal(f"the body ends in {len(raw):,} bytes that belong to no input")
    binary = _field(_parameters(request), "binary_data_output", bool, False)
    wanted = _by_position(_field(request, "outputs", list, []), program.outputs, "output")
    outputs = {position: _field(_parameters(entry), "binary_data", bool, binary) for position, entry in wanted.items()}
    return Inference(
        None if request.get("id") is None else _field(request, "id", str),
        [arrays[position] for position in range(len(arrays))],
        outputs or dict.fromkeys(range(len(program.outputs)), binary),
        _mark(_parameters(request)) if program.state else None,
    )


def parse_raw_request(program: Program, body: bytearray, batch_axis: int | None) -> Inference:
    """A body without JSON: the bytes of the only input, whose count gives its one dynamic size."""
    if len(program.inputs) != 1:
        raise Refusal(f"a raw binary request needs a model with one input, and this one has {len(program.inputs)}")
    (port,) = program.inputs
    if port.dtype is string:
        raise Refusal("a raw binary request cannot hold strings; it needs the JSON")
    unknown = [axis for axis, size in enumerate(port.shape) if not isinstance(size, int)]
    if len(unknown) > 1 and batch_axis in unknown:  # as in Triton, the request is then one row
        unknown.remove(batch_axis)
    if len(unknown) > 1:
        raise Refusal(f"a raw binary request cannot say which shape {list(port.shape)} has; it needs the JSON")
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    for axis in unknown:
        shape[axis] = len(body) // (math.prod(shape) * port.dtype.itemsize or 1)
    array = tensors.from_bytes(memoryview(body), port.dtype, shape)
    return Inference(None, [array], dict.fromkeys(range(len(program.outputs)), True))


def _input(port: Port, entry: Mapping[str, Any], raw: memoryview, max_elements: int) -> tuple[Array, memoryview]:
    """The tensor, and the raw bytes that are left for later inputs."""
    if (datatype := _field(entry, "datatype", str)) != tensors.DATATYPES[port.dtype]:
        raise Refusal(f"expected the datatype {tensors.DATATYPES[port.dtype]}, got {reprlib.repr(datatype)}")
    shape = _field(entry, "shape", list)
    if len(shape) != len(port.shape) or not all(type(size) is int and size >= 0 for size in shape):
        raise Refusal(f"expected shape {list(port.shape)}, got {reprlib.repr(shape)}")
    if math.prod(size or 1 for size in shape) > max_elements:  # without data, the body puts no bound on other axes
        raise Refusal(f"the shape {shape} is past the limit of {max_elements:,} elements", 413)
    parameters = _parameters(entry)
    if (entry.get("data") is None) == (parameters.get("binary_data_size") is None):
        raise Refusal('expected either "data" or the parameter "binary_data_size"')
    if entry.get("data") is not None:
        return tensors.from_json(entry["data"], port.dtype, shape), raw
    if not 0 <= (size := _field(parameters, "binary_data_size", int)) <= len(raw):
        raise Refusal(f"binary_data_size is {size:,}, but {len(raw):,} bytes are left after the JSON")
    return tensors.from_bytes(raw[:size], port.dtype, shape), raw[size:]
