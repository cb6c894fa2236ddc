"""Formulas for the sizes of a step, worked out from traces that differ in nothing else.

Each size that may vary starts as an unknown, and the type rules say which of those must agree. What they leave open
is guessed. A wrong guess costs a compilation and never a wrong result, since each call is compared with the formulas.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, TypeAlias

from hybrid.compiler.steps import loops
from hybrid.ir.base.sizes import (
    Atom,
    Shape,
    Size,
    as_atom,
    dim,
    evaluate,
    leaves,
    of_atom,
    product,
    stride_of,
    substitute,
)
from hybrid.ir.base.types import Several, TensorType
from hybrid.ir.graph.builder import Builder, infer
from hybrid.ir.graph.nodes import Node
from hybrid.ir.ops.primitives import OPERATIONS

Series: TypeAlias = tuple[int, ...]  # one size, in each of the traces
Hints: TypeAlias = Callable[[], Sequence[Size]]
GIVEN = ("input", "constant")


@functools.cache
def size_attributes(op: str) -> tuple[str, ...]:
    kinds = OPERATIONS[op].attributes if op in OPERATIONS else {}
    return tuple(name for name, kind in kinds.items() if kind in ("size", "size[]", "pair[]"))


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for part in value:
            yield from _flat(part)
    else:
        yield value


def sizes_of(stroke: Node, values: Mapping[Any, Any]) -> Shape:
    """The sizes that a stroke states itself, and does not get from its operands."""
    if stroke.op in GIVEN:
        return stroke.shape
    names = size_attributes(stroke.op)
    return tuple(_flat(tuple(values[stroke] if name == "starts" else stroke.attrs[name] for name in names)))


def with_sizes(stroke: Node, sizes: Shape) -> Mapping[str, Any]:
    """Its attributes, with others in the place of what `sizes_of` lists."""
    rest = iter(sizes)

    def filled(value: Any) -> Any:
        return tuple(map(filled, value)) if isinstance(value, tuple) else next(rest)

    return {**stroke.attrs, **{name: filled(stroke.attrs[name]) for name in size_attributes(stroke.op)}}


def _needed_fixed(stroke: Node, types: Mapping[Node, TensorType]) -> Shape:
    """The sizes of a kernel."""
    if stroke.op == "overlap_add":
        return (types[stroke.inputs[0]].shape[stroke.attrs["axis"] + 1],)
    return types[stroke.inputs[1]].shape if stroke.op == "conv" else ()


class Formulas:
    """`sizes` has those of each stroke, and `places` a stroke and a position at which each dimension can be read.

    `declared` names axes of inputs that are to be dynamic even if they are the same in all the traces.
    """

    def __init__(
        self, strokes: Sequence[Node], traces: Sequence[Sequence[Any]], declared: Mapping[Any, Collection[int]]
    ) -> None:
        self._values: list[dict[str, int]] = [{} for _ in traces]
        self._places: dict[Atom, tuple[int, int]] = {}
        self._bound: dict[Atom, Size] = {}
        self._open: dict[Atom, Hints] = {}  # the unknowns that are no axis of an input
        self._axes: list[Size] = []
        self._equations: list[Size] = []  # each is 0, and could not be solved yet
        self._types: dict[Node, TensorType] = {}
        self._extents: dict[Size, None] = {}
        self._latent = False  # whether a dimension has yet to change, so that a steady size may still follow it
        table = [list(zip(*sizes, strict=True)) for sizes in zip(*traces, strict=True)]
        stated = {n: self._of_input(n, table[n], declared.get(x, ())) for n, x in enumerate(strokes) if x.op == "input"}
        for number, stroke in enumerate(strokes):
            self._fix(_needed_fixed(stroke, self._types))
            operands = [self._resolved_type(self._types[each]) for each in stroke.inputs]
            if number not in stated:
                stated[number] = self._stated(number, stroke, operands, table[number])
            self._types[stroke] = self._inferred(stroke, operands, stated[number])
            self._extents |= dict.fromkeys(self._types[stroke].shape)
        self._guess()
        self.sizes = [tuple(map(self._resolved, stated[number])) for number in range(len(strokes))]
        self.places = {atom.args[0]: place for atom, place in self._places.items() if atom not in self._bound}

    def counts(self) -> set[int]:
        """In the last trace, the products of axes that follow a dimension which has yet to change."""
        products: set[Size] = set()
        for shape in {self._resolved_type(each).shape for each in set(self._types.values())} if self._latent else ():
            found: set[Size] = {1}
            for size in shape:
                found |= {size * each for each in found}
            products |= found
        series = (self._series(each) for each in products if not isinstance(each, int))
        return {each[0] for each in series if len(set(each)) == 1}

    # Unknowns

    def _series(self, size: Size) -> Series:
        return tuple(evaluate(size, values) for values in self._values)

    def _new(self, place: tuple[int, int], series: Series, hints: Hints | None) -> Size:
        size = dim(name := f"n{len(self._places)}")
        (atom,) = leaves(size)
        self._places[atom] = place
        if hints:
            self._open[atom] = hints
        for values, value in zip(self._values, series, strict=True):
            values[name] = value
        return size

    def _of_input(self, number: int, table: Sequence[Series], declared: Collection[int]) -> Shape:
        shape: list[Size] = []
        for axis, series in enumerate(table):
            steady = len(set(series)) == 1
            if steady and (axis not in declared or series[0] < 2):
                shape.append(series[0])
            else:
                shape.append(self._new((number, axis), series, None))
                self._axes.append(shape[-1])
                self._latent |= steady
        return tuple(shape)

    def _stated(self, number: int, stroke: Node, operands: Sequence[TensorType], table: Sequence[Series]) -> Shape:
        def unknown(position: int, hints: Hints = lambda: self._axes, may_follow: bool = True) -> Size:
            series = table[position]
            if len(set(series)) == 1 and not (self._latent and may_follow and series[0] > 1):
                return series[0]
            return self._new((number, position), series, hints)

        if stroke.op == "reshape":
            return self._reshaped(operands[0].shape, table, unknown)
        if stroke.op not in ("slice", "place"):
            return tuple(unknown(position, may_follow=stroke.op != "conv") for position in range(len(table)))
        extents, sizes = operands[0].shape, []
        for extent, part in zip(extents, operands[-1].shape if stroke.op == "place" else (), strict=False):
            if (atom := as_atom(extent)) and atom in self._open:  # as padding is, it may be a fixed amount larger
                self._open[atom] = functools.partial(self._padded, part, extent, self._open[atom])
        is_table = all(isinstance(each, int) for each in extents)  # as of positions, from which a length is cut
        for position, series in enumerate(table):
            extent, is_count = extents[position % len(extents)], position >= len(extents)
            if is_count and not is_table and series == self._series(extent):
                sizes.append(extent)
            else:
                hints = functools.partial(self._near_end, extent, series)
                sizes.append(unknown(position, hints, not isinstance(extent, int) or (is_table and is_count)))
        return tuple(sizes)

    def _padded(self, part: Size, whole: Size, others: Hints) -> Sequence[Size]:
        part, gap = self._resolved(part), self._series(whole - part)[-1]
        return others() if gap and isinstance(part, int) else [part + gap, *others()]

    def _near_end(self, extent: Size, series: Series) -> Sequence[Size]:
        gap = self._series(extent := self._resolved(extent))[-1] - series[-1]
        return [*map(of_atom, sorted(leaves(extent))), *([extent - gap] if gap < series[-1] else [])]

    def _reshaped(self, old: Shape, table: Sequence[Series], unknown: Callable[[int, Hints], Size]) -> Shape:
        """Between two places where both shapes have an edge, their products are equal."""
        before = list(accumulate(old, mul, initial=1))
        edges = {self._series(size): axis for axis, size in enumerate(before)}
        covered = accumulate(table, lambda a, b: tuple(map(mul, a, b)), initial=self._series(1))
        shared = [(position, edges[each]) for position, each in enumerate(covered) if each in edges]
        shape: list[Size] = [series[0] for series in table]
        for (first, old_first), (last, old_last) in pairwise(shared):
            total = product(old[old_first:old_last])
            if isinstance(total, int) and all(len(set(series)) == 1 for series in table[first:last]):
                continue
            if last == first + 1:
                shape[first] = total
                continue
            factors = functools.partial(self._factors, total)
            shape[first:last] = [unknown(position, factors) for position in reversed(range(first, last))][::-1]
            self._equate(product(shape[first:last]) - total)
        return tuple(shape)

    def _factors(self, total: Size) -> Sequence[Size]:
        """The sizes of tensors that divide it."""
        total, sizes = self._resolved(total), (self._resolved(each) for each in self._extents)
        return [size for size in sizes if not isinstance(size, int) and total // size * size == total]

    # Equations

    def _inferred(self, stroke: Node, operands: Sequence[TensorType], sizes: Shape) -> TensorType:
        if stroke.op in GIVEN:
            return TensorType(stroke.dtype, sizes)
        if stroke.op in ("move", "host"):
            return operands[0]
        if all(isinstance(each, int) for each in sizes) and list(operands) == [each.type for each in stroke.inputs]:
            return stroke.type
        result: TensorType
        if stroke.op == "call":
            result, conditions = loops.inferred(tuple(operands), **stroke.attrs)
        else:
            with Builder().active() as builder:
                result = infer(stroke.op, operands, with_sizes(stroke, tuple(map(self._resolved, sizes))))
            conditions = tuple(builder.conditions)
        for condition in conditions:
            if condition.relation == "==":
                self._equate(condition.size)
        return result

    def _resolved(self, size: Size) -> Size:
        while not leaves(size).isdisjoint(self._bound):
            size = substitute(size, self._bound)
        return size

    def _resolved_type(self, type: TensorType) -> TensorType:
        if isinstance(type, Several):
            return Several(map(self._resolved_type, type.parts))
        return TensorType(type.dtype, tuple(map(self._resolved, type.shape)))

    def _equate(self, difference: Size) -> None:
        """Solves for the newest unknown that allows it. An input's axis gives way only to others of its kind."""
        atoms = sorted(leaves(difference := self._resolved(difference)), key=self._places.__getitem__, reverse=True)
        unknowns = [atom for atom in atoms if atom in self._open]
        for atom in unknowns or atoms:
            if slope := stride_of(difference, atom):
                rest = -substitute(difference, {atom: 0})
                rest, slope = (-rest, -slope) if self._series(slope)[-1] < 0 else (rest, slope)
                value = rest // slope
                solves = value * slope == rest or (len(unknowns) == 1 and isinstance(slope, int))
                if solves and self._series(value) == self._series(of_atom(atom)):
                    return self._bind(atom, value)
        if atoms and difference not in self._equations:
            self._equations.append(difference)

    def _bind(self, atom: Atom, value: Size) -> None:
        self._bound[atom] = value
        affected = [each for each in self._equations if atom in leaves(each)]
        self._equations = [each for each in self._equations if atom not in leaves(each)]
        for each in affected:
            self._equate(each)

    def _guess(self) -> None:
        """An unknown that no hint fits is a number if it never changed, and else a dimension of its own."""
        for atom, hints in list(self._open.items()):
            if atom not in self._bound:
                series = self._series(of_atom(atom))
                fitting = (
                    x for x in map(self._resolved, hints()) if self._series(x) == series and atom not in leaves(x)
                )
                if (value := next(fitting, series[0] if len(set(series)) == 1 else None)) is not None:
                    self._bind(atom, value)
        for equation in list(self._equations):  # such as a height and a width, whose product a layer fixes
            equation = self._resolved(equation)
            if substitute(equation, dict.fromkeys(leaves(equation), 0)) != 0:
                self._fix([equation])

    def _fix(self, sizes: Sequence[Size]) -> None:
        """Makes numbers of their dimensions, if those never changed."""
        for atom in sorted({atom for size in sizes for atom in leaves(self._resolved(size))}):
            if len(set(series := self._series(of_atom(atom)))) == 1 and atom not in self._bound:
                self._bind(atom, series[0])
