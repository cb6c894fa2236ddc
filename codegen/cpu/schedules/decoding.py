"""A contraction with narrow weights, which are decoded as they are used.

The codes and their scales are packed in panels like any weights. A unit decodes its part of a panel into the cache,
and the usual tiles read that. A single row has nothing to share the work with, so it decodes in registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.contraction import ContractionSchedule, Pass, Unit
from hybrid.codegen.cpu.schedules.schedule import Arrangement
from hybrid.codegen.cpu.schedules.tiles import UNROLL, ways_for
from hybrid.codegen.cpu.schedules.weights import Panelled
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import scalar_array
from hybrid.ir.base.sizes import Size, evaluate, of_atom
from hybrid.ir.graph.interpreter import run_operation
from hybrid.ir.kernel.expressions import Expr, Substitution, const, index, subexpressions
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent


class Rows(NamedTuple):
    """A constant as rows that each have an element for each column, and the row that a load reads."""

    axes: tuple[tuple[int, int], ...]
    row: Size


def coded_loads(kernel: Kernel) -> dict[Expr, Rows]:
    """The loads of a right operand that vary with the column, if it is computed from constants that panels can hold."""
    anchor = kernel.anchor
    if not isinstance(anchor, Contraction) or anchor.right.op == "load":
        return {}
    columns, found = extent(anchor.column), {}
    if not isinstance(columns, int) or not isinstance(extent(anchor.depth), int):
        return {}
    for expr in subexpressions([anchor.right]):
        if expr.lookups or (expr.op == "load" and (expr.guard or not kernel.buffers[expr.tag].constant)):
            return {}
        if expr.sizes and anchor.column in expr.variables:
            if expr.op != "load" or not (rows := _rows(expr, anchor, kernel.buffers[expr.tag].length, columns)):
                return {}
            found[expr] = rows
    slots = {load.tag for load in found}
    loads = [expr for expr in subexpressions([anchor.right]) if expr.op == "load" and expr.tag in slots]
    return found if len(loads) == len(slots) else {}


def _rows(load: Expr, anchor: Contraction, length: Size, columns: int) -> Rows | None:
    stride, first = sizes.stride_of(load.offset, anchor.column), sizes.substitute(load.offset, {anchor.column: 0})
    count, rest = divmod(evaluate(length, {}), columns)
    if not rest and stride == 1 and first % columns == 0:
        return Rows(((count, columns), (columns, 1)), first // columns)
    return Rows(((count, 1), (columns, count)), first) if not rest and stride == count else None


def _folded(expr: Expr) -> Expr:
    """With integer arithmetic on numbers done, so that a code's place in its byte is a fixed shift."""
    if expr.op == "index":
        return index(expr.sizes[0])
    args = list(map(_folded, expr.args))
    if expr.dtype.is_integer and args and all(each.op == "const" for each in args):
        operands = [scalar_array(each.tag, each.dtype) for each in args]
        attrs = {"dtype": expr.dtype} if expr.op in ("cast", "bitcast") else {}
        return const(run_operation(expr.op, operands, attrs).item(), expr.dtype)
    return Expr(expr.op, expr.dtype, args, expr.sizes, expr.tag)


class DecodingSchedule(ContractionSchedule):
    def __init__(self, kernel: Kernel, target: Target, loads: dict[Expr, Rows]) -> None:
        super().__init__(kernel, target)
        anchor, panels, self.loads = self.anchor, self.panels, loads
        self.packings = {load.tag: Panelled(rows.axes, 0, panels.width, 1) for load, rows in loads.items()}
        self.codes = max(loads, key=lambda load: self.packings[load.tag].rows)
        # The depth goes in groups of a few steps, so that those share what does not change, such as a block's scale.
        self.steps = math.gcd(evaluate(self.depth, {}), UNROLL)
        self.group, self.lane = sizes.var("group", self.depth // self.steps), sizes.var("lane.column", panels.width)

        at_step = [Substitution({anchor.depth: of_atom(self.group) * self.steps + n}) for n in range(self.steps)]
        self.values = [_folded(each(self.in_panel(anchor.right))) for each in at_step]
        self.first_code = self.in_panel(self.codes)

    def in_panel(self, expr: Expr) -> Expr:
        offsets = [self.loads[expr].row * self.panels.width + of_atom(self.lane)] if expr in self.loads else expr.sizes
        return Expr(expr.op, expr.dtype, list(map(self.in_panel, expr.args)), offsets, expr.tag)

    def arrangement(self, slot: int) -> Arrangement | None:
        return self.packings.get(slot)

    def at_panel(self, point: Point, panel: Int) -> Point:
        """The point with buffers that start at a panel."""
        buffers = list(point.buffers)
        for slot, packing in self.packings.items():
            panel_bytes = packing.rows * packing.width * self.kernel.buffers[slot].dtype.itemsize
            buffers[slot] = point.f.at(buffers[slot], panel * panel_bytes, "i8")
        return point.at({}, buffers=buffers)

    def columns_at(self, point: Point) -> list[Point]:
        """A point for each vector of a panel."""
        lanes = self.panels.lanes
        spread = {"vector": self.lane, "lanes": lanes} if lanes > 1 else {}
        return [point.at({self.lane: vector * lanes}, **spread) for vector in range(self.panels.vectors)]

    def _lines(
        self, f: Function, unit: Unit, part: Pass, carry: Sequence[Variable] = ()
    ) -> Iterator[tuple[Int, Int, int, list[Value]]]:
        """Loops over a pass. Gives the tap and depth at which a group starts, a step in it, and that step's vectors."""
        panels, lanes = self.panels, self.panels.lanes
        for tap in f.loop(0, part.taps, carry=carry):
            point = self.at_panel(unit.point, unit.panel).at_offset(self.anchor.taps, part.first_tap + tap)
            columns = self.columns_at(point)
            for each in columns:
                each.hoist(self.values)
            for group in f.loop(0, part.depth // self.steps, carry=carry):
                here = [each.at({self.group: part.first_k // self.steps + group}) for each in columns]
                for step, value in enumerate(self.values):
                    yield tap, group * self.steps, step, [f.like(x.value(value), panels.element, lanes) for x in here]

    def right_panel(self, f: Function, unit: Unit, part: Pass) -> tuple[Value, Int]:
        width, element = self.panels.width, self.panels.element
        for tap, k, step, vectors in self._lines(f, unit, part):
            line = f.at(unit.workspace, (tap * part.depth + k) * width, element)
            for number, vector in enumerate(vectors):
                f.store(vector, f.at(line, step * width + number * vector.lanes, element))
        return unit.workspace, width

    def source_of(self, f: Function, unit: Unit, part: Pass, right: Value) -> tuple[Value, int]:
        packing, itemsize = self.packings[self.codes.tag], self.codes.dtype.itemsize
        row_bytes = packing.width * itemsize * packing.rows // (self.taps * evaluate(self.depth, {}))
        point = self.at_panel(unit.point, unit.panel).at_offset(self.anchor.taps, part.first_tap)
        start = point.at({self.anchor.depth: part.first_k, self.lane: 0}).size(self.first_code.offset)
        return f.at(point.buffers[self.codes.tag], start * itemsize, "i8"), min(row_bytes, self.panels.row_bytes)

    def sweep(self, f: Function, unit: Unit, part: Pass, tile_functions: Sequence[Value]) -> None:
        with f.when(unit.rows.eq(1)):
            self._one_row(f, unit, part)
        with f.when(unit.rows.ne(1)):
            super().sweep(f, unit, part, tile_functions)

    def _one_row(self, f: Function, unit: Unit, part: Pass) -> None:
        panels, element, lanes = self.panels, self.panels.element, self.panels.lanes
        ways = [[f.variable(0, element, lanes) for _ in range(panels.vectors)] for _ in range(ways_for(panels.vectors))]
        for tap, k, step, vectors in self._lines(f, unit, part, [total for way in ways for total in way]):
            row = f.get(unit.table, part.first_tap + tap, "ptr")
            factor = f.get(f.at(row, (part.first_k + k) * unit.left_stride, element), step * unit.left_stride, element)
            for total, vector in zip(ways[step % len(ways)], vectors, strict=True):
                total.value = f.fma(factor, vector, total.value)
        for number, (first, *rest) in enumerate(zip(*ways, strict=True)):
            total, place = Variable(sum((x.value for x in rest), first.value)), f.at(unit.sums, number * lanes, element)
            with f.when(f.compare("ne", part.first_tap + part.first_k, 0), [total]):
                total.value += f.load(place, element, lanes)
            f.store(total.value, place)
        with f.when(self.is_last(f, unit, part)):
            self.epilogue.from_memory(unit.point, unit.first_row, 1, unit.panel, unit.sums)
