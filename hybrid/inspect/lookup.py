"""Intermediate values by name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from hybrid.compiler.program import Program
from hybrid.compiler.strings import Vocabulary
from hybrid.inspect.inputs import call_of, executable_of, graph_of
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.types import Several
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.nodes import Graph, Node, ancestors
from hybrid.runtime.pipeline import compile_graph


def values(model: Graph | Program, names: str | Sequence[str], /, *inputs: Any, **named: Any) -> dict[str, Array]:
    """Intermediate values by name, as arrays, even those that the compiled program never writes to memory.

    A name is `%n` as in the printed graph, an input's or output's name, or the last value made by an ONNX
    node, a module path or a line such as `model.py:12`. A graph is interpreted; for a program, the part
    that leads to the values is compiled with the program's options. Without inputs it uses `example_inputs`.
    Strings come as such under an input's or output's name, and under any other as the numbers that stand for them.

    >>> graph = hy.trace(nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)), hy.ones(1, 3))
    >>> hy.inspect.values(graph, "1", hy.ones(1, 3))["1"].shape
    (1, 5)
    """
    graph = graph_of(model)
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"names: expected a name or a sequence of names, got {names!r}")
    wanted = list(dict.fromkeys(given))
    known = _names(graph)
    for name in wanted:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            raise ArgumentError(f"no value is named {name!r}" + (f"; the nearest names are {close}" if close else ""))
    arrays, dims, new_strings = call_of(model, inputs, named)
    results = tuple(known[name] for name in wanted)
    needed = {*graph.parameters, *ancestors([*results, *graph.defined.values()])}
    nodes = tuple(node for node in graph.nodes if node in needed)
    part = Graph(graph.parameters, results, tuple(wanted), nodes, graph.conditions)
    if isinstance(model, Graph):
        found = [value.copy() for value in interpret(part, arrays, dims)]  # or a view of the weights could get out
    else:
        found = compile_graph(part, executable_of(model).options).run(arrays)
    return dict(zip(wanted, Vocabulary(graph.interface, (), part.outputs).spelled(found, new_strings), strict=True))


def _names(graph: Graph) -> dict[str, Node]:
    """Where a name could mean several things, the later kinds win."""
    tensors = {f"%{number}": node for number, node in enumerate(graph.nodes) if not isinstance(node.type, Several)}
    made = [node for node in tensors.values() if node.op not in ("input", "constant")]
    names = {}
    for node in made:
        parts = node.origin.module.split(".")
        names.update({".".join(parts[:depth]): node for depth in range(1, len(parts) + 1)})
    for node in made:
        file_name = node.origin.source.replace("\\", "/").rpartition("/")[2]
        if file_name.rpartition(":")[2].isdecimal() and ":" in file_name:
            names[file_name] = node
        names[node.origin.source] = node
    names.update({node.attrs["name"]: node for node in graph.parameters})
    names.update(zip(graph.output_names, graph.results, strict=True))
    names.update(tensors)
    names.pop("", None)
    return names
