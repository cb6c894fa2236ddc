"""Computes ahead what follows from constants alone, so that a file holds statistics and not the data behind them.

Every path from a constant to a value that depends on the inputs needs one stored node. The nodes are chosen as the
cut of fewest bytes, so a narrow weight stays narrow and a shared one is stored once. Of equal cuts the latest wins,
since each operation can only lose information.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias, cast

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.nodes import Graph, Node, ancestors

_LOSSLESS = ("reshape", "permute", "broadcast", "copy")  # storing their results would hide nothing
_SEVERAL = ("if", "while")  # only their results can be stored

_Vertex: TypeAlias = tuple[Node, bool]  # a node's entry, or its exit; the edge between them costs its bytes


def folded_values(graph: Graph) -> dict[Node, Array]:
    """The nodes to store as constants in the place of their operands, with their values."""
    data = _largest_constants(graph)
    read = {*graph.results, *(operand for node in graph.nodes if node not in data for operand in node.inputs)}
    ends = [node for node, largest in data.items() if largest and node in read]

    def is_start(node: Node) -> bool:
        return data[node] is None or node.op == "constant" or _summarises(node, data)

    between = [node for node in ancestors(ends, is_start) if data[node]]
    chosen = [node for node in _latest_cut(between, set(filter(is_start, between)), ends) if node.op != "constant"]
    values = interpret(Graph((), tuple(chosen), (), tuple(ancestors(chosen))), [], {})
    return {node: np.array(value, order="C") for node, value in zip(chosen, values, strict=True)}


def _largest_constants(graph: Graph) -> dict[Node, Node | None]:
    """For each node that no input or named dimension sways, the largest constant behind it, unless that is a number."""
    data: dict[Node, Node | None] = {}
    for node in graph.nodes[len(graph.parameters) :]:
        if node.op == "constant":
            data[node] = node if _count(node) > 1 else None
        elif not (node.dims or node.defines) and all(operand in data for operand in node.inputs):
            data[node] = max(filter(None, map(data.get, node.inputs)), key=_count, default=None)
    return data


def _count(node: Node) -> int:
    return cast(int, node.type.numel)


def _summarises(node: Node, data: Mapping[Node, Node | None]) -> bool:
    """A statistic takes the place of its data even if it has more bytes, as the covariance of a few rows does."""
    if node.op == "matmul":
        return data[node.inputs[0]] is data[node.inputs[1]]
    return node.kind == "reduce" and _count(node) < _count(data[node] or node)


def _cost(node: Node) -> float:
    if node.op in _LOSSLESS + _SEVERAL:
        return math.inf
    return node.weight.stored_bytes if node.op == "constant" else cast(int, node.type.nbytes)


def _latest_cut(nodes: Collection[Node], starts: Collection[Node], ends: Iterable[Node]) -> list[Node]:
    """By maximum flow: the cut lies at the edge of what can still reach an end."""
    room: defaultdict[_Vertex, dict[_Vertex, float]] = defaultdict(dict)

    def connect(tail: _Vertex, head: _Vertex, capacity: float) -> None:
        room[tail][head], room[head][tail] = capacity, 0

    for node in nodes:
        connect((node, False), (node, True), _cost(node))
        for operand in () if node in starts else node.inputs:
            if (operand, True) in room:
                connect((operand, True), (node, False), math.inf)
    sinks = {(node, True) for node in ends}
    for start in filter(starts.__contains__, nodes):
        while path := _open_path(room, (start, False), sinks):
            flow = min(room[tail][head] for tail, head in path)
            for tail, head in path:
                room[tail][head] -= flow
                room[head][tail] += flow
    reaching, pending = set(sinks), list(sinks)
    while pending:
        head = pending.pop()
        found = [tail for tail in room[head] if room[tail][head] and tail not in reaching]
        reaching.update(found)
        pending += found
    return [node for node in nodes if (node, True) in reaching and (node, False) not in reaching]


def _open_path(
    room: Mapping[_Vertex, Mapping[_Vertex, float]], start: _Vertex, sinks: Collection[_Vertex]
) -> list[tuple[_Vertex, _Vertex]]:
    """The edges of a shortest path with room left, or none."""
    before, pending = {start: start}, deque([start])
    while pending:
        vertex = pending.popleft()
        if vertex in sinks:
            path = []
            while vertex != start:
                path.append((before[vertex], vertex))
                vertex = before[vertex]
            return path
        for head, capacity in room[vertex].items():
            if capacity and head not in before:
                before[head] = vertex
                pending.append(head)
    return []
