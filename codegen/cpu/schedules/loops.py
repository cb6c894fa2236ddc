"""The schedule of maps and reductions, which also covers pooling and depthwise convolution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable, ceildiv
from hybrid.codegen.cpu.llvm.points import Point, is_contiguous
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes, cast, element_type, memory_type, pointwise
from hybrid.codegen.cpu.schedules.schedule import Frame, Launch, Schedule, padded, two_level
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, bool_, float32, float64
from hybrid.ir.base.sizes import Atom
from hybrid.ir.kernel.expressions import Expr, Guard, fold_identity
from hybrid.ir.kernel.kernels import Kernel, Loops, extent
from hybrid.ir.ops.primitives import SLOW_OPS

_ELEMENTS_PER_UNIT = 1024
_FLOAT32_TERMS = 2048  # an accumulator that takes more terms than this is a double
_ASSUMED_LENGTH = 256  # of a dynamic axis, for choosing the vector axis


def kernel_lanes(kernel: Kernel, target: Target) -> int:
    return target.lanes(
        float64 if any(expr.dtype is float64 and expr.variables for expr in kernel.expressions) else float32
    )


def best_vector_axis(kernel: Kernel, candidates: Sequence[Atom], lanes: int, inner: Sequence[Atom] = ()) -> Atom | None:
    """The loop that is cheapest to run in vectors, or None if scalars beat the gathers that any would need."""
    offsets = [expr.offset for expr in kernel.expressions if expr.op == "load"] + [
        each.offset for each in kernel.stores
    ]
    work = len(offsets) + sum(8 if expr.op in SLOW_OPS else bool(expr.args) for expr in kernel.expressions) / 2

    def cost(variable: Atom) -> float:
        length = size if isinstance(size := extent(variable), int) else _ASSUMED_LENGTH
        gathers = sum(not is_contiguous(offset, variable, lanes) for offset in offsets)
        folding = 8 * (variable in inner)
        return (ceildiv(length, lanes) * (work + 2.5 * lanes * gathers) + folding) / max(length, 1)  # type: ignore[no-any-return]

    best = min(reversed(candidates), key=cost, default=None)
    return best if best is not None and lanes > 1 and cost(best) < work else None


class LoopsSchedule(Schedule):
    """Vectors run either along a row, which is then folded across lanes, or across neighbouring rows."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Loops)
        axes, inner = kernel.anchor.axes, kernel.anchor.inner
        self.lanes = kernel_lanes(kernel, target)
        vector = best_vector_axis(kernel, (*axes, *inner), self.lanes, inner)
        self.lanes = self.lanes if vector else 1
        self.along_row = vector if vector in inner else None
        self.inner = tuple(each for each in inner if each != vector)
        self.across = None if self.along_row or not axes else vector or axes[-1]
        self.outer = tuple(each for each in axes if each != self.across)
        light = sum(8 if expr.op in SLOW_OPS else 1 for expr in kernel.expressions if expr.variables) < 24
        self.unroll = 4 if light or (inner and not self.along_row) else 1
        terms = extent(*inner)
        # With many terms, as in a large window, a few channels slide along a line while they are in the cache.
        self.windowed = not isinstance(terms, int) or terms > 16
        self.chunk = self.lanes * self.unroll if self.windowed else _ELEMENTS_PER_UNIT
        self.chunks = sizes.ceildiv(extent(self.across), self.chunk) if self.across else 1
        self.wide_sums = not isinstance(terms, int) or terms > _FLOAT32_TERMS * (self.lanes if self.along_row else 1)
        self.element_stores = [each for each in kernel.stores if not sizes.leaves(each.offset).isdisjoint(inner)]
        self.row_stores = [each for each in kernel.stores if each not in self.element_stores]

    @cached_property
    def passes(self) -> list[list[Expr]]:
        """The reductions, grouped so that each sweep over a row needs only the results of earlier ones."""
        levels: dict[Expr, int] = {}
        groups: dict[tuple[int, Guard], list[Expr]] = {}
        for expr in self.kernel.expressions:
            levels[expr] = max((levels[each] for each in expr.operands), default=0) + (expr.op == "reduce")
            if expr.op == "reduce":
                groups.setdefault((levels[expr], expr.guard), []).append(expr)
        return [groups[key] for key in sorted(groups, key=lambda key: key[0])]

    @cached_property
    def kept(self) -> dict[Expr, int]:
        """Costly values that a later sweep needs again, with the sweep that leaves them in scratch memory."""
        if self.along_row is None or self.inner or any(group[0].guard for group in self.passes):
            return {}
        first_sweep: dict[Expr, int] = {}
        kept: dict[Expr, int] = {}

        def visit(expr: Expr, sweep: int) -> None:
            if self.along_row not in expr.variables or first_sweep.get(expr) == sweep or expr in kept:
                return
            if expr in first_sweep and expr.dtype is not bool_ and self._is_costly(expr):
                kept[expr] = first_sweep[expr]
                return
            first_sweep.setdefault(expr, sweep)
            for operand in expr.operands:
                visit(operand, sweep)

        sweeps = [[each.args[0] for each in group] for group in self.passes] + [[s.value for s in self.element_stores]]
        for sweep, roots in enumerate(sweeps):
            for root in roots:
                visit(root, sweep)
        return kept

    def _is_costly(self, expr: Expr) -> bool:
        pending, cost = [expr], 0
        while pending and cost < 4:
            if self.along_row in (each := pending.pop()).variables:
                cost += 4 if each.op in SLOW_OPS else 2 if each.op == "load" else 1
                pending += each.operands
        return cost >= 4

    def launch(self, dims: Dims, threads: Number) -> Launch:
        row_bytes = padded(8 * counted(extent(self.along_row), dims), 128) if self.along_row else 0
        return Launch(counted(extent(*self.outer) * self.chunks, dims), len(self.kept) * row_bytes)

    def emit(self, f: Function, frame: Frame) -> None:
        origin, roots = frame.origin, [store.value for store in self.kernel.stores]
        self.rows = {}
        if self.along_row:
            row_bytes = padded(8 * origin.size(extent(self.along_row)), 128)
            self.rows = {expr: f.at(frame.scratch, row_bytes * n, "i8") for n, expr in enumerate(self.kept)}
        origin.hoist(roots)
        for point, chunk in self._units(f, frame):
            point.hoist(roots)
            if self.across is None:
                self._rows(f, [point])
                continue
            start, length = chunk * self.chunk, point.size(extent(self.across))
            count = length if self.chunks == 1 else f.minimum(length - start, self.chunk)
            for points in point.along(self.across, self.lanes, start, count, self.unroll):
                self._rows(f, points)

    def _units(self, f: Function, frame: Frame) -> Iterator[tuple[Point, Int]]:
        origin = frame.origin
        if self.outer and (self.chunks == 1 or (self.windowed and not self._reads_blocks_of_rows())):
            *others, last = self.outer
            for rest, position in two_level(f, frame.begin, frame.end, origin.size(extent(last))):
                offset, chunk = (rest, 0) if self.chunks == 1 else divmod(rest, origin.size(self.chunks))
                yield origin.at_offset(others, offset).at({last: position}), chunk
        else:
            for offset, chunk in two_level(f, frame.begin, frame.end, origin.size(self.chunks)):
                yield origin.at_offset(self.outer, offset), chunk

    def _reads_blocks_of_rows(self) -> bool:
        """As the parts of a sum over rows do. A thread then keeps to its own rows, which it may just have written."""
        if len(self.inner) != 1:
            return False
        strides = [[sizes.stride_of(at, each) for each in (self.outer[-1], *self.inner)] for _, at in self.kernel.loads]
        return all(step is not None and block == step * extent(*self.inner) for block, step in strides)

    def _rows(self, f: Function, rows: list[Point]) -> None:
        """All the work of some rows: each reduction's sweep, then the stores."""
        for sweep, reductions in enumerate(self.passes):
            self._reduce(f, rows, sweep, reductions)
        if self.element_stores:
            for points in self._sweep(f, rows, len(self.passes), [store.value for store in self.element_stores]):
                for point in points:
                    point.store(self.element_stores)
        for row in rows:
            row.store(self.row_stores)

    def _reduce(self, f: Function, rows: list[Point], sweep: int, reductions: list[Expr]) -> None:
        ways = self.unroll if self.along_row else len(rows)
        totals = {each: [self._accumulator(f, each) for _ in range(ways)] for each in reductions}
        carry = [total for each in totals.values() for total in each]
        for points in self._sweep(f, rows, sweep, [each.args[0] for each in reductions], reductions[0].guard, carry):
            for way, point in enumerate(points):
                for reduction in reductions:
                    self._accumulate(point, reduction, totals[reduction][way])
        for reduction, parts in totals.items():
            results, dtype = [part.value for part in parts], self._accumulator_type(reduction)

            def fold(a: Value, b: Value, op: str = reduction.tag[0], dtype: DType = dtype) -> Value:
                return pointwise(op, [a, b], dtype, dtype, self.target)

            if self.along_row:
                results = [across_lanes(reduce(fold, results), fold)]
            for row, result in zip(rows, results, strict=True):
                row.values[reduction] = cast(result, dtype, reduction.dtype)

    def _accumulator_type(self, reduction: Expr) -> DType:
        return (
            float64 if self.wide_sums and reduction.tag[0] == "add" and reduction.dtype is float32 else reduction.dtype
        )

    def _accumulator(self, f: Function, reduction: Expr) -> Variable:
        dtype = self._accumulator_type(reduction)
        return f.variable(fold_identity(reduction.tag[0], dtype), element_type(dtype), self.lanes)

    def _accumulate(self, point: Point, reduction: Expr, total: Variable) -> None:
        f, (term,), dtype = point.f, reduction.args, self._accumulator_type(reduction)
        if reduction.tag[0] == "add" and term.op == "mul" and term not in self.kept and dtype is term.dtype:
            updated = f.fma(point.value(term.args[0]), point.value(term.args[1]), total.value)
        else:
            value = cast(point.value(term), term.dtype, dtype)
            updated = pointwise(reduction.tag[0], [total.value, value], dtype, dtype, self.target)
        active = point.active(reduction.guard)
        total.value = updated if active is None else f.select(active, updated, total.value)

    def _sweep(
        self,
        f: Function,
        rows: list[Point],
        sweep: int,
        roots: list[Expr],
        guard: Guard = (),
        carry: Sequence[Variable] = (),
    ) -> Iterator[list[Point]]:
        """The inner loops, for several rows side by side or several vectors of one row."""
        for row in rows:
            row.hoist(roots)
        for points in self._scalar_loops(f, rows, self.inner, guard, carry):
            if self.along_row is None:
                yield points
                continue
            length = points[0].size(extent(self.along_row))
            for vectors in points[0].along(self.along_row, self.lanes, 0, length, self.unroll, carry):
                self._exchange(vectors, sweep, save=False)
                if sweep == len(self.passes) - 1 > 0:
                    self._prefetch(vectors)
                yield vectors
                self._exchange(vectors, sweep, save=True)

    def _prefetch(self, points: list[Point]) -> None:
        """A later sweep only computes, so meanwhile it fetches this row's destination and the next row."""
        if not self.outer or self.along_row is None or self.lanes < 8:
            return
        last, loads = (
            self.outer[-1],
            [each for each in self.kernel.expressions if each.op == "load" and not each.lookups],
        )
        ahead = [(each.tag, each.offset + (sizes.stride_of(each.offset, last) or 0), each.dtype) for each in loads]
        for slot, offset, dtype in ahead + [(each.slot, each.offset, each.value.dtype) for each in self.element_stores]:
            if last in sizes.leaves(offset) and sizes.stride_of(offset, self.along_row) == 1:
                for point in points:
                    point.f.prefetch(point.address(slot, offset, memory_type(dtype))[0], level=1)

    def _exchange(self, points: list[Point], sweep: int, save: bool) -> None:
        """Saves the kept values that this sweep makes, or loads those of earlier sweeps."""
        for point in points:
            for expr, made in self.kept.items():
                assert self.along_row is not None
                f, element = point.f, element_type(expr.dtype)
                address = f.at(self.rows[expr], point.bound[self.along_row], element)
                if save and made == sweep:
                    f.store(f.like(point.value(expr), element, self.lanes), address)
                elif not save and made < sweep:
                    point.values[expr] = f.load(address, element, self.lanes)

    def _scalar_loops(
        self, f: Function, points: list[Point], variables: Sequence[Atom], guard: Guard, carry: Sequence[Variable]
    ) -> Iterator[list[Point]]:
        """Nested loops, whose bounds leave out the padding where the guard allows."""
        if not variables:
            yield points
            return
        variable, point = variables[0], points[0]
        start, stop, proved = 0, point.size(extent(variable)), set(point.proved)
        for size in guard:
            step, others = sizes.stride_of(size, variable), sizes.leaves(size) - {variable}
            if isinstance(step, int) and step and self.across not in others and others <= point.bound.keys():
                at_zero = sizes.substitute(size, {variable: 0})
                if step > 0:
                    start = f.maximum(start, point.size(-(at_zero // step)))
                else:
                    stop = f.minimum(stop, point.size(at_zero // -step + 1))
                proved.add(size)
        for position in f.loop(start, stop, 1, carry):
            deeper = [each.at({variable: position}, proved=frozenset(proved)) for each in points]
            yield from self._scalar_loops(f, deeper, variables[1:], guard, carry)
