"""WGSL text, written through `with` blocks so that a schedule reads like the loop nest that it makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from hybrid.codegen.wgsl.language import library
from hybrid.ir.base.sizes import Size


class Writer:
    """Collects the functions of one shader. `trips` bounds how many loop turns one call of the latest makes."""

    def __init__(self) -> None:
        self.functions: list[str] = []
        self.trips: Size = 0
        self._lines: list[str] = []
        self._depth = 0
        self._turns: Size = 1
        self._trips_of: dict[str, Size] = {}  # by function
        self._names: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        self._names[hint] += 1
        return f"{hint}_{self._names[hint] - 1}"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)
        for name in library.calls_in(text):
            if turns := self._trips_of.get(name, 0) or library.turns_of(name):
                self.trips += self._turns * turns

    def let(self, hint: str, text: str) -> str:
        """A name for the value of `text`."""
        if text.isidentifier() or text.isdigit():
            return text
        name = self.fresh(hint)
        self.line(f"let {name} = {text};")
        return name

    def var(self, hint: str, text: str) -> str:
        name = self.fresh(hint)
        self.line(f"var {name} = {text};")
        return name

    def assign(self, name: str, text: str) -> None:
        self.line(f"{name} = {text};")

    def barrier(self) -> None:
        self.line("workgroupBarrier();")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def when(self, *conditions: str) -> AbstractContextManager[None]:
        """A block that runs if all conditions hold. Empty strings stand for those that always do."""
        needed = [condition for condition in conditions if condition]
        return self.block(f"if {' && '.join(needed)}") if needed else nullcontext()

    @contextmanager
    def loop(self, hint: str, start: str | int, stop: str, step: int, turns: Size) -> Iterator[str]:
        """A counted loop that makes at most `turns` turns."""
        name, outer = self.fresh(hint), self._turns
        self._turns = outer * turns
        self.trips += self._turns
        with self.block(f"for (var {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name
        self._turns = outer

    @contextmanager
    def function(self, header: str) -> Iterator[None]:
        self.trips = 0
        with self.block(header):
            yield
        self._trips_of[header.partition("fn ")[2].partition("(")[0]] = self.trips
        self.functions.append("\n".join(self._lines))
        self._lines = []


def plus(*terms: str | int) -> str:
    """A sum without its zeros, and with its numbers added up."""
    number = sum(int(term) for term in terms if str(term).isdigit())
    names = [str(term) for term in terms if not str(term).isdigit()]
    return " + ".join([*names, str(number)] if number or not names else names)


def times(term: str, factor: int) -> str:
    if term.isdigit():
        return str(int(term) * factor)
    return term if factor == 1 else f"{term if term.isidentifier() else f'({term})'} * {factor}"
