"""3x3 convolutions of bytes by Winograd's minimal filtering, for squares of 4 by 4 outputs. It is exact.

With the fractions multiplied out, the transformed inputs and weights fit in 16 bits, and the result is 576 times the
sum, modulo 2**32. The factor 9 has an inverse there, and the factor 64 costs six bits. Weights are transformed as they
are needed, so they stay bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.byte_tiles import Prefetcher, Tile
from hybrid.codegen.cpu.schedules.contraction import shared_evenly
from hybrid.codegen.cpu.schedules.integer import IntegerSchedule
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Frame, Launch
from hybrid.codegen.cpu.schedules.winograd_squares import Squares, slides_by_one
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent

SUM_LIMIT = 2**25  # which the magnitude of no sum may reach

_SIDE, _SPAN = 4, 6
_TILE_ROWS = 4
_MIN_CHANNELS, _MIN_SIDE = 32, 7
_BLOCK_BYTES, _MIN_BLOCK_SQUARES = 256 << 10, 16


def gains_by_transforming(kernel: Kernel, target: Target) -> bool:
    anchor = kernel.anchor
    assert isinstance(anchor, Contraction)
    if not (anchor.small_sums and slides_by_one(anchor)):
        return False
    channels, columns = (evaluate(extent(each), {}) for each in (anchor.depth, anchor.column))
    large = all(not isinstance(side := extent(each), int) or side >= _MIN_SIDE for each in anchor.rows[-2:])
    return large and min(channels, columns) >= _MIN_CHANNELS and channels % (target.vector_bytes // 2) == 0


def _inputs(d: Sequence[Value]) -> list[Value]:
    even, odd, near, far = d[4] - (d[2] << 2), d[3] - (d[1] << 2), d[4] - d[2], d[3] - d[1]
    return [near + (d[0] - d[2] << 2), even + odd, even - odd, near + far * 2, near - far * 2, d[5] - d[3] - (far << 2)]


def _weights(g: Sequence[Value]) -> list[Value]:
    """24 times the usual ones. The last is only 12 times, to fit."""
    ends, middle, outer = (g[0] + g[2]) * -4, g[1] << 2, g[0] + (g[2] << 2)
    return [g[0] * 6, ends - middle, ends + middle, outer + g[1] * 2, outer - g[1] * 2, g[2] * 12]


def _outputs(m: Sequence[Value]) -> list[Value]:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + even + far_even, odd + far_odd * 2, even + far_even * 4, odd + (far_odd * 4 + m[5]) * 2]


class IntegerWinogradSchedule(IntegerSchedule):
    """Scratch memory holds a row of transformed weights, the inputs [position, square, channel], and the sums."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.in_bytes, self.squares, self.words = False, Squares(self.anchor, _SIDE), target.vector_bytes // 2
        width = self.panels.width
        self.tile = Tile(target, _TILE_ROWS, self.panels.vectors, self.channels, 2 * self.channels, width)
        self.weights_stride = 2 * self.channels * width + CACHE_LINE
        self.sums_stride = 4 * _SPAN**2 * width

    @property
    def symbol(self) -> str:
        return f"{super().symbol}_winograd"

    def launch(self, dims: Dims, threads: Number) -> Launch:
        squares, each = counted(self.squares.count, dims), _SPAN**2 * self.tile.left_stride + self.sums_stride
        tiles, most = ceildiv(squares, _TILE_ROWS), max(_BLOCK_BYTES // each, _MIN_BLOCK_SQUARES)
        blocks = shared_evenly(maximum(ceildiv(squares, most), 1), tiles, self.panel_count, threads)
        size = maximum(ceildiv(tiles, blocks), 1) * _TILE_ROWS
        scratch = _SPAN * self.weights_stride + size * each + _SPAN**2 * CACHE_LINE
        return Launch(ceildiv(squares, size) * self.panel_count, scratch, (size,))

    def emit(self, f: Function, frame: Frame) -> None:
        origin, (size,), weights = frame.origin, frame.parameters, frame.scratch
        inputs, stride = f.at(weights, _SPAN * self.weights_stride, "i8"), size * self.tile.left_stride + CACHE_LINE
        sums, width = f.at(inputs, stride * _SPAN**2, "i8"), self.panels.width
        for block, panels in self.blocks(f, frame):
            count = f.minimum(origin.size(self.squares.count) - block * size, size)
            with frame.unless_prepared(block):
                for square in f.loop(0, count):
                    own = f.at(inputs, square * self.tile.left_stride, "i8")
                    self._transform_input(origin, block * size + square, own, stride)
            for panel, columns in panels:
                source = self.panel_address(origin, panel)
                tile = self.tile._replace(vectors=ceildiv(columns, self.panels.lanes))
                step = ceildiv(2 * width, ceildiv(count, _TILE_ROWS))
                ahead = Prefetcher(Variable(f.at(source, self.panel_bytes, "i8")), step)
                for i in f.loop(0, _SPAN, 1, [ahead.place]):
                    self._transform_weights(source, i, weights)
                    for j in f.loop(0, _SPAN, 1, [ahead.place]):
                        position, right = i * _SPAN + j, f.at(weights, j * self.weights_stride, "i8")
                        for first in f.loop(0, count, _TILE_ROWS, [ahead.place]):
                            left = f.at(inputs, position * stride + first * tile.left_stride, "i8")
                            out = f.at(sums, position * (4 * width) + first * self.sums_stride, "i8")
                            for row, vectors in enumerate(tile.of_words(left, right, "i16", ahead)):
                                for v, total in enumerate(vectors):
                                    f.store(total, f.at(out, row * self.sums_stride + 4 * v * tile.lanes, "i8"))
                for square in f.loop(0, count):
                    own = f.at(sums, square * self.sums_stride, "i8")
                    self._transform_output(origin, block * size + square, panel, columns, own)

    def _transform_input(self, origin: Point, square: Value, out: Value, stride: Value) -> None:
        f, words, (image, top, left) = origin.f, self.words, self.squares.corner(origin, square)
        halfway = f.stack("i16", _SPAN**2 * words)
        table = f.stack("ptr", _SPAN**2)
        for i in f.loop(0, _SPAN):
            for j in range(_SPAN):
                f.put(table, i * _SPAN + j, self.row_address(*self.squares.pixel(origin, image, top + i, left + j)))
        for channel in f.loop(0, self.channels, words):
            for j in range(_SPAN):
                places = [f.at(f.get(table, i * _SPAN + j, "ptr"), channel, "i8") for i in range(_SPAN)]
                for i, value in enumerate(_inputs([f.load(x, "i8", words).convert("zext", "i16") for x in places])):
                    f.store(value, f.at(halfway, (i * _SPAN + j) * words, "i16"))
            for i in f.loop(0, _SPAN):
                line, first = f.at(halfway, i * (_SPAN * words), "i16"), f.at(out, i * _SPAN * stride, "i8")
                row = [f.load(f.at(line, j * words, "i16"), "i16", words) for j in range(_SPAN)]
                for j, value in enumerate(_inputs(row)):
                    f.store(value, f.at(f.at(first, channel, "i16"), stride * j, "i8"))

    def _transform_weights(self, panel: Value, i: Value, out: Value) -> None:
        """One row of the six."""
        f, words, tap_bytes = panel.function, self.words, self.panel_bytes // 9
        for row in range(_SPAN):
            with f.when(i.eq(row)):
                for offset in f.loop(0, tap_bytes, words):
                    places = [f.at(f.at(panel, offset, "i8"), tap * tap_bytes, "i8") for tap in range(9)]
                    taps = [f.load(place, "i8", words).convert("sext", "i16") for place in places]
                    for j, value in enumerate(_weights([_weights(taps[x::3])[row] for x in range(3)])):
                        f.store(value, f.at(f.at(out, offset, "i16"), j * self.weights_stride, "i8"))

    def _transform_output(self, origin: Point, square: Value, panel: Int, columns: int, sums: Value) -> None:
        f, lanes, width = origin.f, self.panels.lanes, self.panels.width
        image, top, left = self.squares.corner(origin, square)
        height, breadth = (origin.size(extent(each)) for each in self.anchor.rows[-2:])

        def transform(line: Value, stride: int) -> None:
            places = [f.at(line, n * stride, "i32") for n in range(_SPAN)]
            for place, value in zip(places, _outputs([f.load(each, "i32", lanes) for each in places]), strict=False):
                f.store(value, place)

        for start in f.loop(0, _SPAN * width, lanes):
            transform(f.at(sums, start, "i32"), _SPAN * width)
        for i in f.loop(0, f.minimum(height - top, _SIDE)):
            line = f.at(sums, i * (_SPAN * width), "i32")
            for start in range(0, columns, lanes):
                transform(f.at(line, start, "i32"), width)
            for j in f.loop(0, f.minimum(breadth - left, _SIDE)):
                places = [f.at(f.at(line, j * width, "i32"), start, "i32") for start in range(0, columns, lanes)]
                vectors = [f.load(place, "i32", lanes) * pow(9, -1, 2**32) >> 6 for place in places]
                self.finish(origin, (image * height + top + i) * breadth + left + j, panel, columns, [vectors])
