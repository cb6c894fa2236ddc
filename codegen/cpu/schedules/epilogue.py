"""What follows a register tile of matmul or convolution: the kernel's pointwise work, and its stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Int, Value
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import memory_type
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE
from hybrid.codegen.cpu.schedules.tiles import Panels
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.sizes import Atom, Size
from hybrid.ir.kernel.expressions import Substitution, subexpressions
from hybrid.ir.kernel.kernels import Contraction, Store, extent


class Traffic(NamedTuple):
    """The destinations and residuals of some stores, whose short pieces of rows escape the hardware's prefetcher."""

    stores: Sequence[Store]
    row: Atom
    column: Atom

    def places(self, point: Point) -> list[tuple[int, Size, DType]]:
        """The slot, offset and type of each."""
        loads = (expr for expr in subexpressions([store.value for store in self.stores]) if expr.op == "load")
        places = [(expr.tag, expr.offset, expr.dtype) for expr in loads]
        places += [(slot, offset, value.dtype) for slot, offset, value in self.stores]
        known = {*point.bound, self.row, self.column}
        return [
            (slot, offset, dtype)
            for slot, offset, dtype in places
            if self.row in (leaves := sizes.leaves(offset)) and leaves <= known
            if sizes.stride_of(offset, self.column) == 1
        ]

    def prefetch(self, point: Point, first_row: Int, rows: Int, first_column: Int, columns: int) -> None:
        f = point.f
        for row in f.loop(0, rows):
            line = point.at({self.row: first_row + row, self.column: first_column})
            for slot, offset, dtype in self.places(point):
                start, _ = line.address(slot, offset, memory_type(dtype))
                for byte in range(0, columns * dtype.itemsize, CACHE_LINE):
                    f.prefetch(f.at(start, byte, "i8"), level=2)


class Epilogue:
    """Each method takes neighbouring rows of one panel, and a point at which the batch is bound."""

    def __init__(self, anchor: Contraction, stores: tuple[Store, ...], panels: Panels) -> None:
        self.column, self.panels = anchor.column, panels
        self.row = sizes.var("row", extent(*anchor.rows))  # over one flat row number, most offsets need no division
        index = sizes.unflatten(sizes.of_atom(self.row), [extent(each) for each in anchor.rows])
        self.flattened = swap = Substitution(dict(zip(anchor.rows, index, strict=True)))
        self.stores = [Store(slot, swap.size(offset), swap(value)) for slot, offset, value in stores]
        self.results, self.traffic = [store.value for store in self.stores], Traffic(self.stores, self.row, self.column)

    def prefetch(self, point: Point, first_row: Int, rows: Int, panel: Int) -> None:
        self.traffic.prefetch(point, first_row, rows, panel * self.panels.width, self.panels.width)

    def from_memory(self, point: Point, first_row: Int, rows: Int, panel: Int, sums: Value) -> None:
        f, panels = point.f, self.panels
        start, columns = panels.columns_of(point, self.column, panel)
        for row in f.loop(0, rows):
            line = point.at({self.row: first_row + row})
            line.hoist(self.results)
            line_sums = f.at(sums, row * panels.width - start, panels.element)
            for vectors in line.along(self.column, panels.lanes, start, columns, panels.vectors):
                for each in vectors:
                    place = f.at(line_sums, each.bound[self.column], panels.element)
                    each.values[panels.product] = f.load(place, panels.element, panels.lanes)
                    each.store(self.stores)

    def from_registers(self, point: Point, first_row: Int, panel: Int, sums: Mapping[tuple[int, int], Value]) -> None:
        panels = self.panels
        start, columns = panels.columns_of(point, self.column, panel)
        (vectors,) = point.along(self.column, panels.lanes, start, columns, panels.vectors)
        for each in vectors:
            each.hoist(self.results)  # what all rows share, such as a bias, is loaded once
        for (row, vector), total in sums.items():
            each = vectors[vector].at({self.row: first_row + row})
            each.values[panels.product] = total
            each.store(self.stores)
