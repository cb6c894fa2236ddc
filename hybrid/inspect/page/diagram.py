"""The boxes of the report's graph: operations inside kernels inside modules, and the wires between operations."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from hybrid.inspect.index import Index, read, written
from hybrid.ir.graph.nodes import Node
from hybrid.ir.plan.steps import Step

_MAX_DEPTH = 12
_MAX_CHILDREN, _RANGE_LENGTH = 48, 24  # a group with more children than the first is cut into ranges


@dataclass(eq=False, repr=False)
class Box:
    """`kind` is "input", "output" or "op" for a leaf, and "kernel", "module" or "range" for a group.

    Children come in an order in which wires only run forwards.
    """

    kind: str
    label: str
    children: list[Box] = field(default_factory=list)
    kernel: int | None = None
    nodes: list[Node] = field(default_factory=list)  # a leaf's: it stands for the last one's value
    operands: dict[Box, None] = field(default_factory=dict)

    def walk(self) -> Iterator[Box]:
        """Itself and all inside it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


def diagram_of(index: Index) -> Box:
    plan = index.plan
    inputs = [Box("input", index.buffer(node), nodes=[node]) for node in plan.inputs]
    makers: defaultdict[Node, list[Box]] = defaultdict(list, {box.nodes[0]: [box] for box in inputs})
    kernels = [(_path(step), _kernel(number, step, makers)) for number, step in enumerate(plan.steps)]
    outputs = [Box("output", index.buffer(n), nodes=[n], operands=dict.fromkeys(makers[n])) for n in plan.outputs]
    return Box("module", "", _in_ranges([*inputs, *_nested(kernels, 0), *outputs]))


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


def _path(step: Step) -> list[str]:
    """A number stays with its list's name, as in `layers.3`."""
    return [part for part in re.split(r"\.(?!\d+(?:\.|$))", step.origin.module, maxsplit=_MAX_DEPTH) if part]


def _nested(kernels: Sequence[tuple[list[str], Box]], depth: int) -> list[Box]:
    """A module is a run of kernels, so one that is called twice shows twice, and no wire leads back into it."""
    boxes = []
    for name, run in groupby(kernels, key=lambda pair: pair[0][depth : depth + 1]):
        members = list(run)
        children = _nested(members, depth + 1) if name else [box for _, box in members]
        if name and len(children) > 1:
            children = [Box("module", name[0], _in_ranges(children))]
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
