"""Takes the marks of where gradients stop out of a traced graph, so that no pass, file or export meets them."""

from __future__ import annotations

from dataclasses import replace

from hybrid.ir.graph.builder import Builder, clone
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.ops.marks import AROUND_A_VALUE, MARKS


def unmarked(node: Node) -> Node:
    while node.op in AROUND_A_VALUE:
        node = node.inputs[0]
    return node


def set_marks_aside(graph: Graph) -> Graph:
    """The graph for inference, with the given one as its `marked` twin."""
    if not any(node.op in MARKS for node in graph.all_nodes()):
        return graph
    return replace(
        _without_marks(graph), interface=graph.interface, members=graph.members, marked=replace(graph, members=())
    )


def _without_marks(graph: Graph) -> Graph:
    builder = Builder()

    def copy(node: Node, operands: tuple[Node, ...]) -> Node:
        if node.op in AROUND_A_VALUE:
            return operands[0]
        regions = {name: _without_marks(region) for name, region, _ in node.regions}
        return builder.add(node.op, operands, {**node.attrs, **regions}, node.type)

    return clone(graph, builder, copy)
