"""Programs with dynamic sizes, which serve the traces of a step that differ only in their sizes and numbers.

The step's Python always sees real sizes. A program serves a trace if its formulas give just that trace's sizes, so
whatever Python made of a size, a comparison included, is checked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program
from hybrid.compiler.steps.formulas import GIVEN, Formulas, size_attributes, sizes_of
from hybrid.compiler.steps.outlines import Outline, Stroke, Work, constant_of
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.sizes import Shape, evaluate
from hybrid.ir.base.types import Condition
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import dims_in

_MAX_KINDS = 256  # the least recently used one beyond these is dropped
_MAX_SAMPLES = 32


class Sample(NamedTuple):
    """What a trace has beyond its kind: the sizes of each stroke, its numbers, and the shape of each result."""

    sizes: list[Shape]
    numbers: list[Any]
    shapes: list[Shape]


class Template:
    program: Program
    conditions: list[Condition]

    def __init__(self, outline: Outline, samples: Sequence[Sample], declared: Mapping[Any, Collection[int]]) -> None:
        formulas = Formulas(outline.strokes, [each.sizes for each in samples], declared)
        self.sizes, self.places, self._numbers = formulas.sizes, formulas.places, samples[-1].numbers
        self._flat = list(chain.from_iterable(self.sizes))
        # A dimension that is no axis of an input comes as the length of an empty array.
        self.loose = [name for name, (at, _) in self.places.items() if outline.strokes[at].op != "input"]
        resized = {x for x, sizes in zip(outline.strokes, self.sizes, strict=True) if x.op in GIVEN and dims_in(sizes)}
        resized |= _made_of_counts(outline, self._numbers, formulas.counts())
        constants = [position for position, number in enumerate(self._numbers) if type(number) is bytes]
        self.varying = [
            position
            for position in constants
            if outline.owner(position) in resized or len({each.numbers[position] for each in samples}) > 1
        ]
        self._fixed = sorted(set(constants).difference(self.varying))

    def dims_for(self, sample: Sample) -> dict[str, int] | None:
        """The dimensions at which the program does just what the trace did, if there are any."""
        dims: dict[str, Any] = {name: sample.sizes[stroke][at] for name, (stroke, at) in self.places.items()}
        values = {size: evaluate(size, dims) for size in set(self._flat)}
        fits = (
            list(map(values.__getitem__, self._flat)) == list(chain.from_iterable(sample.sizes))
            and all(sample.numbers[position] == self._numbers[position] for position in self._fixed)
            and min(dims.values(), default=0) >= 0
            and all(each.holds(dims) for each in self.conditions)
        )
        return dims if fits else None


def _made_of_counts(outline: Outline, numbers: Sequence[Any], counts: set[int]) -> set[Stroke]:
    """The constants that look as if Python had made them from such a count, as a mean or a variance does."""
    likely = [value for n in counts if n > 1 for value in (n, n - 1, 1 / n, n / (n - 1)) if value != 1]
    exponents = {each.inputs[1] for each in outline.strokes if each.op == "pow"}
    found = set()
    for position, number in enumerate(numbers if likely else ()):
        if (owner := outline.owner(position)).op == "constant" and owner.type.numel == 1 and owner not in exponents:
            value = abs(float(constant_of(owner, (number,)).item()))
            if any(math.isclose(value, each, rel_tol=1e-6) for each in likely):
                found.add(owner)
    return found


class Kind:
    """The traces that do the same operations."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []  # those that were compiled
        self.template: Template | None = None
        self.obstacle = ""  # why the last attempt at one failed


def _skeleton(outline: Outline) -> object:
    """Sizes of 0 and 1 are never dynamic, since operations treat them differently."""
    index: dict[Node, int] = {stroke: number for number, stroke in enumerate(outline.strokes)}
    operations = tuple(
        (
            *(x.op, x.dtype, tuple([size if size in (0, 1) else None for size in x.shape]), *map(index.get, x.inputs)),
            *(pair for pair in x.attrs.items() if pair[0] not in size_attributes(x.op)),
        )
        for x in outline.strokes
    )
    ends = (tuple(map(index.get, each)) for each in (outline.results, *outline.updates))
    return operations, outline.on_gpu, outline.strokes[-1].origin.module, *ends


class Templates:
    """Those of one step."""

    def __init__(self) -> None:
        self._kinds: dict[object, Kind] = {}

    def kind_of(self, outline: Outline) -> Kind:
        skeleton = _skeleton(outline)
        kind = self._kinds[skeleton] = self._kinds.pop(skeleton, Kind())
        if len(self._kinds) > _MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return kind


def serve(
    kind: Kind,
    outline: Outline,
    values: Mapping[Stroke, Any],
    declared: Mapping[Any, Collection[int]],
    compile: Callable[[Work], Program],
) -> bool:
    """Gives the outline's family a dynamic program, unless its sizes have never varied or cannot be dynamic."""
    sizes = [sizes_of(each, values) for each in outline.strokes]
    sample = Sample(sizes, outline.numbers(values), [each.shape for each in outline.strokes])
    if kind.template is None or (dims := kind.template.dims_for(sample)) is None:
        kind.samples, dims = [*kind.samples[-_MAX_SAMPLES:], sample], None
        attempts = [] if declared.keys().isdisjoint(outline.inputs) else [declared]
        attempts += [{}] if any(each.shapes != sample.shapes for each in kind.samples) else []
        for axes in attempts:
            try:
                kind.template, dims = _compiled(outline, values, kind.samples, axes, compile)
                break
            except Exception as error:  # fixed sizes always do, and any fault that is not due to these recurs there
                kind.obstacle = str(error) or type(error).__name__
    if kind.template is None or dims is None:
        return False
    family, template = outline.family, kind.template
    family.program, family.first, family.varying = template.program, sample.numbers, template.varying
    family.loose, family.compiled = [np.empty((dims[name], 0), np.float32) for name in template.loose], True
    return True


def _compiled(
    outline: Outline,
    values: Mapping[Stroke, Any],
    samples: Sequence[Sample],
    declared: Mapping[Any, Collection[int]],
    compile: Callable[[Work], Program],
) -> tuple[Template, dict[str, int]]:
    if any(0 in shape for shape in samples[-1].shapes):  # products with 0 say nothing about their other factors
        raise ShapeError("it has a tensor without elements")
    template = Template(outline, samples, declared)
    work = outline.work(values, template.varying, template.sizes, template.loose)
    regions = (region.graph for node in work.graph.all_nodes() for region in node.regions)
    conditions = (condition for graph in (work.graph, *regions) for condition in graph.conditions)
    template.conditions = [each for each in conditions if dims_in(each.size) <= template.places.keys()]
    if (dims := template.dims_for(samples[-1])) is None:
        raise ShapeError("no formula for its sizes was found")
    template.program = compile(work)
    return template, dims
