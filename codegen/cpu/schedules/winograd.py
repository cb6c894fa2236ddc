"""3x3 convolutions of stride 1 by Winograd's minimal filtering (Lavin and Gray, 2015).

A square of m x m outputs takes (m + 2)**2 multiplications instead of 9 m**2. A unit transforms a block
of input squares, runs one matmul for each of the (m + 2)**2 positions, transforms back and runs the
epilogue, all inside the cache.

The transforms mix a whole square, so each output's rounding error follows the largest input anywhere in it. An output
pixel is therefore kept only if it is not too small beside the square's weighted inputs. Otherwise, as next to a NaN or
a "no data" mark, its row of the square is summed directly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import accumulate
from operator import add, and_
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes
from hybrid.codegen.cpu.schedules.contraction import ContractionSchedule, shared_evenly
from hybrid.codegen.cpu.schedules.openings import Opening
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Arrangement, Frame, Launch, padded
from hybrid.codegen.cpu.schedules.tiles import Panels, TileCall, row_tiles
from hybrid.codegen.cpu.schedules.weights import Panelled, constant_weights
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import Array, float32
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent

# Where the polynomials are evaluated. Near-reciprocal pairs lose fewer bits than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
SIDES = tuple(_POINTS)
_MEMORY_BYTES_PER_CYCLE = 7  # for one core, when all stream weights
_BLOCK_BYTES = 512 << 10  # of transformed inputs and sums
_ASSUMED_SIDE = 32  # of an image whose size is dynamic
LEAST_ENERGY = 2.0**-11  # of an output pixel, as a share of its square's. An energy is a sum of squares.


class _Transforms(NamedTuple):
    inputs: Array
    weights: Array
    outputs: Array


class _Packed(NamedTuple):
    """The parts of the packed weights: their starts, their addresses, or arrays."""

    transformed: Any  # [panel, position, channel, column in the panel]
    direct: Any  # [panel, tap, channel, column in the panel]
    channel_gains: Any  # the most energy that any column's taps have for the channel
    panel_shares: Any  # the most that any column of the panel has of those gains, times `LEAST_ENERGY`


@cache
def transforms_for(side: int) -> _Transforms:
    """The Toom-Cook construction, with infinity as the last point. A side of 1 is the direct sum."""
    if side == 1:
        return _Transforms(np.eye(3), np.eye(3), np.ones((1, 3)))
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


class Transformed(NamedTuple):
    """The arrangement of the parts in `_Packed`, one after the other."""

    direct: Panelled
    side: int

    @property
    def starts(self) -> _Packed:
        pairs, channels = self.direct.length // 9, self.direct.axes[-2][0]
        return _Packed(*accumulate(((self.side + 2) ** 2 * pairs, 9 * pairs, channels), initial=0))

    @property
    def length(self) -> int:
        return int(self.starts.panel_shares + ceildiv(self.direct.axes[-1][0], self.direct.width))

    @np.errstate(all="ignore")
    def pack(self, constant: Array, out: Array) -> None:
        packed, matrix = _Packed(*np.split(out, self.starts[1:])), transforms_for(self.side).weights
        panels, channels = len(packed.panel_shares), len(packed.channel_gains)
        self.direct.pack(constant, packed.direct)
        direct, both_axes = packed.direct.reshape(panels, 9, -1), np.kron(matrix, matrix).astype(np.float32)
        np.matmul(both_axes, direct, packed.transformed.reshape(panels, len(both_axes), -1))
        gains = np.einsum("ptn,ptn->pn", direct, direct).reshape(panels, channels, -1).max(2)
        np.maximum(gains.max(0), np.finfo(np.float32).tiny, out=packed.channel_gains)
        packed.panel_shares[:] = (gains / packed.channel_gains).max(1) * LEAST_ENERGY

    def unpack(self, packed: Array) -> Array:
        return self.direct.unpack(packed[self.starts.direct : self.starts.channel_gains])


def may_transform(layer: Node) -> bool:
    """Whether it is a convolution that this schedule may take, and so needs its weights in float32."""
    if layer.op != "conv" or layer.dtype is not float32 or layer.inputs[1].shape[:-2] != (3, 3):
        return False
    return layer.attrs["groups"] == 1 and {*layer.attrs["strides"], *layer.attrs["dilations"]} == {1}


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


def best_side(kernel: Kernel, target: Target, threads: int) -> int | None:
    """The side of the output square that should be fastest, or None if the direct schedule is, or must be used."""
    anchor = kernel.anchor
    if not isinstance(anchor, Contraction) or anchor.left.dtype is not float32 or not slides_by_one(anchor):
        return None
    weights, lanes = constant_weights(kernel), target.lanes(float32)
    if weights is None or weights.depth % lanes:
        return None
    count, height, width = assumed_extents(anchor)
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

    return min((None, *SIDES), key=cycles)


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


def combined_both_ways(matrix: Array, square: Sequence[Value]) -> Iterator[Value]:
    """`matrix @ square @ matrix.T`, each in row-major order."""
    side = matrix.shape[1]
    for row in zip(*(_combined(matrix, square[column::side]) for column in range(side)), strict=True):
        yield from _combined(matrix, row)


def transformed(
    matrix: Array,
    sources: Sequence[Value],
    targets: Sequence[Value],
    length: Int,
    lanes: int,
    carry: Sequence[Variable] = (),
) -> Iterator[tuple[Int, list[Value], list[Value]]]:
    """A loop over vectors, which yields the offset of each, its values and its results."""
    f = sources[0].function
    for offset in f.loop(0, length, lanes, carry):
        values = [f.load(f.at(source, offset, "float"), "float", lanes) for source in sources]
        results = _combined(matrix, values)
        for target, result in zip(targets, results, strict=False):
            f.store(result, f.at(target, offset, "float"))
        yield offset, values, results


def energy_of(values: Sequence[Value]) -> Value:
    first, *rest = values
    return reduce(lambda total, value: first.function.fma(value, value, total), rest, first * first)


class SquaresSchedule(ContractionSchedule):
    """The transforms of inputs and outputs, wherever the weights come from."""

    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target, side: int) -> None:
        super().__init__(kernel, target)
        self.side, self.span, self.transforms = side, side + 2, transforms_for(side)
        self.channels, self.positions = evaluate(self.depth, {}), self.span**2
        self.squares = Squares(self.anchor, side)
        # In floats for each square. The extra line keeps squares from sharing cache sets, and holds the inputs' energy.
        self.inputs_stride, self.sums_stride = (
            self.positions * n + CACHE_LINE // 4 for n in (self.channels, self.panels.width)
        )
        self.columns = evaluate(extent(self.anchor.column), {})
        self.panel_count = ceildiv(self.columns, self.panels.width)

    @property
    def symbol(self) -> str:
        return f"{super().symbol}_winograd{self.side}"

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
                yield channel, values
        for i in f.loop(0, span):
            row = [f.at(f.at(out, i * span * channels, "float"), j * channels, "float") for j in range(span)]
            list(transformed(matrix, row, row, channels, lanes))

    def finish(
        self,
        origin: Point,
        square: Value,
        panel: Int,
        sums: Value,
        least: Value,
        tile_function: Value,
        weights: Value,
        stride: int,
    ) -> None:
        """Stores a square's outputs. The panel's untransformed `weights` have a row for each tap and channel."""
        f, width = origin.f, self.panels.width
        for first, pixels, row, sound in self._output_rows(origin, square, panel, sums, least):
            with f.when(~sound):
                table = self._taps_table(origin, first, pixels)
                for _, pixel, count in row_tiles(f, pixels, self.panels.rows):
                    left, out = (
                        (f.at(table, 9 * pixel, "ptr"), 9, 9, self.channels, 0, 1),
                        f.at(row, pixel * width, "float"),
                    )
                    f.call(tile_function, *TileCall(count, *left, weights, stride, out, width, 0, weights, 0))
            self.epilogue.from_memory(origin, first, pixels, panel, row)

    def _output_rows(
        self, origin: Point, square: Value, panel: Int, sums: Value, least: Value
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop that transforms the sums back, a row at a time.

        It yields the row's first pixel, how many it has, their address, and whether each has the `least` energy.
        """
        (image, top, left), span, width = self.squares.corner(origin, square), self.span, self.panels.width
        f, height, breadth = origin.f, origin.size(extent(self.squares.y)), origin.size(extent(self.squares.x))
        count, columns = (
            f.minimum(breadth - left, self.side),
            self.panels.columns_of(origin, self.anchor.column, panel)[1],
        )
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


class WinogradSchedule(SquaresSchedule):
    """For constant weights, which are transformed once."""

    def __init__(self, kernel: Kernel, target: Target, side: int) -> None:
        super().__init__(kernel, target, side)
        self.packing = Transformed(self._panelled(), side)
        self.position_bytes = self.channels * self.panels.row_bytes

    def arrangement(self, slot: int) -> Arrangement | None:
        return self.packing if slot == self.anchor.right.tag else None

    def launch(self, dims: Dims, threads: Number) -> Launch:
        squares, rows = counted(self.squares.count, dims), self.panels.rows
        cached = _BLOCK_BYTES // (4 * (self.inputs_stride + self.sums_stride) * rows)
        # Each block reads all the weights. The more there are, the more tiles must share them, even out of the cache.
        sharing = max(ceildiv(min(self.panel_count * self.panels.width // 4, self.panels.width), rows), 3)
        blocks = maximum(ceildiv(squares, max(min(cached, 4), sharing) * rows), 1)
        blocks = shared_evenly(blocks, ceildiv(squares, rows), self.panel_count, threads)
        size = maximum(ceildiv(squares, blocks), 1)
        units = ceildiv(squares, size) * self.panel_count
        opening = Opening(units, threads, self.panel_count, self.positions * self.position_bytes, self.position_bytes)
        return Launch(units, sum(self._scratch(size)), (size,), opening)

    def emit(self, f: Function, frame: Frame) -> None:
        origin, (size,), panels = frame.origin, frame.parameters, self.panels
        table_bytes, sums_bytes, _ = self._scratch(size)
        table, sums, inputs = (
            f.at(frame.scratch, offset, "i8") for offset in (0, table_bytes, table_bytes + sums_bytes)
        )
        packed = _Packed(
            *(f.at(origin.buffers[self.anchor.right.tag], start, "float") for start in self.packing.starts)
        )
        for unit in f.loop(frame.begin, frame.end):
            block, panel = divmod(unit, self.panel_count)
            count = f.minimum(origin.size(self.squares.count) - block * size, size)
            with frame.unless_prepared(block):
                for square in f.loop(0, count):
                    f.put(table, square, own := f.at(inputs, square * self.inputs_stride, "float"))
                    self._transform_input(f, origin, block * size + square, packed, own)
            tile_function = panels.tile_for(frame.helpers, panels.columns_of(origin, self.anchor.column, panel)[1])
            upcoming = f.select(f.compare("slt", panel + 1, self.panel_count), panel + 1, 0) * self.positions
            last: tuple[Value, Int] = (
                f.at(packed.transformed, upcoming * self.position_bytes, "i8"),
                self.position_bytes,
            )
            if frame.following:
                last = frame.following.after(
                    unit, ceildiv(origin.size(self.squares.count), size) * self.panel_count, *last
                )
            for position in f.loop(0, self.positions):
                right = f.at(packed.transformed, (panel * self.positions + position) * self.position_bytes, "i8")
                goes_on = position + 1 < self.positions
                source = f.select(goes_on, f.at(right, self.position_bytes, "i8"), last[0])
                step = ceildiv(
                    f.select(goes_on, self.position_bytes, last[1]), ceildiv(count, panels.rows) * self.channels
                )
                for tile, row, height in row_tiles(f, count, panels.rows):
                    left = (f.at(table, row, "ptr"), 1, 1, self.channels, position * self.channels, 1)
                    out = f.at(sums, row * self.sums_stride + position * panels.width, "float")
                    ahead = f.at(source, tile * step * self.channels, "i8")
                    f.call(
                        tile_function,
                        *TileCall(height, *left, right, panels.width, out, self.sums_stride, 0, ahead, step),
                    )
            for square in f.loop(0, count):
                energy = f.get(inputs, square * self.inputs_stride + self.positions * self.channels, "float")
                least = energy * f.get(packed.panel_shares, panel, "float")
                own = f.at(sums, square * self.sums_stride, "float")
                direct = f.at(packed.direct, panel * (9 * self.channels * panels.width), "float")
                self.finish(origin, block * size + square, panel, own, least, tile_function, direct, panels.width)

    def _transform_input(self, f: Function, origin: Point, square: Value, packed: _Packed, out: Value) -> None:
        energy = f.variable(0, "float", self.panels.lanes)
        for channel, values in self.input_columns(origin, square, out, [energy]):
            gains = f.load(f.at(packed.channel_gains, channel, "float"), "float", self.panels.lanes)
            energy.value = f.fma(energy_of(values), gains, energy.value)
        f.put(out, self.positions * self.channels, across_lanes(energy.value, add))
