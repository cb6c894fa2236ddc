"""From a graph to JSON values and named arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Atom, Size, Sym, as_atom
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.state import initial_state
from hybrid.ir.ops.primitives import OPERATIONS


def write_graph(graph: Graph) -> tuple[dict[str, Any], dict[str, Array]]:
    writer = _Writer()
    document = writer.graph(graph)
    if initial := initial_state(graph):
        document["states"] = [writer._attribute("tensor", value) for value in initial.values()]
    if any(graph.interface):
        document["interface"] = graph.interface._asdict()
    return {"operators": writer.versions, **document}, writer.tensors


class _Writer:
    def __init__(self) -> None:
        self.versions: dict[str, int] = {}
        self.tensors: dict[str, Array] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        outputs = zip(graph.output_names, graph.results, strict=True)
        return {
            "inputs": [
                {"name": name, "dtype": dtype.name, "shape": list(map(_size, shape))}
                for name, dtype, shape in graph.inputs
            ],
            "nodes": [self._node(node, numbers) for node in graph.nodes[len(graph.parameters) :]],
            "outputs": [{"name": name, "value": numbers[node]} for name, node in outputs],
            "conditions": [
                {"size": _size(size), "relation": relation, "message": message}
                for (size, relation), message in graph.conditions.items()
            ],
        }

    def _node(self, node: Node, numbers: dict[Node, int]) -> dict[str, Any]:
        kinds, version = OPERATIONS[node.op].attributes, OPERATIONS[node.op].version
        if version is None:
            raise UnsupportedError(f"the operation {node.op} cannot be saved; save a program made from a traced graph")
        self.versions[node.op] = version
        return {
            "op": node.op,
            "operands": [numbers[operand] for operand in node.inputs],
            "attributes": {name: self._attribute(kind, node.attrs[name]) for name, kind in kinds.items()},
            **node.origin._asdict(),
        }

    def _attribute(self, kind: str, value: Any) -> Any:
        if kind.endswith("[]"):
            return [self._attribute(kind[:-2], each) for each in value]
        if kind.endswith("?"):
            return None if value is None else self._attribute(kind[:-1], value)
        match kind:
            case "weight":
                name = self._attribute("tensor", value.content())
                if not value.encoding:
                    return name
                return {
                    "tensor": name,
                    "encoding": value.encoding.name,
                    "dtype": value.dtype.name,
                    "shape": [*value.shape],
                }
            case "tensor":
                self.tensors[name := f"weight.{len(self.tensors)}"] = np.asarray(value, order="C")
                return name
            case "region":
                return self.graph(value)
            case "size" | "count" | "integer":
                return _size(value)
            case "pair":
                return list(map(_size, value))
            case "number":
                return float(value)
            case "flag":
                return bool(value)
        return str(value)


def _size(size: Size) -> Any:
    """An integer, one factor, or a sum of terms, each an integer and its factors."""
    if not isinstance(size, Sym):
        return int(size)
    if atom := as_atom(size):
        return _factor(atom)
    return {"sum": [[int(coefficient), *map(_factor, monomial)] for monomial, coefficient in size.terms]}


def _factor(atom: Atom) -> Any:
    return atom.args[0] if atom.kind == "dim" else {atom.kind: list(map(_size, atom.args))}
