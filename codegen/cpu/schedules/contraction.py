"""The schedule of convolution, and of matmul with constant weights.

A unit of work is one panel of columns for one block of rows. The panel stays in the second-level cache
while register tiles sweep down the block, and those tiles fetch the next panel on their way. Each tile's
epilogue runs straight after it, so its stores drain behind the next tile's arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from hybrid.codegen.cpu.counts import Dims, Number, apply, choose, counted, maximum, minimum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import memory_type
from hybrid.codegen.cpu.schedules.denormals import may_flush
from hybrid.codegen.cpu.schedules.epilogue import Epilogue
from hybrid.codegen.cpu.schedules.openings import Opening
from hybrid.codegen.cpu.schedules.schedule import Arrangement, Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.schedules.tiles import Panels, TileCall, row_tiles
from hybrid.codegen.cpu.schedules.weights import Panelled, constant_weights
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent
from hybrid.ir.ops.primitives import SLOW_OPS

_PANEL_BYTES = 192 << 10  # of the right operand, at a time
_RESIDENT_BYTES = 384 << 10  # a right operand this small stays in the cache from block to block
_STREAMED_BYTES = 32 << 10  # smaller weights are not worth fetching before their kernel starts
_BLOCK_BYTES = 768 << 10  # of the left operand, which each panel reads again
_MAX_BLOCK_ROWS = 288
_MAX_DEPTH_BLOCK = 2048
_UNITS_PER_THREAD = 8
_UNROLLED_TAPS = 9
_SHALLOW_WORDS = 128


class Unit(NamedTuple):
    point: Point  # with the batch bound
    first_row: Value
    rows: Value
    panel: Int
    table: Value  # the addresses of the rows
    sums: Value
    workspace: Value  # for a panel that is packed on the way
    left_stride: Int
    ahead: tuple[Value, Int] | None = None  # what its last pass fetches, and how many bytes


class Pass(NamedTuple):
    """The part of the taps and the depth that one sweep over a block covers."""

    first_tap: Int
    taps: Int
    first_k: Int
    depth: Int


def shared_evenly(blocks: Number, most: Number, units_each: Number, threads: Number) -> Number:
    """More blocks, up to `most`, until their units divide among the threads or are too many for that to matter."""
    even = padded(blocks, threads // apply("gcd", units_each, threads))
    return maximum(blocks, minimum(most, even, ceildiv(_UNITS_PER_THREAD * threads, maximum(units_each, 1))))


class ContractionSchedule(Schedule):
    """Along the depth, all counts are in the tile's words: see `Panels.group`."""

    parameter_count = 2

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Contraction)
        self.anchor = anchor = kernel.anchor
        self.panels = Panels(target, anchor.left.dtype, anchor.right.dtype, extent(anchor.column))
        self.helpers, self.flushes_denormals = self.panels.tiles, may_flush(kernel.stores)
        self.weights = constant_weights(kernel)
        if self.panels.group > 1 and not self.weights:
            raise UnsupportedError("a product of narrow types needs constant weights")
        self.taps, self.depth = evaluate(extent(*anchor.taps), {}), extent(anchor.depth) // self.panels.group
        self.depth_block, self.tap_block = self._pass_size()
        if (weights := self.weights) and not weights.batch:
            is_large = self.taps * weights.depth * weights.columns * anchor.right.dtype.itemsize >= _STREAMED_BYTES
            self.streamed = weights.slot if is_large else None

    @cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.anchor, self.kernel.stores, self.panels)

    def _pass_size(self) -> tuple[int, int]:
        most, depth = min(_PANEL_BYTES // self.panels.row_bytes, _MAX_DEPTH_BLOCK), self.depth
        if not isinstance(depth, int):
            return most // 16 * 16, 1
        if depth > most:
            return padded(ceildiv(depth, ceildiv(depth, most)), 16), 1
        return depth, ceildiv(self.taps, ceildiv(self.taps, most // depth))

    def arrangement(self, slot: int) -> Arrangement | None:
        return self._panelled() if self.weights and slot == self.weights.slot else None

    def _panelled(self) -> Panelled:
        assert self.weights is not None
        return Panelled(self.weights.axes, len(self.weights.batch), self.panels.width, self.panels.group)

    def launch(self, dims: Dims, threads: Number) -> Launch:
        anchor, panels, depth = self.anchor, self.panels, counted(self.depth, dims)
        batch, rows, columns = (counted(extent(*loops), dims) for loops in (anchor.batch, anchor.rows, [anchor.column]))
        count = ceildiv(columns, panels.width)
        resident = self.taps * depth * count * panels.row_bytes <= _RESIDENT_BYTES if self.weights else 0
        tiles = ceildiv(rows, panels.rows)
        most_rows = minimum(maximum(_BLOCK_BYTES // (4 * maximum(depth, 1)), _MAX_BLOCK_ROWS // 2), _MAX_BLOCK_ROWS)
        blocks = maximum(ceildiv(rows, choose(resident, 8 * panels.rows, most_rows)), 1)
        blocks = shared_evenly(blocks, tiles, batch * count, threads)
        block_rows = maximum(ceildiv(tiles, blocks), 1) * panels.rows
        # Threads take neighbouring units, and should divide the larger operand between them.
        by_panel = (1 - resident) * (columns * self.taps > rows) * (rows <= 2 * _MAX_BLOCK_ROWS)
        blocks = ceildiv(rows, block_rows)
        units, divisor = batch * blocks * count, threads * choose(by_panel, blocks, 1)
        opening = Opening(units, divisor, count, self.taps * depth * panels.row_bytes, self._pass_bytes)
        return Launch(units, sum(self._scratch(block_rows)), (block_rows, by_panel), opening)

    @property
    def _pass_bytes(self) -> int:
        return self.tap_block * self.depth_block * self.panels.row_bytes

    def _scratch(self, block_rows: Any) -> tuple[Any, Any, Any]:
        """Bytes for a unit's table, sums and workspace."""
        panel_rows = 0 if self.weights else self.tap_block * self.depth_block + self.panels.lanes
        return (
            padded(8 * self.taps * block_rows),
            padded(self.panels.row_bytes * block_rows),
            self.panels.row_bytes * panel_rows,
        )

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin, (block_rows, by_panel) = self.anchor, frame.origin, frame.parameters
        table, sums, workspace = frame.divided(self._scratch(block_rows))
        left_stride = origin.size(sizes.stride_of(anchor.left.offset, anchor.depth) or 0)
        total_rows = origin.size(extent(*anchor.rows))
        blocks, panels = ceildiv(total_rows, block_rows), ceildiv(origin.size(extent(anchor.column)), self.panels.width)
        for number in f.loop(frame.begin, frame.end):
            batch, within = divmod(number, blocks * panels) if anchor.batch else (0, number)
            slow, fast = divmod(within, f.select(by_panel.ne(0), blocks, panels))
            block, panel = f.select(by_panel.ne(0), fast, slow), f.select(by_panel.ne(0), slow, fast)
            rows = f.minimum(total_rows - block * block_rows, block_rows)
            point = origin.at_offset(anchor.batch, batch)
            unit = Unit(point, block * block_rows, rows, panel, table, sums, workspace, left_stride)
            if frame.following:
                stays = by_panel.ne(0) & (block + 1 < blocks)
                upcoming = f.select(panel + 1 < panels, panel + 1, 0) * origin.size(self.taps * self.depth)
                own = f.at(origin.buffers[anchor.right.tag], upcoming * self.panels.row_bytes, "i8")
                units = origin.size(extent(*anchor.batch)) * blocks * panels
                ahead = frame.following.after(number, units, own, f.select(stays, 0, self._pass_bytes))
                unit = unit._replace(ahead=ahead)
            with frame.unless_prepared(blocks * batch + block):
                self._list_rows(f, unit)
            self.multiply(f, unit, frame.helpers)

    def multiply(self, f: Function, unit: Unit, tile_functions: Sequence[Value]) -> None:
        """All passes of a unit whose rows are listed."""
        depth = unit.point.size(self.depth)
        for first_tap in f.loop(0, self.taps, self.tap_block):
            for first_k in f.loop(0, f.maximum(depth, 1), self.depth_block):
                taps = f.minimum(self.taps - first_tap, self.tap_block)
                part = Pass(first_tap, taps, first_k, f.minimum(depth - first_k, self.depth_block))
                self.sweep(f, unit, part, tile_functions)

    def _list_rows(self, f: Function, unit: Unit) -> None:
        """The address at which each row starts, for each tap."""
        anchor = self.anchor
        for row in f.loop(0, unit.rows):
            pixel = unit.point.at_offset(anchor.rows, unit.first_row + row).at({anchor.depth: 0})
            for tap in range(self.taps) if self.taps <= _UNROLLED_TAPS else f.loop(0, self.taps):
                f.put(unit.table, row * self.taps + tap, self.row_address(pixel.at_offset(anchor.taps, tap)))

    def row_address(self, point: Point, wanted: Value | None = None, left: Expr | None = None) -> Value:
        """Where the left operand's depth starts at this point. What is not `wanted` reads as padding does."""
        f, left = point.f, left or self.anchor.left
        address = f.at(point.buffers[left.tag], point.size(left.offset), memory_type(left.dtype))
        for condition in filter(None, (point.active(left.guard), wanted)):
            size = padded(evaluate(extent(self.anchor.depth), {}) * left.dtype.itemsize)
            address = f.select(condition, address, f.filled(size, self.anchor.fill or 0))
        return address

    def sweep(self, f: Function, unit: Unit, part: Pass, tile_functions: Sequence[Value]) -> None:
        anchor, panels, point = self.anchor, self.panels, unit.point
        tile_function = panels.tile_for(tile_functions, panels.columns_of(point, anchor.column, unit.panel)[1])
        right, right_stride = self.right_panel(f, unit, part)
        one_pass = (self.depth, self.taps) == (self.depth_block, self.tap_block)
        # Between them, the tiles prefetch as many bytes as this pass reads, from where it ends.
        source, row_bytes = self.source_of(f, unit, part, right)
        last_pass, steps, step = self.is_last(f, unit, part), part.taps * part.depth, 0
        if row_bytes:
            source, nbytes = f.at(source, row_bytes * steps, "i8"), row_bytes * steps
            if unit.ahead:
                source, nbytes = (f.select(last_pass, *pair) for pair in zip(unit.ahead, (source, nbytes), strict=True))
            step = ceildiv(nbytes, ceildiv(unit.rows, panels.rows) * steps)

        def call(tile: Int, row: Int, height: Int) -> TileCall:
            return TileCall(
                rows=height,
                table=f.at(unit.table, row * self.taps + part.first_tap, "ptr"),
                table_stride=self.taps,
                taps=part.taps,
                depth=part.depth,
                left_offset=part.first_k * unit.left_stride,
                left_stride=unit.left_stride,
                right=right,
                right_stride=right_stride,
                out=unit.sums if one_pass else f.at(unit.sums, row * panels.width, panels.element),
                out_stride=panels.width,
                accumulate=part.first_tap + part.first_k,
                prefetch=f.at(source, tile * step * steps, "i8") if row_bytes else source,
                prefetch_step=step,
            )

        done: Int = 0
        if self._is_shallow():
            done = unit.rows // panels.rows * panels.rows
            for row in f.loop(0, done, panels.rows):
                self.epilogue.prefetch(point, unit.first_row + row, panels.rows, unit.panel)
                sums = panels.tiles[-1].multiply(f, call(row // panels.rows, row, panels.rows), panels.rows)
                self.epilogue.from_registers(point, unit.first_row + row, unit.panel, sums)
        for tile, row, height in row_tiles(f, unit.rows - done, panels.rows):
            place = point, unit.first_row + done + row, height, unit.panel
            with f.when(last_pass):
                self.epilogue.prefetch(*place)
            f.call(tile_function, *(arguments := call(tile, done + row, height)))
            with f.when(last_pass):
                self.epilogue.from_memory(*place, arguments.out)

    def is_last(self, f: Function, unit: Unit, part: Pass) -> Value:
        last_taps = f.compare("sge", part.first_tap + part.taps, self.taps)
        return last_taps & f.compare("sge", part.first_k + part.depth, unit.point.size(self.depth))

    def right_panel(self, f: Function, unit: Unit, part: Pass) -> tuple[Value, Int]:
        """The address and row stride of a pass's part of the panel."""
        return self._packed_panel(f, unit, part) if self.weights else self._live_panel(f, unit, part)

    def source_of(self, f: Function, unit: Unit, part: Pass, right: Value) -> tuple[Value, int]:
        """Where the pass's weights lie in memory, and the bytes of each row there; 0 if none are to be prefetched."""
        return right, self.panels.row_bytes if self.weights else 0

    def _is_shallow(self) -> bool:
        """Whether a call and a trip through memory would cost a good part of a tile, so that it is best inlined."""
        if self.weights is None or self.taps * self.weights.depth > _SHALLOW_WORDS * self.panels.group:
            return False
        equal_panels = self.weights.columns <= self.panels.width or self.weights.columns % self.panels.width == 0
        return (
            equal_panels
            and all(expr.op not in SLOW_OPS for expr in self.kernel.expressions)
            and len(self.kernel.expressions) < 24
        )

    def _packed_panel(self, f: Function, unit: Unit, part: Pass) -> tuple[Value, Int]:
        weights, panels, point = self.weights, self.panels, unit.point
        assert weights is not None
        panel = point.size(weights.matrix) * ceildiv(weights.columns, panels.width) + unit.panel
        row = (panel * self.taps + part.first_tap) * point.size(self.depth) + part.first_k
        return f.at(point.buffers[weights.slot], row * panels.width, panels.element), panels.width

    def _live_panel(self, f: Function, unit: Unit, part: Pass) -> tuple[Value, Int]:
        """A run-time operand is packed now. With few rows that would not pay."""
        anchor, panels, point, right = self.anchor, self.panels, unit.point, self.anchor.right
        address, stride, in_place = unit.workspace, f.constant(panels.width, "i64"), f.constant(0, "i1")
        plain = right.op == "load" and not (anchor.taps or right.guard)
        row_stride = sizes.stride_of(right.offset, anchor.depth) if plain else None
        if row_stride is not None and sizes.stride_of(right.offset, anchor.column) == 1:
            start, columns = panels.columns_of(point, anchor.column, unit.panel)
            in_place = (unit.rows <= 2 * panels.rows) & f.compare("eq", columns, panels.width)
            corner = point.at({anchor.depth: part.first_k, anchor.column: start}).size(right.offset)
            address = f.select(in_place, f.at(point.buffers[right.tag], corner, panels.element), address)
            stride = f.select(in_place, point.size(row_stride), stride)
        with f.when(~in_place):
            for tap in f.loop(0, part.taps):
                out = f.at(unit.workspace, tap * part.depth * panels.width, panels.element)
                here = point.at_offset(anchor.taps, part.first_tap + tap)
                panels.pack(here, right, anchor.depth, part.first_k, part.depth, anchor.column, unit.panel, out)
        return address, stride
