"""The strokes that a step's traces are made of, and the graph for the part of them that some results need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program
from hybrid.compiler.steps import loops
from hybrid.compiler.steps.formulas import GIVEN, with_sizes
from hybrid.core.capture import Trace, outside_trace
from hybrid.ir.base.dtypes import Array, DType, float32, int64
from hybrid.ir.base.sizes import Shape, dim
from hybrid.ir.base.types import TensorType, replaced
from hybrid.ir.graph.builder import Builder, constant, emit
from hybrid.ir.graph.nodes import Graph, Node, ancestors
from hybrid.ir.graph.ports import input_shape

OFFSET_OPS = ("slice", "place")  # their `starts` count among the numbers
_CHECKING_OPS = ("take", "scatter", "bounded")


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Stroke(Node):
    """A node of a sketch. Besides operations there are "move", to another device, "host", a call of Python, and
    "call", of a function with loops.
    """

    position: int = 0
    on_gpu: bool | None = None  # None if it is made from numbers alone, and so follows the tensors that it meets
    known: bool = False  # it depends on no input
    earlier_checks: tuple[Stroke, ...] = ()
    channels_last: bool = False  # it is an image on the CPU that a convolution or a pooling leaves so
    following: dict[object, Stroke] = field(default_factory=dict)
    leaps: dict[object, tuple[Stroke, dict[Stroke, Any], list[Stroke]]] = field(default_factory=dict)
    outlines: dict[object, Outline] = field(default_factory=dict)  # of the traces that ended here

    @property
    def checks(self) -> tuple[Stroke, ...]:
        """The strokes of its path, up to and with this one, that raise on a bad index."""
        return (*self.earlier_checks, self) if self.op in _CHECKING_OPS else self.earlier_checks


class Work(NamedTuple):
    """A graph to compile."""

    graph: Graph
    on_gpu: bool
    obstacle: str = ""  # why its sizes are fixed, though they vary


class Family:
    """The program for graphs that differ only in their numbers. Those that have ever differed are its last inputs."""

    program: Program

    def __init__(self, first: list[Any]) -> None:
        self.first = first
        self.varying: list[int] = []
        self.loose: list[Array] = []  # what a dynamic program takes after them
        self.compiled = False

    def changed(self, numbers: list[Any]) -> list[int]:
        """The positions of the numbers that the program holds as constants, but should not."""
        expected = self.first.copy()
        for position in self.varying:
            expected[position] = numbers[position]
        if expected == numbers:
            return []
        return [position for position, number in enumerate(numbers) if number != expected[position]]


class Outline:
    """The part of a sketch that some results need."""

    family: Family

    def __init__(self, end: Stroke, results: Sequence[Stroke], updates: Sequence[tuple[Stroke, Stroke]]) -> None:
        """`updates` pairs inputs with their new values. A check runs even if nothing needs its result."""
        needed: set[Any] = set(ancestors([*results, *chain.from_iterable(updates)]))
        for check in reversed(end.checks):
            if check not in needed:
                results = (*results, check)
                needed.update(ancestors([check], stop=needed.__contains__))
        self.strokes: list[Stroke] = sorted(needed, key=lambda stroke: stroke.position)
        self.results, self.updates = results, updates
        self.inputs = [each for each in self.strokes if each.op == "input"]
        self.on_gpu = any(each.on_gpu for each in self.strokes)
        self._numbered = [each for each in self.strokes if each.op in ("constant", *OFFSET_OPS)]
        self._owners = [(x, axis) for x in self._numbered for axis in range(len(x.attrs.get("starts", [0])))]

    def structure(self) -> object:
        """Equal for outlines that one family can serve, whatever else their traces did."""
        index: dict[Node, int] = {stroke: number for number, stroke in enumerate(self.strokes)}
        operations = tuple(
            (x.op, x.type, *map(index.get, x.inputs), *(pair for pair in x.attrs.items() if pair[0] != "starts"))
            for x in self.strokes
        )
        ends = (tuple(map(index.get, each)) for each in (self.results, *self.updates))
        return operations, self.on_gpu, *ends

    def numbers(self, values: Mapping[Stroke, Any]) -> list[Any]:
        """The bytes of each constant, and the start of each slice along each axis."""
        return list(chain.from_iterable(map(values.__getitem__, self._numbered)))

    def owner(self, position: int) -> Stroke:
        """The stroke that a number belongs to."""
        return self._owners[position][0]

    def as_array(self, position: int, number: Any) -> Any:
        return constant_of(self.owner(position), (number,)) if type(number) is bytes else np.array(number, np.int64)

    def work(
        self,
        values: Mapping[Stroke, Any],
        varying: Sequence[int],
        formulas: Sequence[Shape] = (),
        loose: Sequence[str] = (),
    ) -> Work:
        """The graph. Its inputs are `inputs`, then the varying numbers, and then an empty array for each `loose` name.

        `formulas` stand in for the sizes that each stroke states.
        """
        trace, sizes = Trace(), dict(zip(self.strokes, formulas, strict=False))
        builder = trace.builder
        with outside_trace(), trace.active():
            copies: dict[Node, Node] = {
                x: _parameter(builder, f"input{n}", x.dtype, sizes.get(x, x.shape)) for n, x in enumerate(self.inputs)
            }
            given: dict[Stroke, dict[int, Node]] = {}
            for position in varying:
                stroke, axis = self._owners[position]
                dtype, shape = (
                    (stroke.dtype, sizes.get(stroke, stroke.shape)) if stroke.op == "constant" else (int64, ())
                )
                given.setdefault(stroke, {})[axis] = _parameter(builder, f"number{position}", dtype, shape)
            for name in loose:
                builder.parameter(name, TensorType(float32, (dim(name), 0)))
            called: dict[Node, list[Node]] = {}
            for stroke in self.strokes:
                builder.origin = trace.origin = stroke.origin
                if stroke.op == "result":
                    copies[stroke] = called[stroke.inputs[0]][stroke.attrs["index"]]
                    continue
                operands = tuple(copies[each] for each in stroke.inputs)
                if stroke.op == "call":
                    called[stroke] = loops.traced(operands, **stroke.attrs)
                elif stroke.op == "host":
                    call = partial(values[stroke])  # equal to no other, so that no two calls are merged
                    copies[stroke] = emit("result", emit("host", *operands, function=call), index=0)
                elif formulas and stroke.op not in (*GIVEN, "move"):
                    copies[stroke] = builder.add(stroke.op, operands, with_sizes(stroke, sizes[stroke]))
                elif stroke.op != "input":
                    copies[stroke] = _copy(builder, stroke, operands, values.get(stroke, ()), given.get(stroke, {}))
            positions = [self.inputs.index(old) for old, _ in self.updates]
            olds = [builder.parameters[position] for position in positions]
            news = [_shaped(copies[new], old.shape) for old, (_, new) in zip(olds, self.updates, strict=True)]
        graph = builder.finish([*(copies[each] for each in self.results), *news])
        return Work(graph.updating(dict(enumerate(positions, len(self.results)))), self.on_gpu)


def _parameter(builder: Builder, name: str, dtype: DType, shape: Shape) -> Node:
    return _shaped(builder.parameter(name, TensorType(dtype, input_shape(name, shape))), shape)


def _shaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else emit("reshape", node, shape=shape)


def _copy(builder: Builder, stroke: Stroke, operands: tuple[Node, ...], numbers: Any, given: dict[int, Node]) -> Node:
    if stroke.op == "move":
        return operands[0]
    if stroke.op == "constant":
        return given.get(0) or constant(constant_of(stroke, numbers))
    if stroke.op not in OFFSET_OPS:
        return builder.add(stroke.op, operands, stroke.attrs, stroke.type)
    if not given:
        return builder.add(stroke.op, operands, {**stroke.attrs, "starts": numbers}, stroke.type)
    # Along the axes whose start varies, the slice is whole, and elements are picked by index.
    whole, shape, steps = operands[0], operands[-1].shape if operands[1:] else stroke.shape, stroke.attrs["steps"]
    region: dict[str, Any] = {"starts": numbers, "steps": steps, "shape": shape}
    for axis in given:
        full = {"starts": 0, "steps": 1, "shape": whole.shape[axis]}
        region = {name: replaced(sizes, axis, full[name]) for name, sizes in region.items()}
    indices = [(a, emit("add", emit("mul", emit("iota", length=shape[a]), steps[a]), at)) for a, at in given.items()]
    picks = [emit("slice", whole, **region)]
    for axis, index in indices:
        picks.append(emit("take", picks[-1], index, axis=axis))
    if stroke.op == "slice":
        return picks[-1]
    value = operands[1]
    for (axis, index), source in reversed(list(zip(indices, picks, strict=False))):
        value = emit("scatter", source, index, value, axis=axis, combine="set")
    return emit("place", whole, value, starts=region["starts"], steps=region["steps"])


def constant_of(stroke: Stroke, numbers: tuple[bytes]) -> Any:
    """A constant's array, from what a trace noted for it."""
    return np.frombuffer(numbers[0], stroke.dtype.numpy).reshape(stroke.shape)
