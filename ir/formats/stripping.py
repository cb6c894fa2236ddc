"""A graph as it may leave the process: without the data and the folders that its results do not need."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.text import without_folders
from hybrid.ir.formats.folding import folded_values
from hybrid.ir.formats.unread import blanked_values
from hybrid.ir.graph.builder import Builder, clone, constant, emit
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.weights import Derived, Weight
from hybrid.ir.ops.primitives import OPERATIONS


def stripped(graph: Graph) -> Graph:
    """An equal graph for a file or a pickle to hold."""
    if any(node.op == "constant" and isinstance(node.weight, Derived) for node in graph.nodes):
        graph = _with_constants(graph, {})
    graph = _with_constants(graph, folded_values(graph))
    return _with_constants(graph, blanked_values(graph))


def pickled(graph: Graph) -> tuple[Any, ...]:
    graph = stripped(graph)
    # Operands come first, or pickling a deep graph would overflow the stack.
    return _unpickled, (graph.nodes, {each.name: getattr(graph, each.name) for each in fields(graph)})


def _unpickled(nodes: object, parts: Mapping[str, Any]) -> Graph:
    return Graph(**parts)


def _spelled(weight: Weight) -> Node:
    """A narrow weight's recipe as operations, so that only its codes are stored."""
    if isinstance(weight, Derived) and weight.is_narrow and weight.op in OPERATIONS:
        return emit(weight.op, *map(_spelled, weight.operands), **weight.attrs)
    return constant(weight.read() if isinstance(weight, Derived) else weight)


def _with_constants(graph: Graph, values: Mapping[Node, Array | Weight]) -> Graph:
    builder = Builder()

    def copy(node: Node, operands: tuple[Node, ...]) -> Node:
        builder.origin = node.origin.without_folders()
        if node in values:
            return builder.add("constant", (), {"value": values[node]})
        if node.op == "constant":
            return _spelled(node.weight)
        regions = {name: _with_constants(region, {}) for name, region, _ in node.regions}
        return builder.add(node.op, operands, {**node.attrs, **regions}, node.type)

    conditions = {
        condition: re.sub(r"(?<= \(at ).+?:\d+(?=[ )])", lambda place: without_folders(place[0]), message)
        for condition, message in graph.conditions.items()
    }
    return replace(clone(graph, builder, copy), conditions=conditions, interface=graph.interface)
