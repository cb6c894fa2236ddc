"""The schedule of a matmul whose operands both change at run time, as all do in training.

A unit of work is a block of the result. It is swept in cells: a band of rows by one panel of columns, over one pass
along the depth. While a cell is multiplied, its tiles fetch what the next cells will touch.
"""

from __future__ import annotations

from functools import cached_property, reduce
from operator import and_
from typing import Any, NamedTuple

from hybrid.codegen.cpu.counts import Dims, Number, apply, choose, counted, maximum, minimum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import memory_type
from hybrid.codegen.cpu.schedules.contraction import shared_evenly
from hybrid.codegen.cpu.schedules.denormals import may_flush
from hybrid.codegen.cpu.schedules.epilogue import Epilogue
from hybrid.codegen.cpu.schedules.lookahead import FetchingCall, FetchingTiles, Span, Wanted, opaque
from hybrid.codegen.cpu.schedules.schedule import SCRATCH_HEADER, Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.schedules.strips import Strips
from hybrid.codegen.cpu.schedules.tiles import Panels
from hybrid.codegen.cpu.schedules.weights import constant_weights
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.kernel.expressions import subexpressions
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent

_BAND_ROWS = 24
_FEW_ROWS = 96  # make one band
_UNPACKED_ROWS = 64  # read the right operand where it lies
_SHORT_PASS = 128  # its panel stays in the first-level cache
_LONG_PASS = 256
_ONE_PASS = 512
_PACKED_BYTES = 256 << 10  # of a block's panels, which share the second-level cache with its sums
_SUMS_BYTES = 384 << 10
_CACHE_PERIOD, _CACHE_WAYS = 64 << 10, 6  # rows so far apart share a set of the second-level cache; a band's share
_COPYING_PANELS = 3  # from so many, a transposed left operand is worth copying


def is_live_product(kernel: Kernel, target: Target) -> bool:
    anchor = kernel.anchor
    if not isinstance(anchor, Contraction) or anchor.taps or len(anchor.rows) != 1 or constant_weights(kernel):
        return False
    left, dtype = anchor.left, anchor.left.dtype
    if left.guard or left.lookups or not dtype.is_floating_point or dtype.is_half or target.lanes(dtype) == 1:
        return False
    strides = [sizes.stride_of(left.offset, each) for each in (*anchor.rows, anchor.depth)]
    return 1 in strides and None not in strides


class _Blocking(NamedTuple):
    """A launch's parameters."""

    rows: Any  # of a block
    panels: Any  # of a block
    depth: Any  # of a pass
    band: Any  # rows
    kept_panels: Any  # that stay packed for later bands: all of the block's, or just the latest
    kept_sums: Any  # rows of one panel each: all of the block's over several passes, or just a tile's


class _Scratch(NamedTuple):
    """One thread's working arrays: their sizes, or their addresses."""

    wanted: Any
    strips: Any  # [tile, step, row]
    sums: Any  # [panel, row, column]
    panels: Any  # [panel, step, column]


class _Cell(NamedTuple):
    batch: Any
    row: Any
    end_row: Any  # of its block
    panel: Any
    k: Any
    unpacked: Any  # whether its panel is still to be packed


class LiveProductSchedule(Schedule):
    parameter_count = len(_Blocking._fields)

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Contraction)
        self.anchor = anchor = kernel.anchor
        left, right, (self.row,) = anchor.left, anchor.right, anchor.rows
        self.panels = panels = Panels(target, left.dtype, right.dtype, extent(anchor.column))
        self.transposed = sizes.stride_of(left.offset, anchor.depth) != 1
        self.left_stride = sizes.stride_of(left.offset, anchor.depth if self.transposed else self.row) or 0
        self.right_loads = [each for each in subexpressions([right]) if each.op == "load" and not each.lookups]
        self.flushes_denormals = may_flush(kernel.stores)
        self.strips, rows = Strips(target, panels.element, panels.rows), extent(self.row)
        heights = {panels.rows, rows % panels.rows} - {0} if isinstance(rows, int) else range(1, panels.rows + 1)
        shape = panels.vectors, panels.vectors, self.transposed, panels.width, tuple(sorted(heights, reverse=True))
        widest, stride = FetchingTiles(target, left.dtype, *shape), self._stride_in_place()
        self.helpers = [
            *(widest._replace(vectors=each.vectors) for each in panels.tiles),
            *([] if stride is None else [widest._replace(right_stride=stride)]),
            *([self.strips] if self.transposed else []),
        ]

    def _stride_in_place(self) -> int | None:
        """Of the right operand, if too few rows pass by it for packing to pay."""
        right, rows = self.anchor.right, extent(self.row)
        stride = sizes.stride_of(right.offset, self.anchor.depth) if right.op == "load" else None
        if not isinstance(stride, int) or not isinstance(rows, int) or rows > _UNPACKED_ROWS:
            return None
        plain = not (right.guard or right.lookups) and sizes.stride_of(right.offset, self.anchor.column) == 1
        return stride if plain else None

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.anchor, self.kernel.stores, self.panels)

    def launch(self, dims: Dims, threads: Number) -> Launch:
        anchor, panels = self.anchor, self.panels
        loops = anchor.batch, anchor.rows, [anchor.column], [anchor.depth]
        batch, rows, columns, depth = (counted(extent(*each), dims) for each in loops)
        count, tiles = maximum(ceildiv(columns, panels.width), 1), maximum(ceildiv(rows, panels.rows), 1)
        # Few rows, and those of a transposed operand, all pass by a short panel before the next is packed.
        few_rows = rows <= _FEW_ROWS
        longest = choose(
            maximum(few_rows, self.transposed), _SHORT_PASS, choose(depth > _ONE_PASS, _LONG_PASS, _ONE_PASS)
        )
        several = depth > longest
        pass_depth = maximum(padded(ceildiv(depth, maximum(ceildiv(depth, longest), 1)), 16), 16)
        one_band = maximum(few_rows, several * self.transposed)
        # Threads divide the longer side. After a single pass the panels serve the next unit too, so units are small.
        across = ceildiv(count, maximum(_PACKED_BYTES // (pass_depth * panels.row_bytes), 1))
        wide = maximum(few_rows, several * (columns > rows))
        block_panels = ceildiv(count, choose(wide, shared_evenly(across, count, batch, threads), across))
        across = ceildiv(ceildiv(columns, panels.width), block_panels)
        most_rows = choose(several, _SUMS_BYTES // (block_panels * panels.row_bytes), 0)
        down = ceildiv(tiles, maximum(most_rows, choose(few_rows, _FEW_ROWS, _BAND_ROWS)) // panels.rows)
        block_rows = ceildiv(tiles, shared_evenly(down, tiles, batch * across, threads)) * panels.rows
        spacing = apply("gcd", counted(self.left_stride, dims) * anchor.left.dtype.itemsize, _CACHE_PERIOD)
        band = padded(minimum(_BAND_ROWS, _CACHE_WAYS * _CACHE_PERIOD // spacing), panels.rows)
        blocking = _Blocking(
            rows=block_rows,
            panels=block_panels,
            depth=pass_depth,
            band=choose(one_band, block_rows, band),
            kept_panels=choose(one_band, 1, block_panels),
            kept_sums=choose(several, block_rows * block_panels, panels.rows),
        )
        return Launch(batch * across * ceildiv(rows, block_rows), sum(self._scratch(blocking)), blocking)

    def _scratch(self, blocking: _Blocking) -> _Scratch:
        panels, band, depth = self.panels, blocking.band, blocking.depth
        rectangles = [(1, band, depth), (len(self.right_loads), depth, panels.width)]
        rectangles += [(len(self.kernel.expressions) + len(self.kernel.stores), band, panels.width)]
        strips = ceildiv(band, panels.rows) * self.strips.length(depth) * self.transposed
        return _Scratch(
            padded(sum(count * Wanted.bytes_for(a, b, panels.row_bytes) for count, a, b in rectangles)),
            padded(strips * self.anchor.left.dtype.itemsize),
            padded(blocking.kept_sums * panels.row_bytes),
            padded(blocking.kept_panels * depth * panels.row_bytes),
        )

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, panels, origin, blocking = self.anchor, self.panels, frame.origin, _Blocking(*frame.parameters)
        rows, columns, depth = (f.like(origin.size(extent(x)), "i64") for x in (self.row, anchor.column, anchor.depth))
        at = _Scratch(*frame.divided(self._scratch(blocking)))
        several, count = blocking.depth < depth, ceildiv(columns, panels.width)
        down, across = ceildiv(rows, blocking.rows), ceildiv(count, blocking.panels)
        last_packed = f.at(frame.scratch, -SCRATCH_HEADER, "i8")  # which blocks' panels, counting from 1

        def first_cell(unit: Value, packed: Value) -> _Cell:
            stripe, block = divmod(unit, down)
            (batch, side), row = divmod(stripe, across), block * blocking.rows
            unpacked = several | (blocking.kept_panels < blocking.panels) | packed.ne(stripe + 1)
            return _Cell(batch, row, f.minimum(row + blocking.rows, rows), side * blocking.panels, 0, unpacked)

        for unit in f.loop(frame.begin, frame.end):
            first, next_unit = first_cell(unit, f.load(last_packed, "i64")), first_cell(unit + 1, unit // down + 1)
            f.put(last_packed, 0, unit // down + 1)
            end_panel = f.minimum(first.panel + blocking.panels, count)
            block_columns = f.minimum(end_panel * panels.width, columns) - first.panel * panels.width
            for k in f.loop(0, f.maximum(depth, 1), blocking.depth):
                next_pass = _either(k + blocking.depth < depth, first._replace(k=k + blocking.depth), next_unit)
                for row in f.loop(first.row, first.end_row, blocking.band):
                    band = first._replace(k=k, row=row, unpacked=first.unpacked & row.eq(first.row))
                    below = band._replace(row=row + blocking.band, unpacked=f.constant(0, "i1"))
                    next_band = _either(below.row < first.end_row, below, next_pass)
                    left = self._left(frame, band, at.strips, end_panel - first.panel)
                    for panel in f.loop(first.panel, end_panel):
                        number, wanted = panel - first.panel, Wanted(f, at.wanted, panels.row_bytes)
                        following = _either(panel + 1 < end_panel, band._replace(panel=panel + 1), next_band)
                        self._want_streams(frame, band._replace(panel=panel), wanted)
                        self._want_right(frame, following, wanted)
                        self._want_left(frame, next_band, wanted, number * panels.width, block_columns)
                        sums = f.select(several, number * blocking.rows + row - first.row, 0) * panels.width
                        packed = f.select(blocking.kept_panels > 1, number, 0) * blocking.depth * panels.width
                        places = f.at(at.panels, packed, panels.element), f.at(at.sums, sums, panels.element)
                        self._multiply(frame, band._replace(panel=panel), wanted, left, *map(opaque, places))

    def _spans(self, frame: Frame, cell: _Cell) -> tuple[Point, Span, Span, Span]:
        """The point of the cell's batch, and its rows, columns and depth."""
        anchor, origin, blocking = self.anchor, frame.origin, _Blocking(*frame.parameters)
        spans = (
            Span(self.row, cell.row, origin.f.minimum(cell.end_row - cell.row, blocking.band)),
            Span(anchor.column, *self.panels.columns_of(origin, anchor.column, cell.panel)),
            Span(anchor.depth, cell.k, origin.f.minimum(origin.size(extent(anchor.depth)) - cell.k, blocking.depth)),
        )
        rows, columns, depth = (Span(variable, *map(opaque, bounds)) for variable, *bounds in spans)
        return origin.at_offset(anchor.batch, opaque(cell.batch)), rows, columns, depth

    def _is_last_pass(self, point: Point, depth: Span) -> Value:
        return point.f.compare("sge", depth.first + depth.length, point.size(extent(depth.variable)))

    def _want_streams(self, frame: Frame, cell: _Cell, wanted: Wanted) -> None:
        """Those of the cell's own epilogue, row by row, so that each tile fetches at least what follows it."""
        f, (point, rows, columns, depth) = frame.origin.f, self._spans(frame, cell)
        streams = self.epilogue.traffic.places(point)
        with f.when(self._is_last_pass(point, depth), [wanted.count]):
            for row in f.loop(0, rows.length, carry=[wanted.count]):
                start = point.at({self.epilogue.row: rows.first + row, columns.variable: columns.first})
                for number, (slot, offset, dtype) in enumerate(streams):
                    # An update in place reads and writes one buffer through two slots.
                    twins = (point.buffers[other] for other, same, _ in streams[:number] if same == offset)
                    is_new = reduce(and_, map(point.buffers[slot].ne, twins), f.constant(1, "i1"))
                    wanted.append(start.address(slot, offset, memory_type(dtype))[0], is_new.convert("zext", "i64"))

    def _want_right(self, frame: Frame, cell: _Cell, wanted: Wanted) -> None:
        point, _, columns, depth = self._spans(frame, cell)
        with point.f.when(cell.unpacked, [wanted.count]):
            for load in self.right_loads:
                wanted.add(point, load, depth, columns)

    def _want_left(self, frame: Frame, band: _Cell, wanted: Wanted, column: Value, columns: Value) -> None:
        """A share of a band's left operand: as much of it as the panel at `column` is of the block's columns."""
        f, left, (point, rows, _, depth) = frame.origin.f, self.anchor.left, self._spans(frame, band)
        lines, along = (depth, rows) if self.transposed else (rows, depth)
        start, stop = (
            lines.length * f.minimum(each, columns) // columns for each in (column, column + self.panels.width)
        )
        stays_near = f.compare("sle", point.size(extent(*self.anchor.batch, self.row)), _FEW_ROWS)
        with f.when(~stays_near, [wanted.count]):
            wanted.add(point, left, Span(lines.variable, opaque(lines.first + start), opaque(stop - start)), along)

    def _left(self, frame: Frame, band: _Cell, strips: Value, panels: Value) -> tuple[Value, Int, Int]:
        """A band's left operand: its address, the stride that a tile takes, and the stride from tile to tile."""
        f, left, (point, rows, _, depth) = frame.origin.f, self.anchor.left, self._spans(frame, band)
        element, height, stride = self.panels.element, self.panels.rows, point.size(self.left_stride)
        address, _ = point.at({self.row: rows.first, depth.variable: depth.first}).address(
            left.tag, left.offset, element
        )
        if not self.transposed:
            return address, stride, stride * height
        copies, length = panels >= _COPYING_PANELS, self.strips.length(depth.length)
        with f.when(copies):
            f.call(frame.helpers[-1], address, stride, rows.length, depth.length, strips)
        return f.select(copies, strips, address), f.select(copies, height, stride), f.select(copies, length, height)

    def _multiply(
        self, frame: Frame, cell: _Cell, wanted: Wanted, left: tuple[Value, Int, Int], packed: Value, sums: Value
    ) -> None:
        f, anchor, panels, element = frame.origin.f, self.anchor, self.panels, self.panels.element
        point, rows, columns, depth = self._spans(frame, cell)
        right, packs = packed, cell.unpacked
        tile_function = panels.tile_for(frame.helpers[: len(panels.tiles)], columns.length)
        if self._stride_in_place() is not None:
            in_place = f.compare("eq", columns.length, panels.width)
            corner = point.at({anchor.column: columns.first, anchor.depth: depth.first})
            right = f.select(in_place, corner.address(anchor.right.tag, anchor.right.offset, element)[0], right)
            tile_function, packs = (
                f.select(in_place, frame.helpers[len(panels.tiles)], tile_function),
                packs & ~in_place,
            )
        with f.when(packs):
            panels.pack(
                point, anchor.right, anchor.depth, depth.first, depth.length, anchor.column, opaque(cell.panel), packed
            )
        (start, stride, tile_stride), tiles = left, ceildiv(rows.length, panels.rows)
        several = depth.length < point.size(extent(anchor.depth))
        for tile in f.loop(0, tiles):
            row = tile * panels.rows
            height, out = (
                f.minimum(rows.length - row, panels.rows),
                f.at(sums, f.select(several, row, 0) * panels.width, element),
            )
            operands = f.at(start, tile * tile_stride, element), stride, right
            f.call(
                tile_function,
                *FetchingCall(height, depth.length, *operands, out, cell.k, *wanted.share(tile, tiles)),
            )
            with f.when(self._is_last_pass(point, depth)):
                self.epilogue.from_memory(point, *map(opaque, (rows.first + row, height, cell.panel, out)))


def _either(condition: Value, one: _Cell, other: _Cell) -> _Cell:
    f = condition.function
    return _Cell(*(a if a is b else f.select(condition, a, b) for a, b in zip(one, other, strict=True)))
