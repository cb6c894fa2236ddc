"""Evaluates a kernel's expressions at one point of its loops, for one element or a vector of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import and_
from typing import Any

from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable
from hybrid.codegen.cpu.llvm.functions import softmax_exp
from hybrid.codegen.cpu.llvm.scalar_ops import element_type, memory_type, pointwise, round_to_bfloat16
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bfloat16, bool_, float32, scalar_array
from hybrid.ir.base.sizes import Atom, Size, of_atom
from hybrid.ir.kernel.expressions import Expr, Guard, subexpressions
from hybrid.ir.kernel.kernels import Store, extent

_WIDEST_VECTOR_BYTES = 128  # 16 lanes of int64


def _block_of(variable: Atom, lanes: int) -> Atom:
    return sizes.var(f"{variable.label}.block", sizes.ceildiv(extent(variable), lanes))


@lru_cache(maxsize=4096)
def lane_steps(size: Size, variable: Atom, lanes: int) -> tuple[Size, Size] | None:
    """A size's value in a vector's first lane, and its step from lane to lane, if that is uniform.

    Vectors start at multiples of `lanes`, so even `variable // 32` is uniform over 16 of them.
    """
    if (step := sizes.stride_of(size, variable)) is not None:
        return size, step
    if any(atom.kind == "lookup" and variable in atom.leaves for atom in sizes.leaves(size)):
        return None
    lane = sizes.var("lane", lanes)
    size = sizes.substitute(size, {variable: of_atom(_block_of(variable, lanes)) * lanes + of_atom(lane)})
    step = sizes.stride_of(size, lane)
    return None if step is None else (sizes.substitute(size, {lane: 0}), step)


def is_contiguous(offset: Size, variable: Atom, lanes: int) -> bool:
    """Whether a vector along the variable needs no gather: its lanes are neighbours, or all the same."""
    steps = lane_steps(offset, variable, lanes)
    return steps is not None and steps[1] in (0, 1)


@dataclass
class Point:
    """Loop variables with values. With a `vector` variable, the point is `lanes` neighbours along it."""

    f: Function
    target: Target
    buffers: Sequence[Value]
    status: Value
    bound: Mapping[Atom, Int]
    values: dict[Expr, Value] = field(default_factory=dict)
    proved: frozenset[Size] = frozenset()  # guards that the loops' bounds make true
    vector: Atom | None = None
    lanes: int = 1
    mask: Value | None = None  # the lanes that exist

    def at(self, bound: Mapping[Atom, Int], **changes: Any) -> Point:
        return replace(self, bound={**self.bound, **bound}, values=dict(self.values), **changes)

    def at_offset(self, variables: Sequence[Atom], offset: Int) -> Point:
        """The point at a row-major offset in a loop nest."""
        bound: dict[Atom, Int] = dict.fromkeys(variables[:1], offset)
        for variable in reversed(variables[1:]):
            length, rest = self.size(extent(variable)), bound[variables[0]]
            bound[variables[0]] = rest // length if length != 0 else 0
            bound[variable] = rest - bound[variables[0]] * length
        return self.at(bound)

    def along(
        self, variable: Atom, lanes: int, start: Int, count: Int, unroll: int = 1, carry: Sequence[Variable] = ()
    ) -> Iterator[list[Point]]:
        """Loops over `count` steps of a variable in vectors, up to `unroll` at a time; the last may be partial.

        `start` is a multiple of `lanes`, and so is the end unless it is the variable's own.
        """
        f = self.f

        def vector(offset: Int, mask: Value | None = None) -> Point:
            if lanes == 1:
                return self.at({variable: start + offset})
            bound = {variable: start + offset, _block_of(variable, lanes): (start + offset) // lanes}
            return self.at(bound, vector=variable, lanes=lanes, mask=mask)

        def partial() -> Point:
            rest = f.like(count - whole, "i64").convert("trunc", "i32")
            return vector(whole, f.constants(range(lanes)) < rest)

        grouped, whole = count // (lanes * unroll) * (lanes * unroll), count // lanes * lanes
        for offset in f.loop(0, grouped, lanes * unroll, carry):
            yield [vector(offset + lanes * number) for number in range(unroll)]
        if isinstance(count, int) and isinstance(grouped, int) and isinstance(whole, int):
            if count > grouped:
                yield [vector(offset) for offset in range(grouped, whole, lanes)] + (
                    [partial()] if count > whole else []
                )
            return
        for offset in f.loop(grouped, whole, lanes, carry) if unroll > 1 else ():
            yield [vector(offset)]
        if extent(variable) % lanes != 0:
            with f.when(f.compare("slt", whole, count), carry):
                yield [partial()]

    def hoist(self, exprs: Iterable[Expr]) -> None:
        """Evaluates now all that the loops still to come do not change."""
        for expr in subexpressions(exprs):
            computable = expr.op not in ("product", "reduce") and all(each in self.values for each in expr.operands)
            if computable and all(variable in self.bound for variable in expr.variables):
                self.value(expr)

    # Sizes

    def size(self, size: Size, each_lane: bool = False) -> Any:
        """An int or an i64: in the first lane, or with `each_lane` in all."""
        terms: list[Any] = []
        for monomial, coefficient in sizes.terms_of(size):
            factors = sorted((self._atom(atom, each_lane) for atom in monomial), key=_depth)
            terms.append(reduce(lambda a, b: a * b, factors, coefficient))
        return sum(sorted(terms, key=_depth))  # outer loops' terms first, so that their sum stays outside

    def _atom(self, atom: Atom, each_lane: bool) -> Any:
        f = self.f
        if atom.kind in ("dim", "var"):
            spread = each_lane and atom == self.vector
            return f.constants(range(self.lanes), "i64") + self.bound[atom] if spread else self.bound[atom]
        if atom.kind == "lookup":
            return self.value(atom.args[0])
        args = [self.size(arg, each_lane) for arg in atom.args]
        if atom.kind != "//":
            return reduce(f.minimum if atom.kind == "min" else f.maximum, args)
        numerator, divisor = args[0], f.maximum(args[1], 1)
        if sizes.nonnegative(atom.args[0]) or (isinstance(numerator, int) and isinstance(divisor, int)):
            return numerator // divisor
        sign = f.like(numerator, "i64") >> 63  # floor(n / d) is ~(~n / d) for a negative n
        return (sign ^ numerator) // divisor ^ sign

    def _steps(self, size: Size) -> tuple[Size, Size] | None:
        return (size, 0) if self.vector is None else lane_steps(size, self.vector, self.lanes)

    def _each_lane(self, size: Size) -> Value:
        steps = self._steps(size)
        if steps is None:
            return self.f.like(self.size(size, each_lane=True), "i64", self.lanes)
        first = self.f.like(self.size(steps[0]), "i64")
        return first if steps[1] == 0 else self.f.constants(range(self.lanes), "i64") * self.size(steps[1]) + first

    def _holds(self, size: Size) -> Value:
        f, steps = self.f, self._steps(size)
        for uniform in (steps, steps and self._steps(size // self.lanes)):  # dividing keeps the sign
            if uniform and uniform[1] == 0:
                return f.compare("sge", self.size(uniform[0]), 0)
        if steps and isinstance(step := steps[1], int) and abs(step) < 1 << 20:  # compare in 32 bits
            first = f.like(f.maximum(f.minimum(self.size(steps[0]), 1 << 30), -1 << 30), "i64").convert("trunc", "i32")
            return f.constants([-step * lane for lane in range(self.lanes)]) <= first
        return self._each_lane(size) >= 0

    def conditions(self, guard: Guard) -> tuple[Value | None, Value | None]:
        """The part of a guard that is the same in all lanes, and the part that is not."""
        tests = sorted((self._holds(size) for size in guard if size not in self.proved), key=_depth)
        return _all(test for test in tests if test.lanes == 1), _all(test for test in tests if test.lanes > 1)

    def active(self, guard: Guard) -> Value | None:
        """The lanes that exist and pass the guard; None if that is all of them."""
        return _all([*self.conditions(guard), self.mask])

    # Expressions

    def value(self, expr: Expr) -> Value:
        if expr not in self.values:
            self.values[expr] = self._evaluate(expr)
        return self.values[expr]

    def _evaluate(self, expr: Expr) -> Value:
        f = self.f
        match expr.op:
            case "const":
                number = scalar_array(expr.tag, expr.dtype).view("i2").item() if expr.dtype.is_half else expr.tag
                return f.constant(number, element_type(expr.dtype))
            case "index":
                return self._each_lane(expr.sizes[0])
            case "inside":
                return _all(self.conditions(expr.guard)) or f.constant(1, "i1")
            case "load":
                return self._load(expr)
            case "bounded":
                return self._bounded(expr)
            case "exp" if _is_below_peak(expr.args[0]):
                return softmax_exp(self.value(expr.args[0]), self.target)
            case "cast" if expr.tag == "flush" and (expr.args[0].dtype, expr.dtype) == (float32, bfloat16):
                return round_to_bfloat16(self.value(expr.args[0]), self.target)
        return pointwise(expr.op, [self.value(arg) for arg in expr.args], expr.args[-1].dtype, expr.dtype, self.target)

    def address(self, slot: int, offset: Size, element: str) -> tuple[Value, Size | None]:
        """The address of the first lane if lanes are 0 or 1 apart, with that step; otherwise of each lane."""
        steps = self._steps(offset)
        if steps is None or steps[1] not in (0, 1):
            return self.f.at(self.buffers[slot], self._each_lane(offset), element), None
        address = self.buffers[slot]
        terms = [self.size(sizes.Sym((term,)) if term[0] else term[1]) for term in sizes.terms_of(steps[0])]
        for term in sorted(terms, key=lambda term: _depth(term) if isinstance(term, Value) else 1 << 10):
            address = self.f.at(address, term, element)  # constants last: they cost nothing in an address
        return address, steps[1]

    def _load(self, expr: Expr) -> Value:
        f, element = self.f, memory_type(expr.dtype)
        uniform, varying = self.conditions(expr.guard)
        address, step = self.address(expr.tag, expr.offset, element)
        if step == 0 and varying is not None:
            uniform = _all([uniform, f.any(_all([varying, self.mask]) or varying)])
        if step is None:
            value = f.load(address, element, self.lanes, _all([uniform, varying, self.mask]))
        else:
            address = address if uniform is None else f.select(uniform, address, f.zeros(_WIDEST_VECTOR_BYTES))
            value = (
                f.load(address, element, self.lanes, _all([varying, self.mask])) if step else f.load(address, element)
            )
        return value.ne(0) if expr.dtype is bool_ else value

    def _bounded(self, expr: Expr) -> Value:
        f, index, limit = self.f, self.value(expr.args[0]), self.size(expr.sizes[0])
        valid = f.compare("ult", index, f.maximum(limit, 0))
        fails = _all([~valid, self.active(expr.guard)]) or valid
        with f.when(f.any(fails)):
            culprit = f.like(index, "i64", fails.lanes)
            if fails.lanes > 1:
                failing = f.select(fails, culprit, -(1 << 63))
                culprit = f.call(f"llvm.vector.reduce.smax.v{fails.lanes}i64", failing, result="i64")
            report: tuple[Int, ...] = (1, culprit, limit)  # the first words of the driver's context
            for position, word in enumerate(report):
                f.put(self.status, position, word)
        return f.select(valid, index, -1)

    def store(self, stores: Sequence[Store], active: Value | None = None) -> None:
        """All values are computed first, since an update in place may write what another store reads."""
        for store, value in [(store, self.value(store.value)) for store in stores]:
            element = memory_type(store.value.dtype)
            address, step = self.address(store.slot, store.offset, element)
            value, mask = self.f.like(value.convert("zext", element), element, self.lanes), _all([active, self.mask])
            if self.lanes > 1:
                self.f.store(value, self.f.like(address, "ptr", self.lanes) if step == 0 else address, mask)
            elif mask is None:
                self.f.store(value, address)
            else:
                with self.f.when(mask):
                    self.f.store(value, address)


def _is_below_peak(expr: Expr) -> bool:
    """Whether it is `x - max(x)`."""
    peak = expr.args[1] if expr.op == "sub" else expr
    return peak is not expr and peak.op == "reduce" and (peak.tag[0], peak.args[0]) == ("maximum", expr.args[0])


def _depth(operand: Int) -> int:
    return operand.depth if isinstance(operand, Value) else -1


def _all(tests: Iterable[Value | None]) -> Value | None:
    present = [test for test in tests if test is not None]
    return reduce(and_, present) if present else None
