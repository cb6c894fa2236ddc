"""The schedule of depthwise convolution in floats: neighbouring pixels share each weight and most of their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.denormals import may_flush
from hybrid.codegen.cpu.schedules.loops import LoopsSchedule
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, padded, two_level
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.sizes import Size, evaluate, of_atom
from hybrid.ir.kernel.expressions import Expr, Substitution
from hybrid.ir.kernel.kernels import Kernel, Loops, Store, extent

_WIDEST_WINDOW = 9
_FEWEST_CHANNELS = 16
_CHANNELS_PER_UNIT = 256
_SIDE_BY_SIDE = (7, 8, 6, 5)  # pixels, best first


class Window(NamedTuple):
    """`total` sums `pixel * weight` over two taps. Padding reads as 0."""

    total: Expr
    pixel: Expr
    weight: Expr


def window_of(kernel: Kernel) -> Window | None:
    """None unless the loops are those of a depthwise convolution of images, with the channels last."""
    anchor, totals = kernel.anchor, [expr for expr in kernel.expressions if expr.op == "reduce"]
    if not isinstance(anchor, Loops) or len(anchor.inner) != 2 or len(anchor.axes) < 3 or len(totals) != 1:
        return None
    (total,), (x, channel), (term,) = totals, anchor.axes[-2:], totals[0].args
    channels, breadth = extent(channel), extent(anchor.inner[1])
    if not (isinstance(channels, int) and isinstance(breadth, int) and isinstance(extent(anchor.inner[0]), int)):
        return None
    if channels < _FEWEST_CHANNELS or breadth > _WIDEST_WINDOW or total.tag != ("add", anchor.inner):
        return None
    if term.op != "mul" or total.dtype is not float32 or any(expr.lookups for expr in kernel.expressions):
        return None
    pixel, weight = term.args
    load = pixel.args[0] if pixel.op == "cast" else pixel
    suits = (
        load.op == "load"
        and load.guard == total.guard
        and x not in weight.variables
        and all(sizes.stride_of(offset, channel) in (0, 1) for _, offset in kernel.accesses)
        and all(sizes.leaves(store.offset).isdisjoint(anchor.inner) for store in kernel.stores)
    )
    return Window(total, pixel, weight) if suits else None


class DepthwiseSchedule(LoopsSchedule):
    """A unit is some channels of one line of an image."""

    def __init__(self, kernel: Kernel, target: Target, window: Window) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Loops)
        *self.lines, self.x, self.channel = kernel.anchor.axes
        self.window, self.taps, self.across = window, kernel.anchor.inner, self.channel
        self.flushes_denormals = may_flush(kernel.stores)
        self.lanes, self.channels = target.lanes(float32), evaluate(extent(self.channel), {})
        self.chunk = padded(ceildiv(self.channels, ceildiv(self.channels, _CHANNELS_PER_UNIT)), 16)
        self.units_per_line = ceildiv(self.channels, self.chunk)

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(extent(*self.lines) * self.units_per_line, dims))

    def emit(self, f: Function, frame: Frame) -> None:
        width = extent(self.x)
        count = min(_SIDE_BY_SIDE, key=lambda n: width % n != 0 if isinstance(width, int) else 0)
        block, rest = sizes.var("block", width // count), sizes.var("rest", width - width // count * count)
        for line, chunk in two_level(f, frame.begin, frame.end, self.units_per_line):
            point = frame.origin.at_offset(self.lines, line)
            for number in f.loop(0, point.size(extent(block))):
                self._pixels(point.at({block: number}), chunk, [of_atom(block) * count + n for n in range(count)])
            if isinstance(width, int):
                self._pixels(point, chunk, range(width - width % count, width))
                continue
            for number in f.loop(0, point.size(extent(rest))):
                self._pixels(point.at({rest: number}), chunk, [width // count * count + of_atom(rest)])

    def _pixels(self, line: Point, chunk: Int, places: Sequence[Size]) -> None:
        """The outputs at these places along the line. Equal loads have equal expressions, so each is made once."""
        f, (total, pixel, weight), (down, along) = line.f, self.window, self.taps
        start = chunk * self.chunk
        count = self.channels if self.units_per_line == 1 else f.minimum(self.channels - start, self.chunk)
        rows_inside = tuple(size for size in total.guard if sizes.leaves(size).isdisjoint((self.x, along)))
        for (point,) in line.along(self.channel, self.lanes, start, count) if places else ():
            sums = [f.variable(0, "float", self.lanes) for _ in places]
            for (row,) in self._scalar_loops(f, [point], [down], rows_inside, sums):
                # Hidden from LLVM, which would else keep a moving pointer for each pixel, and run out of registers.
                row = row.at({down: f.here(f"freeze {f.like(row.bound[down], 'i64')}", "i64")})
                for tap in range(evaluate(extent(along), {})):
                    for place, each in zip(places, sums, strict=True):
                        swap = Substitution({self.x: place, along: tap})
                        term = swap(pixel)
                        row.proved |= _proved_in(term)
                        each.value = f.fma(row.value(term), row.value(swap(weight)), each.value)
            for place, each in zip(places, sums, strict=True):
                swap = Substitution({self.x: place})
                point.values[swap(total)] = each.value
                point.store([Store(slot, swap.size(offset), swap(value)) for slot, offset, value in self.kernel.stores])


def _proved_in(pixel: Expr) -> frozenset[Size]:
    """The guards that always hold, as all do but those of a block's outermost pixels."""
    return frozenset(filter(sizes.nonnegative, (pixel.args[0] if pixel.op == "cast" else pixel).guard))
