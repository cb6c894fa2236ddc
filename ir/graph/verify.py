"""Checks that a graph is well formed."""

from __future__ import annotations

import re
from collections.abc import Set

from hybrid.ir.base.errors import Error, FormatError
from hybrid.ir.base.sizes import OWN_DIM_PREFIX, as_atom, dim
from hybrid.ir.base.types import Several
from hybrid.ir.graph.builder import Builder, infer
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.ports import dims_in
from hybrid.ir.ops.primitives import OPERATIONS


def verify(graph: Graph) -> None:
    """Raises `FormatError` unless order, types, dimensions and per-call checks are all sound."""
    _verify(graph, _input_dims(graph), set())


def _verify(graph: Graph, outer: frozenset[str], taken: set[str]) -> None:
    """`outer` are the dimensions that it may use from the start, and `taken` all that any node has defined."""
    dims, defined = set(outer), set(graph.parameters)
    if graph.nodes[: len(graph.parameters)] != graph.parameters:
        raise FormatError("a graph's nodes must start with its inputs")
    _check_dims(dims_in(tuple(node.shape for node in graph.parameters)), dims)
    with Builder().active() as builder:
        for number, node in enumerate(graph.nodes[len(defined) :], len(defined)):
            try:
                _check_node(node, defined)
                _check_dims(node.dims, dims)
                if node.kind == "control":
                    _check_control(node, frozenset(dims), taken)
            except (Error, TypeError, ValueError) as error:
                raise FormatError(f"node %{number} ({node.op}): {error}") from None
            defined.add(node)
            dims.update(node.defines)
    _check_dims(dims_in(tuple(graph.conditions)), dims)
    if len(graph.results) != len(graph.output_names) or not all(
        node in defined and not isinstance(node.type, Several) for node in graph.results
    ):
        raise FormatError("an output is not a named tensor of the graph")
    for condition, message in builder.conditions.items():
        if condition not in graph.conditions:
            raise FormatError(f"the graph lacks the check behind: {message}")


def _check_dims(used: frozenset[str], known: Set[str]) -> None:
    if unknown := sorted(used - known):
        raise FormatError(f"no input gives the dimension {dim(unknown[0])}")


def _check_control(node: Node, outer: frozenset[str], taken: set[str]) -> None:
    inside: tuple[str, ...] = ()
    if node.op == "while":
        inside = (node.attrs["counter"], *node.attrs["dims"])
        _check_dims(dims_in(node.attrs["count"]), outer)
    for name in (*inside[:1], *node.defines):
        if name in taken or not re.fullmatch(f"{OWN_DIM_PREFIX}[a-z]+[0-9]+", name):
            raise FormatError(f"the dimension {dim(name)} is defined twice, or is not named like {OWN_DIM_PREFIX}n0")
        taken.add(name)
    for part in node.type.parts if isinstance(node.type, Several) else ():
        _check_dims(dims_in(part.shape), outer.union(node.defines))
    for region in node.regions:
        _verify(region.graph, outer.union(inside), taken)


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
    if node.op != "result" and any(isinstance(operand.type, Several) for operand in node.inputs):
        raise FormatError("an operand is no tensor, but has several results")
    inferred = infer(node.op, [operand.type for operand in node.inputs], node.attrs)
    if inferred != node.type:
        raise FormatError(f"it claims {node.type}, but gives {inferred}")
