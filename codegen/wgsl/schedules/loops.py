"""Pointwise work, reductions, pooling and depthwise convolution: a team of invocations for each point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from hybrid.codegen.wgsl.language import scalars
from hybrid.codegen.wgsl.language.module import MAX_THREADS, Module, SharedArray
from hybrid.codegen.wgsl.language.scalars import Value
from hybrid.codegen.wgsl.language.scope import Scope, is_multiple, power_of_two_within
from hybrid.codegen.wgsl.language.writer import plus
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.sizes import Atom, Size
from hybrid.ir.kernel import expressions as ex
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Kernel, Loops, extent

_THREADS = 128
_MAX_UNROLLED = 9
_FAN_IN = 8  # how many partial results each stage of a team's fold combines


class Teams(NamedTuple):
    """How a kernel's points are shared out. The `size` members of a team take the inner points in turn."""

    size: int
    along_rows: bool  # memory is contiguous along the inner loop, so members are neighbouring invocations
    wide: bool  # each step takes four points of the contiguous loop

    @property
    def threads(self) -> int:
        return max(_THREADS, self.size) if self.along_rows else min(MAX_THREADS, max(_THREADS, 8 * self.size))


def _contiguous_loads(kernel: Kernel, variables: Sequence[Atom]) -> int:
    loads = [expr for expr in kernel.expressions if expr.op == "load"]
    return sum(sizes.stride_of(load.offset, variable) == 1 for load in loads for variable in variables[-1:])


def _teams(kernel: Kernel, loops: Loops, busy_threads: int) -> Teams:
    along_rows = bool(loops.inner) and _contiguous_loads(kernel, loops.inner) > _contiguous_loads(kernel, loops.axes)
    along_rows |= not loops.axes
    contiguous = loops.inner if along_rows else loops.axes
    wide = bool(contiguous) and is_multiple(extent(contiguous[-1]), 4)
    steps, points = _counts(loops, Teams(1, along_rows, wide))
    few_points = isinstance(points, int) and points * 32 < busy_threads
    if not isinstance(steps, int):
        size = MAX_THREADS if few_points and along_rows else 32
    elif along_rows:
        size = power_of_two_within(steps // 2, MAX_THREADS if few_points or steps > 1024 else 32)
    elif steps <= 32 or (isinstance(points, int) and points >= busy_threads and steps <= 4096):
        size = 1
    else:
        size = power_of_two_within(steps // 4, MAX_THREADS if points == 1 else 32)
    return Teams(size, along_rows, wide)


def _counts(loops: Loops, teams: Teams) -> tuple[Size, Size]:
    """The number of inner steps, and of teams."""
    steps, points, lanes = extent(*loops.inner), extent(*loops.axes), 4 if teams.wide else 1
    return (steps // lanes, points) if teams.along_rows else (steps, points // lanes)


class _Nest:
    def __init__(self, module: Module, loops: Loops) -> None:
        self.module, self.loops = module, loops
        self.teams = _teams(module.kernel, loops, module.target.busy_threads)
        self.steps, self.points = _counts(loops, self.teams)
        self.per_group = self.teams.threads // self.teams.size
        self.member = "0"
        self._partials: dict[str, SharedArray] = {}

    def emit(self) -> None:
        module, kernel, teams, outer = self.module, self.module.kernel, self.teams, Scope(self.module)
        name = f"reduction by teams of {teams.size}" if teams.size > 1 else "one invocation for each point"
        with outer.entry(name, sizes.ceildiv(self.points, self.per_group), teams.threads):
            if teams.along_rows:
                team, member = outer.split("thread", str(teams.size))
            else:
                member, team = outer.split("thread", str(self.per_group)) if teams.size > 1 else ("0", "thread")
            self.member = module.let("member", member)
            point = module.let("point", f"group * {self.per_group} + {team}")
            exists = "" if is_multiple(self.points, self.per_group) else f"{point} < {outer.size(self.points)}"
            if exists and teams.size == 1:
                module.line(f"if !({exists}) {{ return; }}")
                exists = ""
            elif exists:  # spare teams must reach the barriers too, so they repeat the last point
                point = module.let("point", f"min({point}, {outer.size(self.points - 1)})")
            scope = outer.at_flat(self.loops.axes, point, lanes=teams.wide and not teams.along_rows)
            for expr in kernel.expressions:
                if expr.op == "reduce":
                    scope.define(expr, self._reduce(scope, expr))
                elif expr.variables.isdisjoint(self.loops.inner):
                    scope.value(expr)
            each_element = [s for s in kernel.stores if not sizes.leaves(s.offset).isdisjoint(self.loops.inner)]
            if each_element:
                with module.when(exists):
                    for inner in self._inner_points(scope):
                        inner.store(each_element)
            if once := [store for store in kernel.stores if store not in each_element]:
                with module.when(exists, f"{self.member} == 0" if teams.size > 1 else ""):
                    scope.at({}).store(once)

    def _inner_points(self, scope: Scope) -> Iterator[Scope]:
        """Yields inside the code for each of this member's inner points."""
        module, size, steps = self.module, self.teams.size, self.steps
        lanes = self.teams.wide and self.teams.along_rows
        if isinstance(steps, int) and steps <= _MAX_UNROLLED * size:
            for start in range(0, steps, size):
                with module.when(f"{self.member} < {steps - start}" if start + size > steps else ""):
                    yield scope.at_flat(self.loops.inner, plus(self.member, start), lanes)
        else:
            with module.loop("step", self.member, scope.size(steps), size, sizes.ceildiv(steps, size)) as step:
                yield scope.at_flat(self.loops.inner, step, lanes)

    def _reduce(self, scope: Scope, expr: Expr) -> Value:
        fold, dtype, term = expr.tag[0], expr.dtype, expr.args[0]
        neutral = ex.const(scalars.identity(fold, dtype), dtype)
        if expr.guard:
            term = Expr("where", dtype, [ex.inside(expr.guard), term, neutral])
        total = Value(self.module.var("total", scope.value(neutral).widened(self.teams.wide)), self.teams.wide)
        for inner in self._inner_points(scope):
            self.module.assign(total.text, scalars.operate(fold, dtype, [total, inner.value(term)]).text)
        if self.teams.wide and self.teams.along_rows:
            total = folded(self.module, fold, dtype, [total.lane(number) for number in range(4)])
        return self._fold_across_team(fold, dtype, total)

    def _fold_across_team(self, fold: str, dtype: DType, total: Value) -> Value:
        """Every member ends up with the same total, folded in the same order."""
        module, element = self.module, scalars.type_name(dtype, total.wide)
        spacing, remaining = 1 if self.teams.along_rows else self.per_group, self.teams.size
        while remaining > 1:
            if element not in self._partials:
                self._partials[element] = module.shared("partials", element, self.teams.threads)
            partials, count = self._partials[element], min(remaining, _FAN_IN)
            module.line(partials.write("thread", total.text))
            module.barrier()
            first = module.let("first", f"thread & ~{(count - 1) * spacing}")
            parts = [Value(partials.read(plus(first, n * spacing)), total.wide) for n in range(count)]
            total = folded(module, fold, dtype, parts)
            module.barrier()
            spacing, remaining = spacing * count, remaining // count
        return total


def folded(module: Module, fold: str, dtype: DType, parts: Sequence[Value]) -> Value:
    total = reduce(lambda a, b: scalars.operate(fold, dtype, [a, b]), parts)
    return Value(module.let("total", total.text), total.wide)


def emit_loops(module: Module, loops: Loops) -> None:
    _Nest(module, loops).emit()
