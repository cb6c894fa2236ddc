"""A graph as text, as data for JSON, and for NetworkX. Nodes have the same names in all of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.ir.base.text import printable
from hybrid.ir.base.types import Several, TensorType
from hybrid.ir.graph import graphviz
from hybrid.ir.graph.weights import Weight

if TYPE_CHECKING:
    import networkx

    from hybrid.ir.graph.nodes import Graph, Node

_MAX_LISTED_ELEMENTS = 4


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


def requirements(graph: Graph) -> list[str]:
    """Its conditions, as text."""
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
    yield from (f"require {each}" for each in requirements(graph))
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
        "conditions": requirements(graph),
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
