"""A graph or a program on one screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hybrid.compiler.program import Program
from hybrid.inspect import costs
from hybrid.inspect.inputs import dims_of, graph_of
from hybrid.inspect.listings import each_pass
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.base.text import Table, printable, quantity
from hybrid.ir.base.types import type_of
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.state import initial_state


@dataclass(frozen=True, repr=False)
class Summary:
    """Figures hold for `sizes`. `target`, `kernels` and `arena_bytes` are empty for a graph."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    sizes: dict[str, int]
    operations: dict[str, dict[str, int]]  # of the traced graph: by kind, then by name
    parameters: int
    flops: int
    weight_bytes: int  # for a program, as it has arranged them
    passes: list[tuple[str, int, int]]  # each one's name, and the nodes before and after it
    target: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, int] = field(default_factory=dict)  # by name
    arena_bytes: int | None = None
    state: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        facts = [
            *(("input", f"{name}: {type}") for name, type in self.inputs.items()),
            *(("output", f"{name}: {type}") for name, type in self.outputs.items()),
            *(("state", f"{name}: {type}") for name, type in self.state.items()),
            ("sizes", ", ".join(f"{name}={size}" for name, size in self.sizes.items())),
            ("target", ", ".join(f"{name}={value}" for name, value in self.target.items())),
            ("parameters", f"{self.parameters:,}"),
            ("FLOPs", quantity(self.flops)),
            ("weights", quantity(self.weight_bytes, "B")),
            ("arena", "" if self.arena_bytes is None else quantity(self.arena_bytes, "B")),
        ]
        kinds = [(kind, sum(counts.values()), _counted(counts)) for kind, counts in self.operations.items()]
        parts = [
            "\n".join(f"{label:10}  {printable(value)}" for label, value in facts if value),
            Table(("kind", ">nodes", "operations"), kinds),
            Table(("pass", ">nodes before", ">after"), self.passes),
        ]
        if self.kernels:
            parts.append(Table((">kernels", "name"), [*((n, name) for name, n in self.kernels.items())]))
        return "\n\n".join(map(str, parts))


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def summary(model: Graph | Program, sizes: Mapping[str, int] | None = None) -> Summary:
    """A named dimension counts as 1 unless `sizes` gives it."""
    graph = graph_of(model)
    dims, weights = dims_of(graph, sizes), costs.weights(graph)
    operations: dict[str, dict[str, int]] = {}
    for (kind, op), count in Counter((node.kind, node.op) for node in graph.nodes).most_common():
        operations.setdefault(kind, {})[op] = count
    passes: list[tuple[str, int, int]] = []

    def count_nodes(name: str, after: Graph) -> None:
        passes.append((name, passes[-1][2] if passes else len(graph.nodes), len(after.nodes)))

    each_pass(model, count_nodes)
    traced = Summary(
        inputs={name: f"{dtype}{list(shape)}" for name, dtype, shape in model.inputs},
        outputs={name: f"{dtype}{list(shape)}" for name, dtype, shape in model.outputs},
        sizes=dims,
        operations=operations,
        parameters=sum(node.attrs["value"].size for node in weights),
        flops=evaluate(costs.total_flops(graph), dims),
        weight_bytes=sum(node.attrs["value"].nbytes for node in weights),
        passes=passes,
        state={name: str(type_of(value)) for name, value in initial_state(graph).items()},
    )
    if isinstance(model, Graph):
        return traced
    backend, kernels = model._executable, dict(Counter(step.name for step in model.kernels).most_common())
    memory = backend.memory(dims)
    return replace(
        traced, target=backend.options.given(), kernels=kernels, weight_bytes=memory.weights, arena_bytes=memory.arena
    )
