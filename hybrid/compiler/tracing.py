"""`trace`: from a function of tensors to a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hybrid.compiler.dynamic_axes import Dynamic, stand_ins, with_dynamic_axes
from hybrid.compiler.input_writes import refuse_lost_writes
from hybrid.compiler.members import Members
from hybrid.compiler.parameter_names import parameter_names
from hybrid.compiler.repeatable import repeatable_graph
from hybrid.compiler.snapshot import Snapshot
from hybrid.compiler.stateful import Buffer, MoreState, StateTrace, Way, buffers_of
from hybrid.compiler.witness import Witness
from hybrid.core import dispatch, tape
from hybrid.core.nests import Form, Nests, described, renamed
from hybrid.core.stops import noting_stops
from hybrid.core.torch_tensors import as_array, is_torch_model, is_torch_tensor
from hybrid.ir.base.errors import ArgumentError, TraceError
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.interface import Interface
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import bind_dims
from hybrid.ir.graph.state import NEW, keeping
from hybrid.ir.graph.stops import set_marks_aside
from hybrid.ir.graph.verify import verify
from hybrid.ops.creation import as_tensor


def trace(
    function: Callable[..., Any],
    *examples: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Dynamic | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Graph:
    """The graph of a module or function, for inputs of the examples' types and shapes.

    Modules run as in eval mode and are left as they were, and their weights are copied. The buffers that a call
    changes become the graph's state. `dynamic` has one entry for each
    example: None, or a mapping from the axes whose size may change to names, as in `{0: "batch"}`. A name may be a
    formula of others, as in `{0: "2*batch + 1"}`.

    A PyTorch module or exported program may also have nests of tensors and fixed values as examples, and keyword inputs
    in `kwargs`.

    >>> graph = hy.trace(nn.Linear(4, 2), hy.ones(1, 4), dynamic=[{0: "batch"}])
    >>> print(*graph.outputs[0].shape)
    batch 2
    """
    if is_torch_model(function):
        from hybrid.pytorch import exporting

        return exporting.trace(function, examples, kwargs or {}, dynamic, input_names, output_names)
    if kwargs:
        raise ArgumentError("kwargs: only a PyTorch model takes keyword inputs; give the examples by position")
    names = parameter_names(function, len(examples))
    if input_names is not None:
        if isinstance(input_names, str) or len(input_names) != len(examples) or len(set(input_names)) != len(examples):
            raise ArgumentError(f"input_names: expected {len(examples)} distinct names, got {input_names!r}")
        names = list(input_names)
    example_types = [as_tensor(as_array(x) if is_torch_tensor(x) else x)._type for x in examples]
    input_types = with_dynamic_axes(example_types, dynamic)
    graph, first, witness = _recorded(function, dict(zip(names, input_types, strict=True)), output_names)
    verify(graph)
    bind_dims(graph.inputs[: len(names)], graph.conditions, [each.shape for each in example_types])
    if witness.route and input_types != example_types:  # no object can pass for an int in `type(size) is int`
        _, _, fixed = _recorded(function, dict(zip(names, example_types, strict=True)), output_names)
        if fixed.route != witness.route:
            raise TraceError("the function branches on the type of a dynamic size; ask isinstance(size, int) instead")
    return set_marks_aside(replace(keeping(graph, first.initial_values()), members=first.members()))


def _recorded(
    function: Callable[..., Any], inputs: Mapping[str, TensorType], output_names: Sequence[str] | None
) -> tuple[Graph, StateTrace, Witness]:
    before = Snapshot([function])
    buffers = buffers_of(function, before)
    ports: dict[Buffer, Way] = {}
    while True:
        first = StateTrace(buffers, ports, Members(function, before))
        try:
            graph, witness = repeatable_graph(function, before, _runner(function, first, inputs, output_names), first)
            return graph, first, witness
        except MoreState as more:
            ports = {each: way for each in buffers if (way := ports.get(each) or more.found.get(each))}
        except TraceError as error:
            if ports:
                error.add_note(f"These buffers change, so their values are unknown: {[each.name for each in ports]}")
            raise


def _runner(
    function: Callable[..., Any], first: StateTrace, inputs: Mapping[str, TensorType], names: Sequence[str] | None
) -> Callable[[StateTrace], Graph]:
    """Makes the graph of one call, under `first` or under a trace that shares its nodes."""
    parameters = [first.builder.parameter(*pair) for pair in inputs.items()]

    def run(recorder: StateTrace) -> Graph:
        with recorder.active(), tape.recording(False), recorder.standing_in(), noting_stops(recorder) as stops:
            given = stand_ins(parameters)
            untouched = dict(zip(map(dispatch.value_of, given), parameters, strict=True))
            returned = function(*given)
            form, tensors = _returned_tensors(returned, names)
            results = [dispatch.value_of(each) for each in tensors.values()]
            state = recorder.new_state()
            ends = [untouched.get(node, node) for node in map(dispatch.value_of, given)]
            refuse_lost_writes(parameters, ends, [*results, *state.values()])
        graph = recorder.builder.finish(results, names or list(tensors))
        if state:
            graph = recorder.builder.finish(
                [*results, *state.values()], [*graph.output_names, *(NEW + x for x in state)]
            )
        graph = stops.with_refusals(graph)
        nests = Nests({"kind": "dict", "keys": list(inputs), "items": list(inputs)}, form)
        return graph if form is None else replace(graph, interface=Interface(nests.as_metadata()))

    return run


def _returned_tensors(returned: Any, names: Sequence[str] | None) -> tuple[Form, dict[str, Any]]:
    """The form of a nest, or None for a tensor or a row of them, and the tensors by their default names."""
    row = list(returned) if isinstance(returned, tuple | list) else [returned]
    if row and all(map(dispatch.is_tensor, row)):
        numbered = ["output" if len(row) == 1 else f"output{number}" for number in range(len(row))]
        return None, dict(zip(getattr(returned, "_fields", numbered), row, strict=True))
    tensors: dict[str, Any] = {}
    with suppress(ArgumentError):
        form = described(returned, "", tensors)
        if tensors and all(map(dispatch.is_tensor, tensors.values())) and not _has_numbers(form):
            return renamed(form, dict(zip(tensors, names or (), strict=False))), tensors
    kinds = ", ".join(type(each).__name__ for each in row) or "nothing"
    raise TraceError(f"a traced function must return a tensor or a tuple of tensors, or nests of them, got {kinds}")


def _has_numbers(form: Form) -> bool:
    """None may stand among the tensors. A number would look computed, and be fixed."""
    return isinstance(form, dict) and (form.get("value") is not None or any(map(_has_numbers, form.get("items", ()))))
