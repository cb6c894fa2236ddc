"""A register tile that fetches a list of addresses while it multiplies, evenly spread over its steps.

Operands that change at run time come from far caches in short pieces, which the hardware does not foresee. A burst of
prefetches would stall just as the loads do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable, ceildiv, module
from hybrid.codegen.cpu.llvm.points import Point, is_contiguous
from hybrid.codegen.cpu.llvm.scalar_ops import element_type, memory_type
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE
from hybrid.codegen.cpu.schedules.tiles import UNROLL, store_sums, ways_for
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.sizes import Atom
from hybrid.ir.kernel.expressions import Expr

_STEPS_AHEAD = 8  # each step of a transposed operand is on a line of its own
_FRACTION_BITS = 16  # of a position in the list


class Span(NamedTuple):
    """Some neighbouring steps of a loop."""

    variable: Atom
    first: Int
    length: Int


def opaque(value: Any) -> Any:
    """The same value. LLVM then does not analyse it through all outer loops, which would double the time to compile."""
    return value.function.pure(f"freeze {value}", value.element, 1, [value]) if isinstance(value, Value) else value


class Wanted:
    """A list of the pieces of memory that are needed next. Each is as long as a row of the tile that fetches it."""

    def __init__(self, f: Function, entries: Value, piece_bytes: int) -> None:
        self.f, self.entries, self.piece_bytes, self.count = f, entries, max(piece_bytes, CACHE_LINE), f.variable(0)

    @staticmethod
    def bytes_for(one: Any, other: Any, piece_bytes: int) -> Any:
        """The most that a rectangle with these sides adds to the list, whatever its type."""
        return 8 * (one * other // (max(piece_bytes, CACHE_LINE) // 8) + one + other)

    def append(self, address: Value, count: Int = 1) -> None:
        """With a `count` of 0 it is left out."""
        self.f.put(self.entries, self.count.value, address)
        self.count.value += count

    def add(self, point: Point, load: Expr, one: Span, other: Span) -> None:
        """A rectangle of what `load` reads, if its elements are neighbours along either side."""
        f, itemsize = self.f, load.dtype.itemsize
        for across, along in ((one, other), (other, one)):
            if is_contiguous(load.offset, along.variable, CACHE_LINE // itemsize):
                for line in f.loop(0, across.length, carry=[self.count]):
                    for start in f.loop(0, along.length, self.piece_bytes // itemsize, [self.count]):
                        here = point.at({across.variable: across.first + line, along.variable: along.first + start})
                        self.append(here.address(load.tag, load.offset, memory_type(load.dtype))[0])
                return

    def share(self, tile: Int, tiles: Int) -> tuple[Value, Value]:
        """The entries for one of so many tiles, and their number."""
        f, each = self.f, ceildiv(self.count.value, tiles)
        return f.at(self.entries, tile * each, "ptr"), f.maximum(f.minimum(self.count.value - tile * each, each), 0)


class FetchingCall(NamedTuple):
    """`out[r, :] (+)= sum of left[r, k] * right[k, :]`. Strides count elements."""

    rows: Int
    depth: Int
    left: Value
    left_stride: Int  # between rows, or for a transposed operand between steps
    right: Value
    out: Value
    accumulate: Int
    wanted: Value
    wanted_count: Int


class FetchingTiles(NamedTuple):
    """The module of the tiles that are `vectors` wide, in panels that are `panel_vectors` wide."""

    target: Target
    dtype: DType
    vectors: int
    panel_vectors: int
    transposed: bool
    right_stride: int
    heights: tuple[int, ...]

    @property
    def symbol(self) -> str:
        return "_".join(map(str, ("fetching", self.target.isa, *self[1:-1], *self.heights))).replace("-", "minus")

    def text(self) -> str:
        pointers = ("left", "right", "out", "wanted")
        f = Function(self.symbol, ["ptr" if name in pointers else "i64" for name in FetchingCall._fields])
        call, width = FetchingCall(*f.parameters), self.panel_vectors * self.target.lanes(self.dtype)
        turns = call.depth // UNROLL
        surplus = f.maximum(call.wanted_count - turns, 0)  # what there are too few steps for is fetched at once
        for entry in f.loop(0, surplus):
            self._fetch(f, f.get(call.wanted, entry, "ptr"))
        call = call._replace(wanted=f.at(call.wanted, surplus, "ptr"), wanted_count=call.wanted_count - surplus)
        for rows in self.heights:
            with f.when(f.compare("eq", call.rows, rows)):
                store_sums(f, self._multiply(f, call, rows), call.out, width, call.accumulate)
        return module([(f, None)], self.target.vector_bytes)

    def _fetch(self, f: Function, piece: Value) -> None:
        for byte in range(0, self.panel_vectors * self.target.vector_bytes, CACHE_LINE):
            f.prefetch(f.at(piece, byte, "i8"), level=2)

    def _multiply(self, f: Function, call: FetchingCall, rows: int) -> dict[tuple[int, int], Value]:
        element, lanes = element_type(self.dtype), self.target.lanes(self.dtype)
        cells = [(row, vector) for row in range(rows) for vector in range(self.vectors)]
        sums = [{cell: f.variable(0, element, lanes) for cell in cells} for _ in range(ways_for(len(cells)))]
        row_stride, step = (1, call.left_stride) if self.transposed else (call.left_stride, 1)
        left, right, position = f.variable(0), Variable(call.right), f.variable(0)
        carry = [left, right, *(each for way in sums for each in way.values())]

        def advance(way: int) -> None:
            columns = [f.load(f.at(right.value, v * lanes, element), element, lanes) for v in range(self.vectors)]
            for row in range(rows):
                factor = f.get(f.at(call.left, row_stride * row, element), left.value, element)
                for vector, column in enumerate(columns):
                    total = sums[way % len(sums)][row, vector]
                    total.value = f.fma(factor, column, total.value)
            left.value, right.value = left.value + step, f.at(right.value, self.right_stride, element)

        grouped = call.depth // UNROLL * UNROLL
        pace = (call.wanted_count << _FRACTION_BITS) // (call.depth // UNROLL)
        for _ in f.loop(0, grouped, UNROLL, [position, *carry]):
            # In one block with the arithmetic, prefetches make LLVM load several steps early, and spill.
            with f.when(f.compare("ne", pace, 0)):
                self._fetch(f, f.get(call.wanted, position.value >> _FRACTION_BITS, "ptr"))
                for k in range(_STEPS_AHEAD, _STEPS_AHEAD + UNROLL) if self.transposed else ():
                    f.prefetch(f.at(call.left, left.value + step * k + rows - 1, element), level=1)
            position.value += pace
            # On ARM, LLVM pairs the loads of neighbouring steps, which then takes more registers than there are.
            rolled = self.target.arch == "aarch64" and len(sums) == 1 and not self.transposed
            for k in f.loop(0, UNROLL, 1, carry) if rolled else range(UNROLL):
                advance(0 if rolled else k)
        for _ in f.loop(grouped, call.depth, 1, carry):
            advance(0)
        return {cell: sum((way[cell].value for way in sums[1:]), sums[0][cell].value) for cell in cells}
