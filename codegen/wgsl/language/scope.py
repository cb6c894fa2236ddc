"""A kernel's sizes and expressions as WGSL, at one point of its loops or at four neighbouring points."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import NamedTuple

from hybrid.codegen.wgsl.language import scalars
from hybrid.codegen.wgsl.language.module import Module
from hybrid.codegen.wgsl.language.scalars import Value
from hybrid.codegen.wgsl.language.writer import plus
from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import Atom, Size
from hybrid.ir.kernel.expressions import Expr, Guard, inside, unproved
from hybrid.ir.kernel.kernels import Store, extent


class Lanes(NamedTuple):
    """`variable` takes four values at once, from the multiple of 4 that it is bound to."""

    variable: Atom

    @property
    def ragged(self) -> bool:
        """Whether some lanes may lie beyond the extent."""
        return not is_multiple(extent(self.variable), 4)

    def _spread(self, size: Size) -> Size | None:
        if any(atom.kind == "lookup" and self.variable in atom.leaves for atom in sizes.leaves(size)):
            return None
        quad = sizes.of_atom(sizes.var("quad", sizes.ceildiv(extent(self.variable), 4)))
        return sizes.substitute(size, {self.variable: 4 * quad + sizes.of_atom(_LANE)})

    def are_contiguous(self, offset: Size) -> bool:
        """Whether the four offsets make one aligned vector."""
        spread = self._spread(offset)
        return spread is not None and sizes.stride_of(spread, _LANE) == 1 and is_multiple(spread - _LANE_SIZE, 4)

    def agree_on(self, guard: Guard) -> bool:
        spreads = [self._spread(size) for size in guard]
        return all(spread is not None and _LANE not in sizes.leaves(spread // 4) for spread in spreads)

    def share(self, size: Size) -> bool:
        """Whether it is the same in all four."""
        spread = self._spread(size)
        return spread is not None and _LANE not in sizes.leaves(spread)

    def load_at_once(self, load: Expr) -> bool:
        return self.are_contiguous(load.offset) and self.agree_on(load.guard)


_LANE = sizes.var("lane", 4)
_LANE_SIZE = sizes.of_atom(_LANE)


def is_multiple(size: Size, factor: int) -> bool:
    return all(coefficient % factor == 0 for _, coefficient in sizes.terms_of(size))


def power_of_two_within(size: Size, limit: int) -> int:
    """The largest that exceeds neither, or 1. A size that only a call knows counts as large."""
    return 1 << max(min(size, limit) if isinstance(size, int) else limit, 1).bit_length() - 1


@lru_cache(maxsize=4096)
def _guard_over(expr: Expr) -> Guard | None:
    """The guard that a value is computed under, as its loads show. Those inside further padding have stricter ones."""
    if expr.op == "load":
        return expr.guard
    if expr.op == "reduce" or (expr.op == "where" and expr.args[0].op == "inside"):
        return None
    return next((guard for guard in map(_guard_over, expr.args) if guard is not None), None)


class Scope:
    """Knows the loop variables' values, and names each expression once. Every WGSL block needs its own, from `at`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lanes: Lanes | None = None
        self._variables: dict[Atom, str] = {}
        self._values: dict[Expr, Value] = {}

    def at(self, variables: Mapping[Atom, str], lanes: Atom | None = None) -> Scope:
        """A scope inside this one, with more variables bound."""
        inner = Scope(self.module)
        inner.lanes = self.lanes if lanes is None else Lanes(lanes)
        inner._variables = self._variables | {v: self.module.let(v.label, text) for v, text in variables.items()}
        inner._values = {expr: value for expr, value in self._values.items() if expr.variables.isdisjoint(variables)}
        return inner

    def at_flat(self, variables: Sequence[Atom], point: str, lanes: bool = False) -> Scope:
        """Binds a loop nest to its `point`-th point. With `lanes`, points are quads along the last variable."""
        values = {}
        for variable in reversed(variables):
            quads = lanes and variable is variables[-1]
            count = self.size(sizes.ceildiv(extent(variable), 4) if quads else extent(variable))
            point, position = self.split(point, count) if variable is not variables[0] else ("0", point)
            values[variable] = (
                (str(4 * int(position)) if position.isdigit() else f"4 * ({position})") if quads else position
            )
        return self.at(values, variables[-1] if lanes else None)

    def split(self, number: str, divisor: str) -> tuple[str, str]:
        """The quotient and the remainder of a number that is not negative."""
        if divisor in ("0", "1"):  # a loop without points never runs, but a literal division by 0 does not compile
            return number, "0"
        if number.isdigit() and divisor.isdigit():
            return str(int(number) // int(divisor)), str(int(number) % int(divisor))
        number = self.module.let("at", number)
        if divisor.isdigit() and int(divisor).bit_count() == 1:
            return f"({number} >> {int(divisor).bit_length() - 1})", f"({number} & {int(divisor) - 1})"
        quotient = self.module.let("at", f"i32(u32({number}) / u32({divisor}))")
        return quotient, f"({number} - {quotient} * ({divisor}))"

    def lane(self, number: int) -> Scope:
        """The scope of one lane. A lane beyond the extent repeats the last point."""
        assert self.lanes is not None
        variable = self.lanes.variable
        position = plus(self._variables[variable], number)
        if self.lanes.ragged and number:
            position = f"min({position}, {self.size(extent(variable) - 1)})"
        inner = self.at({variable: position})
        inner.lanes, inner._values = None, {expr: value.lane(number) for expr, value in self._values.items()}
        return inner

    def entry(self, schedule: str, workgroups: Size, threads: int) -> AbstractContextManager[None]:
        return self.module.entry(schedule, workgroups, self.size(workgroups), threads)

    def size(self, size: Size) -> str:
        return sizes.spelled(size, self._atom, lambda number: str(scalars.fitting(number)), " * ")

    def _atom(self, atom: Atom) -> str:
        match atom.kind:
            case "dim":
                return self.module.dim(atom)
            case "var":
                return self._variables[atom]
            case "lookup":
                return self.value(atom.args[0]).text
            case "//":
                numerator, divisor = atom.args
                if isinstance(divisor, int) and divisor.bit_count() == 1:
                    return f"(i32({self.size(numerator)}) >> {divisor.bit_length() - 1})"
                if isinstance(divisor, int) and sizes.nonnegative(numerator):
                    return f"(({self.size(numerator)}) / {self.size(divisor)})"
                return f"floor_div({self.size(numerator)}, {self.size(divisor)})"
        first, *rest = map(self.size, atom.args)
        for text in rest:
            first = f"{atom.kind}({first}, {text})"
        return first

    def holds(self, guard: Guard) -> str:
        """The guard as a condition; empty if it always holds."""
        return " && ".join(f"{self.size(size)} >= 0" for size in unproved(guard))

    def define(self, expr: Expr, value: Value) -> None:
        """Gives its value to an expression that the schedule computes: the product, a reduction or a staged load."""
        self._values[expr] = value

    def value(self, expr: Expr) -> Value:
        if expr not in self._values:
            text, wide = self._compute(expr)
            self._values[expr] = Value(text if expr.op == "const" else self.module.let("v", text), wide)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Value:
        if expr.op == "const":
            value = scalars.literal(expr.tag, expr.dtype)
            return scalars.call("opaque", value) if expr.dtype.is_floating_point and expr.tag == 0 else value
        operands = [self.value(operand) for operand in expr.operands][: len(expr.args)]
        if expr.op in ("load", "index", "inside", "bounded"):
            return self._positional(expr)
        if scalars.is_checked(expr.dtype) and expr.op != "where" and (guard := unproved(_guard_over(expr) or ())):
            # Padding is computed like any other point and then dropped, so it must not overflow. Zeros never do.
            live, zeros = self.value(inside(guard)), (scalars.literal(0, arg.dtype) for arg in expr.args)
            operands = [scalars.select(live, *pair) for pair in zip(operands, zeros, strict=True)]
        match expr.op:
            case "where":
                return scalars.select(*operands)
            case "cast":
                return scalars.cast(operands[0], expr.args[0].dtype, expr.dtype)
            case "bitcast":
                return scalars.bitcast(operands[0], expr.args[0].dtype, expr.dtype)
        return scalars.operate_as_written(expr.op, expr.args[0].dtype, operands)

    def _varies(self, expr: Expr) -> bool:
        """Whether the lanes may differ. A product or a reduction can be wide without naming the variable."""
        named = self.lanes is not None and self.lanes.variable in expr.variables
        return named or any(self.value(operand).wide for operand in expr.operands)

    def _may_load_at_once(self, lanes: Lanes, load: Expr) -> bool:
        """What lies beyond the extent is dropped, but on its way it could raise a false fault."""
        return lanes.load_at_once(load) and not (lanes.ragged and self.module.checks_integers)

    def _positional(self, expr: Expr) -> Value:
        """An expression that has sizes. Those are always computed for one lane at a time."""
        wide = self._varies(expr)
        if wide:
            assert self.lanes is not None
            if expr.op == "inside" and self.lanes.agree_on(expr.guard):
                wide = False
            elif expr.op != "load" or not self._may_load_at_once(self.lanes, expr):
                return Value(f"vec4({', '.join(self.lane(n).value(expr).text for n in range(4))})", True)
        match expr.op:
            case "index":
                return Value(f"i32({self.size(expr.offset)})")
            case "inside":
                return Value(f"({self.holds(expr.guard) or 'true'})")
            case "bounded":
                index = self.value(expr.args[0]).text
                return Value(f"bounded({index}, {self.size(expr.offset)}, {self.holds(expr.guard) or 'true'})")
        slot, offset = self.module.slots[expr.tag], self.size(expr.offset)
        if not (condition := self.holds(expr.guard)):
            return Value(slot.load(offset, wide), wide)
        live = Value(self.module.let("inside", condition))
        loaded = Value(slot.load(f"select(0, {offset}, {live.text})", wide), wide)
        return scalars.select(live, loaded, scalars.literal(0, expr.dtype))

    def store(self, stores: Iterable[Store]) -> None:
        for slot, offset, expr in stores:
            buffer, value, lanes = self.module.slots[slot], self.value(expr), self.lanes
            if lanes is None:
                self.module.line(buffer.store(self.size(offset), value.text, wide=False))
            elif lanes.are_contiguous(offset) and not lanes.ragged:
                self.module.line(buffer.store(self.size(offset), value.widened(), wide=True))
            else:
                for number in range(4):
                    within = f"{self._variables[lanes.variable]} + {number} < {self.size(extent(lanes.variable))}"
                    with self.module.when(within if lanes.ragged and number else ""):
                        place = self.lane(number).size(offset)
                        self.module.line(buffer.store(place, value.lane(number).text, wide=False))
