"""The state that a program keeps for itself: the last inputs and outputs of its graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.types import type_of
from hybrid.ir.graph.builder import rewrite
from hybrid.ir.graph.nodes import Graph, State
from hybrid.ir.graph.ports import Outline, Port

# What comes before a state's name in its input's and in its output's.
OLD, NEW = "state.", "next."


def keeping(graph: Graph, initial: Sequence[Array]) -> Graph:
    """With its last inputs as state, which starts at `initial` and takes the values of its last outputs."""
    inputs, outputs = len(graph.parameters) - len(initial), len(graph.results) - len(initial)
    if inputs < 0 or outputs < 1:
        raise FormatError(f"the graph has too few inputs or outputs for {len(initial)} states")
    for value, node in zip(initial, graph.parameters[inputs:], strict=True):
        if type_of(value) != node.type or not node.attrs["name"].startswith(OLD):
            raise FormatError(f"the input {node.attrs['name']!r} of {node.type} is no state of {type_of(value)}")
    return replace(graph, states=tuple(State(inputs + n, outputs + n, value) for n, value in enumerate(initial)))


def initial_state(graph: Graph) -> dict[str, Array]:
    """By name, in the order of the inputs."""
    return {
        graph.parameters[state.input].attrs["name"].removeprefix(OLD): state.initial
        for state in graph.states
        if state.initial is not None
    }


def given_inputs(graph: Graph) -> tuple[Port, ...]:
    """Those that a caller passes."""
    return graph.inputs[: len(graph.parameters) - len(initial_state(graph))]


def outline_of(graph: Graph) -> Outline:
    states = {state.output for state in graph.states}
    outputs = tuple(port for number, port in enumerate(graph.outputs) if number not in states)
    return Outline(given_inputs(graph), outputs, graph.interface, initial_state(graph))


def without_state(graph: Graph) -> Graph | None:
    """A graph with the same other outputs, unless they depend on the state."""
    if not (count := len(initial_state(graph))):
        return graph
    rest = rewrite(
        replace(graph, results=graph.results[:-count], output_names=graph.output_names[:-count], states=()), []
    )
    given = len(rest.parameters) - count
    if any(rest.use_counts[node] for node in rest.parameters[given:]):
        return None
    return replace(rest, parameters=rest.parameters[:given], nodes=rest.nodes[:given] + rest.nodes[given + count :])
