"""The levels below the traced graph, as text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping

from hybrid.compiler.program import Program
from hybrid.inspect.index import Index, reasons
from hybrid.inspect.inputs import dims_of, graph_of
from hybrid.ir.base.dtypes import is_integer
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.text import Table, Text, printable, quantity
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.passes.lowering import lower
from hybrid.runtime.pipeline import lowered


def each_pass(model: Graph | Program, after_pass: Callable[[str, Graph], None]) -> None:
    if isinstance(model, Program):
        lowered(model._graph, model._executable.options, after_pass)
    else:
        lower(model, after_pass)


def passes(model: Graph | Program) -> dict[str, Graph]:
    """The graph as "traced", and then after each pass by the pass's name."""
    graphs = {"traced": graph_of(model)}
    each_pass(model, graphs.__setitem__)
    return graphs


def kernels(program: Program, kernel: int | None = None) -> Text:
    """Each kernel, or one: the operations in it and their origins, its buffers, why it ends, and its loops."""
    index = Index(program)
    numbers = range(len(program.kernels))
    if kernel is None:
        return Text("\n\n".join(_kernel(index, number) for number in numbers))
    if not is_integer(kernel) or not -len(numbers) <= kernel < len(numbers):
        raise ArgumentError(f"kernel: expected None or a number below {len(numbers)}, got {kernel!r}")
    return Text(_kernel(index, numbers[kernel]))


def _kernel(index: Index, number: int) -> str:
    step = index.plan.steps[number]
    why = reasons(step)
    operations = [(index.operation(node), node.origin.module, node.origin.source) for node in index.sources(step)]
    buffers = [(f"b{slot}", index.buffer(node), node.type, why.get(node, "")) for slot, node in enumerate(step.buffers)]
    parts = (
        Table(("operation", "module", "source"), operations),
        Table(("slot", "buffer", "type", "written because"), buffers),
        step.kernel,
    )
    return "\n".join(
        [f"kernel {number}: {printable(step.name)}", *(textwrap.indent(str(part), "  ") for part in parts)]
    )


def why_not_fused(program: Program) -> Text:
    """For each tensor that a kernel writes to memory, the reason that the fuser recorded."""
    index = Index(program)
    rows = [
        (index.buffer(node), node.type, f"{number} {step.name}", _listed(index.readers[node]), reason)
        for number, step in enumerate(program.kernels)
        for node, reason in reasons(step).items()
    ]
    return Text(Table(("buffer", "type", "written by", "read by", "because"), rows))


def memory_plan(program: Program, sizes: Mapping[str, int] | None = None) -> Text:
    """Where each temporary lies in the arena, and which kernels use it. Sizes are as for `summary`."""
    index = Index(program)
    memory = program._executable.memory(dims_of(program._graph, sizes))
    rows = [
        (
            index.buffer(node),
            node.type,
            f"{offset:,}",
            f"{size:,}",
            *map(_listed, (index.writers[node], index.readers[node])),
        )
        for node, (offset, size) in memory.places.items()
    ]
    apart = quantity(sum(size for _, size in memory.places.values()), "B")
    table = Table(("buffer", "type", ">offset", ">bytes", "written by", "read by"), rows)
    return Text(f"{table}\n{len(rows)} temporaries of {apart} in all share an arena of {quantity(memory.arena, 'B')}")


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]))
