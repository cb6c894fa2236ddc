"""The schedule of convolutions whose groups are narrower than a vector, which would leave a tile's lanes idle.

A vector holds several whole groups of a pixel's channels. Sum `r` takes each input channel `c` to the output channel
`c ^ r`, which is in the same group. So the taps need only products lane by lane, and lanes move once, at the end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Variable, ceildiv
from hybrid.codegen.cpu.schedules.denormals import may_flush
from hybrid.codegen.cpu.schedules.schedule import Arrangement, Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.schedules.weights import constant_weights
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import Array, float32
from hybrid.ir.kernel.expressions import Expr, Substitution
from hybrid.ir.kernel.kernels import Contraction, Kernel, Store, extent

_UNROLLED_TAPS = 9
_MAX_PIXELS = 4


class Crossed(NamedTuple):
    """The arrangement [vector, tap, r, lane] of a weight that is [tap, channel in its group, output channel]."""

    taps: int
    width: int  # of a group
    channels: int
    lanes: int

    @property
    def length(self) -> int:
        return self.taps * self.width * self.channels

    def pack(self, constant: Array, out: Array) -> None:
        np.take(constant, self._sources(), out=out)

    def unpack(self, packed: Array) -> Array:
        constant = np.empty_like(packed)
        constant[self._sources()] = packed
        return constant

    def _sources(self) -> Array:
        vector, tap, r, lane = np.indices((self.channels // self.lanes, self.taps, self.width, self.lanes), sparse=True)
        offsets: Array = (tap * self.width + lane % self.width) * self.channels + vector * self.lanes + (lane ^ r)
        return offsets.ravel()


def crossed_weights(kernel: Kernel, target: Target) -> Crossed | None:
    """The arrangement, if this schedule suits the kernel."""
    anchor, lanes = kernel.anchor, target.lanes(float32)
    if not isinstance(anchor, Contraction) or len(anchor.batch) != 1 or not (weights := constant_weights(kernel)):
        return None
    (group,), width = anchor.batch, weights.columns
    groups, taps = extent(group), extent(*anchor.taps)
    if not (isinstance(groups, int) and isinstance(taps, int) and anchor.left.dtype is anchor.right.dtype is float32):
        return None
    channels = groups * width
    fills_vectors = 1 < width == weights.depth < lanes and lanes % width == channels % lanes == 0
    position = sizes.flatten(list(map(sizes.of_atom, anchor.taps)), list(map(extent, anchor.taps)))
    row = position * width + sizes.of_atom(anchor.depth)
    in_order = anchor.right.offset == row * channels + sizes.of_atom(group) * width + sizes.of_atom(anchor.column)
    neighbours = [sizes.stride_of(anchor.left.offset, each) for each in (group, anchor.depth)] == [width, 1]
    unguarded = all(group not in sizes.leaves(size) for size in anchor.left.guard)
    return Crossed(taps, width, channels, lanes) if fills_vectors and in_order and neighbours and unguarded else None


class SmallGroupsSchedule(Schedule):
    """A unit is a few neighbouring pixels, with all their channels."""

    def __init__(self, kernel: Kernel, target: Target, crossed: Crossed) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Contraction)
        self.anchor, self.crossed = kernel.anchor, crossed
        self.flushes_denormals = may_flush(kernel.stores)
        self.pixels = min((target.registers - 1 - (not target.fma)) // (crossed.width + 1), _MAX_PIXELS)

    def arrangement(self, slot: int) -> Arrangement | None:
        return self.crossed if slot == self.anchor.right.tag else None

    def launch(self, dims: Dims, threads: Number) -> Launch:
        units = ceildiv(counted(extent(*self.anchor.rows), dims), self.pixels)
        return Launch(units, padded(8 * self.pixels * self.crossed.taps))

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin, table, (taps, width, channels, lanes) = self.anchor, frame.origin, frame.scratch, self.crossed
        left, weights, total = anchor.left, origin.buffers[anchor.right.tag], origin.size(extent(*anchor.rows))
        row, channel = sizes.var("row", extent(*anchor.rows)), sizes.var("channel", channels)
        index = sizes.unflatten(sizes.of_atom(row), list(map(extent, anchor.rows)))
        index += sizes.unflatten(sizes.of_atom(channel), (channels // width, width))
        swap = Substitution(dict(zip((*anchor.rows, *anchor.batch, anchor.column), index, strict=True)))
        stores = [Store(slot, swap.size(offset), swap(value)) for slot, offset, value in self.kernel.stores]

        def each_tap(carry: Sequence[Variable]) -> Iterator[Int]:
            return iter(range(taps)) if taps <= _UNROLLED_TAPS else f.loop(0, taps, 1, carry)

        for unit in f.loop(frame.begin, frame.end):
            rows = [unit * self.pixels + pixel for pixel in range(self.pixels)]
            for pixel in f.loop(0, self.pixels):
                point = origin.at_offset(anchor.rows, f.minimum(rows[0] + pixel, total - 1))
                for tap in each_tap(()):
                    here = point.at_offset(anchor.taps, tap).at(dict.fromkeys((*anchor.batch, anchor.depth), 0))
                    address = f.at(origin.buffers[left.tag], here.size(left.offset), "float")
                    if inside := here.active(left.guard):
                        address = f.select(inside, address, f.zeros(4 * channels))
                    f.put(table, tap * self.pixels + pixel, address)
            for (point,) in origin.along(channel, lanes, 0, channels):
                start = point.bound[channel]
                sums = [[f.variable(0, "float", lanes) for _ in range(width)] for _ in rows]
                for tap in each_tap([each for pixel in sums for each in pixel]):
                    starts = (f.get(table, tap * self.pixels + pixel, "ptr") for pixel in range(self.pixels))
                    inputs = [f.load(f.at(each, start, "float"), "float", lanes) for each in starts]
                    for r in range(width):
                        line = f.at(f.at(weights, start * taps * width, "float"), (tap * width + r) * lanes, "float")
                        factor = f.load(line, "float", lanes)
                        for x, pixel_sums in zip(inputs, sums, strict=True):
                            pixel_sums[r].value = f.fma(x, factor, pixel_sums[r].value)
                for number, pixel_sums in zip(rows, sums, strict=True):
                    moved = (
                        f.shuffle(x.value, x.value, [n ^ r for n in range(lanes)]) for r, x in enumerate(pixel_sums)
                    )
                    finished = point.at({row: number})
                    finished.values[Expr("product", float32)] = reduce(add, moved)
                    with f.when(f.compare("slt", number, total)):
                        finished.store(stores)
