"""The plan: which kernels run, in which order, on which buffers. Both back ends start from it.

A plan is a small program over named dimensions. The inputs' shapes set some before it starts. `Assign`, `ReadSize` and
`Loop` set the others, the late ones, and may set them many times. A buffer whose size depends on a late dimension gets
its room whenever an entry writes to it, and keeps its contents as it grows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import Size, evaluate, leaves
from hybrid.ir.base.types import Condition, check_conditions
from hybrid.ir.graph.nodes import Node, Origin
from hybrid.ir.kernel.kernels import Kernel


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One launch. A buffer is named by the node whose elements it holds, in row-major order."""

    kernel: Kernel
    buffers: tuple[Node, ...]
    nodes: tuple[Node, ...]  # the operations that it computes, operands first
    reasons: Mapping[Node, str]  # why each buffer that it writes could not stay in registers

    @property
    def written(self) -> list[Node]:
        """The buffers that it writes."""
        return [node for node, buffer in zip(self.buffers, self.kernel.buffers, strict=True) if buffer.written]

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
class Assign:
    """Sets dimensions. All values are worked out before any is set."""

    values: Mapping[str, Size]


@dataclass(frozen=True, eq=False)
class ReadSize:
    """Sets a dimension to the one int64 in a temporary, which is never negative."""

    name: str
    buffer: Node


@dataclass(frozen=True, eq=False)
class Check:
    """Ends the call with a `ShapeError` unless all conditions hold. Each has its message."""

    conditions: Mapping[Condition, str]


@dataclass(frozen=True, eq=False)
class HostCall:
    """Fills the temporary `result` with what a Python function makes of the temporary `operand`."""

    function: Callable[[Array], Array]
    operand: Node
    result: Node


@dataclass(frozen=True, eq=False)
class Branch:
    """Runs `then` unless `test` is 0, and else `otherwise`."""

    test: Size
    then: Schedule
    otherwise: Schedule


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` with the dimension `counter` at 0, 1 and so on, until that reaches `count` or `going` is 0.

    Both are worked out before each turn. Without a count, only `going` ends the loop.
    """

    counter: str
    count: Size | None
    body: Schedule
    going: Size = 1


Entry: TypeAlias = Step | Assign | ReadSize | Check | HostCall | Branch | Loop
Schedule: TypeAlias = tuple[Entry, ...]


def nested(entry: Entry) -> Schedule:
    """The entries directly inside a branch or a loop."""
    if isinstance(entry, Branch):
        return (*entry.then, *entry.otherwise)
    return entry.body if isinstance(entry, Loop) else ()


def entries(schedule: Sequence[Entry]) -> Iterator[Entry]:
    """Every entry once, each branch and loop before what is in it."""
    for entry in schedule:
        yield entry
        yield from entries(nested(entry))


def flattened(schedule: Sequence[Entry]) -> list[Step]:
    """Every step once."""
    return [entry for entry in entries(schedule) if isinstance(entry, Step)]


def buffers_of(entry: Entry) -> tuple[Node, ...]:
    """The buffers that the entry itself uses, without those of what is in it."""
    if isinstance(entry, HostCall):
        return entry.operand, entry.result
    return entry.buffers if isinstance(entry, Step) else (entry.buffer,) if isinstance(entry, ReadSize) else ()


def used_within(entry: Entry) -> list[Node]:
    """The buffers that the entry or anything in it uses."""
    return list(dict.fromkeys(buffer for each in entries((entry,)) for buffer in buffers_of(each)))


def mapped(schedule: Sequence[Entry], change: Callable[[Entry], Sequence[Entry]]) -> Schedule:
    """With each entry that holds no others swapped for any number of entries."""
    changed: list[Entry] = []
    for entry in schedule:
        if isinstance(entry, Branch):
            changed.append(replace(entry, then=mapped(entry.then, change), otherwise=mapped(entry.otherwise, change)))
        elif isinstance(entry, Loop):
            changed.append(replace(entry, body=mapped(entry.body, change)))
        else:
            changed += change(entry)
    return tuple(changed)


def walk(schedule: Schedule, dims: MutableMapping[str, int]) -> Iterator[Step | ReadSize | HostCall]:
    """What one call does, in order, while `dims` is kept up to date. The caller carries out a `ReadSize`."""
    for entry in schedule:
        if isinstance(entry, Assign):
            dims.update({name: evaluate(size, dims) for name, size in entry.values.items()})
        elif isinstance(entry, Check):
            check_conditions(entry.conditions, dims)
        elif isinstance(entry, Branch):
            yield from walk(entry.then if evaluate(entry.test, dims) else entry.otherwise, dims)
        elif isinstance(entry, Loop):
            turn = 0
            while (entry.count is None or turn < evaluate(entry.count, dims)) and evaluate(entry.going, dims):
                dims[entry.counter] = turn
                yield from walk(entry.body, dims)
                turn += 1
        else:
            yield entry


@dataclass(frozen=True, eq=False)
class Plan:
    """Inputs and outputs are distinct buffers; the rest are constants and temporaries.

    The inputs' shapes must meet `conditions`. An output has the shape that the dimensions give it when the call ends.
    A step may write to an input, which is then state. On the GPU, such an input is among the outputs too.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    schedule: Schedule
    conditions: Mapping[Condition, str] = field(default_factory=dict)

    @cached_property
    def steps(self) -> list[Step]:
        """Every step once, those in branches and loops included."""
        return flattened(self.schedule)

    @cached_property
    def late_dims(self) -> frozenset[str]:
        """The dimensions that entries set."""
        names: set[str] = set()
        for entry in entries(self.schedule):
            match entry:
                case Assign(values):
                    names.update(values)
                case ReadSize(name) | Loop(name):
                    names.add(name)
        return frozenset(names)

    def is_late(self, size: Size) -> bool:
        """Whether the inputs' shapes alone do not give this size."""
        return any(atom.args[0] in self.late_dims for atom in leaves(size) if atom.kind == "dim")

    def launches(self, dims: Mapping[str, int]) -> Iterator[tuple[Step, Mapping[str, int]]]:
        """The steps of one call in order, each with the dimensions that it sees, if no size depends on data."""
        seen = dict(dims)
        for entry in walk(self.schedule, seen):
            assert isinstance(entry, Step)
            yield entry, dict(seen) if self.late_dims else dims

    @cached_property
    def lifetimes(self) -> dict[Node, tuple[int, int]]:
        """For each temporary, by first use, the span in which it is needed. Time counts the entries with buffers."""
        spans: dict[Node, tuple[int, int]] = {}
        loops: list[tuple[int, int]] = []

        def visit(schedule: Schedule, time: int) -> int:
            for entry in schedule:
                start, time = time, visit(nested(entry), time)
                if isinstance(entry, Loop):
                    loops.append((start, time - 1))
                for buffer in buffers_of(entry):
                    spans[buffer] = (spans.get(buffer, (time,))[0], time)
                time += bool(buffers_of(entry))
            return time

        visit(self.schedule, 0)
        outside = {*self.inputs, *self.outputs}
        spans = {node: span for node, span in spans.items() if node.op != "constant" and node not in outside}
        for start, end in loops:  # what crosses the edge of a loop is needed in all its turns
            for node, (first, last) in spans.items():
                if first < start <= last or first <= end < last:
                    spans[node] = (min(first, start), max(last, end))
        return dict(sorted(spans.items(), key=lambda item: item[1][0]))
