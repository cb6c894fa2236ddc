"""The register tile under matmul, convolution and attention, and the packing that feeds it.

One generator serves every target and type. A tile's rows come through a table of addresses, so the left
operand needs no copy: a convolution lists each tap's pixel there, and padding points at zeros.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.dot_products import Part, parts_of, signed_dot
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable, ceildiv, module
from hybrid.codegen.cpu.llvm.points import Point, is_contiguous
from hybrid.codegen.cpu.llvm.scalar_ops import element_type
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE
from hybrid.codegen.cpu.schedules.transposes import turned_square
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import DType, bfloat16, float32, int32
from hybrid.ir.base.sizes import Atom, Size
from hybrid.ir.kernel.expressions import Expr, subexpressions
from hybrid.ir.kernel.kernels import extent

UNROLL = 4
_SIGN_BITS = 0x80808080
_MAX_ROWS = 8  # each row's address takes a general register
_FMAS_IN_FLIGHT = 8  # two units, four cycles each


class TileCall(NamedTuple):
    """`out[r, :] (+)= sum of left[r][tap][k] * right[tap, k, :]`. Strides and offsets count elements, or words."""

    rows: Int
    table: Value  # the address of left[r][tap], at r * table_stride + tap
    table_stride: Int
    taps: Int
    depth: Int
    left_offset: Int
    left_stride: Int
    right: Value
    right_stride: Int
    out: Value
    out_stride: Int
    accumulate: Int
    prefetch: Value  # from here, prefetch_step bytes for each tap and k are brought into the cache meanwhile
    prefetch_step: Int


_POINTER_FIELDS = ("table", "right", "out", "prefetch")


def tile_rows(target: Target, vectors: int) -> int:
    """Registers hold the accumulators, one row of the right operand, a left element and, without FMA, a product."""
    return min(_MAX_ROWS, (target.registers - vectors - 1 - (not target.fma)) // vectors)


def ways_for(cells: int) -> int:
    """Few sums would leave the multipliers waiting, so neighbouring steps get accumulators of their own."""
    return min(ceildiv(_FMAS_IN_FLIGHT, cells), 4) if 2 * cells <= _FMAS_IN_FLIGHT else 1


def _words(left: DType, right: DType) -> tuple[DType, int]:
    """The type of the sums, and how many neighbours along the depth one multiplication takes."""
    return (float32, 2) if left is bfloat16 else (int32, 4) if left is not right else (left, 1)


class Streams:
    """Prefetches `share` bytes in each of `count` steps, as one stream for each line of a share.

    The hardware runs ahead in every stream, so six of them read about 40% faster than one.
    """

    def __init__(self, start: Value, share: Int, count: Int) -> None:
        f = start.function
        streams = ceildiv(f.like(share, "i64"), CACHE_LINE)
        self.place, self.step = Variable(start), ceildiv(share, f.maximum(streams, 1))
        self.gap = self.step * count
        self.span = self.gap * streams

    def advance(self) -> None:
        f = self.place.value.function
        for offset in f.loop(0, self.span, self.gap):
            f.prefetch(f.at(self.place.value, offset, "i8"), level=2)
        self.place.value = f.at(self.place.value, self.step, "i8")


class Tiles(NamedTuple):
    """The module of the tiles that are `vectors` wide: one function that picks by the number of rows."""

    target: Target
    left: DType
    right: DType
    vectors: int

    @property
    def symbol(self) -> str:
        return f"tile_{self.target.isa}_{self.left}_{self.right}_{self.vectors}"

    def text(self) -> str:
        f = Function(self.symbol, ["ptr" if name in _POINTER_FIELDS else "i64" for name in TileCall._fields])
        call = TileCall(*f.parameters)
        for rows in range(tile_rows(self.target, self.vectors), 0, -1):
            with f.when(f.compare("eq", call.rows, rows)):
                store_sums(f, self.multiply(f, call, rows), call.out, call.out_stride, call.accumulate)
        return module([(f, None)], self.target.vector_bytes)

    def multiply(self, f: Function, call: TileCall, rows: int) -> dict[tuple[int, int], Value]:
        """The sums of one tile in registers, by row and vector. It leaves `call.out` alone."""
        _, group = _words(self.left, self.right)
        if group < 4 or "dotprod" not in self.target.features:
            return self._sums(f, call, rows, parts_of(group, self.target))
        # The instruction takes a left byte less 128. What that leaves out is the same for all rows.
        lowered = Part(signed_dot, lambda words: words ^ _SIGN_BITS)
        lowest = Part(signed_dot, lambda words: f.constant(_SIGN_BITS, "i32", words.lanes))
        missing = self._sums(f, call._replace(prefetch_step=0), 1, [lowest])
        return {cell: total - missing[0, cell[1]] for cell, total in self._sums(f, call, rows, [lowered]).items()}

    def _unrolling(self, f: Function, call: TileCall, rows: int, ways: int) -> tuple[Int, Int]:
        """How much of the depth an unrolled loop covers, and its steps. It needs strides that cost no instruction."""
        dtype, group = _words(self.left, self.right)
        width = self.vectors * self.target.lanes(dtype)
        if isinstance(call.rows, int):  # inlined, where only short steps gain enough to pay for the code
            whole = isinstance(call.depth, int) and call.depth % UNROLL == 0
            suits = whole and (call.left_stride, call.right_stride) == (1, width)
            return (call.depth, UNROLL) if suits and group == 1 and self.target.isa == "avx2" else (0, 1)
        if ways == 1 and rows < tile_rows(self.target, self.vectors) - 1:
            return 0, 1
        dense = f.compare("eq", call.left_stride, 1) & f.compare("eq", call.right_stride, width)
        return f.select(dense, call.depth // UNROLL * UNROLL, 0), f.select(dense, UNROLL, 1)

    def _sums(self, f: Function, call: TileCall, rows: int, parts: list[Part]) -> dict[tuple[int, int], Value]:
        dtype, group = _words(self.left, self.right)
        element, lanes = element_type(dtype), self.target.lanes(dtype)
        word, width = element if group == 1 else "i32", self.vectors * lanes
        cells = [(row, vector) for row in range(rows) for vector in range(self.vectors)]
        ways = ways_for(len(cells))
        sums = [{cell: f.variable(0, element, lanes) for cell in cells} for _ in range(ways)]

        grouped, at_once = self._unrolling(f, call, rows, ways)
        right = Variable(call.right)
        ahead = Streams(call.prefetch, call.prefetch_step * at_once, call.taps * call.depth // at_once)
        carry = [right, ahead.place, *(each for way in sums for each in way.values())]

        # Where the operands of all parts would not fit in the registers, each part makes a sweep of its own.
        crowded = len(cells) + len(parts) * (self.vectors + 1) + 1 > self.target.registers
        sweeps = [[part] for part in parts] if crowded else [parts]

        def steps(
            sweep: Sequence[Part], lefts: Sequence[Value], offset: Variable, count: int, strides: tuple[Int, Int]
        ) -> None:
            """`count` steps along the depth."""
            if sweep is sweeps[-1] and call.prefetch_step != 0:
                ahead.advance()
            starts, (left_stride, right_stride) = [f.at(left, offset.value, word) for left in lefts], strides
            for k in range(count):
                line = f.at(right.value, right_stride * k, word)
                for part in sweep:
                    columns = [
                        part.right(f.load(f.at(line, v * lanes, word), word, lanes)) for v in range(self.vectors)
                    ]
                    for row, start in enumerate(starts):
                        factor = part.left(f.like(f.get(start, left_stride * k, word), word, lanes))
                        for vector, column in enumerate(columns):
                            total = sums[k % ways][row, vector]
                            total.value = part.multiply_add(factor, column, total.value)
            right.value = f.at(right.value, right_stride * count, word)
            offset.value += left_stride * count

        for tap in f.loop(0, call.taps, carry=carry):
            lefts = [f.get(call.table, call.table_stride * row + tap, "ptr") for row in range(rows)]
            start = right.value
            for sweep in sweeps:
                right.value, offset = start, f.variable(call.left_offset)
                for _ in f.loop(0, grouped, UNROLL, [offset, *carry]):
                    steps(sweep, lefts, offset, UNROLL, (1, width))
                for _ in f.loop(grouped, call.depth, 1, [offset, *carry]):
                    steps(sweep, lefts, offset, 1, (call.left_stride, call.right_stride))
        return {cell: sum((way[cell].value for way in sums[1:]), sums[0][cell].value) for cell in cells}


def store_sums(f: Function, sums: dict[tuple[int, int], Value], out: Value, stride: Int, accumulate: Int) -> None:
    element, lanes = sums[0, 0].element, sums[0, 0].lanes
    results = {cell: Variable(value) for cell, value in sums.items()}
    places = {(r, v): f.at(f.at(out, stride * r, element), v * lanes, element) for r, v in sums}
    with f.when(f.compare("ne", accumulate, 0), list(results.values())):
        for cell, result in results.items():
            result.value += f.load(places[cell], element, lanes)
    for cell, result in results.items():
        f.store(result.value, places[cell])


class Panels:
    """The columns of a right operand, cut into panels as wide as a tile. The last one may be narrower."""

    def __init__(self, target: Target, left: DType, right: DType, columns: Size) -> None:
        dtype, self.group = _words(left, right)  # narrow operands count in words of a sum's size
        self.lanes, self.element, self.product = target.lanes(dtype), element_type(dtype), Expr("product", dtype)
        widest = target.tile_vectors
        if isinstance(columns, int):
            needed = max(ceildiv(columns, self.lanes), 1)
            most = max(widest, 3) if self.group == 1 else widest  # narrow types need more registers for their operands
            even = [vectors for vectors in (widest, 3) if vectors <= most and needed % vectors == 0]
            self.vectors = even[0] if even else ceildiv(needed, ceildiv(needed, widest))
            widths = {self.vectors, needed % self.vectors or self.vectors}
        else:
            self.vectors, widths = widest, set(range(1, widest + 1))
        self.width = self.vectors * self.lanes
        self.rows, self.row_bytes = tile_rows(target, self.vectors), self.width * dtype.itemsize
        self.tiles = [Tiles(target, left, right, vectors) for vectors in sorted(widths)]

    def joined(self, count: int) -> Panels:
        """The same columns, with so many panels taken as one."""
        wide = copy(self)
        wide.width, wide.vectors = self.width * count, min(self.vectors * count, UNROLL)
        return wide

    def tile_for(self, functions: Sequence[Value], columns: Int) -> Value:
        """Of the compiled `tiles`, the narrowest that covers the columns."""
        chosen = functions[-1]
        for tiles, function in reversed(list(zip(self.tiles, functions, strict=True))[:-1]):
            f = function.function
            chosen = f.select(f.compare("sle", columns, tiles.vectors * self.lanes), function, chosen)
        return chosen

    def columns_of(self, point: Point, column: Atom, panel: Int) -> tuple[Int, Int]:
        """A panel's first column, and how many it has."""
        total = extent(column)
        if isinstance(total, int) and total <= self.width:
            return 0, total
        start = panel * self.width
        return start, self.width if total % self.width == 0 else point.f.minimum(point.size(total) - start, self.width)

    def pack(
        self, point: Point, value: Expr, depth: Atom, first: Int, count: Int, column: Atom, panel: Int, out: Value
    ) -> None:
        """Writes `count` rows of one panel to `out`, which has room for a whole number of vectors of rows."""
        f, lanes, element = point.f, self.lanes, self.element
        start, columns = self.columns_of(point, column, panel)
        loads = [expr.offset for expr in subexpressions([value]) if expr.op == "load"]

        def contiguous(variable: Atom) -> bool:
            return all(is_contiguous(offset, variable, lanes) for offset in loads)

        if lanes == 1 or contiguous(column) or not contiguous(depth):
            for k in f.loop(0, count):
                for vectors in point.at({depth: first + k}).along(column, lanes, start, columns, self.vectors):
                    for each in vectors:
                        place = f.at(f.at(out, k * self.width, element), each.bound[column] - start, element)
                        f.store(f.like(each.value(value), element, lanes), place)
            return
        # The operand is transposed: read squares along the depth, and turn them in registers.
        for corner in f.loop(0, columns, lanes):
            for (strip,) in point.along(depth, lanes, first, count):
                place = f.at(out, (strip.bound[depth] - first) * self.width + corner, element)
                lines = turned_square(strip, value, column, start + corner, f.minimum(columns - corner, lanes))
                for k, line in enumerate(lines):
                    f.store(line, f.at(place, k * self.width, element))


def row_tiles(f: Function, rows: Int, most: int) -> Iterator[tuple[Int, Int, Int]]:
    """Each tile's number, first row and height. Heights are even, since a thin last tile would run slowly."""
    tiles = ceildiv(rows, most)
    height = rows // tiles if tiles != 0 else 0
    taller = rows - height * tiles
    for tile in f.loop(0, tiles):
        extra = f.minimum(tile, taller)
        yield tile, tile * height + extra, f.minimum(tile + 1, taller) - extra + height
