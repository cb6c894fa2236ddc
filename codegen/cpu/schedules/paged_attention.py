"""The schedules of the operations in `ir/ops/paged.py`. Attention reads the cache in place, a page at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from operator import add
from typing import Any, NamedTuple

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.functions import softmax_exp
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes, larger, narrowed_floats, widened_halves
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Frame, Launch, RoutineSchedule, padded
from hybrid.codegen.cpu.schedules.tiles import tile_rows
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import float32
from hybrid.ir.kernel.kernels import Kernel
from hybrid.ir.ops.paged import PAGE, SEGMENT, PageLayout, Run

_LINE = CACHE_LINE // 4
_NO_PEAK = -3e38  # finite, so that a page with no visible key changes nothing


class _PagedSchedule(RoutineSchedule):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.layout: PageLayout = self.settings["layout"]
        self.lanes, self.flushes_denormals = max(target.lanes(float32), 4), True

    def head_units(self, dims: Dims) -> Number:
        return counted(self.anchor.shapes[2][0], dims) * self.layout.key_heads

    def run_of(self, frame: Frame, number: Int) -> list[Value]:
        return [frame.origin.f.get(self.operands(frame)[2], number * len(Run) + field) for field in Run]

    def keys_of(self, frame: Frame, entry: Int, head: Int) -> Value:
        """In the page at an entry of the table."""
        f, layout, (cache, layer, _, pages, *_) = frame.origin.f, self.layout, self.operands(frame)
        place = (f.get(layer, 0) * layout.key_heads + head) * layout.head_bytes
        return f.at(cache, f.get(pages, entry) * layout.page_bytes + place, "i8")

    def lines(self, f: Function, start: Value) -> Iterator[tuple[int, Value]]:
        """The vectors of one head, padded with zeros."""
        for first in range(0, self.layout.size, _LINE):
            yield first, f.load(f.at(start, first, "float"), "float", _LINE, self.mask(f, first))

    def mask(self, f: Function, first: int) -> Value | None:
        return f.constants(range(_LINE)) < self.layout.size - first if first + _LINE > self.layout.size else None

    def clear(self, f: Function, part: Value) -> None:
        """Makes it one without keys."""
        f.store(f.constant(0, "float", self.layout.room + _LINE), part)
        f.put(part, self.layout.room + 1, f.constant(_NO_PEAK, "float"))

    def join(self, f: Function, part: Value, mix: Value, total: Value, peak: Value) -> None:
        """Adds later keys to a part. Where either side has none, the result is exactly the other."""
        room = self.layout.room
        own_total, own_peak = (f.get(part, room + number, "float") for number in (0, 1))
        highest = larger(own_peak, peak)
        own, new = (softmax_exp(f.like(x - highest, "float", self.lanes), self.target) for x in (own_peak, peak))
        for first in range(0, room, self.lanes):
            before, more = (f.load(f.at(x, first, "float"), "float", self.lanes) for x in (part, mix))
            f.store(f.fma(more, new, before * own), f.at(part, first, "float"))
        f.put(part, room, f.shuffle(totals := f.fma(total, new, own * own_total), totals, [0]))
        f.put(part, room + 1, highest)


class RememberSchedule(_PagedSchedule):
    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(self.head_units(dims), 2 * self.layout.room)

    def cycles(self, dims: Dims) -> Number:
        return counted(self.kernel.buffers[self.anchor.slots[4]].length, dims) * 2

    def emit(self, f: Function, frame: Frame) -> None:
        layout, (keys, values) = self.layout, self.operands(frame)[4:]
        for unit in f.loop(frame.begin, frame.end):
            number, head = divmod(unit, layout.key_heads)
            row, count, position, pages = self.run_of(frame, number)
            for token in f.loop(0, count):
                page, slot = divmod(position + token, PAGE)
                start, source = self.keys_of(frame, pages + page, head), (row + token) * layout.key_heads + head
                value = f.at(start, PAGE * layout.size + slot * layout.room, "i16")
                for operand, out in ((keys, frame.scratch), (values, value)):
                    for first, line in self.lines(f, f.at(operand, source * layout.size, "float")):
                        f.store(narrowed_floats(line, self.target), f.at(out, first, "i16"))
                for first in f.loop(0, layout.size, step := math.gcd(layout.size, 8)):
                    for element in range(step):
                        place = f.at(f.at(start, slot + first * PAGE, "i16"), element * PAGE, "i16")
                        f.store(f.get(f.at(frame.scratch, first, "i16"), element, "i16"), place)


class _Scratch(NamedTuple):
    """One thread's working arrays, each with a row for every query: their widths, or their addresses."""

    queries: Any
    scores: Any
    sums: Any
    totals: Any  # in lanes that are still to be added up
    peaks: Any
    decays: Any  # what the last page made of the earlier ones' weights


class RecallSchedule(_PagedSchedule):
    """A unit is one run, key head and part. The queries of all heads that share the key head are its rows."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        layout = self.layout
        self.sharing, self.vectors = layout.heads // layout.key_heads, target.registers // 8
        self.tall = tile_rows(target, self.vectors)
        self.short = ceildiv(self.sharing, ceildiv(self.sharing, self.tall))  # fits one token's queries
        self.widths = _Scratch(layout.room, PAGE, layout.room, self.lanes, 1, 1)
        self.room = padded(layout.run_tokens * self.sharing + self.tall, _LINE)

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(self.head_units(dims) * counted(self.settings["parts"], dims), 4 * self.room * sum(self.widths))

    def cycles(self, dims: Dims) -> Number:
        """It takes each token to see all pages of the table."""
        tokens, pages = (counted(self.anchor.shapes[slot][0], dims) for slot in (4, 3))
        return (tokens + 3) * pages * (self.layout.heads * self.layout.size * PAGE // 12)

    def emit(self, f: Function, frame: Frame) -> None:
        layout, window, parts = self.layout, self.settings["window"], frame.origin.size(self.settings["parts"])
        at = _Scratch(*frame.divided([4 * self.room * width for width in self.widths]))
        runs = frame.origin.size(self.anchor.shapes[2][0])
        for unit in f.loop(frame.begin, frame.end):
            # Heads change slowest, since each has the same work, while later runs have more.
            rest, part = divmod(unit, parts)
            head, number = divmod(rest, runs)
            row, count, position, table = self.run_of(frame, number)
            rows, end = count * self.sharing, position + count
            low = f.maximum(position + 1 - window, 0) // PAGE if window else 0
            high, start = ceildiv(end, PAGE), (low // SEGMENT + part) * SEGMENT
            self._start(frame, at, row, rows, head)
            for query in f.loop(0, rows):
                self.clear(f, self._part(frame, row, query, head, part))
            stop = f.select(f.compare("eq", parts, 1), high, f.minimum(start + SEGMENT, high))
            for first in f.loop(start, stop, SEGMENT):
                self._clear_sums(f, at, rows)
                for page in f.loop(f.maximum(first, low), f.minimum(first + SEGMENT, high)):
                    keys, ahead = (self.keys_of(frame, table + x, head) for x in (page, f.minimum(page + 1, high - 1)))
                    self._attend(f, at, keys, ahead, count, position - page * PAGE)
                for query in f.loop(0, rows):
                    total = across_lanes(f.load(f.at(at.totals, query * self.lanes, "float"), "float", self.lanes), add)
                    mix, peak = f.at(at.sums, query * layout.room, "float"), f.get(at.peaks, query, "float")
                    self.join(f, self._part(frame, row, query, head, part), mix, total, peak)

    def _attend(self, f: Function, at: _Scratch, keys: Value, ahead: Value, tokens: Value, own: Value) -> None:
        """To one page, in which the first token has the place `own`. The page `ahead` is fetched meanwhile."""
        layout, rows = self.layout, tokens * self.sharing
        values, next_values = (f.at(x, PAGE * layout.size, "i16") for x in (keys, ahead))
        self._multiply(f, rows, at.queries, layout.room, keys, layout.size, PAGE, at.scores, ahead)
        self._weigh(f, at, tokens, own)
        filled = f.minimum(own + tokens, PAGE)  # what lies beyond may be anything, NaN too
        self._multiply(f, rows, at.scores, PAGE, values, filled, layout.room, at.sums, next_values, at.decays)

    def _part(self, frame: Frame, row: Value, query: Value, head: Value, part: Value) -> Value:
        number = self._query_number(row, query, head) * frame.origin.size(self.settings["parts"]) + part
        return frame.origin.f.at(self.result(frame), number * (self.layout.room + _LINE), "float")

    def _query_number(self, row: Value, query: Value, head: Value) -> Value:
        token, member = divmod(query, self.sharing)
        return (row + token) * self.layout.heads + head * self.sharing + member

    def _start(self, frame: Frame, at: _Scratch, row: Value, rows: Value, head: Value) -> None:
        """The rows that only fill the last tile are worked on too, and never read."""
        f, layout = frame.origin.f, self.layout
        for query in f.loop(0, rows):
            source = f.at(self.operands(frame)[4], self._query_number(row, query, head) * layout.size, "float")
            for first, line in self.lines(f, source):
                f.store(line * self.settings["scale"], f.at(at.queries, query * layout.room + first, "float"))

    def _clear_sums(self, f: Function, at: _Scratch, rows: Value) -> None:
        for query in f.loop(0, rows):
            f.store(f.constant(0, "float", self.layout.room), f.at(at.sums, query * self.layout.room, "float"))
            f.store(f.constant(0, "float", self.lanes), f.at(at.totals, query * self.lanes, "float"))
            f.put(at.peaks, query, f.constant(_NO_PEAK, "float"))

    def _multiply(
        self,
        f: Function,
        rows: Value,
        left: Value,
        stride: int,
        right: Value,
        depth: Int,
        width: int,
        out: Value,
        ahead: Value,
        decays: Value | None = None,
    ) -> None:
        """`out = out * decays + left @ right`, where `right` is in float16."""
        lanes, span = self.lanes, self.vectors * self.lanes
        tall = f.select(rows > self.sharing, rows, 0) if self.tall != self.short else 0

        def tile(first: Int, height: int, column: Int, vectors: int) -> None:
            cells = [(row, vector) for row in range(height) for vector in range(vectors)]
            corner, start = f.at(out, first * width + column, "float"), f.at(left, first * stride, "float")
            places = {(row, vector): f.at(corner, row * width + vector * lanes, "float") for row, vector in cells}
            sums = {cell: f.variable(0, "float", lanes) for cell in cells}
            for cell in cells:
                if decays is not None:
                    sums[cell].value = f.load(places[cell], "float", lanes) * f.get(decays, first + cell[0], "float")
            for k in f.loop(0, depth, carry=list(sums.values())):
                line = f.at(right, k * width + column, "i16")
                for byte in range(0, 2 * vectors * lanes, CACHE_LINE):
                    f.prefetch(f.at(f.at(ahead, k * width + column, "i16"), byte, "i8"), level=2)
                halves = [f.load(f.at(line, vector * lanes, "i16"), "i16", lanes) for vector in range(vectors)]
                for row in range(height):
                    factor = f.get(f.at(start, k, "float"), row * stride, "float")
                    for vector, each in enumerate(halves):
                        total = sums[row, vector]
                        total.value = f.fma(factor, widened_halves(each, self.target), total.value)
            for cell, total in sums.items():
                f.store(total.value, places[cell])

        for height, end in ((self.tall, tall), (self.short, rows - tall)):
            for first in f.loop(0, end, height):
                for column in f.loop(0, width // span * span, span):
                    tile(first, height, column, self.vectors)
                if width % span:
                    tile(first, height, width // span * span, width % span // lanes)

    def _weigh(self, f: Function, at: _Scratch, tokens: Value, own: Value) -> None:
        """Turns scores into weights below each row's peak so far. `own` is the first token's place in the page."""
        lanes, window = self.lanes, self.settings["window"]

        def row(query: Value) -> list[Value]:
            return [f.at(f.at(at.scores, query * PAGE, "float"), first, "float") for first in range(0, PAGE, lanes)]

        hides = own < PAGE - 1 if not window else (own < PAGE - 1) | (own + tokens > window)
        for query in f.loop(0, f.select(hides, tokens * self.sharing, 0)):
            last = (own + query // self.sharing).convert("trunc", "i32")
            for number, place in enumerate(row(query)):
                slots = f.constants(range(number * lanes, (number + 1) * lanes))
                seen = (slots <= last) & (slots > last - window) if window else slots <= last
                f.store(f.select(seen, f.load(place, "float", lanes), -math.inf), place)
        for query in f.loop(0, tokens * self.sharing):
            peak = across_lanes(_folded([f.load(place, "float", lanes) for place in row(query)], larger), larger)
            before = f.get(at.peaks, query, "float")
            f.put(at.peaks, query, larger(before, peak))
            f.put(at.decays, query, before - larger(before, peak))
        for query in f.loop(0, tokens * self.sharing, lanes):
            place = f.at(at.decays, query, "float")
            f.store(softmax_exp(f.load(place, "float", lanes), self.target), place)
        for query in f.loop(0, tokens * self.sharing):
            peak, total = f.get(at.peaks, query, "float"), f.at(at.totals, query * lanes, "float")
            weights = [softmax_exp(f.load(place, "float", lanes) - peak, self.target) for place in row(query)]
            for weight, place in zip(weights, row(query), strict=True):
                f.store(weight, place)
            f.store(
                f.fma(f.load(total, "float", lanes), f.get(at.decays, query, "float"), _folded(weights, add)), total
            )


class JoinSchedule(_PagedSchedule):
    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(self.anchor.shapes[0][0], dims) * self.layout.heads, 4 * (self.layout.room + _LINE))

    def emit(self, f: Function, frame: Frame) -> None:
        room, size, parts = self.layout.room, self.layout.size, frame.origin.size(self.anchor.shapes[0][2])
        for query in f.loop(frame.begin, frame.end):
            self.clear(f, frame.scratch)
            for part in f.loop(query * parts, query * parts + parts):
                mix = f.at(self.operands(frame)[0], part * (room + _LINE), "float")
                self.join(f, frame.scratch, mix, f.get(mix, room, "float"), f.get(mix, room + 1, "float"))
            scale = f.constant(1, "float") / f.get(frame.scratch, room, "float")
            for first, line in self.lines(f, frame.scratch):
                f.store(line * scale, f.at(self.result(frame), query * size + first, "float"), self.mask(f, first))


def _folded(values: Sequence[Value], fold: Callable[[Value, Value], Value]) -> Value:
    half = len(values) // 2
    return fold(_folded(values[:half], fold), _folded(values[half:], fold)) if half else values[0]
