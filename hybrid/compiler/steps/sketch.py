"""Sketches: what a step's traces did, without the numbers, so that a later trace finds its program at once.

The sketches of a step form a tree, with one path for each sequence of operations. A trace that repeats an earlier
one only walks its path: it infers no type, and ends at the same stroke, which knows the program.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.types import TensorType, replaced
from hybrid.ir.graph.builder import Builder, constant, emit
from hybrid.ir.graph.nodes import Graph, Node, ancestors

OFFSET_OPS = ("slice", "place")  # their `starts` count among the numbers
_CHECKING_OPS = ("take", "scatter", "bounded")


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Stroke(Node):
    """A node of a sketch. Besides operations there are "move", to another device, and "host", a call of Python."""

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


class Family:
    """The program for graphs that differ only in their numbers. Those that have ever differed are its last inputs."""

    program: Program

    def __init__(self, first: list[Any]) -> None:
        self.first = first
        self.varying: list[int] = []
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

    def work(self, values: Mapping[Stroke, Any], varying: Sequence[int]) -> Work:
        """The graph. Its inputs are `inputs`, and then the varying numbers."""
        with Builder().active() as builder:
            copies: dict[Node, Node] = {x: builder.parameter(f"input{n}", x.type) for n, x in enumerate(self.inputs)}
            given: dict[Stroke, dict[int, Node]] = {}
            for position in varying:
                stroke, axis = self._owners[position]
                number_type = stroke.type if stroke.op == "constant" else TensorType(int64, ())
                given.setdefault(stroke, {})[axis] = builder.parameter(f"number{position}", number_type)
            for stroke in self.strokes:
                builder.origin, operands = stroke.origin, tuple(copies[each] for each in stroke.inputs)
                if stroke.op == "host":
                    call = partial(values[stroke])  # equal to no other, so that no two calls are merged
                    copies[stroke] = emit("result", emit("host", *operands, function=call), index=0)
                elif stroke.op != "input":
                    copies[stroke] = _copy(builder, stroke, operands, values.get(stroke, ()), given.get(stroke, {}))
        graph = builder.finish([copies[x] for x in (*self.results, *(new for _, new in self.updates))])
        updates = {number: self.inputs.index(old) for number, (old, _) in enumerate(self.updates, len(self.results))}
        return Work(graph.updating(updates), self.on_gpu)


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


class Sketchbook:
    """The sketches of a step for one set of input types, and their programs."""

    MAX_STROKES = 500_000  # past this the sketches are dropped, though not the programs

    def __init__(self) -> None:
        self.programs: list[Program] = []
        self._families: dict[object, Family] = {}
        self._last: Outline | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._root, self.strokes = Stroke("input", (), {}, TensorType(int64, ())), 0

    def root(self) -> Stroke:
        """Where each trace starts."""
        if self.strokes > self.MAX_STROKES:
            self._start_afresh()
        return self._root

    def prepared(
        self,
        end: Stroke,
        results: tuple[Stroke, ...],
        updates: tuple[tuple[Stroke, Stroke], ...],
        values: Mapping[Stroke, Any],
        compile: Callable[[Work, str], Program],
    ) -> tuple[Outline, list[Any]]:
        """The outline of a trace, whose family then has a program for it, and the trace's numbers."""
        outline = end.outlines.get((results, updates))
        if outline is None:
            outline = end.outlines[results, updates] = Outline(end, results, updates)
            outline.family = self._families.setdefault(outline.structure(), Family(outline.numbers(values)))
        family, numbers = outline.family, outline.numbers(values)
        if (changed := family.changed(numbers)) or not family.compiled:
            why = f"a number at {outline.owner(changed[0]).origin} varies" if changed else self._difference(outline)
            varying = [*family.varying, *changed]
            family.program = compile(outline.work(values, varying), why)
            family.varying, family.compiled = varying, True
            self.programs.append(family.program)
        self._last = outline
        return outline, numbers

    def _difference(self, outline: Outline) -> str:
        before = self._last.strokes if self._last else []
        for old, new in zip(before, outline.strokes, strict=False):
            if (old.op, old.type) != (new.op, new.type):
                return f"the step computes {new.type} by {new.op}, and no longer {old.type} by {old.op} ({new.origin})"
        return "the step does other work"
