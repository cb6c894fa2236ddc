"""Scalar expressions: what a kernel computes at one point of its loops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, TypeAlias

from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import DType, Number, bool_, int64
from hybrid.ir.base.sizes import Atom, Size

# Sizes that must all be at least 0. What is under a failing guard touches no memory and reports no error.
Guard: TypeAlias = tuple[Size, ...]


class Expr:
    """One value. Equal expressions have equal digests, so they compare and hash in constant time.

    | op        | tag               | sizes           | args  | value                                              |
    |-----------|-------------------|-----------------|-------|----------------------------------------------------|
    | const     | the number        |                 |       |                                                    |
    | index     |                   | (size,)         |       | the size, as int64                                 |
    | inside    |                   | guard           |       | whether the guard holds                            |
    | load      | buffer slot       | (offset, *guard)|       | the element; 0 where the guard fails               |
    | bounded   |                   | (limit, *guard) | index | the index; -1, and an error, if it is out of range |
    | reduce    | (fold, variables) | guard           | term  | the fold of the terms whose guard holds            |
    | product   |                   |                 |       | the anchor's result at this point                  |
    | any other |                   |                 | all   | the pointwise primitive of that name               |
    """

    __slots__ = ("args", "digest", "dtype", "lookups", "op", "sizes", "tag", "variables")

    def __init__(
        self, op: str, dtype: DType, args: Sequence[Expr] = (), sizes_: Sequence[Size] = (), tag: Any = None
    ) -> None:
        self.op, self.dtype, self.args, self.sizes, self.tag = op, dtype, tuple(args), tuple(sizes_), tag
        leaves = frozenset[Atom]().union(*map(sizes.leaves, self.sizes))
        self.lookups: tuple[Atom, ...] = tuple(sorted(atom for atom in leaves if atom.kind == "lookup"))
        variables = {atom for atom in leaves if atom.kind == "var"}.union(*(arg.variables for arg in self.args))
        self.variables: frozenset[Atom] = frozenset(variables.difference(tag[1] if op == "reduce" else ()))
        text = f"{op} {dtype.name} {tag!r} {[arg.digest for arg in self.args]} {list(map(sizes.identity, self.sizes))}"
        self.digest: str = blake2b(text.encode(), digest_size=12).hexdigest()

    @property
    def offset(self) -> Size:
        return self.sizes[0]

    @property
    def guard(self) -> Guard:
        return self.sizes[1:] if self.op in ("load", "bounded") else self.sizes

    @property
    def operands(self) -> tuple[Expr, ...]:
        """The arguments, and the expressions that the sizes look up."""
        return (*self.args, *(atom.args[0] for atom in self.lookups))

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"<{self.op} {self.digest}>"


def const(value: Number, dtype: DType) -> Expr:
    return Expr("const", dtype, tag=value)


def index(size: Size) -> Expr:
    return const(size, int64) if isinstance(size, int) else Expr("index", int64, sizes_=[size])


def inside(guard: Guard) -> Expr:
    return Expr("inside", bool_, sizes_=guard)


def looked_up(value: Expr) -> Size:
    """An int64 expression as a size, for use in offsets."""
    atom = sizes.make_atom("lookup", f"@{value.digest}", f"@{value.digest}", value)
    atom.leaves |= value.variables
    return sizes.of_atom(atom)


def unproved(guard: Iterable[Size]) -> Guard:
    return tuple(dict.fromkeys(size for size in guard if not sizes.nonnegative(size)))


def fold_identity(fold: str, dtype: DType) -> Number:
    """The value that leaves a fold unchanged."""
    return {"add": 0, "mul": 1, "maximum": dtype.limits[0], "minimum": dtype.limits[1]}[fold]


def subexpressions(roots: Iterable[Expr]) -> list[Expr]:
    """Each distinct expression once, operands first."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for operand in expr.operands:
                visit(operand)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


class Substitution:
    """Replaces loop variables in expressions and sizes, lookups included. Loads may get other `slots`."""

    def __init__(self, values: Mapping[Atom, Size], slots: Mapping[int, int] | None = None) -> None:
        self._values, self._slots = dict(values), slots
        self._done: dict[Expr, Expr] = {}

    def size(self, size: Size) -> Size:
        for atom in sizes.leaves(size):
            if atom.kind == "lookup" and atom not in self._values:
                self._values[atom] = looked_up(self(atom.args[0]))
        return sizes.substitute(size, self._values)

    def loops(self, variables: Sequence[Atom]) -> tuple[Atom, ...]:
        """The variables that take the place of these. Names sort in loop order."""
        return tuple(new for old in variables for new in sorted(sizes.leaves(self.size(sizes.of_atom(old)))))

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            tag = (expr.tag[0], self.loops(expr.tag[1])) if expr.op == "reduce" else expr.tag
            if expr.op == "load" and self._slots:
                tag = self._slots[expr.tag]
            args = [self(arg) for arg in expr.args]
            self._done[expr] = Expr(expr.op, expr.dtype, args, [self.size(size) for size in expr.sizes], tag)
        return self._done[expr]
