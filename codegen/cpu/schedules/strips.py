"""A transposed left operand, as in a weight's gradient, copied into strips of a few rows.

Read in place, each step along its depth would land on a far cache line, and those lines evict each other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Value, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, padded
from hybrid.codegen.cpu.schedules.tiles import Panels
from hybrid.ir.base import sizes
from hybrid.ir.kernel.kernels import Contraction, extent

_FAR_BYTES = 512  # between steps along the depth
_MAX_STRIP_ROWS = 8


class Strips(NamedTuple):
    """The copy of one block is [strip, depth, row in the strip]."""

    anchor: Contraction
    element: str
    rows: int

    def bytes_for(self, block_rows: Any, depth: Any) -> Any:
        return ceildiv(block_rows, self.rows) * self._strip_bytes(depth)

    def _strip_bytes(self, depth: Any) -> Any:
        """An odd number of lines, so that strips do not share cache sets."""
        return padded(depth * self.rows * self.anchor.left.dtype.itemsize, 2 * CACHE_LINE) + CACHE_LINE

    def copy(self, point: Point, first_row: Value, rows: Value, out: Value, table: Value) -> None:
        """Also lists each row's address. `first_row` is a multiple of a strip's rows."""
        f, anchor, (row,) = point.f, self.anchor, self.anchor.rows
        depth = point.size(extent(anchor.depth))

        def address(number: Any, k: Any) -> Value:
            strip, within = divmod(number, self.rows)
            return f.at(f.at(out, strip * self._strip_bytes(depth), "i8"), k * self.rows + within, self.element)

        for k in f.loop(0, depth):
            for (each,) in point.at({anchor.depth: k}).along(row, self.rows, first_row, rows):
                f.store(each.value(anchor.left), address(each.bound[row] - first_row, k))
        for number in f.loop(0, rows):
            f.put(table, number, address(number, 0))


def strips_for(anchor: Contraction, panels: Panels) -> Strips | None:
    left = anchor.left
    if len(anchor.rows) != 1 or anchor.taps or left.guard or panels.group > 1 or panels.lanes == 1:
        return None
    step = sizes.stride_of(left.offset, anchor.depth) or 0
    far = not isinstance(step, int) or step * left.dtype.itemsize >= _FAR_BYTES
    if not far or sizes.stride_of(left.offset, anchor.rows[0]) != 1:
        return None
    return Strips(anchor, panels.element, min(panels.lanes, _MAX_STRIP_ROWS))
