"""A transposed left operand, as in a weight's gradient, copied into a strip for each tile.

Read in place, each step along its depth lands on a far cache line, and those lines evict each other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv, module
from hybrid.codegen.cpu.targets import Target

_LANES = 8  # no tile has more rows
_AT_ONCE = 4  # strips
_ROOM = 16  # elements for a strip's last store to spill into, which also keep strips from sharing cache sets


class Strips(NamedTuple):
    """The module of `void (ptr operand, i64 stride, i64 rows, i64 depth, ptr out)`, which writes [strip, step, row]."""

    target: Target
    element: str
    height: int

    @property
    def symbol(self) -> str:
        return f"strips_{self.target.isa}_{self.element}_{self.height}"

    def length(self, depth: Any) -> Any:
        return depth * self.height + _ROOM

    def text(self) -> str:
        f = Function(self.symbol, ["ptr", "i64", "i64", "i64", "ptr"])
        (operand, stride, rows, depth, out), (_, element, height) = f.parameters, self

        def copy(strip: Int, k: Int, mask: Value | None = None) -> None:
            """The next step overwrites the lanes past the strip's rows."""
            values = f.load(f.at(f.at(operand, k * stride, element), strip * height, element), element, _LANES, mask)
            f.store(values, f.at(f.at(out, k * height, element), strip * self.length(depth), element))

        whole = f.maximum(rows + (height - _LANES), 0) // height  # strips whose loads stay within the rows
        grouped = whole // _AT_ONCE * _AT_ONCE
        for first in f.loop(0, grouped, _AT_ONCE):
            for k in f.loop(0, depth):
                for strip in range(_AT_ONCE):
                    copy(first + strip, k)
        for strip in f.loop(grouped, ceildiv(rows, height)):
            exists = f.constants(range(_LANES)) < (rows - strip * height).convert("trunc", "i32")
            for k in f.loop(0, depth):
                copy(strip, k, exists)
        return module([(f, None)], self.target.vector_bytes)
