"""Keeps a stored graph's sizes within what generated code computes exactly.

Type rules prove that accesses stay inside their tensors, in unbounded integers. Kernels use 64 bits, so the
proofs hold only while no size wraps around.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.sizes import Monomial, Size, atoms, of_atom, product, terms_of
from hybrid.ir.base.types import require_at_least

MAX_MAGNITUDE = 1 << 48  # of each term of a size, and so of a tensor's count of elements
MAX_TERMS = 1024  # of a size, or of a shape multiplied out


def multiplied(factors: Sequence[Size]) -> Size:
    """The product, unless writing it out would take too long."""
    if math.prod(len(terms_of(factor)) or 1 for factor in factors) > MAX_TERMS:
        raise FormatError(f"a size multiplies out to more than {MAX_TERMS} terms")
    return product(factors)


class Magnitudes:
    """Refuses fixed sizes that are too large, and gathers the symbolic ones for each call to check."""

    def __init__(self) -> None:
        self._largest: dict[Monomial, int] = {}  # the largest coefficient of each
        self._seen: set[object] = set()

    def note_shape(self, shape: tuple[Size, ...]) -> None:
        if shape not in self._seen:
            self._seen.add(shape)
            for size in (*shape, multiplied([size for size in shape if size != 0])):
                self.note(size)

    def note(self, size: Size) -> None:
        if size in self._seen:
            return
        self._seen.add(size)
        for part in (size, *(argument for atom in atoms(size) if atom.kind != "dim" for argument in atom.args)):
            for monomial, coefficient in terms_of(part):
                if abs(coefficient) > MAX_MAGNITUDE:
                    raise FormatError(f"a size or a count of elements is past the limit of {MAX_MAGNITUDE:,}")
                if monomial:
                    self._largest[monomial] = max(self._largest.get(monomial, 0), abs(coefficient))

    def require(self) -> None:
        """Adds the checks to the graph that is being built."""
        for monomial, coefficient in self._largest.items():
            term = product([coefficient, *map(of_atom, monomial)])
            message = f"the size {term} is past the limit of {MAX_MAGNITUDE:,}"
            for signed in (term, -term):
                require_at_least(MAX_MAGNITUDE, signed, message.__str__)
