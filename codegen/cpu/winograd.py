"""3x3 convolutions of stride 1 by Winograd's minimal filtering (Lavin and Gray, 2015).

A square of m x m outputs takes (m + 2)**2 multiplications instead of 9 m**2. A unit transforms a block
of input squares, runs one matmul for each of the (m + 2)**2 positions, transforms back and runs the
epilogue, all inside the cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from hybrid.codegen.cpu.contraction import ContractionSchedule, shared_evenly
from hybrid.codegen.cpu.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.points import Point
from hybrid.codegen.cpu.schedule import CACHE_LINE, Frame, Launch, padded
from hybrid.codegen.cpu.targets import Target
from hybrid.codegen.cpu.tiles import Panels, TileCall, row_tiles
from hybrid.codegen.cpu.weights import constant_weights
from hybrid.ir import sizes
from hybrid.ir.dtypes import Array, float32
from hybrid.ir.kernel import Contraction, Kernel, extent
from hybrid.ir.sizes import evaluate

# Where the polynomials are evaluated. Near-reciprocal pairs lose fewer bits than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_MEMORY_BYTES_PER_CYCLE = 7  # for one core, when all stream weights
_BLOCK_BYTES = 512 << 10  # of transformed inputs and sums
_ASSUMED_SIDE = 32  # of an image whose size is dynamic


class _Transforms(NamedTuple):
    inputs: Array
    weights: Array
    outputs: Array


@cache
def _transforms(side: int) -> _Transforms:
    """The Toom-Cook construction, with infinity as the last point."""
    points = np.array(_POINTS[side], np.float64)
    others = [np.delete(points, number) for number in range(len(points))]
    inputs = np.array([*(np.append(polyfromroots(each), 0) for each in others), polyfromroots(points)])
    scales = [np.prod(point - each) for point, each in zip(points, others, strict=True)]
    weights = np.array(
        [*(point ** np.arange(3) / scale for point, scale in zip(points, scales, strict=True)), [0, 0, 1]]
    )
    return _Transforms(
        inputs, weights, np.column_stack([*(point ** np.arange(side) for point in points), np.eye(side)[-1]])
    )


def best_side(kernel: Kernel, target: Target, threads: int) -> int | None:
    """The side of the output square that should be fastest, or None if the direct schedule is, or must be used."""
    anchor = kernel.anchor
    if not isinstance(anchor, Contraction) or anchor.batch or len(anchor.rows) < 2 or anchor.left.dtype is not float32:
        return None
    weights, lanes = constant_weights(kernel), target.lanes(float32)
    if list(map(extent, anchor.taps)) != [3, 3] or weights is None or weights.depth % lanes:
        return None
    for row, tap in zip(anchor.rows[-2:], anchor.taps, strict=True):  # an output step must move like a tap
        if any(not sizes.stride_of(size, row) == sizes.stride_of(size, tap) is not None for size in anchor.left.sizes):
            return None
    *images, height, width = (size if isinstance(size := extent(each), int) else None for each in anchor.rows)
    count, height, width = np.prod([each or 1 for each in images]), height or _ASSUMED_SIDE, width or _ASSUMED_SIDE
    pairs = weights.depth * weights.columns

    panels = Panels(target, float32, float32, weights.columns)

    def cycles(side: int | None) -> float:
        squares = count * ceildiv(height, side or 1) * ceildiv(width, side or 1)
        positions = (side + 2) ** 2 if side else 9
        multiplying = squares * positions * pairs / (2 * lanes)
        streaming = 4 * positions * pairs / _MEMORY_BYTES_PER_CYCLE
        work = max(multiplying, streaming) + min(multiplying, streaming) / 4
        if side:  # the margin pays for the larger weights and rounding error
            work = 1.1 * (work + 5 * squares * positions * (weights.depth + weights.columns) / lanes)
        return float(work / min(threads, ceildiv(squares, panels.rows) * ceildiv(weights.columns, panels.width)))

    return min((None, *_POINTS), key=cycles)


def _combined(matrix: Array, values: Sequence[Value]) -> list[Value]:
    """`matrix @ values`. Rows for opposite points share their even and odd halves, which are written once."""
    f, results = values[0].function, []

    def weighted(terms: list[tuple[float, Value]]) -> Value:
        (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total * first
        for factor, value in rest:
            total = total + value if factor == 1 else total - value if factor == -1 else f.fma(value, factor, total)
        return total

    for row in matrix.tolist():
        even, odd = ([(row[n], values[n]) for n in range(start, len(row), 2) if row[n]] for start in (0, 1))
        if not (even and odd):
            results.append(weighted(even or odd))
            continue
        scale = odd[-1][0]
        results.append(weighted([(1, weighted(even)), (scale, weighted([(c / scale, value) for c, value in odd]))]))
    return results


class WinogradSchedule(ContractionSchedule):
    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target, side: int) -> None:
        super().__init__(kernel, target)
        self.side, self.span, self.transforms = side, side + 2, _transforms(side)
        self.channels, self.positions = evaluate(self.depth, {}), self.span**2
        *self.images, self.y, self.x = self.anchor.rows
        self.down, self.across = (sizes.ceildiv(extent(each), side) for each in (self.y, self.x))
        self.squares = extent(*self.images) * self.down * self.across
        # In floats for each square. The extra line keeps squares from sharing cache sets.
        self.inputs_stride, self.sums_stride = (
            self.positions * n + CACHE_LINE // 4 for n in (self.channels, self.panels.width)
        )
        self.panel_count = ceildiv(evaluate(extent(self.anchor.column), {}), self.panels.width)

    @property
    def symbol(self) -> str:
        return f"{super().symbol}_winograd{self.side}"

    def layout(self, slot: int) -> object:
        return (self.side, direct) if (direct := super().layout(slot)) else None

    def arranged_length(self, slot: int, constant: Array) -> int:
        length = super().arranged_length(slot, constant)
        return length // 9 * self.positions if self.layout(slot) else length

    def arrange(self, slot: int, constant: Array, out: Array) -> None:
        """[panel, position, channel, column in the panel]."""
        if not self.layout(slot):
            return super().arrange(slot, constant, out)
        direct = np.empty(super().arranged_length(slot, constant), np.float32)
        super().arrange(slot, constant, direct)
        both_axes = np.kron(self.transforms.weights, self.transforms.weights).astype(np.float32)
        with np.errstate(all="ignore"):
            np.matmul(
                both_axes, direct.reshape(self.panel_count, 9, -1), out.reshape(self.panel_count, self.positions, -1)
            )
        return None

    def launch(self, dims: Mapping[str, int], threads: int) -> Launch:
        squares, rows = evaluate(self.squares, dims), self.panels.rows
        cached = _BLOCK_BYTES // (4 * (self.inputs_stride + self.sums_stride) * rows)
        # Each block reads all the weights. The more there are, the more tiles must share them, even out of the cache.
        sharing = max(ceildiv(min(self.panel_count * self.panels.width // 4, self.panels.width), rows), 3)
        blocks = max(ceildiv(squares, max(min(cached, 4), sharing) * rows), 1)
        blocks = shared_evenly(blocks, ceildiv(squares, rows), self.panel_count, threads)
        size = max(ceildiv(squares, blocks), 1)
        return Launch(ceildiv(squares, size) * self.panel_count, sum(self._scratch(size)), (size,))

    def _scratch(self, block_rows: Any) -> tuple[Any, Any, Any]:
        """Bytes for the table, the sums and the transformed inputs."""
        return padded(8 * block_rows), 4 * self.sums_stride * block_rows, 4 * self.inputs_stride * block_rows

    def emit(self, f: Function, frame: Frame) -> None:
        origin, (size,), panels = frame.origin, frame.parameters, self.panels
        table_bytes, sums_bytes, _ = self._scratch(size)
        table, sums, inputs = (
            f.at(frame.scratch, offset, "i8") for offset in (0, table_bytes, table_bytes + sums_bytes)
        )
        for unit in f.loop(frame.begin, frame.end):
            block, panel = divmod(unit, self.panel_count)
            count = f.minimum(origin.size(self.squares) - block * size, size)
            with frame.unless_prepared(block):
                for square in f.loop(0, count):
                    f.put(table, square, own := f.at(inputs, square * self.inputs_stride, "float"))
                    self._transform_input(f, origin, block * size + square, own)
            tile_function = panels.tile_for(frame.helpers, panels.columns_of(origin, self.anchor.column, panel)[1])
            step = panels.row_bytes // ceildiv(count, panels.rows)
            for position in f.loop(0, self.positions):
                first_row = (panel * self.positions + position) * self.channels
                right = f.at(origin.buffers[self.anchor.right.tag], first_row * panels.width, "float")
                for tile, row, height in row_tiles(f, count, panels.rows):
                    left = (f.at(table, row, "ptr"), 1, 1, self.channels, position * self.channels, 1)
                    out = f.at(sums, row * self.sums_stride + position * panels.width, "float")
                    ahead = f.at(right, (tile * step + panels.row_bytes) * self.channels, "i8")
                    f.call(
                        tile_function,
                        *TileCall(height, *left, right, panels.width, out, self.sums_stride, 0, ahead, step),
                    )
            for square in f.loop(0, count):
                self._transform_output(
                    f, origin, block * size + square, panel, f.at(sums, square * self.sums_stride, "float")
                )

    def _corner(self, origin: Point, square: Value) -> tuple[Value, Value, Value]:
        """A square's image, first row and first column."""
        rest, across = divmod(square, origin.size(self.across))
        image, down = divmod(rest, origin.size(self.down))
        return image, down * self.side, across * self.side

    def _transform(
        self, f: Function, matrix: Array, sources: Sequence[Value], targets: Sequence[Value], length: int
    ) -> None:
        lanes = self.panels.lanes
        for offset in f.loop(0, length, lanes):
            values = [f.load(f.at(source, offset, "float"), "float", lanes) for source in sources]
            for target, result in zip(targets, _combined(matrix, values), strict=False):
                f.store(result, f.at(target, offset, "float"))

    def _transform_input(self, f: Function, origin: Point, square: Value, out: Value) -> None:
        (image, top, left), span, channels = self._corner(origin, square), self.span, self.channels
        point = origin.at_offset(self.images, image).at({self.anchor.depth: 0})

        def pixel(y: Value, x: Value) -> Value:
            # An input pixel is named by the nearest output that exists and a tap; past the last tap it is not needed.
            near = [f.minimum(at, point.size(extent(loop)) - 1) for at, loop in ((y, self.y), (x, self.x))]
            taps = [y - near[0], x - near[1]]
            here = point.at(dict(zip((self.y, self.x, *self.anchor.taps), (*near, *taps), strict=True)))
            return self.row_address(here, (taps[0] < 3) & (taps[1] < 3))

        for j in f.loop(0, span):
            column = [f.at(f.at(out, j * channels, "float"), i * span * channels, "float") for i in range(span)]
            self._transform(
                f, self.transforms.inputs, [pixel(top + i, left + j) for i in range(span)], column, channels
            )
        for i in f.loop(0, span):
            row = [f.at(f.at(out, i * span * channels, "float"), j * channels, "float") for j in range(span)]
            self._transform(f, self.transforms.inputs, row, row, channels)

    def _transform_output(self, f: Function, origin: Point, square: Value, panel: Int, sums: Value) -> None:
        (image, top, left), span, width = self._corner(origin, square), self.span, self.panels.width
        height, breadth = origin.size(extent(self.y)), origin.size(extent(self.x))
        lines = [f.at(sums, i * span * width, "float") for i in range(span)]
        self._transform(f, self.transforms.outputs, lines, lines, span * width)
        for i in f.loop(0, f.minimum(height - top, self.side)):
            row = [f.at(f.at(sums, i * span * width, "float"), j * width, "float") for j in range(span)]
            self._transform(f, self.transforms.outputs, row, row, width)
            first = (image * height + top + i) * breadth + left
            self.epilogue.from_memory(origin, first, f.minimum(breadth - left, self.side), panel, row[0])
