"""Schedules for work with an order along one axis: running sums, sorts and scatters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import cast, element_type
from hybrid.codegen.cpu.schedules.loops import best_vector_axis, kernel_lanes
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, Schedule
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, float64, int64
from hybrid.ir.base.sizes import Atom
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Kernel, Scan, Scatter, Sort, extent

_VECTORS_PER_UNIT = 4


class _SideBySide(Schedule):
    """Runs independent sequences in the lanes of a vector, where they are neighbours in memory."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Scan | Scatter)
        axes, self.lanes = kernel.anchor.axes, kernel_lanes(kernel, target)
        self.vector = best_vector_axis(kernel, axes, self.lanes)
        self.outer = [each for each in axes if each != self.vector]
        self.chunks = sizes.ceildiv(extent(self.vector), self.lanes * _VECTORS_PER_UNIT) if self.vector else 1

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(extent(*self.outer) * self.chunks, dims))

    def sequences(self, f: Function, frame: Frame) -> Iterator[list[Point]]:
        chunks, width = frame.origin.size(self.chunks), self.lanes * _VECTORS_PER_UNIT
        for unit in f.loop(frame.begin, frame.end):
            point = frame.origin.at_offset(self.outer, unit // chunks)
            if self.vector is None:
                yield [point]
            else:
                start = (unit - unit // chunks * chunks) * width
                count = f.minimum(point.size(extent(self.vector)) - start, width)
                yield from point.along(self.vector, self.lanes, start, count, _VECTORS_PER_UNIT)


class ScanSchedule(_SideBySide):
    def emit(self, f: Function, frame: Frame) -> None:
        anchor = self.kernel.anchor
        assert isinstance(anchor, Scan)
        dtype = anchor.term.dtype
        wide = float64 if dtype.is_floating_point else dtype
        for points in self.sequences(f, frame):
            totals = [f.variable(0, element_type(wide), point.lanes) for point in points]
            for position in f.loop(0, frame.origin.size(extent(anchor.along)), carry=totals):
                for point, total in zip(points, totals, strict=True):
                    here = point.at({anchor.along: position})
                    total.value += cast(here.value(anchor.term), dtype, wide)
                    here.values[Expr("product", dtype)] = cast(total.value, wide, dtype)
                    here.store(self.kernel.stores)


class ScatterSchedule(_SideBySide):
    def emit(self, f: Function, frame: Frame) -> None:
        anchor, (store,) = self.kernel.anchor, self.kernel.stores
        assert isinstance(anchor, Scatter)
        if anchor.combine != "set":
            present = Expr("load", store.value.dtype, (), (store.offset, *anchor.valid.guard), store.slot)
            store = store._replace(value=Expr(anchor.combine, present.dtype, [present, store.value]))
        for points in self.sequences(f, frame):
            for updates in _nested(f, points, anchor.ordered):
                for point in updates:
                    point.store([store], point.value(anchor.valid))


def _nested(f: Function, points: list[Point], variables: Sequence[Atom]) -> Iterator[list[Point]]:
    if not variables:
        yield points
        return
    for position in f.loop(0, points[0].size(extent(variables[0]))):
        yield from _nested(f, [point.at({variables[0]: position}) for point in points], variables[1:])


class SortSchedule(Schedule):
    """Orders positions by keys that are first mapped to signed integers."""

    def launch(self, dims: Dims, threads: Number) -> Launch:
        anchor = self.kernel.anchor
        assert isinstance(anchor, Sort)
        return Launch(counted(extent(*anchor.axes), dims), 3 * 8 * counted(extent(anchor.along), dims))

    def cycles(self, dims: Dims) -> Number:
        return 50 * counted(self.kernel.flops, dims)

    def emit(self, f: Function, frame: Frame) -> None:
        anchor = self.kernel.anchor
        assert isinstance(anchor, Sort)
        length, keys = frame.origin.size(extent(anchor.along)), frame.scratch
        order, spare = (f.at(keys, length * part, "i64") for part in (1, 2))
        for unit in f.loop(frame.begin, frame.end):
            row = frame.origin.at_offset(anchor.axes, unit)
            for position in f.loop(0, length):
                key = _ordinal(row.at({anchor.along: position}).value(anchor.key), anchor.key.dtype)
                f.put(keys, position, ~key if anchor.descending else key)
            if anchor.keep is None:
                ordered = _merge_sorted(f, keys, order, spare, length)
            else:
                ordered = _first_few(f, keys, order, length, anchor.keep)
            for position in f.loop(0, anchor.keep or length):
                here = row.at({anchor.along: position})
                here.values[Expr("product", int64)] = f.get(ordered, position)
                here.store(self.kernel.stores)


def _merge_sorted(f: Function, keys: Value, first: Value, second: Value, length: Int) -> Value:
    """Bottom up, back and forth between two arrays. Gives the one that ends up holding the order."""
    order, spare, run = Variable(first), Variable(second), f.variable(1)
    for position in f.loop(0, length):
        f.put(first, position, position)
    with f.repeat([order, spare, run]) as again:
        for start in f.loop(0, length, run.value * 2):
            middle, end = (f.minimum(start + run.value * runs, length) for runs in (1, 2))
            _merge(f, keys, order.value, spare.value, start, middle, end)
        order.value, spare.value, run.value = spare.value, order.value, run.value * 2
        again.value = run.value < length
    return order.value


def _first_few(f: Function, keys: Value, order: Value, length: Int, keep: int) -> Value:
    """An insertion sort that holds `keep` positions, which most keys pass by after one comparison."""
    last_key = f.variable(0)
    for position in f.loop(0, length, carry=[last_key]):
        key = f.get(keys, position)
        with f.when(f.compare("slt", position, keep) | (key < last_key.value), [last_key]):
            last = f.minimum(position, keep - 1)
            f.put(order, last, position)
            slot = f.variable(last)
            with f.repeat([slot]) as again:
                before = f.get(order, f.maximum(slot.value - 1, 0))
                again.value = (slot.value > 0) & (f.get(keys, before) > key)
                f.put(order, slot.value, f.select(again.value, before, position))
                slot.value -= 1
            last_key.value = f.get(keys, f.get(order, last))
    return order


def _ordinal(key: Value, dtype: DType) -> Value:
    """An i64 that orders as the key does, with NaN largest and the two zeros equal."""
    f, largest = key.function, (1 << 63) - 1
    if not dtype.is_floating_point:
        return key ^ (1 << 63) if dtype.kind == "uint" and dtype.itemsize == 8 else cast(key, dtype, int64)
    bits = (cast(key, dtype, float64) + 0.0).convert("bitcast", "i64")
    return f.select(key.ne(key), largest, bits ^ (bits >> 63 & largest))


def _merge(f: Function, keys: Value, source: Value, out: Value, start: Value, middle: Value, end: Value) -> None:
    left, right = f.variable(start), f.variable(middle)
    for position in f.loop(start, end, carry=[left, right]):
        a, b = (f.get(source, f.minimum(side.value, end - 1)) for side in (left, right))
        from_left = (left.value < middle) & ((right.value >= end) | (f.get(keys, a) <= f.get(keys, b)))
        f.put(out, position, f.select(from_left, a, b))
        left.value += from_left.convert("zext", "i64")
        right.value += (~from_left).convert("zext", "i64")
