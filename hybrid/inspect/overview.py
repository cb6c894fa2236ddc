"""A graph or a program on one screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hybrid.compiler.program import Program
from hybrid.inspect import costs
from hybrid.inspect.inputs import dims_of, executable_of, graph_of
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.text import Table, printable, quantity
from hybrid.ir.base.types import type_of
from hybrid.ir.graph.export import names_in
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.state import initial_state
from hybrid.ir.passes.lowering import NodeCounts, lower


@dataclass(frozen=True, repr=False)
class Summary:
    """The figures that `summary` gives, which hold for the dynamic dimensions in `sizes`. It prints as a page of text.

    - `inputs`, `outputs` and `state` give types by name, and `control` describes each branch and loop.
    - `operations` counts the traced graph's nodes, by kind and then by name.
    - `parameters` counts the elements of all constant tensors, running statistics included.
    - `flops` is two for each multiply-add of a matrix product or a convolution.
    - `encodings` has the bytes of the model's weights by type, such as `int4`. `weight_bytes` is their sum for a graph,
      and for a program the size of the weights as packed for its kernels.
    - `passes` has each compiler pass's name, and the number of nodes before and after it.
    - Only for a program: its `target`, its `kernels` counted by name, and `arena_bytes`, the working memory of a call.
    """

    inputs: dict[str, str]
    outputs: dict[str, str]
    sizes: dict[str, int]
    operations: dict[str, dict[str, int]]
    parameters: int
    flops: int
    weight_bytes: int
    passes: list[tuple[str, int, int]]
    target: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, int] = field(default_factory=dict)
    arena_bytes: int | None = None
    state: dict[str, str] = field(default_factory=dict)
    encodings: dict[str, int] = field(default_factory=dict)
    control: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        facts = [
            *(("input", f"{name}: {type}") for name, type in self.inputs.items()),
            *(("output", f"{name}: {type}") for name, type in self.outputs.items()),
            *(("state", f"{name}: {type}") for name, type in self.state.items()),
            ("sizes", ", ".join(f"{name}={size}" for name, size in self.sizes.items())),
            ("target", ", ".join(f"{name}={value}" for name, value in self.target.items())),
            ("parameters", f"{self.parameters:,}"),
            ("model FLOPs", quantity(self.flops)),
            ("weights" if self.arena_bytes is None else "packed weights", quantity(self.weight_bytes, "B")),
            ("weights held as", ", ".join(f"{quantity(size, 'B')} of {name}" for name, size in self.encodings.items())),
            ("working memory", "" if self.arena_bytes is None else quantity(self.arena_bytes, "B")),
        ]
        kinds = [(kind, sum(counts.values()), _counted(counts)) for kind, counts in self.operations.items()]
        parts = [
            "\n".join(f"{label:15}  {printable(value)}" for label, value in facts if value),
            Table(("kind", ">nodes", "operations"), kinds),
        ]
        if self.control:
            parts.append(Table(("node", "control flow"), self.control.items()))
        if self.passes:
            parts.append(Table(("pass", ">nodes before", ">after"), self.passes))
        if self.kernels:
            parts.append(Table((">kernels", "name"), [*((n, name) for name, n in self.kernels.items())]))
        return "\n\n".join(map(str, parts))


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def summary(model: Graph | Program, sizes: Mapping[str, int] | None = None) -> Summary:
    """A model's inputs, outputs, operations, parameters, FLOPs and memory.

    A dynamic dimension is 1 unless `sizes` gives it.

    >>> figures = hy.inspect.summary(hy.trace(nn.Linear(3, 5), hy.ones(2, 3)))
    >>> figures.parameters, figures.flops
    (20, 60)
    """
    graph = graph_of(model)
    dims, weights = dims_of(graph, sizes), costs.weights(graph)
    operations: dict[str, dict[str, int]] = {}
    for (kind, op), count in Counter((node.kind, node.op) for node in graph.all_nodes()).most_common():
        operations.setdefault(kind, {})[op] = count
    encodings = Counter[str]()
    for weight in weights:
        encodings[weight.held_as] += weight.stored_bytes
    names = names_in(graph)
    traced = Summary(
        inputs={name: f"{dtype}{list(shape)}" for name, dtype, shape in model.inputs},
        outputs={name: f"{dtype}{list(shape)}" for name, dtype, shape in model.outputs},
        sizes=dims,
        operations=operations,
        parameters=sum(weight.size for weight in weights),
        flops=costs.flops(graph, dims).total(),
        weight_bytes=encodings.total(),
        passes=[],
        encodings=dict(encodings.most_common()),
        control={name: text for node, name in names.items() if (text := _control_text(node, names))},
        state={name: str(type_of(value)) for name, value in initial_state(graph).items()},
    )
    if isinstance(model, Graph):
        lower(model, (counts := NodeCounts(model)).note)
        return replace(traced, passes=counts.passes)
    executable = executable_of(model)
    memory = executable.memory(dims)
    return replace(
        traced,
        passes=list(executable.passes),
        target=executable.options.given(),
        kernels=dict(Counter(step.name for step in model.kernels).most_common()),
        weight_bytes=memory.weights,
        arena_bytes=memory.arena,
    )


def _control_text(node: Node, names: Mapping[Node, str]) -> str:
    if node.kind != "control" or node.op == "result":
        return ""
    if node.op == "size_of":
        text = f"{dim(node.defines[0])} is the value of {names[node.inputs[0]]}"
    elif node.op == "host":
        text = f"Python is called with {names[node.inputs[0]]}"
    elif node.op == "if":
        text = f"a branch on {names[node.inputs[0]]}"
    else:
        count, tested = node.attrs["count"], node.attrs["turns"]
        text = "a loop" if count is None else f"a loop of {'at most ' if tested else ''}{count} iterations"
        if tested:
            text += f" while {names[node.attrs['body'].parameters[0]]}"
    if node.regions and node.defines:
        text += f", which defines {', '.join(str(dim(name)) for name in node.defines)}"
    return f"{text} ({node.origin.without_folders()})" if any(node.origin) else text
