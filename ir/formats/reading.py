"""From JSON values and named arrays to a graph. Nothing in them is trusted: type rules build each node anew."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DTYPES, Array, DType
from hybrid.ir.base.encodings import ENCODINGS
from hybrid.ir.base.errors import Error, FormatError
from hybrid.ir.base.sizes import Size
from hybrid.ir.base.types import Condition, Several, TensorType, require, require_at_least
from hybrid.ir.formats import migrations
from hybrid.ir.formats.magnitudes import MAX_TERMS, Magnitudes, multiplied
from hybrid.ir.graph.builder import Builder
from hybrid.ir.graph.composites import body_of
from hybrid.ir.graph.interface import Interface
from hybrid.ir.graph.nodes import Graph, Node, Origin
from hybrid.ir.graph.state import keeping
from hybrid.ir.graph.verify import verify
from hybrid.ir.graph.weights import Stored
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.ir.ops.type_rules import MAX_RANK

MAX_NODES = 1_000_000  # with composites written out
MAX_INTEGER = 1 << 31  # of a stride, a step or any other attribute that is no size
_MAX_STRINGS = 1 << 26
MAX_NESTING = 32  # of sizes in sizes, and of regions in regions
_READABLE = {name: (op.version, op.attributes) for name, op in OPERATIONS.items() if op.version} | migrations.RETIRED


def read_graph(document: Any, tensors: Mapping[str, Array]) -> Graph:
    """Raises `FormatError` unless the graph is sound."""
    optional = [key for key in ("states", "interface") if isinstance(document, dict) and key in document]
    fields = _object(document, "operators", "inputs", "nodes", "outputs", "conditions", *optional)
    reader = _Reader(_known_operators(fields["operators"]), tensors)
    builder = Builder()
    with builder.active():
        try:
            graph = reader.graph(builder, fields)
            if "interface" in optional:
                graph = replace(graph, interface=_interface(fields["interface"], graph))
            if "states" in optional:
                graph = keeping(graph, list(map(reader.tensor, _list(fields["states"], MAX_NODES))))
        except Error as error:
            raise FormatError(str(error)) from None
    verify(graph)
    return graph


def _refuse(expected: str, value: Any) -> NoReturn:
    raise FormatError(f"expected {expected}, got {reprlib.repr(value)}")


def _object(value: Any, *keys: str) -> dict[str, Any]:
    if not isinstance(value, dict) or value.keys() != set(keys):
        _refuse(f"an object with the keys {list(keys)}", list(value) if isinstance(value, dict) else value)
    return value


def _list(value: Any, most: int) -> list[Any]:
    if not isinstance(value, list) or len(value) > most:
        _refuse(f"a list of at most {most:,} entries", value)
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        _refuse("a string", value)
    return value.encode(errors="backslashreplace").decode()  # JSON can spell half of a surrogate pair


def _between(value: Any, low: int, end: int) -> int:
    if type(value) is not int or not low <= value < end:
        _refuse(f"an integer from {low:,} to {end - 1:,}", value)
    return value


def _interface(entry: Any, graph: Graph) -> Interface:
    fields, ports = _object(entry, *Interface._fields), (*graph.inputs, *graph.outputs)
    if not (isinstance(metadata := fields["metadata"], dict) and isinstance(columns := fields["labels"], dict)):
        _refuse("objects of metadata and of labels", entry)
    strings, string_ports, empty = (
        tuple(map(_text, _list(fields[key], _MAX_STRINGS))) for key in ("strings", "string_ports", "empty_sequences")
    )
    labels: dict[str, Any] = {
        _text(name): tuple(key if type(key) is int else _text(key) for key in _list(keys, _MAX_STRINGS))
        for name, keys in columns.items()
    }
    if any(port.name in string_ports and port.dtype.name != "int64" for port in ports):
        _refuse("the names of int64 ports as those of strings", string_ports)
    return Interface({_text(key): _text(text) for key, text in metadata.items()}, strings, string_ports, labels, empty)


def _known_operators(versions: Any) -> frozenset[str]:
    if not isinstance(versions, dict):
        _refuse("the versions of the operators", versions)
    for op, version in versions.items():
        if op not in _READABLE or version != _READABLE[op][0]:
            named = f"version {reprlib.repr(version)} of the operator {reprlib.repr(op)}"
            raise FormatError(f"it uses {named}, which this release does not know; it needs a newer hybrid")
    return frozenset(versions)


class _Reader:
    def __init__(self, operators: frozenset[str], tensors: Mapping[str, Array]) -> None:
        self.operators, self.tensors = operators, tensors
        self.magnitudes = Magnitudes()
        self.dims: dict[str, Size] = {}
        self.depth = self.nodes = 0

    def inputs(self, builder: Builder, entries: Any) -> None:
        for entry in _list(entries, MAX_NODES):
            fields = _object(entry, "name", "dtype", "shape")
            if not self.depth:
                names = (_text(size) for size in _list(fields["shape"], MAX_RANK) if isinstance(size, str))
                self.dims.update({name: sizes.dim(name) for name in names})
            shape = self.attribute("size[]", fields["shape"])
            self.magnitudes.note_shape(shape)
            builder.parameter(_text(fields["name"]), TensorType(self.dtype(fields["dtype"]), shape))

    def condition(self, entry: Any) -> None:
        fields = _object(entry, "size", "relation", "message")
        condition = Condition(self._size(fields["size"], 0), self.attribute("==|>=", fields["relation"]))
        require(condition, lambda: _text(fields["message"]))

    def graph(self, builder: Builder, fields: Mapping[str, Any]) -> Graph:
        outer, self.magnitudes = self.magnitudes, Magnitudes()  # a region checks its own sizes, and only if it runs
        self.inputs(builder, fields["inputs"])
        for entry in _list(fields["conditions"], MAX_NODES):
            self.condition(entry)
        values = list(builder.parameters)
        for entry in _list(fields["nodes"], MAX_NODES):
            try:
                values.append(self._node(builder, entry, values))
            except Error as error:
                raise FormatError(f"node {len(values)}: {error}") from None
        outputs = [_object(entry, "name", "value") for entry in _list(fields["outputs"], MAX_NODES)]
        if not outputs:
            _refuse("an output", outputs)
        results = [values[_between(each["value"], 0, len(values))] for each in outputs]
        builder.origin = Origin()
        self.magnitudes.require()
        self.magnitudes = outer
        return builder.finish(results, [_text(each["name"]) for each in outputs])

    def _node(self, builder: Builder, entry: Any, values: list[Node]) -> Node:
        fields = _object(entry, "op", "operands", "attributes", "source", "module")
        if (op := _text(fields["op"])) not in self.operators:
            _refuse("an operator that the file lists", op)
        builder.origin = Origin(_text(fields["source"]), _text(fields["module"]))
        operands = tuple(values[_between(each, 0, len(values))] for each in _list(fields["operands"], MAX_NODES))
        _, kinds = _READABLE[op]
        attrs = {
            name: self.attribute(kinds[name], value) for name, value in _object(fields["attributes"], *kinds).items()
        }
        if "shape" in attrs:
            self.magnitudes.note_shape(attrs["shape"])
        try:
            if op == "overlap_add":  # its body has a few nodes for each element of a window
                self._count(sizes.terms_of(operands[0].shape[attrs["axis"] + 1])[0][1] * 8)
            if op == "recur":
                node = migrations.recur(*operands, **attrs, counter=f"#turn{self.nodes}", origin=builder.origin)
            else:
                node = builder.add(op, operands, attrs)
        except Error:
            raise
        except (TypeError, ValueError, LookupError, AssertionError):  # rules count on their callers for these
            raise FormatError(f"{op} does not take the operands {[str(each.type) for each in operands][:8]}") from None
        parts = body_of(op, [each.type for each in operands], attrs).nodes if node.kind == "composite" else [node]
        self._count(len(parts))
        for part in node.type.parts if isinstance(node.type, Several) else parts:
            self.magnitudes.note_shape(part.shape)
        return node

    def _count(self, nodes: int) -> None:
        self.nodes += abs(nodes)
        if self.nodes > MAX_NODES:
            raise FormatError(f"the graph has more than {MAX_NODES:,} operations")

    # Attributes, by the kinds that `Operation.attributes` names

    def attribute(self, kind: str, value: Any) -> Any:
        if kind.endswith("[]"):
            most = MAX_NODES if kind in ("size[][]", "name[]") else MAX_RANK
            return tuple(self.attribute(kind[:-2], each) for each in _list(value, most))
        if kind.endswith("?"):
            return None if value is None else self.attribute(kind[:-1], value)
        if "|" in kind:
            return value if value in kind.split("|") else _refuse(" or ".join(kind.split("|")), value)
        return getattr(self, kind)(value)

    def count(self, value: Any) -> int:
        return _between(value, 0, MAX_INTEGER)

    def integer(self, value: Any) -> int:
        return _between(value, -MAX_INTEGER, MAX_INTEGER)

    def number(self, value: Any) -> float:
        return value if type(value) is float and math.isfinite(value) else float(self.integer(value))

    def flag(self, value: Any) -> bool:
        return value if isinstance(value, bool) else _refuse("true or false", value)

    def dtype(self, value: Any) -> DType:
        return DTYPES[self.attribute("|".join(DTYPES), value)]

    def tensor(self, value: Any) -> Array:
        if _text(value) not in self.tensors:
            _refuse("the name of a tensor in the file", value)
        array = self.tensors[value]
        if array.dtype == bool and array.view("uint8").max(initial=0) > 1:  # generated code relies on 0 and 1
            raise FormatError(f"the booleans of {reprlib.repr(value)} hold a byte above 1")
        return array

    def weight(self, value: Any) -> Array | Stored:
        if not isinstance(value, dict):
            return self.tensor(value)
        fields = _object(value, "tensor", "encoding", "dtype", "shape")
        content = self.tensor(fields["tensor"])
        encoding = ENCODINGS[self.attribute("|".join(ENCODINGS), fields["encoding"])]
        dtype, shape = DTYPES[self.attribute("int8|uint8", fields["dtype"])], self.attribute("count[]", fields["shape"])
        self.magnitudes.note_shape(shape)
        if content.shape != (size := encoding.nbytes(math.prod(shape)),) or content.dtype.name != "uint8":
            raise FormatError(f"the tensor {reprlib.repr(fields['tensor'])} must be uint8[{size}] for its encoding")
        return Stored(content, encoding, TensorType(dtype, shape))

    def name(self, value: Any) -> str:
        return _text(value) or _refuse("a name", value)

    def region(self, value: Any) -> Graph:
        if self.depth == MAX_NESTING:
            raise FormatError(f"branches and loops nest more than {MAX_NESTING} deep")
        self.depth += 1
        with Builder().active() as builder:
            graph = self.graph(builder, _object(value, "inputs", "nodes", "outputs", "conditions"))
        self.depth -= 1
        return graph

    def body(self, value: Any) -> Graph:
        return self.region({**_object(value, "inputs", "nodes", "outputs"), "conditions": []})

    def pair(self, value: Any) -> tuple[Size, ...]:
        return tuple(map(self.size, value)) if len(_list(value, 2)) == 2 else _refuse("two sizes", value)

    def size(self, value: Any) -> Size:
        size = self._size(value, 0)
        self.magnitudes.note(size)
        return size

    def _size(self, value: Any, depth: int) -> Size:
        if depth > MAX_NESTING:
            raise FormatError(f"a size nests more than {MAX_NESTING} deep")
        if isinstance(value, str) and value.startswith(sizes.OWN_DIM_PREFIX):  # `verify` sees to it that it is defined
            return sizes.dim(_text(value))
        if isinstance(value, str):
            return self.dims.get(_text(value)) or _refuse("a dimension that an input has", value)
        if not isinstance(value, dict) or len(value) != 1:
            return _between(value, -1 << 63, 1 << 63)
        ((operator, arguments),) = value.items()
        if operator == "sum":
            terms = (_list(term, MAX_RANK) for term in _list(arguments, MAX_TERMS))
            return sum(multiplied([self._size(factor, depth + 1) for factor in term]) for term in terms)
        match operator, [self._size(each, depth + 1) for each in _list(arguments, MAX_RANK)]:
            case "//", [numerator, divisor]:
                # Every proof about a quotient takes its divisor to be positive.
                require_at_least(divisor, 0, lambda: f"a size is divided by {divisor}, which is negative")
                return sizes.floordiv(numerator, divisor)
            case "min", [first, *others]:
                return sizes.minimum(first, *others)
            case "max", [first, *others]:
                return sizes.maximum(first, *others)
        _refuse("a size", value)
