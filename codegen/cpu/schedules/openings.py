"""Fetches the weights that a thread starts the next kernel with, while it finishes its share of this one.

Without that, each thread would wait for memory at the start of every layer. All of this is only a hint.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Int, Value


class Opening(NamedTuple):
    """Thread t starts with `first_bytes` of the panel `t * units // divisor % panels`."""

    units: Any
    divisor: Any
    panels: Any
    panel_bytes: Any
    first_bytes: Any


class Following(NamedTuple):
    """What a launch is told: how many threads share it, and the address and opening of the next one's weights."""

    threads: Value
    weights: Value
    opening: Opening

    def after(self, unit: Value, units: Int, own: Value, own_bytes: Int) -> tuple[Value, Value]:
        """What to fetch at the end of a unit, and how many bytes: `own`, unless the thread's share ends there."""
        f, opening = unit.function, self.opening
        thread = ((unit + 1) * self.threads - 1) // units
        is_last = ((thread + 1) * units // self.threads).eq(unit + 1)
        _, panel = divmod(thread * opening.units // opening.divisor, opening.panels)
        start = (self.weights + panel * opening.panel_bytes).convert("inttoptr", "ptr")
        return f.select(is_last, start, own), f.select(is_last, opening.first_bytes, own_bytes)


FOLLOWING_WORDS = 2 + len(Opening._fields)
