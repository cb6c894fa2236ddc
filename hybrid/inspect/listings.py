"""The levels below the traced graph, as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping

from hybrid.compiler.program import Program
from hybrid.inspect.flow import assignment_text, blocks_of, size_text
from hybrid.inspect.index import Index, read, reasons, written
from hybrid.inspect.inputs import dims_of, executable_of, graph_of
from hybrid.ir.base.dtypes import is_integer
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.text import Table, Text, printable, quantity
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.steps import Assign, Check, HostCall, ReadSize, Schedule, Step
from hybrid.runtime.pipeline import lowered


def passes(model: Graph | Program) -> dict[str, Graph]:
    """The graph as "traced", and then after each of the compiler's passes, by the pass's name.

    >>> graphs = hy.inspect.passes(hy.trace(lambda x: x * 1, hy.ones(3)))
    >>> [node.op for node in graphs["traced"].nodes], [node.op for node in graphs["fold"].nodes]
    (['input', 'constant', 'mul'], ['input'])
    """
    graphs = {"traced": graph_of(model)}
    if isinstance(model, Program):
        lowered(graphs["traced"], executable_of(model).options, graphs.__setitem__)
    else:
        lower(model, graphs.__setitem__)
    return graphs


def plan(program: Program) -> Text:
    """What a call does, in order: its kernels, and the branches, loops, checks and sizes from data around them.

    >>> hy.inspect.plan(hy.compile(lambda x: (x @ x).relu(), hy.ones(4, 4)))
    output = kernel 0 matmul_relu(x)
    """
    index = Index(program)

    def listed(nodes: list[Node]) -> str:
        return ", ".join(index.buffer(node) for node in nodes if node.op != "constant")

    def lines(schedule: Schedule) -> Iterator[str]:
        for entry in schedule:
            match entry:
                case Step():
                    kernel = f"kernel {index.numbers[entry]} {entry.name}"
                    yield f"{listed(written(entry))} = {kernel}({listed(read(entry))})"
                case Assign(values):
                    yield assignment_text(values)
                case ReadSize(name, buffer):
                    yield f"{size_text(dim(name))} = read {index.buffer(buffer)}"
                case Check(conditions):
                    yield from (f"require {size_text(each.size)} {each.relation} 0" for each in conditions)
                case HostCall(_, operand, result):
                    yield f"{index.buffer(result)} = Python({index.buffer(operand)})"
            for block in blocks_of(entry):
                yield f"{block.heading}:"
                yield from (f"  {line}" for line in lines(block.schedule))

    return Text("\n".join(map(printable, lines((Check(index.plan.conditions), *index.plan.schedule)))))


def kernels(program: Program, kernel: int | None = None) -> Text:
    """For each kernel, or one by number: its operations and their source lines, its buffers and its loops."""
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
    heading = f"kernel {number}: {step.name}" + "".join(f", inside `{each}`" for each in reversed(index.around[step]))
    return "\n".join([printable(heading), *(textwrap.indent(str(part), "  ") for part in parts)])


def why_not_fused(program: Program) -> Text:
    """A table of the tensors that kernels write to memory, with the reason why each could not stay in registers."""
    index = Index(program)
    rows = [
        (index.buffer(node), node.type, f"{number} {step.name}", _listed(index.readers[node]), reason)
        for number, step in enumerate(program.kernels)
        for node, reason in reasons(step).items()
    ]
    return Text(Table(("buffer", "type", "written by", "read by", "because"), rows))


def memory_plan(program: Program, sizes: Mapping[str, int] | None = None) -> Text:
    """Where each temporary buffer lies in the working memory, which kernels use it, and during which it is live.

    A dynamic dimension is 1 unless `sizes` gives it.
    """
    index = Index(program)
    memory = index.executable.memory(dims_of(index.graph, sizes))
    rows, apart = [], []
    for node, life in index.lives().items():
        place = ["", "from data"]
        if not index.plan.is_late(node.type.numel):
            place = [f"{each:,}" for each in memory.places[node]]
            apart.append(memory.places[node][1])
        users = _listed(index.writers[node]), _listed(index.readers[node])
        rows.append((index.buffer(node), node.type, *place, *users, f"{life[0]} to {life[-1]}" if life else ""))
    table = Table(("buffer", "type", ">offset", ">bytes", "written by", "read by", "live"), rows)
    own, shared = quantity(sum(apart), "B"), quantity(memory.arena, "B")
    total = f"{len(apart)} buffers of {own} in all share {shared} of working memory"
    if late := len(rows) - len(apart):
        total += f"; {late} more, with sizes from data, get their memory during the call"
    return Text(f"{table}\n{total}")


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]))
