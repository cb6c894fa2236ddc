"""The table of operators.

A key is an ATen operator's name, for all its overloads, or "name.overload" for one. The function gets each positional
argument of the schema, with PyTorch's defaults filled in, and by name the keyword-only ones that the call has.
A SymInt is a `Size`. The interpreter converts each result to the type that PyTorch gives it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size
from hybrid.pytorch.sizes import NoSize, expression_of, size_of

Build = TypeVar("Build", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
WITH_EXAMPLES: set[Callable[..., Any]] = set()  # the functions that take `examples`
ON_COMPLEX: dict[str, Callable[..., Any]] = {}  # in their place, if an operand is complex
ON_EACH_PART: set[str] = set()  # those that treat the real and imaginary parts alike


class Examples(NamedTuple):
    """PyTorch's stand-ins for a call's operands and result, which know their strides and the ranges of their sizes."""

    operands: Sequence[Any]
    result: Any
    symbols: Mapping[Any, Size]

    def size(self, number: Any) -> Size:
        try:
            return size_of(expression_of(number), self.symbols)
        except NoSize:
            raise UnsupportedError(f"the size {number} is not supported") from None


def operator(names: str, *, examples: bool = False) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        OPERATORS.update(dict.fromkeys(names.split(), build))
        if examples:
            WITH_EXAMPLES.add(build)
        return build

    return register


def operators(table: Mapping[str, Callable[..., Any]]) -> None:
    for names, build in table.items():
        operator(names)(build)
