"""A graph as text and in other tools' formats. Nodes have the same names in all of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.text import printable
from hybrid.ir.base.types import Several, TensorType
from hybrid.ir.graph import graphviz
from hybrid.ir.graph.weights import Weight

if TYPE_CHECKING:
    import networkx

    from hybrid.ir.graph.nodes import Graph, Node

MAX_DRAWN_NODES = 2000
_MAX_CLUSTER_DEPTH = 16
_MAX_LISTED_ELEMENTS = 4
_MAX_LABEL_LENGTH = 120
_FILLS = {
    "contraction": "#dbe7ff",
    "composite": "#ece2ff",
    "reduce": "#ffe9cc",
    "pointwise": "#dcf5e5",
    "control": "#fff3c4",
}


def names_in(graph: Graph, prefix: str = "%", first: int = 0) -> dict[Node, str]:
    """`%4` for the fifth node, and `%4.2` for the third in its regions."""
    names = {}
    for number, node in enumerate(graph.nodes, first):
        names[node], inside = f"{prefix}{number}", 0
        for region in node.regions:
            names |= names_in(region.graph, f"{names[node]}.", inside)
            inside += len(region.graph.nodes)
    return names


def _settings(node: Node) -> dict[str, Any]:
    """Its attributes but for its regions. A function goes by its name."""
    regions = [region.name for region in node.regions]
    settings = {key: value for key, value in node.attrs.items() if key not in regions}
    if node.op == "host":
        settings["function"] = getattr(function := settings["function"], "__name__", type(function).__name__)
    return settings


def _requirements(graph: Graph) -> list[str]:
    return [f"{condition.size} {condition.relation} 0" for condition in graph.conditions]


def to_text(graph: Graph) -> str:
    names = names_in(graph)
    returned = (
        printable(f"{name}={names[node]}") for name, node in zip(graph.output_names, graph.results, strict=True)
    )
    kept = (
        f"keep {names[graph.results[each.output]]} as {names[graph.parameters[each.input]]}" for each in graph.states
    )
    lines = [*_lines(graph, names, {}), *kept, f"return {', '.join(returned)}"]
    return "\n  ".join([f"graph({', '.join(map(repr, graph.inputs))})", *lines])


def _lines(graph: Graph, names: Mapping[Node, str], given: Mapping[Node, Node]) -> Iterator[str]:
    """`given` has the operands for a region's parameters."""
    yield from (f"require {each}" for each in _requirements(graph))
    for node in graph.nodes:
        arguments = [names[operand] for operand in node.inputs]
        arguments += [f"{key}={_shown(value)}" for key, value in _settings(node).items()]
        call = f"parameter({names[given[node]]})" if node in given else f"{node.op}({', '.join(arguments)})"
        yield f"{names[node]}: {node.type} = {call}" + (f"  # {node.origin}" if any(node.origin) else "")
        for name, region, operands in node.regions:
            yield f"  {name}:"
            inside = _lines(region, names, dict(zip(region.parameters, operands, strict=True)))
            yield from (f"    {line}" for line in inside)
            yield f"    give {', '.join(names[each] for each in region.results)}"


def _shown(value: Any) -> str:
    if not isinstance(value, Weight):
        return printable(value)
    if value.size <= _MAX_LISTED_ELEMENTS:
        return str(value.read().tolist())
    return "..." if value.held_as == value.type.dtype.name else f"... as {value.held_as}"


def as_data(graph: Graph) -> dict[str, Any]:
    """What JSON can hold. A symbolic size is a string, and a constant with many elements has no value.

    A region is an attribute, with numbers of its own.
    """
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    nodes = [
        {
            "id": number,
            "op": node.op,
            "inputs": [numbers[operand] for operand in node.inputs],
            "attributes": {key: _plain(value) for key, value in _settings(node).items()}
            | {region.name: as_data(region.graph) for region in node.regions},
            **_type_data(node.type),
            **({"held_as": node.weight.held_as} if node.op == "constant" else {}),
            **node.origin.without_folders()._asdict(),
        }
        for node, number in numbers.items()
    ]
    return {
        "inputs": {node.attrs["name"]: numbers[node] for node in graph.parameters},
        "outputs": {name: numbers[node] for name, node in zip(graph.output_names, graph.results, strict=True)},
        "state": {graph.parameters[each.input].attrs["name"]: graph.output_names[each.output] for each in graph.states},
        "conditions": _requirements(graph),
        "nodes": nodes,
    }


def _type_data(type: TensorType) -> dict[str, Any]:
    if isinstance(type, Several):
        return {"dtype": None, "shape": None, "results": list(map(_type_data, type.parts))}
    return {"dtype": type.dtype.name, "shape": _plain(type.shape)}


def _plain(value: Any) -> Any:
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
                label = _quoted(f"{names[node]} {name}", *(f"require {each}" for each in _requirements(region)))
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
