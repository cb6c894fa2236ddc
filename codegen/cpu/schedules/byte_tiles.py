"""Register tiles for bytes on x86 processors that have no dot product of bytes. All sums are exact.

Words of 16 bits multiply in pairs, at twice the rate of floats. Bytes multiply in fours, but their sums have only
16 bits. That is enough wherever four unsigned bytes add up to at most 256, as nearly all do after a ReLU. So
`sort_steps` lists the steps of a tile that are safe in that way, and the others take a longer road. Weights
can also be small enough to make every step safe.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple, TypeAlias

from hybrid.codegen.cpu.llvm.dot_products import byte_pairs, parts_of, viewed, word_pairs
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import int32

Sums: TypeAlias = list[list[Value]]  # by row and vector

STEP = 8  # bytes of a row that a listed step takes
SCANNED = 32  # bytes of a row that are tested at a time
_UNROLL = 4


class Tile(NamedTuple):
    """`rows` by `vectors` sums over `depth` operands. Strides count bytes."""

    target: Target
    rows: int
    vectors: int
    depth: int
    left_stride: int  # from row to row
    right_width: int  # the columns of a panel

    @property
    def lanes(self) -> int:
        return self.target.lanes(int32)

    def of_words(self, left: Value, right: Value, element: str, ahead: Prefetcher | None = None) -> Sums:
        """The left operand has 16 bits. The right one is [depth / 2, column, 2] of `element`."""
        f, lanes, pairs = left.function, self.lanes, self.depth // 2
        totals = self._zeros(f)
        carry = [*(each for row in totals for each in row), *([ahead.place] if ahead else [])]
        unroll = pairs if pairs < 2 * _UNROLL else _UNROLL
        whole = pairs // unroll * unroll

        def steps(first: Int, count: int) -> None:
            rows, lines = f.at(left, first, "i32"), f.at(right, first * 2 * self.right_width, element)
            for k in range(count):
                places = [f.at(lines, 2 * (k * self.right_width + v * lanes), element) for v in range(self.vectors)]
                columns = [f.load(place, element, 2 * lanes).convert("sext", "i16") for place in places]
                for number, row in enumerate(totals):
                    factor = viewed(self._word(rows, number, k), "i16")
                    for total, column in zip(row, columns, strict=True):
                        total.value += word_pairs(factor, column, self.target)

        for first in f.loop(0, whole, unroll, carry):
            steps(first, unroll)
            if ahead:
                ahead.advance()
        steps(whole, pairs - whole)
        return [[total.value for total in row] for row in totals]

    def of_bytes(self, left: Value, right: Value, listing: Value | None, ahead: Prefetcher | None = None) -> Sums:
        """The right operand is [depth / 4, column, 4]. `listing` is from `sort_steps`, or None if all are safe."""
        f, lanes, target, count = left.function, self.lanes, self.target, self.depth // STEP
        totals = self._zeros(f)
        carry = [each for row in totals for each in row]
        ones = f.constant(1, "i16", 2 * lanes)

        def columns(start: Int, word: int) -> list[Value]:
            line = f.at(right, start * self.right_width, "i8")
            places = (f.at(line, word * self.right_width + v * lanes, "i32") for v in range(self.vectors))
            return [f.load(place, "i32", lanes) for place in places]

        def widely(start: Int) -> None:
            for part in parts_of(4, target):
                words = list(map(part.right, columns(start, 0)))
                for number, row in enumerate(totals):
                    factor = part.left(self._word(f.at(left, start, "i8"), number, 0))
                    for total, column in zip(row, words, strict=True):
                        total.value = part.multiply_add(factor, column, total.value)

        def listed(first: Int, stop: Int, carry: list[Variable]) -> Iterator[Int]:
            for position in f.loop(first, stop, 1, carry):
                yield f.get(listing, position + 1, "i32").convert("zext", "i64") if listing else position * STEP

        safe = f.get(listing, 0, "i32").convert("zext", "i64") if listing else count
        for start in listed(0, safe, [*carry, *([ahead.place] if ahead else [])]):
            words = columns(start, 0), columns(start, 1)
            for number, row in enumerate(totals):
                factors = [self._word(f.at(left, start, "i8"), number, word) for word in (0, 1)]
                for v, total in enumerate(row):
                    first, second = (byte_pairs(factors[word], words[word][v]) for word in (0, 1))
                    total.value += word_pairs(first + second, ones, target)
            if ahead:
                ahead.advance()
        for start in listed(safe, count, carry):
            for offset in f.loop(0, STEP, 4, carry):
                widely(start + offset)
        if self.depth % STEP:
            widely(count * STEP)
        return [[total.value for total in row] for row in totals]

    def sort_steps(self, left: Value, listing: Value) -> None:
        """Lists the number of safe steps, where each of them starts, and where each of the others does."""
        f, count = left.function, self.depth // STEP
        front, back = f.variable(1), f.variable(count)
        ones = f.constant(0x01010101, "i32", SCANNED // 4)

        def scan(start: Int, steps: int) -> None:
            peaks = []
            for row in range(self.rows):
                place = f.at(f.at(left, start, "i8"), row * self.left_stride, "i8")
                pairs = byte_pairs(f.load(place, "i32", SCANNED // 4), ones)
                peaks.append(pairs + f.shuffle(pairs, pairs, [lane ^ 2 for lane in range(pairs.lanes)]))
            unsafe = (reduce(f.maximum, peaks) > 256).convert("sext", "i16")
            flags = viewed(unsafe, "i64") < 0, viewed(unsafe, "i64") << 16 < 0
            bits = f.bits(flags[0] | flags[1]).convert("zext", "i64")
            for step in range(steps):  # each is written to both ends, and stays at one
                position = f.like(start + step * STEP, "i64").convert("trunc", "i32")
                f.put(listing, front.value, position)
                f.put(listing, back.value, position)
                front.value += 1 - (bits >> step & 1)
                back.value -= bits >> step & 1

        whole = count * STEP // SCANNED * SCANNED
        for start in f.loop(0, whole, SCANNED, [front, back]):
            scan(start, SCANNED // STEP)
        if rest := count - whole // STEP:
            scan(whole, rest)
        f.put(listing, 0, (front.value - 1).convert("trunc", "i32"))

    def _zeros(self, f: Function) -> list[list[Variable]]:
        return [[f.variable(0, "i32", self.lanes) for _ in range(self.vectors)] for _ in range(self.rows)]

    def _word(self, left: Value, row: int, position: int) -> Value:
        f = left.function
        return f.like(f.load(f.at(left, row * self.left_stride + 4 * position, "i8"), "i32"), "i32", self.lanes)


class Prefetcher(NamedTuple):
    """Brings the next weights into the cache, a little for each eight operands along the depth."""

    place: Variable
    step: Int

    def advance(self) -> None:
        f = self.place.value.function
        f.prefetch(self.place.value, level=2)
        self.place.value = f.at(self.place.value, self.step, "i8")


def joined(vectors: list[Value]) -> Value:
    """One long vector, of whose narrow results one instruction packs twice as many."""
    f, lanes = vectors[0].function, sum(each.lanes for each in vectors)
    while len(vectors) > 1:
        vectors = vectors + vectors[-1:] * (len(vectors) % 2)
        vectors = [f.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0] if vectors[0].lanes == lanes else f.shuffle(vectors[0], vectors[0], range(lanes))
