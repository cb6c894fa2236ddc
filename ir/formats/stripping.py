"""A graph as it may leave the process: without the data and the folders that its results do not need."""

from __future__ import annotations

import copyreg
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.text import without_folders
from hybrid.ir.formats.folding import folded_values
from hybrid.ir.formats.unread import blanked_values
from hybrid.ir.graph.nodes import Graph, Node, ancestors
from hybrid.ir.graph.weights import Weight, as_weight


def stripped(graph: Graph) -> Graph:
    """An equal graph for a file or a pickle to hold."""
    graph = _with_constants(graph, folded_values(graph))
    return _with_constants(graph, blanked_values(graph))


def _pickled(graph: Graph) -> tuple[Any, ...]:
    graph = stripped(graph)
    # Operands come first, or pickling a deep graph would overflow the stack.
    return _unpickled, (graph.nodes, {each.name: getattr(graph, each.name) for each in fields(graph)})


def _unpickled(nodes: object, parts: Mapping[str, Any]) -> Graph:
    return Graph(**parts)


copyreg.pickle(Graph, _pickled)


def _with_constants(graph: Graph, values: Mapping[Node, Array | Weight]) -> Graph:
    needed = set(ancestors(graph.results, stop=values.__contains__))
    copies = {node: node for node in graph.parameters}
    for node in filter(needed.__contains__, graph.nodes[len(copies) :]):
        origin = node.origin.without_folders()
        if node in values:
            copies[node] = Node("constant", (), {"value": as_weight(values[node])}, node.type, origin)
        else:
            attrs = (
                {**node.attrs, "body": _with_constants(node.attrs["body"], {})} if node.op == "recur" else node.attrs
            )
            copies[node] = Node(node.op, tuple(copies[operand] for operand in node.inputs), attrs, node.type, origin)
    conditions = {
        condition: re.sub(r"(?<= \(at ).+?:\d+(?=[ )])", lambda place: without_folders(place[0]), message)
        for condition, message in graph.conditions.items()
    }
    results = tuple(copies[node] for node in graph.results)
    return replace(graph, results=results, nodes=tuple(copies.values()), conditions=conditions)
