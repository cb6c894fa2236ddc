"""Arithmetic such as `size ** -0.5` is traced in float64, as Python would do it, so it is left to the host."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hybrid.ir.base.dtypes import float64
from hybrid.ir.graph.nodes import Graph, Node, ancestors


def lift_size_arithmetic(graph: Graph) -> tuple[Graph, dict[Node, Graph]]:
    """Gives the graph with those results as further inputs, and for each the graph that makes it from dimensions.

    One inside a region may depend on a loop's counter or on a size from data, so it must be made when it is needed.
    """
    recipes: dict[Node, Graph] = {}
    return _lifted(graph, {}, recipes), recipes


def _lifted(graph: Graph, outer: Mapping[Node, Node], recipes: dict[Node, Graph]) -> Graph:
    """`outer` has the host's nodes for the parameters that need no input's elements. Those in float64 are dropped."""
    known, added = dict(outer), []
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op != "input" and node.kind != "control" and all(each in known for each in node.inputs):
            known[node] = replace(node, inputs=tuple(known[each] for each in node.inputs))
        operands = tuple(copies[each] for each in node.inputs)
        if node in known and node.dtype is not float64 and any(each.dtype is float64 for each in node.inputs):
            copies[node] = Node("input", (), {"name": f"size {len(recipes)}"}, node.type)
            recipes[copies[node]] = Graph((), (known[node],), ("",), tuple(ancestors([known[node]])))
            added.append(copies[node])
        elif node.regions:
            inputs, regions = list(operands[: node.op == "if"]), {}
            for name, region, given in node.regions:
                pairs = dict(zip(region.parameters, given, strict=True))
                steady = list(pairs.items())[node.attrs.get("carried", 0) :]
                regions[name] = _lifted(region, {inside: known[x] for inside, x in steady if x in known}, recipes)
                inputs += [copies[pairs[each]] if each in pairs else each for each in regions[name].parameters]
                added += [each for each in regions[name].parameters if each not in pairs]
            copies[node] = replace(node, inputs=tuple(inputs), attrs={**node.attrs, **regions})
        else:
            copies[node] = node if operands == node.inputs else replace(node, inputs=operands)
    results = tuple(copies[node] for node in graph.results)
    needed = set(ancestors([*results, *(copies[node] for node in graph.defined.values())]))
    kept = (each for each in graph.parameters if each in needed or each not in outer or each.dtype is not float64)
    parameters = (*kept, *added)
    nodes = (*parameters, *(node for node in copies.values() if node in needed and node.op != "input"))
    return replace(graph, parameters=parameters, results=results, nodes=nodes)
