"""The schedule for decision trees. `ir/ops/forests.py` describes their table.

A step has no branch to mispredict, and several walks go side by side to hide its loads: rows on one tree, or for the
last few rows, trees. Gathers are no quicker than these scalar loads. Each row adds its leaves in the trees' order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import cast

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum, minimum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import element_type, pointwise
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.kernel.expressions import Expr, fold_identity
from hybrid.ir.kernel.kernels import Forest, Kernel, extent
from hybrid.ir.ops.forests import CHILDREN, COLUMN, CUT

_WALKS = 8  # their places stay in registers
_STEPS_PER_TEST = 2
_BLOCK_BYTES = 96 << 10  # of the keys and totals of the rows that visit a tree while it is in the cache
_BLOCKS_PER_THREAD = 4
_TOTALS_PER_VECTOR = 16
_CYCLES_PER_STEP = 3


class ForestSchedule(Schedule):
    """A unit is a block of rows."""

    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Forest)
        self.anchor = anchor = kernel.anchor
        self.dtype = kernel.buffers[anchor.values].dtype
        self.word, self.element = element_type(anchor.key.dtype), element_type(self.dtype)
        self.columns, self.groups, self.width = (
            cast(int, extent(each)) for each in (anchor.column, anchor.group, anchor.output)
        )
        self.key_bytes = (1 + self.columns) * anchor.key.dtype.itemsize
        self.row_bytes = padded(self.key_bytes + self.groups * self.width * self.dtype.itemsize, 8)

    def launch(self, dims: Dims, threads: Number) -> Launch:
        rows = counted(extent(self.anchor.row), dims)
        share = ceildiv(rows, 1 + (threads > 1) * (threads * _BLOCKS_PER_THREAD - 1))
        block = maximum(padded(minimum(share, _BLOCK_BYTES // self.row_bytes), _WALKS), _WALKS)
        return Launch(ceildiv(rows, block), block * self.row_bytes, (block,))

    def cycles(self, dims: Dims) -> Number:
        return _CYCLES_PER_STEP * counted(self.kernel.flops, dims)

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin, (block,) = self.anchor, frame.origin, frame.parameters
        length = cast(int, self.kernel.buffers[anchor.table].length)
        first_root = f.at(origin.buffers[anchor.table], length - self.groups * anchor.trees, self.word)
        for unit in f.loop(frame.begin, frame.end):
            count = f.minimum(f.like(origin.size(extent(anchor.row)), "i64") - unit * block, block)
            for row in f.loop(0, count):
                self._prepare(origin.at({anchor.row: unit * block + row}), self._row(frame.scratch, row))
            together = count // _WALKS * _WALKS
            for group in f.loop(0, self.groups):
                roots = f.at(first_root, group * anchor.trees, self.word)
                for tree in f.loop(0, f.select(together > 0, anchor.trees, 0)):
                    root = self._get(roots, tree)
                    for row in f.loop(0, together, _WALKS):
                        rows = [self._row(self._row(frame.scratch, row), number) for number in range(_WALKS)]
                        for keys, leaf in zip(rows, self._leaves(origin, rows, [root] * _WALKS), strict=True):
                            self._add(origin, self._totals(keys, group), [leaf])
                for row in f.loop(together, count):
                    keys = self._row(frame.scratch, row)
                    for tree, walks in _pieces(f, anchor.trees, _WALKS):
                        starts = [self._get(roots, tree + number) for number in range(walks)]
                        self._add(origin, self._totals(keys, group), self._leaves(origin, [keys] * walks, starts))
            for row in f.loop(0, count):
                self._finish(origin.at({anchor.row: unit * block + row}), self._row(frame.scratch, row))

    def _row(self, rows: Value, number: Int) -> Value:
        """In scratch memory, a row is its keys and then its totals."""
        return rows.function.at(rows, number * self.row_bytes, "i8")

    def _totals(self, row: Value, group: Int) -> Value:
        f = row.function
        return f.at(f.at(row, self.key_bytes, "i8"), group * self.width, self.element)

    def _get(self, words: Value, position: Int) -> Value:
        return words.function.get(words, position, self.word).convert("zext", "i64")

    def _prepare(self, point: Point, row: Value) -> None:
        f, anchor, dtype = point.f, self.anchor, self.anchor.key.dtype
        f.store(f.constant(0, self.word), row)
        for (here,) in point.along(anchor.column, self.target.lanes(dtype), 0, self.columns):
            key = f.like(here.value(anchor.key), self.word, here.lanes) ^ dtype.limits[0]
            f.store(key, f.at(row, here.bound[anchor.column] + 1, self.word), here.mask)
        nothing = fold_identity(anchor.fold, self.dtype)
        for start, lanes in _pieces(f, self.groups * self.width, _TOTALS_PER_VECTOR):
            f.store(f.constant(nothing, self.element, lanes), f.at(self._totals(row, 0), start, self.element))

    def _leaves(self, origin: Point, rows: Sequence[Value], roots: Sequence[Value]) -> list[Value]:
        f, word = origin.f, self.word
        columns, cuts, children = (f.at(origin.buffers[self.anchor.table], n, word) for n in (COLUMN, CUT, CHILDREN))
        places = [f.variable(root) for root in roots]
        with f.repeat(places) as again:
            for _ in range(_STEPS_PER_TEST):
                for keys, place in zip(rows, places, strict=True):
                    key = f.get(keys, self._get(columns, place.value), word)
                    goes_high = f.compare("ult", f.get(cuts, place.value, word), key).convert("zext", word)
                    place.value = (f.get(children, place.value, word) + goes_high).convert("zext", "i64")
            again.value = reduce(or_, (f.get(columns, place.value, word) for place in places)).ne(0)
        return [self._get(cuts, place.value) for place in places]

    def _add(self, origin: Point, totals: Value, leaves: Sequence[Value]) -> None:
        f, element = origin.f, self.element
        for start, lanes in _pieces(f, self.width, _TOTALS_PER_VECTOR):
            total = f.load(address := f.at(totals, start, element), element, lanes)
            for leaf in leaves:
                term = f.load(
                    f.at(origin.buffers[self.anchor.values], leaf * self.width + start, element), element, lanes
                )
                total = pointwise(self.anchor.fold, [total, term], self.dtype, self.dtype, self.target)
            f.store(total, address)

    def _finish(self, point: Point, row: Value) -> None:
        f, anchor = point.f, self.anchor
        for group in f.loop(0, self.groups):
            for output in f.loop(0, self.width):
                here = point.at({anchor.group: group, anchor.output: output})
                here.values[Expr("product", self.dtype)] = f.get(self._totals(row, group), output, self.element)
                here.store(self.kernel.stores)


def _pieces(f: Function, count: int, most: int) -> Iterator[tuple[Int, int]]:
    """The start and the length of each piece of a range: a loop of whole ones, and then the rest."""
    whole = count // most * most
    for start in f.loop(0, whole, most):
        yield start, most
    if count > whole:
        yield whole, count - whole
