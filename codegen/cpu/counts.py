"""Integers that only a call knows. Arithmetic on a `Count` writes instructions for the driver, and ints stay ints.

So one piece of Python, such as a schedule's `launch`, serves both fixed and changing sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Protocol, TypeAlias

from hybrid.ir.base.sizes import Size

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "less": operator.lt,
    "equal": operator.eq,
    "div": lambda a, b: a // b if b else 0,
    "gcd": math.gcd,
}


class Writer(Protocol):
    """Where the instructions go."""

    def compute(self, op: str, a: Number, b: Number) -> Count:
        """The result of one of `OPERATIONS`."""


@dataclass(eq=False, slots=True)
class Count:
    """A register of the driver. A comparison gives 0 or 1."""

    writer: Writer
    register: int
    late: bool = False  # whether it depends on more than the inputs' shapes

    def __add__(self, other: Number) -> Number:
        return self if other == 0 else apply("add", self, other)

    def __sub__(self, other: Number) -> Number:
        return self if other == 0 else apply("sub", self, other)

    def __rsub__(self, other: Number) -> Number:
        return apply("sub", other, self)

    def __mul__(self, other: Number) -> Number:
        return 0 if other == 0 else self if other == 1 else apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Number) -> Number:
        return self if other == 1 else apply("div", self, other)

    def __rfloordiv__(self, other: Number) -> Number:
        return apply("div", other, self)

    def __lt__(self, other: Number) -> Number:
        return apply("less", self, other)

    def __gt__(self, other: Number) -> Number:
        return apply("less", other, self)

    def __le__(self, other: Number) -> Number:
        return self < other + 1

    def __ge__(self, other: Number) -> Number:
        return self > other - 1

    def __bool__(self) -> bool:
        raise TypeError("a count has no value until a call; use `choose`")


Number: TypeAlias = int | Count
Dims: TypeAlias = Mapping[str, Number]


def apply(op: str, a: Number, b: Number) -> Number:
    """One of `OPERATIONS`, now or at each call."""
    if isinstance(a, Count):
        return a.writer.compute(op, a, b)
    return b.writer.compute(op, a, b) if isinstance(b, Count) else int(OPERATIONS[op](a, b))


def minimum(*numbers: Number) -> Number:
    """The least."""
    return reduce(lambda a, b: apply("min", a, b), numbers)


def maximum(*numbers: Number) -> Number:
    """The greatest."""
    return reduce(lambda a, b: apply("max", a, b), numbers)


def choose(test: Number, then: Number, otherwise: Number) -> Number:
    """`test` is 0 or 1. Multiply tests to join them."""
    if isinstance(test, int):
        return then if test else otherwise
    return otherwise + test * (then - otherwise)


def counted(size: Size, dims: Dims) -> Number:
    """The value of a size, given its named dimensions."""
    if isinstance(size, int):
        return size
    total: Number = 0
    for monomial, coefficient in size.terms:
        term: Number = coefficient
        for atom in monomial:
            if atom.kind == "dim":
                term *= dims[atom.args[0]]
            else:
                first, *rest = (counted(arg, dims) for arg in atom.args)
                for other in rest:
                    first = apply("div" if atom.kind == "//" else atom.kind, first, other)
                term *= first
        total += term
    return total
