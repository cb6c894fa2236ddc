"""The boxes of the report's graph: operations inside kernels inside modules, and the wires between operations."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeAlias

from hybrid.inspect.flow import Block, blocks_of, size_text
from hybrid.inspect.index import Index, read, written
from hybrid.ir.base.sizes import Size, dim
from hybrid.ir.graph.nodes import Node, Origin
from hybrid.ir.graph.ports import dims_in
from hybrid.ir.plan.steps import Assign, HostCall, ReadSize, Schedule, Step

_MAX_DEPTH = 12
_MAX_CHILDREN, _RANGE_LENGTH = 48, 24  # a group with more children than the first is cut into ranges


@dataclass(eq=False, repr=False)
class Box:
    """A leaf is an "input", "output", "op", "size" or "host", and a group a "kernel", "module", "region" or "range".

    Children come in an order in which wires only run forwards.
    """

    kind: str
    label: str
    children: list[Box] = field(default_factory=list)
    kernel: int | None = None
    nodes: list[Node] = field(default_factory=list)  # a leaf's: it stands for the last one's value
    operands: dict[Box, None] = field(default_factory=dict)
    module: str = ""  # the full path of a module, or of the one that a region lies in

    def walk(self) -> Iterator[Box]:
        """Itself and all inside it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


_Placed: TypeAlias = tuple[list[str], Box]  # a box, after the path of its module


def diagram_of(index: Index) -> Box:
    plan, graph, drawing = index.plan, index.graph, _Drawing(index)
    inputs = [Box("input", index.buffer(node), nodes=[node]) for node in plan.inputs]
    drawing.makers.update({box.nodes[0]: [box] for box in inputs})
    boxes = _nested(drawing.boxes_of(plan.schedule), 0)
    # State that is written in place is an output only in the graph.
    results = {graph.output_names[each.output]: plan.inputs[each.input] for each in graph.states}
    results = {index.buffer(node): node for node in plan.outputs} | {
        name: node for name, node in results.items() if node in index.writers
    }
    outputs = [
        Box("output", name, nodes=[node], operands={box: None for box in drawing.makers[node] if box.kind != "input"})
        for name, node in results.items()
    ]
    return Box("module", "", _in_ranges([*inputs, *boxes, *outputs]))


class _Drawing:
    """Follows a plan once. Wires run only forwards, so none shows what a loop's iteration takes from the one before."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.makers: defaultdict[Node, list[Box]] = defaultdict(list)
        self._readings: dict[str, dict[Box, None]] = {}  # by dimension, the boxes that read what it comes from

    def _sources(self, sizes: tuple[Size, ...]) -> dict[Box, None]:
        return {box: None for name in sorted(dims_in(sizes)) for box in self._readings.get(name, ())}

    def _leaf(self, kind: str, label: str, operand: Node) -> _Placed:
        return _path(operand.origin), Box(kind, label, nodes=[operand], operands=dict.fromkeys(self.makers[operand]))

    def boxes_of(self, schedule: Schedule) -> list[_Placed]:
        placed: list[_Placed] = []
        for entry in schedule:
            match entry:
                case Step():
                    given = self._sources(tuple(size for node in read(entry) for size in node.shape))
                    sizes = self._sources(tuple(size for node in written(entry) for size in node.shape))
                    placed.append((_path(entry.origin), box := _kernel(self._index.numbers[entry], entry, self.makers)))
                    box.children[0].operands.update({each: None for each in sizes if each not in given})
                case Assign(values):
                    self._readings.update({name: self._sources((size,)) for name, size in values.items()})
                case ReadSize(name, buffer):
                    placed.append(self._leaf("size", f"read {size_text(dim(name))}", buffer))
                    self._readings[name] = {placed[-1][1]: None}
                case HostCall(_, operand, result):
                    placed.append(self._leaf("host", "Python", operand))
                    self.makers[result] = [placed[-1][1]]
            placed += self._regions(blocks_of(entry))
        return placed

    def _regions(self, blocks: list[Block]) -> Iterator[_Placed]:
        """The sides of a branch know nothing of each other, and what follows may read from both."""
        before, after = self.makers, defaultdict(list, self.makers) if blocks else self.makers
        for heading, schedule, sizes in blocks:
            self.makers, tests = defaultdict(list, before), self._sources(sizes)
            if inside := self.boxes_of(schedule):
                path = min((each for each, _ in inside if each), default=[])
                while not all(each[: len(path)] == path for each, _ in inside if each):
                    path = path[:-1]
                region = Box("region", heading, _in_ranges(_nested(inside, len(path))), module=".".join(path))
                next(box for box in region.walk() if not box.children).operands.update(tests)
                yield path, region
            after.update({node: list(dict.fromkeys([*after[node], *boxes])) for node, boxes in self.makers.items()})
        self.makers = after


def _kernel(number: int, step: Step, makers: defaultdict[Node, list[Box]]) -> Box:
    """A composite's parts are one box, and views are only wires. Adds the boxes that write buffers to `makers`."""
    boxes: dict[Node, Box] = {}
    feeding: dict[Node, dict[Box, None]] = {}
    for node in step.nodes:
        operands = {box: None for each in node.inputs for box in feeding.get(each, makers.get(each, ()))}
        if node.kind not in ("view", "source"):
            key = node.composite or node
            label = key.op if node.composite else node.label
            box = boxes[key] = boxes.pop(key) if key in boxes else Box("op", label, kernel=number)  # now the last
            box.nodes.append(node)
            box.operands.update({each: None for each in operands if each is not box})
            operands = {box: None}
        feeding[node] = operands
    ops = list(boxes.values()) or [Box("op", "copy", kernel=number, nodes=[*step.nodes] or written(step)[:1])]
    wired = {operand for box in ops for operand in box.operands}
    ops[-1].operands.update({box: None for node in read(step) for box in makers.get(node, ()) if box not in wired})
    for buffer in written(step):
        parts = [buffer] if buffer in feeding else buffer.inputs
        own = [box for part in parts for box in feeding.get(part, ()) if box.kernel == number]
        makers[buffer] = [*makers[buffer], *(own or ops[-1:])]
    return Box("kernel", step.name, ops, number)


def _path(origin: Origin) -> list[str]:
    """A number stays with its list's name, as in `layers.3`. What lies deeper than the limit is one part."""
    parts = re.findall(r"(?!\d+\.)[^.]+\.\d+(?![^.])|[^.]+", origin.module)
    return parts if len(parts) <= _MAX_DEPTH else [*parts[:_MAX_DEPTH], ".".join(parts[_MAX_DEPTH:])]


def _nested(kernels: Sequence[_Placed], depth: int) -> list[Box]:
    """A module is a run of kernels, so one that is called twice shows twice, and no wire leads back into it."""
    boxes = []
    for name, run in groupby(kernels, key=lambda pair: pair[0][depth : depth + 1]):
        members = list(run)
        children = _nested(members, depth + 1) if name else [box for _, box in members]
        if name and len(children) > 1:
            children = [Box("module", name[0], _in_ranges(children), module=".".join(members[0][0][: depth + 1]))]
        elif name and children[0].kind == "module":
            children[0].label = f"{name[0]}.{children[0].label}"
        boxes += children
    return boxes


def _in_ranges(boxes: list[Box]) -> list[Box]:
    """Keeps each layout small, and a long flat graph readable."""
    while len(boxes) > _MAX_CHILDREN:
        runs = [boxes[start : start + _RANGE_LENGTH] for start in range(0, len(boxes), _RANGE_LENGTH)]
        boxes = [Box("range", _span(run), run) if len(run) > 1 else run[0] for run in runs]
    return boxes


def _span(boxes: list[Box]) -> str:
    numbers = [each.kernel for box in boxes for each in box.walk() if each.kind == "kernel"]
    return f"kernels {numbers[0]} to {numbers[-1]}" if numbers else f"{boxes[0].label} to {boxes[-1].label}"
