"""What a graph's conditions say about its dimensions, so that sizes that are equal in every call are spelled alike."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice

from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import Atom, Size, leaves, of_atom, terms_of
from hybrid.ir.base.types import Condition

# Looking no further keeps the time to build a graph linear.
_RECENT_FACTS, _LONGEST_TEXT = 64, 200


class Ranges:
    """Each dimension's least and greatest value, and the latest facts that are no such bound."""

    def __init__(self, outer: Ranges | None = None) -> None:
        """A region starts with what is known around it."""
        self._least: dict[Atom, int] = dict(outer._least) if outer else {}
        self._greatest: dict[Atom, int] = dict(outer._greatest) if outer else {}
        self._facts: deque[Size] = deque(outer._facts if outer else (), _RECENT_FACTS)
        self._followed = 0

    def follow(self, conditions: dict[Condition, str]) -> Ranges:
        """Notes those that a graph has gained since the last time."""
        for condition in reversed(list(islice(reversed(conditions.keys()), len(conditions) - self._followed))):
            self.note(condition)
        self._followed = len(conditions)
        return self

    def note(self, condition: Condition) -> None:
        if len(sizes.identity(size := condition.size)) > _LONGEST_TEXT:
            return
        for side in (size, -size) if condition.relation == "==" else (size,):
            for fact in _consequences(side):
                self._note_nonnegative(fact)

    def _note_nonnegative(self, size: Size) -> None:
        terms = dict(terms_of(size))
        offset = terms.pop((), 0)
        match list(terms.items()):
            case [((atom,), slope)] if atom.kind == "dim" and slope > 0:
                self._least[atom] = max(self._least.get(atom, 0), -(offset // slope))
            case [((atom,), slope)] if atom.kind == "dim":
                self._greatest[atom] = min(self._greatest.get(atom, offset // -slope), offset // -slope)
            case _ if size not in self._facts and not sizes.nonnegative(size):
                self._facts.append(size)

    def nonnegative(self, size: Size) -> bool:
        """Whether `size >= 0` can be proved for the calls that meet the conditions."""
        if isinstance(size, int) or sizes.nonnegative(size):
            return sizes.nonnegative(size)
        dims = leaves(size)
        within = {atom: self._within_range(atom) for atom in dims}
        return sizes.nonnegative(sizes.substitute(size, within)) or any(
            sizes.nonnegative(size - fact) for fact in self._facts if leaves(fact) <= dims
        )

    def _within_range(self, atom: Atom) -> Size:
        """An unknown that takes the dimension's values and no others."""
        least, greatest = self._least.get(atom, 0), self._greatest.get(atom)
        return least + of_atom(atom if greatest is None else sizes.var(atom, greatest - least + 1))

    def simplified(self, size: Size) -> Size:
        """Without the sides of a min or max that the conditions rule out."""
        return sum(factor * sizes.product(map(self._simplified_atom, atoms)) for atoms, factor in terms_of(size))

    def _simplified_atom(self, atom: Atom) -> Size:
        if atom.kind == "dim" or len(atom) > _LONGEST_TEXT:
            return of_atom(atom)
        sides = [self.simplified(side) for side in atom.args]
        if atom.kind == "//":
            return sizes.floordiv(*sides)
        sign = 1 if atom.kind == "max" else -1
        kept: list[Size] = []
        while sides:
            side = sides.pop()
            if not any(self.nonnegative(sign * (other - side)) for other in (*sides, *kept)):
                kept.append(side)
        return sizes.maximum(*kept) if atom.kind == "max" else sizes.minimum(*kept)


def _consequences(size: Size) -> Iterator[Size]:
    """What is at least 0 if `size` is: `min(a, b) + c` gives `a + c` and `b + c`, and `n // 2 - 3` gives `n - 6`."""
    yield size
    for monomial, sign in terms_of(size):
        if len(monomial) == 1 and abs(sign) == 1:
            atom, rest = monomial[0], size - sign * of_atom(monomial[0])
            if atom.kind == ("min" if sign > 0 else "max"):
                yield from (rest + sign * side for side in atom.args)
            elif atom.kind == "//" and isinstance(divisor := atom.args[1], int):
                yield rest * divisor + sign * atom.args[0] + (0 if sign > 0 else divisor - 1)
