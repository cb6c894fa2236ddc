"""A model's inputs and outputs as the ports of a graph, which are all tensors.

A sequence has a port for each item. If its length is dynamic, its items are the rows of one port, or lie end to end in
it, with their lengths in a second. An empty optional has no port. Strings are numbers, and maps are rows with a column
for each key.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import Array, int64, string
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.interface import Interface, Labels
from hybrid.ir.graph.nodes import Node
from hybrid.onnx.declarations import Declared, item_name, lengths_name
from hybrid.onnx.element_types import CODES, STRING
from hybrid.onnx.known import import_trace
from hybrid.onnx.model import Model
from hybrid.onnx.values import Joined, Maps, Stacked, Strings, Value, plain, strings
from hybrid.tensors import Tensor

# What is known of an input when importing. An array is a constant.
Given: TypeAlias = "TensorType | list[TensorType] | Array | None"


def keys_read(model: Model, name: str) -> Labels:
    """Those that the model looks up in an input that is a map."""
    readers = (call.attributes for call in model.graph.calls if name in call.inputs)
    lists = (each.get(kind) for each in readers for kind in ("string_vocabulary", "int64_vocabulary"))
    return tuple(dict.fromkeys(key for each in lists if isinstance(each, list) for key in each))


class Edges:
    """Makes the ports under the import's trace, and notes what they stand for."""

    def __init__(self, model: Model) -> None:
        self._model, self._maps = model, {each.name for each in model.graph.inputs if each.kind == "map"}
        self._string_ports: list[str] = []
        self._labels: dict[str, Labels] = {}
        self._empty_sequences: list[str] = []

    def input(self, name: str, given: Given) -> Value:
        if given is None:
            return None
        if isinstance(given, list):
            return [self._parameter(item_name(name, number), each) for number, each in enumerate(given)]
        if not isinstance(given, TensorType):
            return strings(given) if given.dtype == object else dispatch.from_array(given)
        if given.dtype is string:
            self._string_ports.append(name)
            return Strings(self._parameter(name, TensorType(int64, given.shape)))
        if name in self._maps:
            self._labels[name] = keys_read(self._model, name)
            return Maps(self._parameter(name, given), self._labels[name])
        return self._parameter(name, given)

    def _parameter(self, name: str, type: TensorType) -> Tensor:
        return dispatch.from_node(import_trace().builder.parameter(name, type))

    def outputs(self, values: Sequence[Value]) -> Mapping[str, Node]:
        declared = self._model.graph.outputs
        ports = [port for pair in zip(declared, values, strict=True) for port in self._ports(*pair)]
        for names in ([each.name for each in declared], [name for name, _ in ports]):
            if not declared or len(set(names)) != len(names):
                raise FormatError(f"expected one or more outputs with distinct names, got {names}")
        if not ports:  # a program needs a result
            ports = [(f"{declared[0].name}.count", dispatch.scalar_tensor(0, int64))]
        return {name: dispatch.value_of(tensor) for name, tensor in ports}

    def _ports(self, declared: Declared, value: Value) -> Iterator[tuple[str, Tensor]]:
        name = declared.name
        kinds = {**dict.fromkeys((list, Stacked, Joined, Maps), "sequence"), type(None): "optional"}
        if not isinstance(value, (Tensor, Strings, *kinds)):
            raise UnsupportedError(f"the output {name!r} is not of a supported type")
        kind = kinds.get(type(value), "tensor")
        if declared.kind and kind != "optional" and declared.is_sequence != (kind == "sequence"):
            raise FormatError(f"the output {name!r} is a {kind}, but is declared as {declared.spelling}")
        if value is None and declared.kind != "optional":
            raise FormatError(f"the output {name!r} has no value")
        if isinstance(value, list):
            self._empty_sequences += [] if value else [name]
            ports = [(item_name(name, number), each) for number, each in enumerate(value)]
        elif isinstance(value, Joined):
            ports = [(name, value.whole)]
            yield lengths_name(name), value.lengths
        else:
            ports = [] if value is None else [(name, value.rows if isinstance(value, Stacked | Maps) else plain(value))]
        if isinstance(value, Maps):
            self._labels[name] = value.keys
        if isinstance(value, Strings):
            self._string_ports.append(name)
        for port, tensor in ports:
            dtype = string if isinstance(value, Strings) else tensor.dtype
            if declared.element_type not in (0, CODES.get(dtype, STRING)):
                raise FormatError(f"the output {name!r} is {dtype}, but is declared with another type")
            yield port, tensor

    def interface(self, vocabulary: Sequence[str]) -> Interface:
        """Strings that reach no port stay out of it."""
        spellings, ports = tuple(vocabulary) if self._string_ports else (), tuple(dict.fromkeys(self._string_ports))
        return Interface(self._model.about.metadata, spellings, ports, self._labels, tuple(self._empty_sequences))
