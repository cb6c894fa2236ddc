"""Winograd's schedule of 3x3 convolutions of stride 1 whose weights are constant, and so are transformed once."""

from __future__ import annotations

from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes
from hybrid.codegen.cpu.schedules.contraction import shared_evenly
from hybrid.codegen.cpu.schedules.openings import Opening
from hybrid.codegen.cpu.schedules.schedule import Arrangement, Frame, Launch
from hybrid.codegen.cpu.schedules.tiles import Panels, TileCall, row_tiles
from hybrid.codegen.cpu.schedules.weights import Panelled, constant_weights
from hybrid.codegen.cpu.schedules.winograd_squares import SquaresSchedule, assumed_extents, slides_by_one
from hybrid.codegen.cpu.schedules.winograd_transforms import LEAST_ENERGY, SIDES, energy_of, transforms_for
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import Array, float32
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent

_MEMORY_BYTES_PER_CYCLE = 7  # for one core, when all stream weights
_BLOCK_BYTES = 512 << 10  # of transformed inputs and sums
_MOST_SHARING = 64  # squares, past which a block's weights cost it little
_SQUARES_PER_THREAD = 24  # of a wide panel each: fewer would not divide evenly


class _Packed(NamedTuple):
    """The parts of the packed weights: their starts, their addresses, or arrays."""

    transformed: Any  # [wide panel, position, panel, channel, column]
    direct: Any  # [panel, tap, channel, column]
    channel_gains: Any  # the most energy that any column's taps have for the channel
    panel_shares: Any  # the most that any column of a wide panel has of those gains, times `LEAST_ENERGY`


class Transformed(NamedTuple):
    """The arrangement of the parts in `_Packed`, one after the other."""

    direct: Panelled
    side: int
    joined: int

    @property
    def starts(self) -> _Packed:
        pairs, channels = self.direct.length // 9, self.direct.axes[-2][0]
        return _Packed(*accumulate(((self.side + 2) ** 2 * pairs, 9 * pairs, channels), initial=0))

    @property
    def length(self) -> int:
        return int(self.starts.panel_shares + ceildiv(self.direct.axes[-1][0], self.direct.width * self.joined))

    @np.errstate(all="ignore")
    def pack(self, constant: Array, out: Array) -> None:
        packed, matrix = _Packed(*np.split(out, self.starts[1:])), transforms_for(self.side).weights
        panels, channels = len(packed.panel_shares), len(packed.channel_gains)
        self.direct.pack(constant, packed.direct)
        direct, both_axes = packed.direct.reshape(panels, self.joined, 9, -1), np.kron(matrix, matrix)
        by_position = packed.transformed.reshape(panels, len(both_axes), self.joined, -1)
        np.matmul(both_axes.astype(np.float32), direct, by_position.swapaxes(1, 2))
        gains = np.einsum("pjtn,pjtn->pjn", direct, direct).reshape(panels, self.joined, channels, -1).max((1, 3))
        np.maximum(gains.max(0), np.finfo(np.float32).tiny, out=packed.channel_gains)
        packed.panel_shares[:] = (gains / packed.channel_gains).max(1) * LEAST_ENERGY

    def unpack(self, packed: Array) -> Array:
        return self.direct.unpack(packed[self.starts.direct : self.starts.channel_gains])


def may_transform(layer: Node) -> bool:
    """Whether it is a convolution that this schedule may take, and so needs its weights in float32."""
    if layer.op != "conv" or layer.dtype is not float32 or layer.inputs[1].shape[:-2] != (3, 3):
        return False
    return layer.attrs["groups"] == 1 and {*layer.attrs["strides"], *layer.attrs["dilations"]} == {1}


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


def _panels_to_join(kernel: Kernel, target: Target, side: int, threads: int) -> int:
    """As many as divide the panels, fit the cache with their sums, and leave work for all threads."""
    assert isinstance(kernel.anchor, Contraction)
    columns, (images, height, width) = evaluate(extent(kernel.anchor.column), {}), assumed_extents(kernel.anchor)
    panels = Panels(target, float32, float32, columns)
    count, squares = ceildiv(columns, panels.width), images * ceildiv(height, side) * ceildiv(width, side)
    most = min(max(8 * panels.lanes, 64) // panels.width, count * squares // (_SQUARES_PER_THREAD * threads))
    return max((n for n in range(1, most + 1) if count % n == 0), default=1)


class WinogradSchedule(SquaresSchedule):
    """A step is the product of one position with one panel. Weights lie in the order of a unit's steps."""

    def __init__(self, kernel: Kernel, target: Target, side: int, threads: int) -> None:
        super().__init__(kernel, target, side, _panels_to_join(kernel, target, side, threads))
        self.packing = Transformed(self._panelled(), side, self.joined)
        self.steps, self.step_bytes = self.positions * self.joined, self.channels * self.panels.row_bytes

    def arrangement(self, slot: int) -> Arrangement | None:
        return self.packing if slot == self.anchor.right.tag else None

    def launch(self, dims: Dims, threads: Number) -> Launch:
        squares, rows = counted(self.squares.count, dims), self.panels.rows
        cached = _BLOCK_BYTES // (4 * (self.inputs_stride + self.sums_stride) * rows)
        # Each block reads all the weights. The more there are, the more tiles must share them, even out of the cache.
        sharing = max(ceildiv(min(self.columns // 4, self.wide.width, _MOST_SHARING), rows), 3)
        blocks = maximum(ceildiv(squares, max(min(cached, 4), sharing) * rows), 1)
        blocks = shared_evenly(blocks, ceildiv(squares, rows), self.panel_count, threads)
        size = maximum(ceildiv(squares, blocks), 1)
        units = ceildiv(squares, size) * self.panel_count
        opening = Opening(units, threads, self.panel_count, self.steps * self.step_bytes, self.step_bytes)
        return Launch(units, sum(self._scratch(size)), (size,), opening)

    def emit(self, f: Function, frame: Frame) -> None:
        origin, (size,) = frame.origin, frame.parameters
        table, sums, inputs = frame.divided(self._scratch(size))
        weights, squares = origin.buffers[self.anchor.right.tag], origin.size(self.squares.count)
        packed = _Packed(*(f.at(weights, start, "float") for start in self.packing.starts))
        for unit in f.loop(frame.begin, frame.end):
            block, panel = divmod(unit, self.panel_count)
            first = block * size
            count = f.minimum(squares - first, size)
            with frame.unless_prepared(block):
                for square in f.loop(0, count):
                    f.put(table, square, own := f.at(inputs, square * self.inputs_stride, "float"))
                    self._transform_input(origin, first + square, packed, own)
            upcoming = f.select(panel + 1 < self.panel_count, panel + 1, 0) * (self.steps * self.step_bytes)
            after: tuple[Value, Int] = f.at(packed.transformed, upcoming, "i8"), self.step_bytes
            if frame.following:
                after = frame.following.after(unit, ceildiv(squares, size) * self.panel_count, *after)
            self._multiply(frame, first, count, panel, table, packed.transformed, sums, after)
            direct = f.at(packed.direct, panel * (9 * self.channels * self.wide.width), "float")
            for square in f.loop(0, count):
                energy = f.get(inputs, square * self.inputs_stride + self.positions * self.channels, "float")
                least = energy * f.get(packed.panel_shares, panel, "float")
                own = f.at(sums, square * self.sums_stride, "float")
                self.finish(frame, first + square, panel, own, least, direct, self.panels.width)

    def _multiply(
        self,
        frame: Frame,
        first: Value,
        count: Value,
        panel: Value,
        table: Value,
        weights: Value,
        sums: Value,
        after: tuple[Value, Int],
    ) -> None:
        """A unit's steps. Each fetches the next one's weights, and the last fetches the bytes at `after`."""
        f, panels = first.function, self.panels
        tiles = ceildiv(count, panels.rows)
        for step in f.loop(0, self.steps):
            position, part = divmod(step, self.joined)
            right = f.at(weights, (panel * self.steps + step) * self.step_bytes, "i8")
            following: tuple[Value, Int] = f.at(right, self.step_bytes, "i8"), self.step_bytes
            source, nbytes = (f.select(step + 1 < self.steps, *pair) for pair in zip(following, after, strict=True))
            share = ceildiv(nbytes, tiles * self.channels)
            for tile, row, height in row_tiles(f, count, panels.rows):
                left = (f.at(table, row, "ptr"), 1, 1, self.channels, position * self.channels, 1)
                out = f.at(sums, row * self.sums_stride + step * panels.width, "float")
                ahead = f.at(source, tile * share * self.channels, "i8")
                call = TileCall(height, *left, right, panels.width, out, self.sums_stride, 0, ahead, share)
                f.call(self.tile_for(frame, panel, part), *call)

    def _transform_input(self, origin: Point, square: Value, packed: _Packed, out: Value) -> None:
        f, energy = origin.f, origin.f.variable(0, "float", self.panels.lanes)
        for channel, values in self.input_columns(origin, square, out, [energy]):
            gains = f.load(f.at(packed.channel_gains, channel, "float"), "float", self.panels.lanes)
            energy.value = f.fma(energy_of(values), gains, energy.value)
        f.put(out, self.positions * self.channels, across_lanes(energy.value, add))
