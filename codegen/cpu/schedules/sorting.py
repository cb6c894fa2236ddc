"""The schedule of sorts, and of the first few of a sort. It orders positions by keys that are signed integers."""

from __future__ import annotations

from typing import Any

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import BITS, Function, Int, Value, Variable
from hybrid.codegen.cpu.llvm.points import is_contiguous
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes, cast, element_type
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import DType, int32, int64
from hybrid.ir.kernel.expressions import Expr, subexpressions
from hybrid.ir.kernel.kernels import Kernel, Sort, extent

_FEW, _SHORT = 16, 256  # inserting keys one by one wins only where so few are kept of so many
_GROUPS_PER_KEPT = 4


class SortSchedule(Schedule):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Sort)
        self.anchor = kernel.anchor
        self.dtype = int64 if self.anchor.key.dtype.itemsize == 8 else int32
        self.element, self.lanes = element_type(self.dtype), target.lanes(self.dtype)
        self.largest = (1 << BITS[self.element] - 1) - 1

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(
            counted(extent(*self.anchor.axes), dims), 3 * self._room(counted(extent(self.anchor.along), dims))
        )

    def _room(self, length: Any) -> Any:
        """The bytes of each array in the scratch memory."""
        return 8 * padded(length + 1, 16)

    def cycles(self, dims: Dims) -> Number:
        keep, rows = self.anchor.keep, extent(*self.anchor.axes)
        return counted(50 * self.kernel.flops if keep is None else self.kernel.flops + 100 * rows * keep, dims)

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin, keys = self.anchor, frame.origin, frame.scratch
        length = origin.size(extent(anchor.along))
        keep = length if anchor.keep is None else origin.size(anchor.keep)
        order, spare = (f.at(keys, self._room(length) * part, "i8") for part in (1, 2))
        loads = [expr.offset for expr in subexpressions([anchor.key]) if expr.op == "load"]
        lanes = self.lanes if all(is_contiguous(offset, anchor.along, self.lanes) for offset in loads) else 1
        for unit in f.loop(frame.begin, frame.end):
            row = origin.at_offset(anchor.axes, unit)
            for (point,) in row.along(anchor.along, lanes, 0, length):
                key = f.like(self._ordinal(point.value(anchor.key), anchor.key.dtype), self.element, lanes)
                f.put(keys, point.bound[anchor.along], ~key if anchor.descending else key)
            if anchor.keep is None:
                for position in f.loop(0, length):
                    f.put(order, position, position)
                ordered = self._merge_sorted(f, keys, order, spare, length)
            elif isinstance(keep, int) and isinstance(length, int) and keep <= _FEW and length <= _SHORT:
                ordered = self._first_few(f, keys, order, length, keep)
            else:
                f.put(keys, length, f.constant(self.largest, self.element, self.lanes))  # fills the last vector
                bound = self._bound(f, keys, spare, padded(length, self.lanes), keep)
                ordered = self._merge_sorted(
                    f, keys, order, spare, self._candidates(f, keys, order, length, keep, bound)
                )
            for position in f.loop(0, keep):
                here = row.at({anchor.along: position})
                here.values[Expr("product", int64)] = f.get(ordered, position)
                here.store(self.kernel.stores)

    def _ordinal(self, key: Value, dtype: DType) -> Value:
        """An integer that orders as the key does, with NaN largest and the two zeros equal."""
        if not dtype.is_floating_point:
            as_wide = dtype.kind == "uint" and dtype.itemsize == self.dtype.itemsize
            return key ^ self.largest + 1 if as_wide else cast(key, dtype, self.dtype)
        bits = (key + 0.0).convert("bitcast", self.element)
        return key.function.select(key.ne(key), self.largest, bits ^ (bits >> BITS[self.element] - 1 & self.largest))

    def _vector(self, array: Value, position: Int) -> Value:
        f = array.function
        return f.load(f.at(array, position, self.element), self.element, self.lanes)

    def _bound(self, f: Function, keys: Value, least: Value, length: Int, keep: Int) -> Value:
        """A value that at least `keep` keys do not exceed, and seldom many more.

        The keys are dealt into groups, and bisection finds what enough of the groups' least keys stay within.
        """
        lanes, groups = self.lanes, f.minimum(length, padded(_GROUPS_PER_KEPT * keep + 32, self.lanes))
        for at in f.loop(0, groups, lanes):
            f.put(least, at, self._vector(keys, at))
        for start in f.loop(groups, length, groups):
            for at in f.loop(0, f.minimum(groups, length - start), lanes):
                f.put(least, at, f.minimum(self._vector(least, at), self._vector(keys, start + at)))
        low, high = (f.variable(each, self.element) for each in (-self.largest - 1, self.largest))
        with f.repeat([low, high]) as again:
            middle = (low.value & high.value) + ((low.value ^ high.value) >> 1)
            within = f.variable(0, self.element, lanes)
            for at in f.loop(0, groups, lanes, [within]):
                within.value -= (self._vector(least, at) <= middle).convert("sext", self.element)
            count = across_lanes(within.value, Value.__add__).convert("zext", "i64")
            enough = count >= keep
            low.value, high.value = f.select(enough, low.value, middle + 1), f.select(enough, middle, high.value)
            again.value = (low.value < high.value) & ~(enough & (count <= keep + keep // 8))
        return high.value

    def _candidates(self, f: Function, keys: Value, order: Value, length: Int, keep: Int, bound: Value) -> Value:
        """Lists the positions of the keys below the bound, and of the first `keep` that equal it. Gives how many."""
        count, ties = f.variable(0), f.variable(0)
        for start in f.loop(0, length, self.lanes, [count, ties]):
            with f.when(f.any(self._vector(keys, start) <= bound), [count, ties]):
                for position in f.loop(start, f.minimum(start + self.lanes, length), 1, [count, ties]):
                    key = f.get(keys, position, self.element)
                    f.put(order, count.value, position)
                    count.value += ((key < bound) | (key.eq(bound) & (ties.value < keep))).convert("zext", "i64")
                    ties.value += key.eq(bound).convert("zext", "i64")
        return count.value

    def _merge_sorted(self, f: Function, keys: Value, first: Value, second: Value, length: Int) -> Value:
        """Bottom up, back and forth between two arrays of positions. Gives the one that ends up holding the order."""
        order, spare, run = Variable(first), Variable(second), f.variable(1)
        with f.repeat([order, spare, run]) as again:
            for start in f.loop(0, length, run.value * 2):
                middle, end = (f.minimum(start + run.value * runs, length) for runs in (1, 2))
                left, right = f.variable(start), f.variable(middle)
                for position in f.loop(start, end, carry=[left, right]):
                    a, b = (f.get(order.value, f.minimum(side.value, end - 1)) for side in (left, right))
                    in_order = f.get(keys, a, self.element) <= f.get(keys, b, self.element)
                    from_left = (left.value < middle) & ((right.value >= end) | in_order)
                    f.put(spare.value, position, f.select(from_left, a, b))
                    left.value += from_left.convert("zext", "i64")
                    right.value += (~from_left).convert("zext", "i64")
            order.value, spare.value, run.value = spare.value, order.value, run.value * 2
            again.value = run.value < length
        return order.value

    def _first_few(self, f: Function, keys: Value, order: Value, length: int, keep: int) -> Value:
        """An insertion sort that holds `keep` positions, which most keys pass by after one comparison."""
        last_key = f.variable(0, self.element)
        for position in f.loop(0, length, carry=[last_key]):
            key = f.get(keys, position, self.element)
            with f.when(f.compare("slt", position, keep) | (key < last_key.value), [last_key]):
                last = f.minimum(position, keep - 1)
                f.put(order, last, position)
                slot = f.variable(last)
                with f.repeat([slot]) as again:
                    before = f.get(order, f.maximum(slot.value - 1, 0))
                    again.value = (slot.value > 0) & (f.get(keys, before, self.element) > key)
                    f.put(order, slot.value, f.select(again.value, before, position))
                    slot.value -= 1
                last_key.value = f.get(keys, f.get(order, last), self.element)
        return order
