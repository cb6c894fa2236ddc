"""Names for the parts of a program, and who writes and reads each buffer."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict

from hybrid.compiler.program import Program
from hybrid.inspect.flow import surroundings
from hybrid.inspect.inputs import executable_of, graph_of
from hybrid.ir.graph.export import names_in
from hybrid.ir.graph.nodes import Node
from hybrid.ir.plan.steps import Step, buffers_of, entries


def written(step: Step) -> list[Node]:
    """In the order of the stores, and then any working memory."""
    slots = [store.slot for store in step.kernel.stores]
    slots += [slot for slot, buffer in enumerate(step.kernel.buffers) if buffer.written]
    return list(dict.fromkeys(step.buffers[slot] for slot in slots))


def read(step: Step) -> list[Node]:
    return list(dict.fromkeys(step.buffers[slot] for slot, _ in step.kernel.loads))


def reasons(step: Step) -> dict[Node, str]:
    """By the buffers as they are named in the plan, where a loop's result or an updated input stands in."""
    return dict(zip(written(step), step.reasons.values(), strict=True))


class Index:
    """A traced node is `%n`, as in the printed graph. A temporary is `t` and a number, in the order of writing."""

    def __init__(self, program: Program) -> None:
        self.executable, self.graph = executable_of(program), graph_of(program)
        self.plan, self.names = self.executable.plan, names_in(self.graph)
        self.numbers = {step: number for number, step in enumerate(self.plan.steps)}
        self.around = dict(surroundings(self.plan.schedule))
        self._order = {node: number for number, node in enumerate(self.names)}
        self.writers: defaultdict[Node, list[int]] = defaultdict(list)
        self.readers: defaultdict[Node, list[int]] = defaultdict(list)
        for step, number in self.numbers.items():
            for users, buffers in ((self.writers, written(step)), (self.readers, read(step))):
                for buffer in buffers:
                    users[buffer].append(number)
        self.buffers = {node: f"t{number}" for number, node in enumerate(self.plan.lifetimes)}
        self.buffers.update({node: node.attrs["name"] for node in self.plan.inputs})
        # A plan that writes its state in place has no outputs for it.
        names = dict.fromkeys([*(port.name for port in program.outputs), *self.graph.output_names])
        self.buffers.update(zip(self.plan.outputs, names, strict=False))

    def buffer(self, node: Node) -> str:
        if node.op == "constant" and node.weight.held_as != node.dtype.name:
            return f"constant as {node.weight.held_as}"
        return self.buffers.get(node, "constant")

    def lives(self) -> dict[Node, range]:
        """For each temporary, the kernels that run while it holds its memory. In a loop, that may be all of them."""
        # The plan's clock also counts the entries that read a size or call Python.
        timed = filter(buffers_of, entries(self.plan.schedule))
        times = [time for time, entry in enumerate(timed) if isinstance(entry, Step)]
        return {
            node: range(bisect_left(times, first), bisect_right(times, last))
            for node, (first, last) in self.plan.lifetimes.items()
        }

    def operation(self, source: Node) -> str:
        """A node that only the rewrites made has no number."""
        return f"{self.names[source]} {source.op}" if source in self.names else source.op

    def sources(self, step: Step) -> list[Node]:
        """In the traced order. Views cost nothing, so they are left out unless the kernel does nothing else."""
        sources = [node for node in step.sources if node.kind != "view"] or step.sources
        return sorted(sources, key=lambda node: self._order.get(node, 0))
