"""A graph as a picture: the text that Graphviz lays out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.text import printable
from hybrid.ir.base.types import Several
from hybrid.ir.graph import graphviz
from hybrid.ir.graph.export import names_in, requirements

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph, Node

MAX_DRAWN_NODES = 2000
_MAX_CLUSTER_DEPTH = 16
_MAX_LABEL_LENGTH = 120
_FILLS = {
    "contraction": "#dbe7ff",
    "composite": "#ece2ff",
    "reduce": "#ffe9cc",
    "pointwise": "#dcf5e5",
    "control": "#fff3c4",
}


def _quoted(*lines: object) -> str:
    """Graphviz gives a meaning to backslashes and to entities, even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = (
        text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:_MAX_LABEL_LENGTH]}..." for text in map(printable, lines)
    )
    return '"' + "\\n".join(text.translate(escapes) for text in shown) + '"'


def to_dot(graph: Graph) -> str:
    """Modules and regions are clusters. Constants are written into their readers, to leave the flow of data in view."""
    lines = [
        "digraph {",
        'graph [fontname=Helvetica fontsize=10 labeljust=l style=rounded color="#b8c0cc" ranksep=0.25]',
        'node [fontname=Helvetica fontsize=10 shape=box style="rounded,filled" color="#8892a0" height=0.3]',
        'edge [fontname=Helvetica fontsize=9 color="#8892a0" fontcolor="#5a6472" arrowsize=0.6]',
    ]
    names = names_in(graph)
    _draw_nodes(graph, names, lines, ())
    lines += _edges(graph, names)
    for position, (name, node) in enumerate(zip(graph.output_names, graph.results, strict=True)):
        lines.append(f'output{position} [label={_quoted(name)} fillcolor="#f2f4f7"]')
        lines.append(f"{_id(names[node])} -> output{position} [label={_shape_label(node)}]")
    for state in graph.states:
        kept = _id(names[graph.parameters[state.input]])
        lines.append(f'output{state.output} -> {kept} [label=" next call" style=dashed constraint=false]')
    return "\n".join([*lines, "}\n"])


def _id(name: str) -> str:
    return name.replace("%", "n").replace(".", "_")


def _shape_label(node: Node) -> str:
    return _quoted("" if isinstance(node.type, Several) else f" {list(node.shape)}")


def _drawn(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op != "constant" or node in graph.results]


def _draw_nodes(graph: Graph, names: Mapping[Node, str], lines: list[str], around: tuple[str, ...]) -> None:
    """`around` is the path of the module that the graph is in."""
    members: defaultdict[tuple[str, ...], list[Node]] = defaultdict(list)
    for node in _drawn(graph):
        path = tuple(filter(None, node.origin.module.split(".")))[:_MAX_CLUSTER_DEPTH]
        members[path[len(around) :] if path[: len(around)] == around else ()].append(node)
    inside: tuple[str, ...] = ()
    for path in sorted(members):
        while path[: len(inside)] != inside:
            lines.append("}")
            inside = inside[:-1]
        for part in path[len(inside) :]:
            lines.append(f'subgraph cluster_{len(lines)} {{ label={_quoted(part)} color="#b8c0cc"')
        inside = path
        for node in members[path]:
            title = node.attrs["name"] if node.op == "input" else f"{names[node]} {node.op}"
            notes = [_constant_text(each) for each in node.inputs if each.op == "constant"]
            label = _quoted(title, *notes, *(f"defines {name}" for name in node.defines))
            lines.append(f'{_id(names[node])} [label={label} fillcolor="{_FILLS.get(node.kind, "#f2f4f7")}"]')
            for name, region, _ in node.regions:
                label = _quoted(f"{names[node]} {name}", *(f"require {each}" for each in requirements(region)))
                lines.append(f'subgraph cluster_{len(lines)} {{ label={label} color="#c9a227"')
                _draw_nodes(region, names, lines, (*around, *path))
                lines.append("}")
    lines += ["}"] * len(inside)


def _constant_text(node: Node) -> str:
    return str(node.type) if node.weight.held_as == node.dtype.name else f"{node.type} as {node.weight.held_as}"


def _edges(graph: Graph, names: Mapping[Node, str]) -> Iterator[str]:
    """Values go through a node's regions on their way to it. Dashed edges lead to what sizes from data reach first."""

    def edge(start: Node, end: Node, style: str = "") -> str:
        return f"{_id(names[start])} -> {_id(names[end])} [label={_shape_label(start)}{style}]"

    for node in _drawn(graph):
        direct = node.inputs[: node.op == "if"] if node.regions else node.inputs
        yield from (edge(each, node) for each in dict.fromkeys(direct) if each.op != "constant")
        for definer in dict.fromkeys(graph.defined[name] for name in sorted(node.dims) if name in graph.defined):
            yield edge(definer, node, " style=dashed")
        for _, region, operands in node.regions:
            yield from (edge(x, y) for x, y in zip(operands, region.parameters, strict=True) if x.op != "constant")
            yield from _edges(region, names)
            yield from (edge(each, node) for each in dict.fromkeys(region.results))


def to_svg(graph: Graph) -> str:
    if (count := len(list(graph.all_nodes()))) > MAX_DRAWN_NODES:
        raise UnsupportedError(
            f"one drawing holds at most {MAX_DRAWN_NODES:,} nodes, and the graph has {count:,}; "
            "the HTML report shows larger ones"
        )
    (drawing,) = graphviz.render([to_dot(graph)], "svg")
    return drawing[drawing.index("<svg") :]
