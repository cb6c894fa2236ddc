"""Symbolic integers: tensor sizes over named dimensions, and offsets over loop variables.

A `Sym` is a polynomial over atoms, in one canonical form, so `==` compares structure. A remainder
is written `x - d * (x // d)`, which lets a reshape and its inverse cancel by plain arithmetic.
Named dimensions are at least 0, and divisors are taken to be positive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from hybrid.ir.base.errors import UnsupportedError

OWN_DIM_PREFIX = "#"  # of loops' counters and of sizes from data, so no dimension of an input may start with it
_LONGEST_TEXT = 100_000  # only a file can hold such a size: a trace has the program compute those that are unwieldy
_PROOF_STEPS = 1000  # real models need about ten

AtomKind: TypeAlias = Literal["dim", "var", "//", "min", "max", "lookup"]


class Atom(str):
    """A factor that is no polynomial. The string is its identity; `label` is what people read.

    By kind, `args` holds: dim (name), var (extent), // (numerator, divisor), min and max (sizes),
    lookup (a kernel expression whose value is an index).
    """

    kind: AtomKind
    args: tuple[Any, ...]
    label: str
    leaves: frozenset[Atom]


def make_atom(kind: AtomKind, identity: str, label: str, *args: Any) -> Atom:
    atom = Atom(identity)
    atom.kind, atom.label, atom.args = kind, label, args
    compound = kind in ("//", "min", "max")
    atom.leaves = frozenset().union(*map(leaves, args)) if compound else frozenset([atom])
    return atom


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Sym:
    """A polynomial that is not a constant: arithmetic gives a plain `int` whenever it can."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Sym, (self.terms,)  # its hash differs from process to process

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _polynomial((*self.terms, *terms_of(other)))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Sym):
            return _polynomial((tuple(sorted(m + n)), c * d) for m, c in self.terms for n, d in other.terms)
        return Sym(tuple((m, c * other) for m, c in self.terms)) if other else 0

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floordiv(other, self)

    def __repr__(self) -> str:
        return spelled(self, lambda atom: atom.label)


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Sym) else (((), size),) if size else ()


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = sorted(term for term in total.items() if term[1])
    return Sym(tuple(kept)) if kept and kept[-1][0] else total.get((), 0)


def spelled(size: Size, name: Callable[[Atom], str], number: Callable[[int], str] = str, times: str = "*") -> str:
    text = ""
    for monomial, coefficient in sorted(terms_of(size), key=lambda term: (not term[0], term[1] < 0)):
        factors = list(map(name, monomial))
        if abs(coefficient) != 1 or not monomial:
            factors.insert(0, number(abs(coefficient)))
        minus, plus = (" - ", " + ") if text else ("-", "")
        text += (minus if coefficient < 0 else plus) + times.join(factors)
    return text or "0"


def identity(size: Size) -> str:
    """Text that differs whenever two sizes do."""
    return spelled(size, str)


def of_atom(atom: Atom) -> Sym:
    return Sym((((atom,), 1),))


def as_atom(size: Size) -> Atom | None:
    if isinstance(size, Sym) and len(size.terms) == 1 and size.terms[0][1] == 1 and len(size.terms[0][0]) == 1:
        return size.terms[0][0][0]
    return None


def dim(name: str) -> Sym:
    """A named dimension, whose value comes with each call."""
    text = name if name.removeprefix(OWN_DIM_PREFIX).isidentifier() else repr(name)
    return of_atom(make_atom("dim", text, text, name))


def var(name: str, extent: Size) -> Atom:
    """A loop variable, which runs from 0 to below `extent`."""
    return make_atom("var", f"{name}<{identity(extent)}>", name, extent)


def leaves(size: Size) -> frozenset[Atom]:
    """The dimensions, loop variables and lookups that a size depends on."""
    if isinstance(size, int):
        return frozenset()
    return frozenset().union(*(atom.leaves for monomial, _ in size.terms for atom in monomial))


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom of a size, nested ones included."""
    for monomial, _ in terms_of(size):
        for atom in monomial:
            yield atom
            if atom.kind in _OPERATORS:
                for argument in atom.args:
                    yield from atoms(argument)


def _compound(kind: AtomKind, *args: Size) -> Sym:
    def spell(text: Callable[[Size], str]) -> str:
        if kind == "//":
            return "({}//{})".format(*(text(a) if isinstance(a, int) or as_atom(a) else f"({text(a)})" for a in args))
        return f"{kind}({', '.join(map(text, args))})"

    if len(text := spell(identity)) > _LONGEST_TEXT:
        raise UnsupportedError(f"a symbolic size grew past {_LONGEST_TEXT} characters; fix the dimensions in it")
    return of_atom(make_atom(kind, text, spell(str), *args))


def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Polynomial long division: `size == quotient * divisor + rest`."""
    lead, scale = max(terms_of(divisor), key=lambda term: (len(term[0]), term[0]))
    if isinstance(divisor, int):
        split = [(m, divmod(c, scale) if not m or c % scale == 0 else (0, c)) for m, c in terms_of(size)]
        return _polynomial((m, q) for m, (q, _) in split), _polynomial((m, r) for m, (_, r) in split)
    quotient: Size = 0
    while parts := [
        (f, c // scale) for m, c in terms_of(size) if c % scale == 0 and (f := _without(m, lead)) is not None
    ]:
        part = _polynomial(parts)
        quotient, size = quotient + part, size - part * divisor
    return quotient, size


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _common_factors(size: Size, divisor: Size) -> list[Size]:
    """Factors that a one-term divisor shares with terms of `size`, largest first."""
    if len(terms_of(divisor)) != 1:
        return []
    ((factors, scale),) = terms_of(divisor)
    shared = {(tuple(a for a in dict.fromkeys(factors) if a in m), math.gcd(c, scale)) for m, c in terms_of(size) if m}
    ordered = sorted(shared, key=lambda term: (len(term[0]), term[1], term[0]), reverse=True)
    return [factor for term in ordered if (factor := _polynomial([term])) not in (1, divisor)]


@lru_cache(maxsize=1 << 14)
def floordiv(size: Size, divisor: Size) -> Size:
    """Floor division. Dividing by 0, as happens around empty tensors, gives 0."""
    if isinstance(divisor, int):
        if divisor == 0:
            return 0
        if isinstance(size, int):
            return size // divisor
        if divisor < 0:
            return floordiv(-size, -divisor)
    quotient, rest = _divide(size, divisor)
    if rest == 0 or _below(rest, divisor):
        return quotient
    for factor in _common_factors(rest, divisor):
        coarse, fine = _divide(rest, factor)
        if _below(fine, factor):
            return quotient + floordiv(coarse, _divide(divisor, factor)[0])
    for monomial, coefficient in terms_of(rest):
        if coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "//":
            others, (numerator, inner) = rest - of_atom(monomial[0]), monomial[0].args
            if isinstance(others, int):
                return quotient + floordiv(numerator + others * inner, inner * divisor)
    return quotient + _compound("//", rest, divisor)


def ceildiv(size: Size, divisor: Size) -> Size:
    return floordiv(size + divisor - 1, divisor)


def _below(size: Size, limit: Size) -> bool:
    return nonnegative(size) and nonnegative(limit - 1 - size)


def _opened(size: Size, kind: AtomKind) -> list[Size]:
    """`x - a` and `x - b` for `x - kind(a, b)`, if clamps nest there: each slice of a slice would double its text."""
    subtracted = [m[0] for m, c in terms_of(size) if c == -1 and len(m) == 1 and m[0].kind == kind]
    deep = [atom for atom in subtracted if any(a.kind in ("min", "max") for arg in atom.args for a in atoms(arg))]
    return [size + of_atom(deep[0]) - arg for arg in deep[0].args] if len(deep) == 1 else [size]


def _extreme(kind: Literal["min", "max"], sizes: Sequence[Size]) -> Size:
    sign = 1 if kind == "max" else -1
    if all(isinstance(size, int) for size in sizes):
        return sign * max(sign * size for size in sizes)  # type: ignore[type-var]
    flat: list[Size] = []
    for size in (choice for each in sizes for choice in _opened(each, "min" if kind == "max" else "max")):
        nested = [m[0] for m, c in terms_of(size) if c == 1 and len(m) == 1 and m[0].kind == kind]
        flat += [size - of_atom(nested[0]) + arg for arg in nested[0].args] if len(nested) == 1 else [size]
    kept: list[Size] = []
    for size in flat:
        if not any(nonnegative(sign * (other - size)) for other in kept):
            kept = [other for other in kept if not nonnegative(sign * (size - other))] + [size]
    return kept[0] if len(kept) == 1 else _compound(kind, *sorted(kept, key=identity))


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes)


_OPERATORS: dict[str, Callable[..., Size]] = {"//": floordiv, "min": minimum, "max": maximum}


def nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved in a few steps. False means unknown."""
    return size >= 0 if isinstance(size, int) else _proved(size)


@lru_cache(maxsize=1 << 14)
def _proved(size: Sym) -> bool:
    """Each proof starts afresh, so that what a graph's types say never depends on what was proved before."""
    tried: dict[tuple[Size, int], bool] = {}

    def prove(size: Size, depth: int) -> bool:
        if isinstance(size, int):
            return size >= 0
        if (size, depth) not in tried and len(tried) < _PROOF_STEPS:
            tried[size, depth] = False
            tried[size, depth] = _proof_step(size, depth, prove)
        return tried.get((size, depth), False)

    return prove(size, 10)


def _atom_nonnegative(atom: Atom) -> bool:
    if atom.kind in ("dim", "var"):
        return True
    return atom.kind != "lookup" and (any if atom.kind == "max" else all)(map(nonnegative, atom.args))


def _proof_step(size: Sym, depth: int, prove: Callable[[Size, int], bool]) -> bool:
    """Replaces the most nested atom by its bound on the unfavourable side, until only dimensions remain."""
    if all(c >= 0 and all(map(_atom_nonnegative, m)) for m, c in terms_of(size)):
        return True
    choices = [(len(a), a, m, c) for m, c in terms_of(size) for a in m if a.kind != "dim"]
    if not choices or depth == 0:
        return False
    _, atom, monomial, coefficient = max(choices, key=lambda choice: (choice[1].kind != "var", choice[0]))
    cofactors = _without(monomial, (atom,)) or ()
    if atom.kind == "lookup" or not all(map(_atom_nonnegative, cofactors)):
        return False
    weight = _polynomial([(cofactors, coefficient)])
    rest, upper = size - weight * of_atom(atom), coefficient < 0
    if atom.kind == "var":
        return prove(rest + weight * (atom.args[0] - 1) if upper else rest, depth - (len(choices) > 8))
    if not upper and _atom_nonnegative(atom) and prove(rest, depth - 1):
        return True
    if atom.kind == "//":
        numerator, divisor = atom.args
        bound = numerator if upper else numerator - divisor + 1
        return prove(rest * divisor + weight * bound + divisor - 1, depth - 1)
    enough = any if (atom.kind == "min") == upper else all
    return enough(prove(rest + weight * arg, depth - 1) for arg in atom.args)


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    """Replaces dimensions, variables or lookups, and simplifies."""
    if isinstance(size, int):
        return size
    terms: list[tuple[Monomial, int]] = []
    for monomial, coefficient in size.terms:
        term: Size = coefficient
        for atom in monomial:
            if atom in values:
                term *= values[atom]
            elif atom.kind in _OPERATORS and not atom.leaves.isdisjoint(values):
                term *= _OPERATORS[atom.kind](*(substitute(arg, values) for arg in atom.args))
            else:
                term *= of_atom(atom)
        terms += terms_of(term)
    return _polynomial(terms)


def evaluate(size: Size, dims: Mapping[str, int]) -> int:
    """The value of a size, given its named dimensions."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if atom.kind == "dim":
                term *= dims[atom.args[0]]
            else:
                term *= evaluate(_OPERATORS[atom.kind](*(evaluate(arg, dims) for arg in atom.args)), dims)
        total += term
    return total


def stride_of(size: Size, variable: Atom) -> Size | None:
    """How much `size` grows with each step of `variable`, or None if that is not uniform."""
    slope = []
    for monomial, coefficient in terms_of(size):
        users = [atom for atom in monomial if variable in atom.leaves]
        if users:
            if users != [variable]:
                return None
            slope.append((_without(monomial, (variable,)) or (), coefficient))
    return _polynomial(slope)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of an index."""
    offset: Size = 0
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return offset


def unflatten(offset: Size, shape: Sequence[Size]) -> Shape:
    """The index at a row-major offset, which must lie inside the shape."""
    index: list[Size] = [0] * len(shape)
    spread = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(spread):
        outer = 0 if axis == spread[0] else floordiv(offset, shape[axis])
        index[axis], offset = offset - outer * shape[axis], outer
    return tuple(index)
