"""Checks that a graph is well formed."""

from __future__ import annotations

from hybrid.ir.base.errors import Error, FormatError
from hybrid.ir.base.sizes import OWN_DIM_PREFIX, Sym, as_atom, leaves
from hybrid.ir.base.types import Condition
from hybrid.ir.graph.builder import Builder, infer
from hybrid.ir.graph.nodes import Graph, Node, map_sizes
from hybrid.ir.ops.primitives import OPERATIONS


def verify(graph: Graph) -> None:
    """Raises `FormatError` unless order, types, dimensions and per-call checks are all sound."""
    for condition, message in _verified_conditions(graph, _input_dims(graph)).items():
        if condition not in graph.conditions:
            raise FormatError(f"the graph lacks the check behind: {message}")


def _verified_conditions(graph: Graph, dims: frozenset[str]) -> dict[Condition, str]:
    """Checks each node, and gives the conditions that their type rules need."""

    def check_dims(size: Sym) -> None:
        if unknown := [atom.label for atom in leaves(size) if atom.kind != "dim" or atom.args[0] not in dims]:
            raise FormatError(f"no input gives the dimension {unknown[0]}")

    defined: set[Node] = set(graph.parameters)
    if graph.nodes[: len(graph.parameters)] != graph.parameters:
        raise FormatError("a graph's nodes must start with its inputs")
    with Builder().active() as builder:
        for number, node in enumerate(graph.nodes[len(defined) :], len(defined)):
            try:
                _check_node(node, defined)
                map_sizes(tuple(node.attrs.values()), check_dims)
                if node.op == "recur":
                    builder.conditions.update(_verified_conditions(node.attrs["body"], dims))
            except (Error, TypeError) as error:
                raise FormatError(f"node %{number} ({node.op}): {error}") from None
            defined.add(node)
    if not defined.issuperset(graph.results) or len(graph.results) != len(graph.output_names):
        raise FormatError("an output is not a named node of the graph")
    return builder.conditions


def _input_dims(graph: Graph) -> frozenset[str]:
    if len({port.name for port in graph.inputs}) != len(graph.inputs):
        raise FormatError(f"input names must be distinct, got {[port.name for port in graph.inputs]}")
    names = set()
    for port in graph.inputs:
        for size in port.shape:
            if (atom := as_atom(size)) and atom.kind == "dim":
                if atom.args[0].startswith(OWN_DIM_PREFIX):
                    raise FormatError(f"input {port.name!r}: the name {size} is reserved for hybrid's own sizes")
                names.add(atom.args[0])
            elif not isinstance(size, int) or size < 0:
                raise FormatError(f"input {port.name!r}: a size must be a count or a name, got {size}")
    return frozenset(names)


def _check_node(node: Node, defined: set[Node]) -> None:
    if node.op not in OPERATIONS:
        raise FormatError("no such operation")
    if node in defined or not defined.issuperset(node.inputs):
        raise FormatError("it is listed twice, or before an operand")
    inferred = infer(node.op, [operand.type for operand in node.inputs], node.attrs)
    if inferred != node.type:
        raise FormatError(f"it claims {node.type}, but gives {inferred}")
