"""What Winograd's schedules share: outputs cut into squares, and the way of each square into and out of the products.

A unit transforms a block of input squares, runs one matmul for each position in a square, transforms back and runs the
epilogue, all inside the cache.

The transforms mix a whole square, so each output's rounding error follows the largest input anywhere in it. An output
pixel is therefore kept only if it is not too small beside the square's weighted inputs. Otherwise, as next to a NaN or
a "no data" mark, its row of the square is summed directly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any

from hybrid.codegen.cpu.llvm.emitter import Int, Value, Variable, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.contraction import ContractionSchedule
from hybrid.codegen.cpu.schedules.epilogue import Epilogue
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Frame, padded
from hybrid.codegen.cpu.schedules.tiles import TileCall, row_tiles
from hybrid.codegen.cpu.schedules.winograd_transforms import transformed, transforms_for
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent

_ASSUMED_SIDE = 32  # of an image whose size is dynamic


def slides_by_one(anchor: Contraction) -> bool:
    """Whether it is a 3x3 convolution in one group, whose outputs are as far apart as its taps."""
    if anchor.batch or len(anchor.rows) < 2 or list(map(extent, anchor.taps)) != [3, 3]:
        return False
    return all(
        sizes.stride_of(size, row) == sizes.stride_of(size, tap) is not None
        for row, tap in zip(anchor.rows[-2:], anchor.taps, strict=True)
        for size in anchor.left.sizes
    )


class Squares:
    """The outputs of such a convolution, cut into squares and numbered."""

    def __init__(self, anchor: Contraction, side: int) -> None:
        self.anchor, self.side = anchor, side
        *self.images, self.y, self.x = anchor.rows
        self.down, self.across = (sizes.ceildiv(extent(each), side) for each in (self.y, self.x))
        self.count = extent(*self.images) * self.down * self.across

    def corner(self, origin: Point, square: Value) -> tuple[Value, Value, Value]:
        """A square's image, first row and first column."""
        rest, across = divmod(square, origin.size(self.across))
        image, down = divmod(rest, origin.size(self.down))
        return image, down * self.side, across * self.side

    def pixel(self, origin: Point, image: Value, y: Value, x: Value) -> tuple[Point, Value]:
        """An input pixel, named by the nearest output that exists and a tap. Past the last tap it is not needed."""
        point = origin.at_offset(self.images, image).at({self.anchor.depth: 0})
        near = [point.f.minimum(at, point.size(extent(loop)) - 1) for at, loop in ((y, self.y), (x, self.x))]
        taps = [y - near[0], x - near[1]]
        here = point.at(dict(zip((self.y, self.x, *self.anchor.taps), (*near, *taps), strict=True)))
        return here, (taps[0] < 3) & (taps[1] < 3)


def assumed_extents(anchor: Contraction) -> tuple[int, int, int]:
    """The count, height and width of the output images, with a guess for each that is dynamic."""
    *images, height, width = (size if isinstance(size := extent(each), int) else None for each in anchor.rows)
    return math.prod(each or 1 for each in images), height or _ASSUMED_SIDE, width or _ASSUMED_SIDE


class SquaresSchedule(ContractionSchedule):
    """The transforms of inputs and outputs, wherever the weights come from."""

    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target, side: int, joined: int = 1) -> None:
        """A unit makes `joined` panels, which then count as one wide one, so that they share its overheads."""
        super().__init__(kernel, target)
        self.side, self.span, self.transforms = side, side + 2, transforms_for(side)
        self.channels, self.positions = evaluate(self.depth, {}), self.span**2
        self.squares, self.joined, self.wide = Squares(self.anchor, side), joined, self.panels.joined(joined)
        self.epilogue = Epilogue(self.anchor, kernel.stores, self.wide)
        # In floats for each square. The extra line keeps squares from sharing cache sets, and holds the inputs' energy.
        self.inputs_stride, self.sums_stride = (
            self.positions * n + CACHE_LINE // 4 for n in (self.channels, self.wide.width)
        )
        self.columns = evaluate(extent(self.anchor.column), {})
        self.panel_count = ceildiv(self.columns, self.wide.width)

    @property
    def symbol(self) -> str:
        return f"{super().symbol}_winograd{self.side}x{self.joined}"

    def _scratch(self, block_rows: Any) -> tuple[Any, Any, Any]:
        """Bytes for the table, the sums and the transformed inputs."""
        return padded(8 * block_rows), 4 * self.sums_stride * block_rows, 4 * self.inputs_stride * block_rows

    def input_columns(
        self, origin: Point, square: Value, out: Value, carry: Sequence[Variable] = ()
    ) -> Iterator[tuple[Int, list[Value]]]:
        """Transforms a square into `out`. On the way it yields each column's vectors, with their first channel."""
        (image, top, left), span, channels = self.squares.corner(origin, square), self.span, self.channels
        f, matrix, lanes = origin.f, self.transforms.inputs, self.panels.lanes
        for j in f.loop(0, span, carry=carry):
            pixels = [self.row_address(*self.squares.pixel(origin, image, top + i, left + j)) for i in range(span)]
            column = [f.at(f.at(out, j * channels, "float"), i * span * channels, "float") for i in range(span)]
            for channel, values, _ in transformed(matrix, pixels, column, channels, lanes, carry):
                for place in column:  # stores that miss the first-level cache wait in line, but prefetches do not
                    f.prefetch(f.at(f.at(place, channel, "float"), channels, "float"), level=1)
                yield channel, values
        for i in f.loop(0, span):
            row = [f.at(f.at(out, i * span * channels, "float"), j * channels, "float") for j in range(span)]
            list(transformed(matrix, row, row, channels, lanes))

    def tile_for(self, frame: Frame, panel: Int, part: Int) -> Value:
        """The function that multiplies one part of a wide panel."""
        _, columns = self.panels.columns_of(frame.origin, self.anchor.column, panel * self.joined + part)
        return self.panels.tile_for(frame.helpers, columns)

    def finish(
        self, frame: Frame, square: Value, panel: Int, sums: Value, least: Value, weights: Value, stride: int
    ) -> None:
        """Stores a square's outputs. The panel's untransformed `weights` have a row for each part, tap and channel."""
        origin, f, width = frame.origin, frame.origin.f, self.wide.width
        self._prefetch_outputs(origin, square + 1, panel)
        for first, pixels, row, sound in self._output_rows(origin, square, panel, sums, least):
            with f.when(~sound):
                table = self._taps_table(origin, first, pixels)
                for part in f.loop(0, self.joined):
                    right = f.at(weights, part * (9 * self.channels * stride), "float")
                    for _, pixel, count in row_tiles(f, pixels, self.panels.rows):
                        left = (f.at(table, 9 * pixel, "ptr"), 9, 9, self.channels, 0, 1)
                        out = f.at(row, pixel * width + part * self.panels.width, "float")
                        call = TileCall(count, *left, right, stride, out, width, 0, right, 0)
                        f.call(self.tile_for(frame, panel, part), *call)
            self.epilogue.from_memory(origin, first, pixels, panel, row)

    def _prefetch_outputs(self, origin: Point, square: Value, panel: Int) -> None:
        """Fetches what a square's epilogue reads and writes."""
        image, top, left = self.squares.corner(origin, square)
        height, width = (origin.size(extent(each)) for each in (self.squares.y, self.squares.x))
        for row in origin.f.loop(0, self.side):
            self.epilogue.prefetch(origin, (image * height + top + row) * width + left, self.side, panel)

    def _output_rows(
        self, origin: Point, square: Value, panel: Int, sums: Value, least: Value
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop that transforms the sums back, a row at a time.

        It yields the row's first pixel, how many it has, their address, and whether each has the `least` energy.
        """
        (image, top, left), span, width = self.squares.corner(origin, square), self.span, self.wide.width
        f, height, breadth = origin.f, origin.size(extent(self.squares.y)), origin.size(extent(self.squares.x))
        count = f.minimum(breadth - left, self.side)
        _, columns = self.wide.columns_of(origin, self.anchor.column, panel)
        lines = [f.at(sums, i * span * width, "float") for i in range(span)]
        list(transformed(self.transforms.outputs, lines, lines, span * width, self.panels.lanes))
        for i in f.loop(0, f.minimum(height - top, self.side)):
            row = [f.at(f.at(sums, i * span * width, "float"), j * width, "float") for j in range(span)]
            margins = [f.variable(-least, "float", self.panels.lanes) for _ in range(self.side)]
            for _, _, results in transformed(self.transforms.outputs, row, row, columns, self.panels.lanes, margins):
                for margin, result in zip(margins, results, strict=True):
                    margin.value = f.fma(result, result, margin.value)
            # No margin is at least 0 if `least` is NaN or infinite.
            sound = reduce(and_, (f.any(margin.value >= 0) | (count <= j) for j, margin in enumerate(margins)))
            yield (image * height + top + i) * breadth + left, count, row[0], sound

    def _taps_table(self, origin: Point, first: Value, count: Value) -> Value:
        """The address of each tap, for neighbouring pixels."""
        f, table = origin.f, origin.f.stack("ptr", 9 * self.side)
        for entry in f.loop(0, count * 9):
            number, tap = divmod(entry, 9)
            pixel = origin.at_offset(self.anchor.rows, first + number).at({self.anchor.depth: 0})
            f.put(table, entry, self.row_address(pixel.at_offset(self.anchor.taps, tap)))
        return table
