"""The plan: which kernels run, in which order, on which buffers. Both back ends start from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from hybrid.ir.base.sizes import Size, evaluate
from hybrid.ir.graph.nodes import Node, Origin
from hybrid.ir.kernel.kernels import Kernel

TURN_PREFIX = "turn #"  # of each loop's counter, so no dimension of an input may start with it


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One launch. A buffer is named by the node whose elements it holds, in row-major order."""

    kernel: Kernel
    buffers: tuple[Node, ...]
    nodes: tuple[Node, ...]  # the operations that it computes, operands first
    reasons: Mapping[Node, str]  # why each buffer that it writes could not stay in registers

    @property
    def name(self) -> str:
        """Its first few operations, with composites under their own names, as in `matmul_add_gelu`."""
        ops: list[str] = []
        for node in self.nodes:
            if node.op == "attend":  # what comes before it makes the scores
                ops.clear()
            if node.kind not in ("view", "source"):
                ops.insert(0 if node.kind == "contraction" else len(ops), node.label)
        return "_".join(list(dict.fromkeys(ops))[:6]) or "copy"

    @property
    def sources(self) -> tuple[Node, ...]:
        """The operations of the traced graph whose work it does, with those that were folded into its constants."""
        folded = (each for node in self.nodes for each in node.inputs if each.op == "constant")
        joined = (node for node in self.reasons if node.op == "concat")  # it writes a part in place
        found = (
            source for node in (*folded, *self.nodes, *joined) for source in node.sources if source.op != "constant"
        )
        return tuple(dict.fromkeys(found)) or self.nodes  # a change of layout may be the rewrites' own

    @property
    def origin(self) -> Origin:
        """Of its weightiest operation."""
        weights = {"contraction": 3, "pointwise": 1, "assemble": 1, "view": 0, "source": 0}
        return max(self.nodes or self.buffers, key=lambda node: weights.get(node.kind, 2)).principal.origin

    def __repr__(self) -> str:
        return f"{self.name} -> {', '.join(str(node.type) for node in self.reasons)}"


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `steps` `count` times. Their kernels see the turn as the named dimension `counter`."""

    counter: str
    count: Size
    steps: tuple[Step | Loop, ...]


def flattened(steps: tuple[Step | Loop, ...]) -> list[Step]:
    return [each for step in steps for each in ([step] if isinstance(step, Step) else flattened(step.steps))]


@dataclass(frozen=True, eq=False)
class Plan:
    """Inputs and outputs are distinct buffers; the rest are constants and temporaries."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    schedule: tuple[Step | Loop, ...]

    @cached_property
    def steps(self) -> list[Step]:
        """Every step once, loops' bodies included."""
        return flattened(self.schedule)

    def launches(self, dims: Mapping[str, int]) -> Iterator[tuple[Step, Mapping[str, int]]]:
        """The steps of one call in order, with loops unrolled, each with the dimensions that it sees."""

        def unroll(steps: tuple[Step | Loop, ...], dims: Mapping[str, int]) -> Iterator[tuple[Step, Mapping[str, int]]]:
            for step in steps:
                if isinstance(step, Step):
                    yield step, dims
                else:
                    for turn in range(evaluate(step.count, dims)):
                        yield from unroll(step.steps, {**dims, step.counter: turn})

        return unroll(self.schedule, dims)

    @cached_property
    def lifetimes(self) -> dict[Node, tuple[int, int]]:
        """For each temporary, the first and last entry of `schedule` that uses it."""
        spans: dict[Node, tuple[int, int]] = {}
        outside = {*self.inputs, *self.outputs}
        for time, entry in enumerate(self.schedule):
            for step in flattened((entry,)):
                for buffer in step.buffers:
                    if buffer.op != "constant" and buffer not in outside:
                        spans[buffer] = (spans.get(buffer, (time,))[0], time)
        return spans
