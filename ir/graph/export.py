"""A graph in other tools' formats. Nodes have the numbers that the printed graph gives them."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.text import printable
from hybrid.ir.graph import graphviz
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.weights import Weight

if TYPE_CHECKING:
    import networkx

MAX_DRAWN_NODES = 2000
_MAX_CLUSTER_DEPTH = 16
_MAX_LISTED_ELEMENTS = 4
_MAX_LABEL_LENGTH = 120
_FILLS = {"contraction": "#dbe7ff", "composite": "#ece2ff", "reduce": "#ffe9cc", "pointwise": "#dcf5e5"}


def as_data(graph: Graph) -> dict[str, Any]:
    """What JSON can hold. A symbolic size is a string, and a constant with many elements has no value."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    nodes = [
        {
            "id": number,
            "op": node.op,
            "inputs": [numbers[operand] for operand in node.inputs],
            "attributes": {key: _plain(value) for key, value in node.attrs.items()},
            "dtype": node.dtype.name,
            "shape": _plain(node.shape),
            **node.origin.without_folders()._asdict(),
        }
        for node, number in numbers.items()
    ]
    return {
        "inputs": {node.attrs["name"]: numbers[node] for node in graph.parameters},
        "outputs": {name: numbers[node] for name, node in zip(graph.output_names, graph.results, strict=True)},
        "conditions": [f"{condition.size} {condition.relation} 0" for condition in graph.conditions],
        "nodes": nodes,
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Graph):
        return as_data(value)
    if isinstance(value, Weight | np.generic):
        return _plain(np.asarray(value).tolist()) if value.size <= _MAX_LISTED_ELEMENTS else None
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or value is None or isinstance(value, int | str) else str(value)


def to_networkx(graph: Graph) -> networkx.MultiDiGraph[int]:
    graphviz.require("networkx")
    import networkx

    data = as_data(graph)
    result: networkx.MultiDiGraph[int] = networkx.MultiDiGraph(inputs=data["inputs"], outputs=data["outputs"])
    for node in data["nodes"]:
        number, operands = node.pop("id"), node.pop("inputs")
        result.add_node(number, **node)
        for position, operand in enumerate(operands):
            result.add_edge(operand, number, key=position)
    return result


def _quoted(*lines: object) -> str:
    """Graphviz gives a meaning to backslashes and to entities, even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = (
        text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:_MAX_LABEL_LENGTH]}..." for text in map(printable, lines)
    )
    return '"' + "\\n".join(text.translate(escapes) for text in shown) + '"'


def to_dot(graph: Graph) -> str:
    """Modules are clusters. Constants are written into their readers, to leave the flow of data in view."""
    numbers = {
        node: number for number, node in enumerate(graph.nodes) if node.op != "constant" or node in graph.results
    }
    members: defaultdict[tuple[str, ...], list[Node]] = defaultdict(list)
    for node in numbers:
        members[tuple(filter(None, node.origin.module.split(".")))[:_MAX_CLUSTER_DEPTH]].append(node)
    lines = [
        "digraph {",
        'graph [fontname=Helvetica fontsize=10 labeljust=l style=rounded color="#b8c0cc" ranksep=0.25]',
        'node [fontname=Helvetica fontsize=10 shape=box style="rounded,filled" color="#8892a0" height=0.3]',
        'edge [fontname=Helvetica fontsize=9 color="#8892a0" fontcolor="#5a6472" arrowsize=0.6]',
    ]
    inside: tuple[str, ...] = ()
    for path in sorted(members):
        while path[: len(inside)] != inside:
            lines.append("}")
            inside = inside[:-1]
        for part in path[len(inside) :]:
            lines.append(f"subgraph cluster_{len(lines)} {{ label={_quoted(part)}")
        inside = path
        for node in members[path]:
            title = node.attrs["name"] if node.op == "input" else f"%{numbers[node]} {node.op}"
            label = _quoted(title, *(each.type for each in node.inputs if each.op == "constant"))
            lines.append(f'n{numbers[node]} [label={label} fillcolor="{_FILLS.get(node.kind, "#f2f4f7")}"]')
    lines += ["}"] * len(inside)
    for node, number in numbers.items():
        drawn = (each for each in dict.fromkeys(node.inputs) if each.op != "constant")
        lines += [f"n{numbers[each]} -> n{number} [label={_quoted(f' {list(each.shape)}')}]" for each in drawn]
    for position, (name, node) in enumerate(zip(graph.output_names, graph.results, strict=True)):
        lines.append(f'output{position} [label={_quoted(name)} fillcolor="#f2f4f7"]')
        lines.append(f"n{numbers[node]} -> output{position} [label={_quoted(f' {list(node.shape)}')}]")
    return "\n".join([*lines, "}\n"])


def to_svg(graph: Graph) -> str:
    if len(graph.nodes) > MAX_DRAWN_NODES:
        raise UnsupportedError(
            f"one drawing holds at most {MAX_DRAWN_NODES:,} nodes, and the graph has {len(graph.nodes):,}; "
            "the HTML report shows larger ones"
        )
    (drawing,) = graphviz.render([to_dot(graph)], "svg")
    return drawing[drawing.index("<svg") :]
