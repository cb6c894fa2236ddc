"""Schedules for work with an order along one axis: running sums and scatters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import cast, element_type
from hybrid.codegen.cpu.schedules.loops import best_vector_axis, kernel_lanes
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, Schedule
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import float64
from hybrid.ir.base.sizes import Atom
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Kernel, Scan, Scatter, extent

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
