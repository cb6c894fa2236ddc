"""What there is to inspect, and the inputs and sizes to do it with."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.dynamic_axes import formula_in
from hybrid.compiler.program import Program, parts_of
from hybrid.compiler.strings import Vocabulary
from hybrid.core import dispatch
from hybrid.core.nests import nests_in
from hybrid.core.torch_tensors import as_array, is_torch_tensor
from hybrid.ir.base.dtypes import Array, is_integer
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.sizes import as_atom, evaluate
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import bind_dims, dims_in
from hybrid.ir.graph.state import given_inputs, initial_state
from hybrid.runtime.base.backend import Executable
from hybrid.runtime.base.inputs import host_input

_MAX_EXAMPLE_ELEMENTS = 1 << 30


def graph_of(model: Graph | Program) -> Graph:
    if not isinstance(model, Graph | Program):
        raise ArgumentError(f"expected a graph or a program, got {type(model).__name__}; hybrid.trace makes a graph")
    return model if isinstance(model, Graph) else parts_of(model)[0]


def executable_of(program: Program) -> Executable:
    if not isinstance(program, Program):
        raise ArgumentError(f"expected a program, got {type(program).__name__}; hybrid.compile makes one")
    return parts_of(program)[1]


def dims_of(graph: Graph, sizes: Mapping[str, int] | None) -> dict[str, int]:
    """Every named dimension, with 1 or the value of its formula for those that `sizes` leaves out."""
    dims = {atom.args[0]: 1 for port in graph.inputs for size in port.shape if (atom := as_atom(size))}
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError(f"sizes: expected a mapping from names to counts, got {sizes!r}")
    for name, size in (sizes or {}).items():
        if name not in dims:
            raise ArgumentError(f"sizes: the model has no dimension {name!r}; its dimensions are {list(dims)}")
        if not is_integer(size) or size < 0:
            raise ArgumentError(f"sizes: expected a count for {name!r}, got {size!r}")
        dims[name] = int(size)
    for name in dims_in(tuple(size for size, relation in graph.conditions if relation == "==")):
        if name not in (sizes or {}) and (formula := formula_in(name)) is not None:
            dims[name] = evaluate(formula, defaultdict(lambda: 1, dims))
    try:
        return bind_dims(graph.inputs, graph.conditions, [concrete(port.shape, dims) for port in graph.inputs])
    except ShapeError as error:
        raise ShapeError(f"{error}; give sizes that the model accepts") from None


def concrete(shape: Sequence[Any], dims: Mapping[str, int]) -> list[int]:
    return [evaluate(size, dims) for size in shape]


def example_inputs(model: Graph | Program, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
    """Made-up inputs by name: seeded normal floats, and ones for the rest, since 1 suits both a token and a mask.

    A dynamic dimension is 1 unless `sizes` gives it.

    >>> graph = hy.trace(lambda x: x * 2, hy.ones(4, 3), dynamic=[{0: "batch"}])
    >>> hy.inspect.example_inputs(graph, {"batch": 8})["x"].shape
    (8, 3)
    """
    graph = graph_of(model)
    dims, generator, inputs = dims_of(graph, sizes), np.random.default_rng(0), {}
    for name, dtype, declared in given_inputs(graph):
        shape = concrete(declared, dims)
        if math.prod(shape) > _MAX_EXAMPLE_ELEMENTS:
            raise ShapeError(f"input {name!r}: {shape} is past the limit of {_MAX_EXAMPLE_ELEMENTS:,} elements")
        drawn = generator.standard_normal(shape, np.float32) if dtype.is_floating_point else np.ones(shape, bool)
        inputs[name] = np.asarray(drawn, dtype.numpy)
        if name in graph.interface.string_ports:
            inputs[name] = np.full(shape, "".join(graph.interface.strings[:1]), object)
    return inputs


class Call(NamedTuple):
    arrays: list[Array]  # the arguments and the state, on the host
    dims: dict[str, int]
    new_strings: list[str]  # among the arguments, those that the model does not know


def call_of(model: Graph | Program, inputs: Sequence[Any], named: Mapping[str, Any]) -> Call:
    """Without arguments, a call on the example inputs."""
    graph = graph_of(model)
    ports, state = given_inputs(graph), initial_state(graph) if isinstance(model, Graph) else model.state
    names = [port.name for port in ports]
    nests = nests_in(graph.interface.metadata, names, graph.output_names[: len(graph.results) - len(state)])
    if nests and (flat := nests.flattened(inputs, named)):
        inputs, named = (), flat
    given = {**dict(zip(names, inputs, strict=False)), **named} or example_inputs(graph)
    if set(given) != set(names) or len(inputs) + len(named) not in (0, len(names)):
        got = [f"{len(inputs)} by position", *map(repr, named)]
        raise ArgumentError(f"expected the inputs ({', '.join(map(repr, ports))}), got {', '.join(got)}")
    on_host = {name: x.detach().cpu().numpy() if dispatch.is_tensor(x) else x for name, x in given.items()}
    on_host = {name: as_array(x) if is_torch_tensor(x) else x for name, x in on_host.items()}
    values, new_strings = Vocabulary(graph.interface, ports, ()).numbered([on_host[name] for name in names])
    arrays = [*map(host_input, ports, values), *state.values()]
    return Call(arrays, bind_dims(graph.inputs, graph.conditions, [x.shape for x in arrays]), new_strings)
