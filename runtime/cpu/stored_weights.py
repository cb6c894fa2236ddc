"""How a stored program gets its packed weights: recipes that start from the graph's own, as JSON values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import DTYPES, Array, DType
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.weights import Derived, Stored, Weight
from hybrid.runtime.cpu.constants import Wanted

# Each with its module, which is imported only for a file that has one: schedules take long.
_RECORDS = {
    "Bits": "ir.base.encodings",
    "TensorType": "ir.base.types",
    "Crossed": "codegen.cpu.schedules.small_groups",
    "Panelled": "codegen.cpu.schedules.weights",
    "Transformed": "codegen.cpu.schedules.winograd",
}


class Recipes:
    """Weights are numbered: the graph's, and then one for each entry. What has no recipe goes into `tensors`."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._prefix = prefix
        self._numbers = {weight: number for number, weight in enumerate(_weights_of(graph))}
        self.entries: list[Any] = []
        self.tensors: dict[str, Array] = {}

    def refer(self, wanted: Sequence[Wanted]) -> list[Any]:
        return [[self._number(weight), _plain(arrangement)] for weight, arrangement in wanted]

    def _number(self, weight: Weight) -> int:
        if weight not in self._numbers:
            if isinstance(weight, Derived):
                attrs = {name: _plain(value) for name, value in weight.attrs.items()}
                self.entries.append([weight.op, list(map(self._number, weight.operands)), attrs, _plain(weight.type)])
            else:
                self.tensors[name := f"{self._prefix}.{len(self.tensors)}"] = np.asarray(weight.content(), order="C")
                self.entries.append([name, _plain(weight.encoding), _plain(weight.type)])
            self._numbers[weight] = len(self._numbers)
        return self._numbers[weight]


def followed(graph: Graph, entries: Sequence[Any], tensors: Mapping[str, Array], references: Any) -> list[Wanted]:
    """What `Recipes.refer` was given."""
    weights = _weights_of(graph)
    for entry in entries:
        match entry:
            case [op, operands, attrs, type]:
                attrs = {name: _restored(value) for name, value in attrs.items()}
                weights.append(Derived(op, [weights[number] for number in operands], attrs, _restored(type)))
            case [name, encoding, type]:
                weights.append(Stored(tensors[name], _restored(encoding), _restored(type)))
    return [(weights[number], _restored(arrangement)) for number, arrangement in references]


def _weights_of(graph: Graph) -> list[Weight]:
    return list({node.weight: None for node in graph.all_nodes() if node.op == "constant"})


def _record(name: str) -> Any:
    return getattr(import_module(f"hybrid.{_RECORDS[name]}"), name)


def _plain(value: Any) -> Any:
    if isinstance(value, DType):
        return {"DType": value.name}
    if isinstance(value, tuple | list):
        parts = list(map(_plain, value))
        return {_record(type(value).__name__).__name__: parts} if hasattr(value, "_fields") else parts
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, parts),) = value.items()
        return DTYPES[parts] if kind == "DType" else _record(kind)(*_restored(parts))
    return tuple(map(_restored, value)) if isinstance(value, list) else value
