"""The inner loops of a product with panels, for any number of rows.

A slice of weights is decoded into registers and stays there while the rows pass by, with their sums in the first cache.
So one row costs what reading the weights does, and many rows share the decoding. Several panels advance together,
since a core reads memory faster in several streams than in one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from hybrid.codegen.cpu.llvm.block_codes import Block, Group
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, module
from hybrid.codegen.cpu.llvm.quad_sums import quad_sums
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE
from hybrid.codegen.cpu.targets import EXTENSIONS, Target
from hybrid.ir.base.dtypes import float32
from hybrid.ir.ops.panels import BIAS, BIAS_BITS, FORMATS, WIDTH, GroupFields, slice_bytes

_PREFETCH_BYTES = 1024
_ROWS = 4  # side by side, which hides the latency of each one's chain of products

_Cells: TypeAlias = dict[tuple[int, int], Value]  # by row and vector
_Multiply: TypeAlias = Callable[[Sequence[Value], _Cells], _Cells]  # of each row's slice, and the sums so far


class SweepCall(NamedTuple):
    """Adds to `sums`, which is [pair of panels, row, panel in the pair, column]."""

    panel: Value
    panel_stride: Int  # in bytes
    panels: Int
    blocks: Int
    slices: Value  # the first row's first
    slice_stride: Int
    rows: Int
    sums: Value


class Sweep(NamedTuple):
    """The module for one format."""

    kind: str
    target: Target

    @property
    def symbol(self) -> str:
        extensions = (each for each in EXTENSIONS.get(self.target.isa, ()) if each in self.target.features)
        return "_".join(["sweep", self.target.isa, *extensions, self.kind])

    @property
    def lanes(self) -> int:
        return max(self.target.lanes(float32), 4)

    def text(self) -> str:
        f = Function(self.symbol, ["ptr" if x in ("panel", "slices", "sums") else "i64" for x in SweepCall._fields])
        call, form = SweepCall(*f.parameters), FORMATS[self.kind]
        count, block_bytes = form.block // form.slice, form.nbytes * WIDTH
        together = 2 if self.lanes == WIDTH else 1  # panels
        vectors, ahead = self.target.registers // 16 // together, max(_PREFETCH_BYTES, block_bytes // 2)
        for block in f.loop(0, call.blocks):
            for number in range(count):
                slices = f.at(call.slices, (block * count + number) * call.slice_stride, "i8")
                for first in f.loop(0, call.panels, together):
                    panels = [first, f.minimum(first + 1, call.panels - 1)][:together]
                    here = f.at(call.panel, block * block_bytes, "i8")
                    starts = [f.at(here, panel * call.panel_stride, "i8") for panel in panels]
                    for byte in range(0, block_bytes // count, CACHE_LINE):
                        for start in starts:
                            f.prefetch(f.at(start, ahead + number * block_bytes // count + byte, "i8"), level=1)
                    line = first * call.rows if together == 2 else (first & -2) * call.rows + (first & 1)
                    for column in f.loop(0, WIDTH, vectors * self.lanes):
                        columns = [column + vector * self.lanes for vector in range(vectors)]
                        blocks = [Block(self.kind, x, at, self.lanes, self.target) for x in starts for at in columns]
                        sums = f.at(call.sums, line * WIDTH + column, "float")
                        self._slice(f, blocks, number, call._replace(slices=slices, sums=sums))
        return module([(f, None)], self.target.vector_bytes)

    def _slice(self, f: Function, blocks: Sequence[Block], number: int, call: SweepCall) -> None:
        form, lanes, rows = FORMATS[self.kind], self.lanes, call.rows
        multiply: _Multiply = (
            partial(self._with_codes, [each.groups(number) for each in blocks])
            if form.bits
            else partial(self._with_floats, [each.floats() for each in blocks])
        )
        size, whole = slice_bytes(form.group), rows & -_ROWS
        for height, begin, end in ((_ROWS, 0, whole), (1, whole, rows)):
            for first in f.loop(begin, end, height):
                start, line = f.at(call.slices, first * size, "i8"), f.at(call.sums, first * (2 * WIDTH), "float")
                for byte in range(0, height * size, CACHE_LINE) if height > 1 else ():
                    f.prefetch(f.at(f.at(start, call.slice_stride, "i8"), byte, "i8"), level=1)
                cells = [(row, vector) for row in range(height) for vector in range(len(blocks))]
                places = {cell: f.at(line, cell[0] * 2 * WIDTH + cell[1] * lanes, "float") for cell in cells}
                for cell, total in multiply([f.at(start, row * size, "i8") for row in range(height)], places).items():
                    f.store(total, places[cell])

    def _with_floats(self, weights: Sequence[Sequence[Value]], rows: Sequence[Value], places: _Cells) -> _Cells:
        f = rows[0].function
        totals = {cell: f.load(place, "float", self.lanes) for cell, place in places.items()}
        for step, vectors in enumerate(zip(*weights, strict=True)):
            for row, start in enumerate(rows):
                factor = f.get(start, step, "float")
                for vector, weight in enumerate(vectors):
                    totals[row, vector] = f.fma(factor, weight, totals[row, vector])
        return totals

    def _with_codes(self, weights: Sequence[Sequence[Group]], rows: Sequence[Value], places: _Cells) -> _Cells:
        f, form, lanes = rows[0].function, FORMATS[self.kind], self.lanes
        quads = form.group // 4
        totals: _Cells = {}
        summer = quad_sums(form.bits, quads, self.target)
        for number, groups in enumerate(zip(*weights, strict=True)):
            starts = [f.at(row, number * (quads + len(GroupFields)), "i32") for row in rows]
            firsts = [BIAS_BITS if summer.signed else f.get(x, quads + GroupFields.START, "i32") for x in starts]
            dots = {cell: f.like(firsts[cell[0]], "i32", lanes) for cell in places}
            for quad in range(0, quads, summer.span):
                for row, start in enumerate(starts):
                    levels = [self._spread(start, each) for each in range(quad, quad + summer.span)]
                    for vector, group in enumerate(groups):
                        dots[row, vector] = summer.add(dots[row, vector], group.quads[quad:][: summer.span], levels)
            for row, start in enumerate(starts):
                scale, unbias, total = (f.get(start, quads + field, "float") for field in list(GroupFields)[1:])
                for vector, group in enumerate(groups):
                    cell, biased = (row, vector), dots[row, vector].convert("bitcast", "float")
                    product = f.fma(biased, scale, unbias) if self.target.fma else (biased - BIAS) * scale
                    before = totals[cell] if number else f.load(places[cell], "float", lanes)
                    before = before if group.offset is None else f.fma(group.offset, total, before)
                    totals[cell] = f.fma(product, group.scale, before)
        return totals

    def _spread(self, levels: Value, quad: int) -> Value:
        """One quad in all lanes. NEON's product takes it from any lane of a register, so one load serves four."""
        f = levels.function
        if "dotprod" not in self.target.features:
            return f.like(f.get(levels, quad, "i32"), "i32", self.lanes)
        four = f.load(f.at(levels, quad - quad % 4, "i32"), "i32", 4)
        return f.shuffle(four, four, [quad % 4] * 4)
