"""An ONNX file as plain records. The numbers are those of the fields in `onnx.proto`."""

from __future__ import annotations

import io
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hybrid.ir.base.errors import ArgumentError, FormatError, UnsupportedError
from hybrid.onnx.declarations import About, Declared, Summary
from hybrid.onnx.element_types import tensor_type_name, type_name
from hybrid.onnx.limits import MAX_NESTING
from hybrid.onnx.weights import ModelFile, TensorProto, may_read, refuse_lfs_pointer
from hybrid.onnx.wire import Buffer, Message, TruncatedError
from hybrid.runtime.model_copies import ITSELF, Copy

_IR_VERSION_KEY = b"\x08"  # how every writer's ModelProto starts
_ATTRIBUTE_TYPES = 15
_TYPE_KINDS = {1: "tensor", 4: "sequence", 5: "map", 7: "opaque value", 8: "sparse tensor", 9: "optional"}
_CONTAINERS = {"sequence": "seq(", "map": "map({},", "optional": "optional("}


class Reference(NamedTuple):
    """In a function, an attribute that stands for one of the caller's."""

    name: str


class Call(NamedTuple):
    """A NodeProto. `operator` holds the domain and overload too, unless they are the default."""

    operator: str
    domain: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    name: str
    module: str

    @property
    def blocks(self) -> list[Block]:
        return [value for value in self.attributes.values() if isinstance(value, Block)]

    @property
    def reads(self) -> set[str]:
        return set(self.inputs).union(*(block.free_names for block in self.blocks)) - {""}


@dataclass(eq=False)
class Block:
    """A GraphProto, or a function's body."""

    inputs: list[Declared]
    outputs: list[Declared]
    calls: list[Call]
    weights: dict[str, TensorProto]

    @cached_property
    def free_names(self) -> set[str]:
        """The values that it reads from the graphs around it."""
        read = {each.name for each in self.outputs}.union(*(call.reads for call in self.calls))
        given = {each.name for each in self.inputs}.union(self.weights, *(call.outputs for call in self.calls))
        return read - given


class Function(NamedTuple):
    body: Block
    defaults: Mapping[str, Any]
    opset: int


class Model(NamedTuple):
    """`opset` is the version of the default domain, or 0 if the model does not import it."""

    graph: Block
    functions: Mapping[str, Function]
    opset: int
    ir_version: int
    about: About

    @property
    def inputs(self) -> list[Declared]:
        """What a caller must give: old exporters list the weights as inputs too."""
        return [each for each in self.graph.inputs if each.name not in self.graph.weights]

    @property
    def summary(self) -> Summary:
        initialised = frozenset(each.name for each in self.graph.inputs if each.name in self.graph.weights)
        return Summary(self.graph.inputs, initialised, self.graph.outputs, self.ir_version, self.about)

    def external_files(self) -> set[Path]:
        """Where its tensors lie, if not in the model itself."""
        return {path.parent / location for path, location in self._external_data()}

    def external_locations(self) -> list[str]:
        """As the model spells them, and only those that it may read."""
        return sorted(location for path, location in self._external_data() if may_read(path, location))

    def _external_data(self) -> set[tuple[Path, str]]:
        pending: list[Any] = [self.graph]
        for function in self.functions.values():
            pending += [function.body, *function.defaults.values()]
        found = set()
        while pending:
            if isinstance(each := pending.pop(), Block):
                pending += [*each.weights.values(), *(x for call in each.calls for x in call.attributes.values())]
            elif isinstance(each, TensorProto) and each.file.path and each.location:
                found.add((each.file.path, each.location))
        return found


@contextmanager
def opened(path: object) -> Iterator[Model]:
    """The model in a file, in the cache, in bytes or in a ModelProto. Its weights can be read until the block ends."""
    if isinstance(path, Copy):
        contents = path.contents()
        yield _model(contents[ITSELF], ModelFile(contents[ITSELF], None, contents), path.model)
        return
    if getattr(getattr(path, "DESCRIPTOR", None), "name", None) == "ModelProto":
        path = path.SerializeToString()  # type: ignore[attr-defined]
    if isinstance(path, bytes | bytearray | memoryview):
        yield parse_model(bytes(path))
        return
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected the path of an ONNX file, its bytes or a ModelProto, got {type(path).__name__}")
    with open(path, "rb") as stream, in_file(stream, path) as model:
        yield model


@contextmanager
def in_file(stream: io.BufferedReader, path: str | os.PathLike[str]) -> Iterator[Model]:
    if os.fstat(stream.fileno()).st_size == 0:
        raise FormatError(f"{path} is not an ONNX model: it is empty")
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
        yield _model(buffer, ModelFile(stream, Path(path)), str(path))


def parse_model(content: bytes) -> Model:
    return _model(content, ModelFile(io.BytesIO(content), None), "the model")


def parse_function(content: bytes) -> Function:
    return _function(Message(content, slice(0, len(content))), ModelFile(io.BytesIO(content), None))


def _model(buffer: Buffer, file: ModelFile, label: str) -> Model:
    refuse_lfs_pointer(bytes(buffer[:64]), label)
    try:
        message = Message(buffer, slice(0, len(buffer)))
        if not message.has(7):
            raise FormatError("it holds no graph")
        if not message.has(8):
            raise TruncatedError("no operator set follows the graph")
        functions = {
            _qualified(each.text(10), each.text(1), each.text(13)): _function(each, file)
            for each in message.messages(25)
        }
        graph, metadata = message.message(7), {each.text(1): each.text(2) for each in message.messages(14)}
        about = About(
            producer=message.text(2),
            domain=message.text(4),
            version=message.integer(5),
            description=message.text(6),
            graph_name=graph.text(2),
            graph_description=graph.text(10),
            metadata=metadata,
        )
        return Model(_graph(graph, file, 0), functions, _opset(message.messages(8)), message.integer(1), about)
    except FormatError as error:
        truncated = isinstance(error, TruncatedError) and buffer[:1] == _IR_VERSION_KEY
        verdict = "is truncated" if truncated else "is not an ONNX model, or is damaged"
        raise FormatError(f"{label} {verdict}: {error}") from None


def _opset(imports: list[Message]) -> int:
    return max((each.integer(2) for each in imports if not _domain(each.text(1))), default=0)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _qualified(domain: str, name: str, overload: str) -> str:
    return ".".join(filter(None, (_domain(domain), name))) + (f":{overload}" if overload else "")


def _function(message: Message, file: ModelFile) -> Function:
    inputs, outputs = ([Declared(name, "", 0, None) for name in message.texts(number)] for number in (4, 5))
    body = Block(inputs, outputs, [_call(each, file, 0) for each in message.messages(7)], {})
    return Function(body, _attributes(message.messages(11), file, 0), _opset(message.messages(9)))


def _graph(message: Message, file: ModelFile, depth: int) -> Block:
    if depth > MAX_NESTING:
        raise UnsupportedError(f"subgraphs are nested deeper than the limit of {MAX_NESTING}")
    if message.has(15):
        raise UnsupportedError("sparse initialisers are not supported")
    weights = [TensorProto(each, file) for each in message.messages(5)]
    inputs, outputs = ([_declared(each) for each in message.messages(number)] for number in (11, 12))
    calls = [_call(each, file, depth) for each in message.messages(1)]
    return Block(inputs, outputs, calls, {weight.name: weight for weight in weights})


def _declared(message: Message) -> Declared:
    kinds, type_, outer = [], message.message(2), ""
    while True:
        kind, parts = type_.one_of(_TYPE_KINDS)
        kinds.append(_TYPE_KINDS.get(kind, ""))
        inner = Message(type_.buffer, *parts)
        if kinds[-1] not in _CONTAINERS or len(kinds) > MAX_NESTING:
            break
        outer += _CONTAINERS[kinds[-1]].format(kinds[-1] == "map" and type_name(inner.code(1)))
        type_ = inner.message(2 if kinds[-1] == "map" else 1)
    tensor = inner if kinds[-1] == "tensor" else Message(type_.buffer)
    spelling = outer + tensor_type_name(tensor.code(1)) + ")" * (len(kinds) - 1)
    dims = tensor.message(2).messages(1)
    sizes = tuple(each.integer(1) if each.one_of([2], [1])[0] == 1 else each.text(2) or None for each in dims)
    return Declared(message.text(1), kinds[0], tensor.code(1), sizes if tensor.has(2) else None, spelling)


def _call(message: Message, file: ModelFile, depth: int) -> Call:
    domain, outputs = _domain(message.text(7)), message.texts(2)
    operator, name = _qualified(domain, message.text(4), message.text(8)), message.text(3) or "".join(outputs[:1])
    attributes = _attributes(message.messages(5), file, depth)
    return Call(operator, domain, message.texts(1), outputs, attributes, name, _module_path(message, name))


def _module_path(message: Message, name: str) -> str:
    """PyTorch's newer exporter lists a node's modules in its metadata; the older one puts them in its name."""
    for entry in message.messages(9):
        if entry.text(1) == "pkg.torch.onnx.name_scopes":
            return "".join(re.findall("'([^']*)'", entry.text(2))[-2:-1])
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""


def _attributes(messages: list[Message], file: ModelFile, depth: int) -> dict[str, Any]:
    return {each.text(1): _attribute(each, file, depth) for each in messages}


def _attribute(message: Message, file: ModelFile, depth: int) -> Any:
    """The value, by `AttributeProto.AttributeType`. The kinds that no supported operator takes give None."""
    if reference := message.text(21):
        return Reference(reference)
    match message.code(20, _ATTRIBUTE_TYPES):
        case 0:
            raise FormatError(f"the attribute {message.text(1)!r} has no type")
        case 1:
            return message.real(2)
        case 2:
            return message.integer(3)
        case 3:
            return message.text(4)
        case 4:
            return TensorProto(message.message(5), file)
        case 5:
            return _graph(message.message(6), file, depth + 1)
        case 6:
            return message.fixed_array(7, "<f4").tolist()
        case 7:
            return message.integers(8)
        case 8:
            return message.texts(9)
    return None
