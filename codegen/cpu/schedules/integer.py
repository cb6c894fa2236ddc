"""The schedule of matmul and convolution of bytes, on x86 processors that have no dot product of bytes.

A block of rows is copied once, with each row's taps side by side, and then meets all panels. Weights stay bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.dot_products import has_byte_pairs, has_only_word_pairs
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.byte_tiles import SCANNED, STEP, Prefetcher, Sums, Tile, joined
from hybrid.codegen.cpu.schedules.contraction import ContractionSchedule, shared_evenly
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Arrangement, Frame, Launch, padded
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import int8, uint8
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent
from hybrid.ir.ops.primitives import SLOW_OPS

_LOW_ZERO = 32  # with a zero point below it, most codes are small
_NEAR_BYTES = 12 << 10  # of a block that stays in the first-level cache
_BLOCK_BYTES = 256 << 10
_CACHED_WEIGHTS = 128 << 10
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 24, 240
_MAX_DEPTH = 1 << 16
_UNROLLED_TAPS = 9


def lacks_byte_products(kernel: Kernel, target: Target) -> bool:
    """Whether this schedule suits the kernel."""
    anchor = kernel.anchor
    if not isinstance(anchor, Contraction) or (anchor.left.dtype, anchor.right.dtype) != (uint8, int8):
        return False
    return has_only_word_pairs(target) and evaluate(extent(*anchor.taps, anchor.depth), {}) <= _MAX_DEPTH


class IntegerSchedule(ContractionSchedule):
    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        anchor, self.helpers = self.anchor, ()
        self.channels, self.columns = (evaluate(extent(each), {}) for each in (anchor.depth, anchor.column))
        self.panel_count, depth = ceildiv(self.columns, self.panels.width), self.taps * self.channels
        self.is_listed = has_byte_pairs(target) and anchor.fill is not None and anchor.fill < _LOW_ZERO
        self.in_bytes = self.is_listed or (has_byte_pairs(target) and anchor.small_quads)
        self.element = "i8" if self.in_bytes else "i16"
        stride = padded(depth if self.in_bytes else 2 * depth, SCANNED)
        stride += CACHE_LINE * (stride % 1024 == 0)  # so that a tile's rows do not share cache sets
        rows = min(3 if self.in_bytes else 6, self.panels.rows)
        self.tile = Tile(target, rows, self.panels.vectors, depth, stride, self.panels.width)
        self.listing_bytes = 4 * (depth // STEP + 1) * self.is_listed
        self.panel_bytes = depth * self.panels.width

    def arrangement(self, slot: int) -> Arrangement | None:
        return self._panelled()._replace(group=4 if self.in_bytes else 2) if slot == self.anchor.right.tag else None

    def launch(self, dims: Dims, threads: Number) -> Launch:
        tile, batch = self.tile, counted(extent(*self.anchor.batch), dims)
        rows = counted(extent(*self.anchor.rows), dims)
        cached = self.panel_bytes * self.panel_count <= _CACHED_WEIGHTS
        most = min(max((_NEAR_BYTES if cached else _BLOCK_BYTES) // tile.left_stride, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
        tiles = ceildiv(rows, tile.rows)
        blocks = shared_evenly(maximum(ceildiv(rows, most), 1), tiles, batch * self.panel_count, threads)
        tiles = maximum(ceildiv(tiles, blocks), 1)
        scratch = tiles * (tile.rows * tile.left_stride + self.listing_bytes)
        return Launch(batch * ceildiv(rows, tiles * tile.rows) * self.panel_count, scratch, (tiles * tile.rows,))

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin, (size,), tile = self.anchor, frame.origin, frame.parameters, self.tile
        listings, total = f.at(frame.scratch, size * tile.left_stride, "i8"), origin.size(extent(*anchor.rows))
        for number, panels in self.blocks(f, frame):
            batch, block = divmod(number, ceildiv(total, size)) if anchor.batch else (0, number)
            point, first, rows = (
                origin.at_offset(anchor.batch, batch),
                block * size,
                f.minimum(total - block * size, size),
            )
            with frame.unless_prepared(number):
                self._copy(point, first, rows, frame.scratch)
                for each in f.loop(0, ceildiv(rows, tile.rows)) if self.is_listed else ():
                    left = f.at(frame.scratch, each * (tile.rows * tile.left_stride), "i8")
                    tile.sort_steps(left, f.at(listings, each * self.listing_bytes, "i8"))
            for panel, columns in panels:
                self._sweep_panel(point, first, rows, panel, columns, frame.scratch, listings)

    def blocks(self, f: Function, frame: Frame) -> Iterator[tuple[Value, Iterator[tuple[Int, int]]]]:
        """Loops over the blocks among a thread's units, and over each one's panels with their numbers of columns."""
        count, (whole, rest) = self.panel_count, divmod(self.columns, self.panels.width)

        def panels(first: Value, stop: Value) -> Iterator[tuple[Int, int]]:
            for panel in f.loop(first, f.minimum(stop, whole)) if whole else ():
                yield panel, self.panels.width
            if rest:
                with f.when(stop > whole):
                    yield whole, rest

        for block in f.loop(frame.begin // count, ceildiv(frame.end, count)):
            yield block, panels(f.maximum(frame.begin - block * count, 0), frame.end - block * count)

    def _copy(self, point: Point, first: Value, rows: Value, out: Value) -> None:
        f, anchor, flat = point.f, self.anchor, self.epilogue.row
        left = self.epilogue.flattened(anchor.left)
        chunk = self.target.vector_bytes // (1 if self.in_bytes else 2)
        whole = self.channels // chunk * chunk

        def copy(source: Value, place: Value, start: Int, count: int) -> None:
            codes = f.load(f.at(source, start, "i8"), "i8", count)
            f.store(codes.convert("zext", self.element), f.at(place, start, self.element))

        for row in f.loop(0, rows):
            pixel, line = point.at({flat: first + row, anchor.depth: 0}), f.at(out, row * self.tile.left_stride, "i8")
            for tap in range(self.taps) if self.taps <= _UNROLLED_TAPS else f.loop(0, self.taps):
                source = self.row_address(pixel.at_offset(anchor.taps, tap), left=left)
                place = f.at(line, tap * self.channels, self.element)
                for start in range(0, whole, chunk) if whole <= 4 * chunk else f.loop(0, whole, chunk):
                    copy(source, place, start, chunk)
                if rest := self.channels - whole:  # two pieces of a natural length, which may overlap
                    piece = 1 << rest.bit_length() - 1
                    for start in sorted({whole, self.channels - piece}):
                        copy(source, place, start, piece)

    def _sweep_panel(
        self, point: Point, first: Value, rows: Value, panel: Int, columns: int, copies: Value, listings: Value
    ) -> None:
        f, full = point.f, self.tile._replace(vectors=ceildiv(columns, self.panels.lanes))
        right, tiles = self.panel_address(point, panel), rows // full.rows
        ahead = None
        if self.panel_bytes * self.panel_count > _CACHED_WEIGHTS:
            step = f.minimum(ceildiv(STEP * self.panels.width, f.maximum(tiles, 1)), CACHE_LINE)
            ahead = Prefetcher(Variable(f.at(right, self.panel_bytes, "i8")), step)

        def multiply(tile: Tile, row: Value, number: Value, ahead: Prefetcher | None) -> None:
            left = f.at(copies, row * tile.left_stride, "i8")
            if self.in_bytes:
                listing = f.at(listings, number * self.listing_bytes, "i8") if self.is_listed else None
                sums = tile.of_bytes(left, right, listing, ahead)
            else:
                sums = tile.of_words(left, right, "i8", ahead)
            self._finish_tile(point, first + row, panel, columns, sums)

        for number in f.loop(0, tiles, 1, [ahead.place] if ahead else []):
            multiply(full, number * full.rows, number, ahead)
        if extent(*self.anchor.rows) % full.rows != 0:
            for row in f.loop(tiles * full.rows, rows):
                multiply(full._replace(rows=1), row, tiles, None)

    def panel_address(self, point: Point, panel: Int) -> Value:
        assert self.weights is not None
        number = point.size(self.weights.matrix) * self.panel_count + panel
        return point.f.at(point.buffers[self.weights.slot], number * self.panel_bytes, "i8")

    def _finish_tile(self, point: Point, first: Value, panel: Int, columns: int, sums: Sums) -> None:
        f, expressions = point.f, self.kernel.expressions
        if len(sums) == 1 or (len(expressions) < 48 and all(each.op not in SLOW_OPS for each in expressions)):
            self.finish(point, first, panel, columns, sums)
            return
        memory, lanes = f.stack("i32", len(sums) * self.panels.width), self.panels.lanes
        for number, row in enumerate(sums):  # a long epilogue is written once
            f.store(joined(row), f.at(memory, number * self.panels.width, "i32"))
        for number in f.loop(0, len(sums)):
            line = f.at(memory, number * self.panels.width, "i32")
            vectors = [f.load(f.at(line, start, "i32"), "i32", lanes) for start in range(0, columns, lanes)]
            self.finish(point, first + number, panel, columns, [vectors])

    def finish(self, point: Point, first: Value, panel: Int, columns: int, sums: Sequence[list[Value]]) -> None:
        """The epilogue of neighbouring rows."""
        epilogue, lanes, start = self.epilogue, self.panels.lanes, panel * self.panels.width
        span = 2 if columns % (2 * lanes) == 0 == self.panels.vectors % 2 else 1
        (places,) = point.along(epilogue.column, span * lanes, start, columns, self.panels.vectors // span)
        for place in places:
            place.hoist(epilogue.results)
        for number, row in enumerate(sums):
            for position, place in enumerate(places):
                each = place.at({epilogue.row: first + number})
                each.values[self.panels.product] = joined(row[position * span : (position + 1) * span])
                each.store(epilogue.stores)
