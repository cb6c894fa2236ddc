"""Winograd's convolution with weights that are known only at run time, as in training.

Transformed weights are four times as large, so they never go to memory. A unit transforms a few channels of its panel
into the cache, just before its tiles need them.
"""

from __future__ import annotations

from operator import add
from typing import Any

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes, larger
from hybrid.codegen.cpu.schedules.contraction import shared_evenly
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Frame, Launch, padded
from hybrid.codegen.cpu.schedules.tiles import TileCall, row_tiles
from hybrid.codegen.cpu.schedules.winograd_squares import SquaresSchedule, assumed_extents, slides_by_one
from hybrid.codegen.cpu.schedules.winograd_transforms import LEAST_ENERGY, SIDES, combined_both_ways, energy_of
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import float32
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent

_BLOCK_SQUARES = 24  # that share one transform of the weights
_CHANNELS_AT_ONCE = 32
_LINE = CACHE_LINE // 4


def live_side(kernel: Kernel, target: Target) -> int | None:
    """The side of the output square that should be fastest, or None if the direct schedule is, or must be used."""
    anchor, lanes = kernel.anchor, target.lanes(float32)
    if not isinstance(anchor, Contraction) or anchor.left.dtype is not float32 or not slides_by_one(anchor):
        return None
    right, loops = anchor.right, (*anchor.taps, anchor.depth, anchor.column)
    if right.op != "load" or right.guard or kernel.buffers[right.tag].constant:
        return None
    channels, columns = extent(anchor.depth), extent(anchor.column)
    if not isinstance(channels, int) or not isinstance(columns, int) or channels % _LINE or columns % _LINE:
        return None
    if right.offset != sizes.flatten(list(map(sizes.of_atom, loops)), list(map(extent, loops))):
        return None
    count, height, width = assumed_extents(anchor)

    def cycles(side: int | None) -> float:
        if side is None:
            return 9 * channels * columns * (count * height * width / 2 + 1) / lanes
        squares = count * ceildiv(height, side) * ceildiv(width, side)
        for_pairs = channels * columns * (squares / 2 + 3 * ceildiv(squares, _BLOCK_SQUARES))
        return float(1.2 * (side + 2) ** 2 * (for_pairs + 5 * squares * (channels + columns)) / lanes)

    return min((None, *SIDES), key=cycles)


class LiveWinogradSchedule(SquaresSchedule):
    def __init__(self, kernel: Kernel, target: Target, side: int) -> None:
        super().__init__(kernel, target, side)
        self.inputs_stride += self.channels  # each channel's energy follows the square's positions
        self.chunk = min(self.channels, _CHANNELS_AT_ONCE)
        self.position_stride = self.chunk * self.panels.width + _LINE

    def launch(self, dims: Dims, threads: Number) -> Launch:
        squares, rows = counted(self.squares.count, dims), self.panels.rows
        blocks = maximum((squares + _BLOCK_SQUARES // 2) // _BLOCK_SQUARES, 1)
        blocks = shared_evenly(blocks, ceildiv(squares, rows), self.panel_count, threads)
        size = maximum(ceildiv(squares, blocks), 1)
        return Launch(ceildiv(squares, size) * self.panel_count, sum(self._parts(size)), (size,))

    def _parts(self, size: Any) -> tuple[Any, ...]:
        """Bytes for the table, the sums, the inputs, the transformed weights, and each channel's gain."""
        return *self._scratch(size), 4 * self.positions * self.position_stride, padded(4 * self.channels)

    def emit(self, f: Function, frame: Frame) -> None:
        origin, (size,), panels = frame.origin, frame.parameters, self.panels
        table, sums, inputs, transformed, gains = frame.divided(self._parts(size))
        for unit in f.loop(frame.begin, frame.end):
            block, panel = divmod(unit, self.panel_count)
            count = f.minimum(origin.size(self.squares.count) - block * size, size)
            with frame.unless_prepared(block):
                for square in f.loop(0, count):
                    f.put(table, square, own := f.at(inputs, square * self.inputs_stride, "float"))
                    self._transform_input(origin, block * size + square, own)
            start, columns = panels.columns_of(origin, self.anchor.column, panel)
            weights = f.at(origin.buffers[self.anchor.right.tag], start, "float")
            tile_function = panels.tile_for(frame.helpers, columns)
            for first in f.loop(0, self.channels, self.chunk):
                depth = f.minimum(self.channels - first, self.chunk)
                for k in f.loop(0, depth):
                    source = f.at(weights, (first + k) * self.columns, "float")
                    gain = self._transform_weights(source, columns, f.at(transformed, k * panels.width, "float"))
                    f.put(gains, first + k, gain)
                for position in f.loop(0, self.positions):
                    self._prefetch_weights(weights, first + depth, position)
                    right = f.at(transformed, position * self.position_stride, "float")
                    for _, row, height in row_tiles(f, count, panels.rows):
                        left = (f.at(table, row, "ptr"), 1, 1, depth, position * self.channels + first, 1)
                        out = f.at(sums, row * self.sums_stride + position * panels.width, "float")
                        f.call(
                            tile_function,
                            *TileCall(height, *left, right, panels.width, out, self.sums_stride, first, right, 0),
                        )
            for square in f.loop(0, count):
                least = self._least_energy(f.at(inputs, square * self.inputs_stride, "float"), gains)
                own = f.at(sums, square * self.sums_stride, "float")
                self.finish(frame, block * size + square, panel, own, least, weights, self.columns)

    def _prefetch_weights(self, weights: Value, channel: Value, position: Value) -> None:
        """Each position fetches one line of one tap, for all of the next channels."""
        f = weights.function
        line, tap = divmod(position, 9)
        ahead = f.at(weights, (tap * self.channels + channel) * self.columns + line * _LINE, "float")
        for k in f.loop(0, self.chunk):
            f.prefetch(f.at(ahead, k * self.columns, "float"), level=2)

    def _transform_input(self, origin: Point, square: Value, out: Value) -> None:
        f, lanes = origin.f, self.panels.lanes
        energies = f.at(out, self.positions * self.channels, "float")
        for channel in f.loop(0, self.channels, lanes):
            f.store(f.constant(0, "float", lanes), f.at(energies, channel, "float"))
        for channel, values in self.input_columns(origin, square, out):
            place = f.at(energies, channel, "float")
            f.store(energy_of(values) + f.load(place, "float", lanes), place)

    def _transform_weights(self, source: Value, columns: Int, out: Value) -> Value:
        """Of one channel. It gives the most energy that any column's taps have."""
        f, lanes = source.function, self.panels.lanes
        gain = f.variable(0, "float", lanes)
        for column in f.loop(0, columns, lanes, [gain]):
            first, target = (f.at(each, column, "float") for each in (source, out))
            taps = [f.load(f.at(first, n * self.channels * self.columns, "float"), "float", lanes) for n in range(9)]
            gain.value = larger(energy_of(taps), gain.value)
            for position, value in enumerate(combined_both_ways(self.transforms.weights, taps)):
                f.store(value, f.at(target, position * self.position_stride, "float"))
        return across_lanes(gain.value, larger)

    def _least_energy(self, inputs: Value, gains: Value) -> Value:
        f, lanes = inputs.function, self.panels.lanes
        total, energies = f.variable(0, "float", lanes), f.at(inputs, self.positions * self.channels, "float")
        for channel in f.loop(0, self.channels, lanes, [total]):
            energy, gain = (f.load(f.at(each, channel, "float"), "float", lanes) for each in (energies, gains))
            total.value = f.fma(energy, gain, total.value)
        return across_lanes(total.value, add) * LEAST_ENERGY
