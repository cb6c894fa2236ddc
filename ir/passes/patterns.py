"""Left sides of rewrites, written as the expressions that they match.

    @rule(op.erf(X / LITERAL.named("divisor")))
    def gelu_multiplies(node: Node, x: Node, divisor: Node) -> Node | None: ...

Operators and `op.<name>(...)` match operations, and a Python number matches a constant of that one value. Commutative
operations match in either order, and `a | b` matches what either does. A name that occurs twice matches one node.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from hybrid.ir.base.dtypes import Number
from hybrid.ir.graph.builder import used_once
from hybrid.ir.graph.nodes import Node
from hybrid.ir.ops.primitives import OPERATIONS

Captures: TypeAlias = dict[str, Node]

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "maximum", "minimum"})


def literal(node: Node) -> Number | None:
    """The value of a constant with one element."""
    return node.attrs["value"].item() if node.op == "constant" and node.type.numel == 1 else None


@dataclass(frozen=True, eq=False, slots=True)
class Pattern:
    """What a node must be like. A field that is left empty asks for nothing."""

    ops: frozenset[str] = frozenset()
    operands: tuple[Pattern, ...] = ()
    choices: tuple[Pattern, ...] = ()
    tests: tuple[Callable[[Node], object], ...] = ()
    name: str = ""

    def named(self, name: str) -> Pattern:
        """Passes the node to the rule as `name`."""
        return Pattern(self.ops, choices=(self,), name=name) if self.name else replace(self, name=name)

    def such_that(self, test: Callable[[Node], object]) -> Pattern:
        return replace(self, tests=(*self.tests, test))

    def once(self) -> Pattern:
        """Nothing else may read the node, so that replacing its reader removes it."""
        return self.such_that(used_once)

    def __call__(self, *operands: Pattern | Number) -> Pattern:
        return replace(self, operands=tuple(map(_as_pattern, operands)))

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(self.ops | other.ops if self.ops and other.ops else frozenset(), choices=(self, other))

    def __add__(self, other: Pattern | Number) -> Pattern:
        return op.add(self, other)

    def __sub__(self, other: Pattern | Number) -> Pattern:
        return op.sub(self, other)

    def __mul__(self, other: Pattern | Number) -> Pattern:
        return op.mul(self, other)

    def __truediv__(self, other: Pattern | Number) -> Pattern:
        return op.div(self, other)

    def __rtruediv__(self, other: Number) -> Pattern:
        return op.div(other, self)

    def __pow__(self, other: Pattern | Number) -> Pattern:
        return op.pow(self, other)

    def __neg__(self) -> Pattern:
        return op.neg(self)

    def __invert__(self) -> Pattern:
        return op("not")(self)

    def match(self, node: Node) -> Captures | None:
        """The named nodes of the first way in which `node` matches."""
        return next(iter(self._matches(node, {})), None)

    def _matches(self, node: Node, found: Captures) -> list[Captures]:
        if (self.ops and node.op not in self.ops) or (self.operands and not _fit(self.operands, node)):
            return []
        for test in self.tests:
            if not test(node):
                return []
        if self.name:
            if found.get(self.name, node) is not node:
                return []
            found = {**found, self.name: node}
        if self.choices:
            return [each for choice in self.choices for each in choice._matches(node, found)]
        if not self.operands:
            return [found]
        ways = _all_match(self.operands, node.inputs, found)
        return ways + _all_match(self.operands, node.inputs[::-1], found) if node.op in _COMMUTATIVE else ways

    def _names(self) -> set[str]:
        return {self.name, *(name for part in self.operands + self.choices for name in part._names())} - {""}


def _fit(operands: tuple[Pattern, ...], node: Node) -> bool:
    """A quick look at the operands' operations, at which most nodes fail."""
    if len(operands) != len(node.inputs):
        return False
    if node.op in _COMMUTATIVE:
        left, right, a, b = operands[0].ops, operands[1].ops, node.inputs[0].op, node.inputs[1].op
        return ((not left or a in left) and (not right or b in right)) or (
            (not left or b in left) and (not right or a in right)
        )
    for number, operand in enumerate(operands):
        if operand.ops and node.inputs[number].op not in operand.ops:
            return False
    return True


def _all_match(patterns: tuple[Pattern, ...], nodes: tuple[Node, ...], found: Captures) -> list[Captures]:
    ways = [found]
    for pattern, node in zip(patterns, nodes, strict=True):
        ways = [each for way in ways for each in pattern._matches(node, way)]
    return ways


def _as_pattern(operand: Pattern | Number) -> Pattern:
    return operand if isinstance(operand, Pattern) else CONSTANT.such_that(lambda node: literal(node) == operand)


class _Operations:
    """`op.exp` matches any `exp`, `op("add", "sub")` either operation, and `op.exp(X)` the operands too."""

    def __call__(self, *names: str) -> Pattern:
        if unknown := set(names) - set(OPERATIONS):
            raise AttributeError(f"no operation is named {', '.join(sorted(unknown))}")
        return Pattern(frozenset(names))

    def __getattr__(self, name: str) -> Pattern:
        return self(name)


op = _Operations()
ANY = Pattern()
X = ANY.named("x")
CONSTANT = op.constant
LITERAL = CONSTANT.such_that(lambda node: node.type.numel == 1)


@dataclass(frozen=True, slots=True)
class Rewrites:
    """A rule made of patterns, each with the function that gives its replacement, by the operation at their root."""

    roots: dict[str, list[tuple[Pattern, Callable[..., Node | None]]]]

    def __call__(self, node: Node) -> Node | None:
        for pattern, rewritten in self.roots.get(node.op, ()):
            for captures in pattern._matches(node, {}):
                if (replacement := rewritten(node, **captures)) is not None:
                    return replacement
        return None


def rule(pattern: Pattern) -> Callable[[Callable[..., Node | None]], Rewrites]:
    """Makes a rule of `rewritten(node, **captures)`, which is offered each match until it gives a replacement.

    A name that only some of the pattern's choices capture needs a default.
    """

    def decorate(rewritten: Callable[..., Node | None]) -> Rewrites:
        inspect.signature(rewritten).bind(None, **dict.fromkeys(pattern._names()))  # a wrong name fails at import
        if not pattern.ops:
            raise TypeError(f"the pattern of {rewritten.__name__} must name the operation at its root")
        return Rewrites({root: [(pattern, rewritten)] for root in pattern.ops})

    return decorate


def first_of(*rules: Rewrites) -> Rewrites:
    """One rule that tries several in turn."""
    roots = {root for each in rules for root in each.roots}
    return Rewrites({root: [case for each in rules for case in each.roots.get(root, ())] for root in roots})
