"""The schedule of depthwise convolutions of bytes, whose sums are small enough for floats to hold exactly.

Some channels slide along a line of pixels. A code is widened once, and added to each output there that reads it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, Schedule
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import float32, uint8
from hybrid.ir.base.sizes import Atom, evaluate
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent


def is_depthwise_in_bytes(kernel: Kernel) -> bool:
    anchor = kernel.anchor
    return isinstance(anchor, Contraction) and (anchor.left.dtype, anchor.right.dtype) == (uint8, float32)


class IntegerDepthwiseSchedule(Schedule):
    """The channels are the anchor's batch. A unit is one line."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Contraction)
        self.anchor = anchor = kernel.anchor
        (self.channel,), absent = anchor.batch, sizes.var("absent", 1)
        *self.lines, self.x = anchor.rows or (absent,)
        *self.other_taps, self.tap = anchor.taps or (sizes.var("tap", 1),)
        self.length, self.channels = (evaluate(extent(each), {}) for each in (self.tap, self.channel))
        self.stride = next(filter(self._moves_by, range(1, self.length)), self.length)
        lanes = target.lanes(float32)
        self.lanes = 2 * lanes if lanes > 1 and self.channels % (2 * lanes) == 0 else lanes

    def _moves_by(self, taps: int) -> bool:
        """Whether the next output reads what this one does, that many taps further on."""
        steps = [(sizes.stride_of(size, self.x), sizes.stride_of(size, self.tap)) for size in self.anchor.left.sizes]
        return all(tap is not None and output == tap * taps for output, tap in steps)

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(extent(*self.lines), dims))

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, seen = self.anchor, self.length - self.stride
        origin = frame.origin.at({anchor.depth: 0, anchor.column: 0})
        for line in f.loop(frame.begin, frame.end):
            for (point,) in origin.at_offset(self.lines, line).along(self.channel, self.lanes, 0, self.channels):
                point.hoist(store.value for store in self.kernel.stores)
                begun = self._added(point.at({self.x: 0}), range(seen), [None] * ceildiv(seen, self.stride))
                pending = [f.variable(total, "float", self.lanes) for total in begun]
                for x in f.loop(0, point.size(extent(self.x)), 1, pending):
                    here = point.at({self.x: x})
                    done, *rest = self._added(here, range(seen, self.length), [*(each.value for each in pending), None])
                    for variable, total in zip(pending, rest, strict=True):
                        variable.value = total
                    here.values[Expr("product", float32)] = done
                    here.store(self.kernel.stores)

    def _added(self, point: Point, taps: Iterable[int], totals: list[Value | None]) -> list[Value]:
        """The totals of this output and the next ones, with what this one reads at `taps` along the line."""
        f, others = point.f, [range(evaluate(extent(each), {})) for each in self.other_taps]
        for tap, *place in itertools.product(taps, *others):
            bound: dict[Atom, Int] = dict(zip(self.other_taps, place, strict=True))
            codes = self._codes(point.at({**bound, self.tap: tap}))
            for later, own in enumerate(range(tap, -1, -self.stride)):
                weight, total = point.at({**bound, self.tap: own}).value(self.anchor.right), totals[later]
                totals[later] = codes * weight if total is None else f.fma(codes, weight, total)
        return [f.like(total or 0, "float", self.lanes) for total in totals]

    def _codes(self, point: Point) -> Value:
        f, left = point.f, self.anchor.left
        address, step = point.address(left.tag, left.offset, "i8")
        if inside := point.conditions(left.guard)[0]:
            address = f.select(inside, address, f.filled(self.lanes, self.anchor.fill or 0))
        codes = f.load(address, "i8") if step == 0 else f.load(address, "i8", self.lanes, point.mask)
        return codes.convert("zext", "i32").convert("sitofp", "float")
