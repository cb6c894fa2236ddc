"""The schedule of attention: a few queries at a time against all keys, so scores never leave the cache."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from hybrid.codegen.cpu.counts import Dims, Number, counted
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv
from hybrid.codegen.cpu.llvm.functions import attention_exp
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes, larger, memory_type, round_to_bfloat16
from hybrid.codegen.cpu.schedules.denormals import may_flush
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Frame, Launch, Schedule, padded
from hybrid.codegen.cpu.schedules.tiles import Panels, TileCall, row_tiles
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bfloat16
from hybrid.ir.kernel.expressions import subexpressions
from hybrid.ir.kernel.kernels import Attention, Kernel, extent

_BLOCK_ROWS = 24
_PREFETCHED_BYTES = 512  # of a row
_KEYS_PER_PASS = 512  # of the values, which then stay in the cache for the whole block


class _Scratch(NamedTuple):
    """One thread's working arrays: their sizes, or their addresses."""

    keys: Any  # [panel, depth, key]
    values: Any  # [panel, key, column]
    queries: Any  # [row, depth]
    scores: Any  # [row, key]
    sums: Any  # [row, column]
    peaks: Any
    totals: Any
    query_rows: Any  # address tables
    score_rows: Any


class AttentionSchedule(Schedule):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Attention)
        self.anchor = anchor = kernel.anchor
        self.dtype, self.flushes_denormals = anchor.query.dtype, may_flush(kernel.stores)
        operand = bfloat16 if anchor.narrow and "avx512bf16" in target.features else self.dtype
        self.keys = Panels(target, operand, operand, extent(anchor.position))
        self.values = Panels(target, operand, operand, extent(anchor.column))
        self.group = self.keys.group
        self.helpers = [*self.keys.tiles, *self.values.tiles]
        self.element, self.lanes = self.keys.element, self.keys.lanes
        self.depth_room = sizes.ceildiv(extent(anchor.depth), self.lanes) * self.lanes
        self.key_panels = sizes.ceildiv(extent(anchor.position), self.keys.width)
        self.value_panels = sizes.ceildiv(extent(anchor.column), self.values.width)
        self.key_room = self.key_panels * self.keys.width
        self.score_stride = self.key_room + self.lanes  # rows a power of two apart would share cache sets
        self.blocks = sizes.ceildiv(extent(anchor.row), _BLOCK_ROWS)
        values = self.value_panels * self.values.width * self.key_room
        per_row = (self.depth_room, self.score_stride, self.values.width, 1, 1, 2, 2)
        lengths = (self.key_room * self.depth_room, values, *(_BLOCK_ROWS * each for each in per_row))
        self.scratch = _Scratch(*(sizes.ceildiv(length * self.dtype.itemsize, 64) * 64 for length in lengths))

    def launch(self, dims: Dims, threads: Number) -> Launch:
        return Launch(counted(extent(*self.anchor.batch) * self.blocks, dims), counted(sum(self.scratch), dims))

    def emit(self, f: Function, frame: Frame) -> None:
        anchor, origin = self.anchor, frame.origin
        at = _Scratch(*frame.divided(list(map(origin.size, self.scratch))))
        for row in f.loop(0, _BLOCK_ROWS):
            f.put(at.query_rows, row, f.at(at.queries, row * origin.size(self.depth_room), self.element))
            f.put(at.score_rows, row, f.at(at.scores, row * origin.size(self.score_stride), self.element))
        blocks = origin.size(self.blocks)
        for unit in f.loop(frame.begin, frame.end):
            batch = unit // blocks
            head = origin.at_offset(anchor.batch, batch)
            with frame.unless_prepared(batch):
                self._pack_head(head, at)
            first = (unit - batch * blocks) * _BLOCK_ROWS
            rows = f.minimum(origin.size(extent(anchor.row)) - first, _BLOCK_ROWS)
            visible = self._visible_keys(head.at({anchor.row: first + rows - 1}))
            self._score(head, at, frame, first, rows, visible)
            self._softmax(head, origin.at_offset(anchor.batch, batch + 1), at, first, rows, visible)
            self._mix(head, at, frame, first, rows, visible)

    def _pack_head(self, head: Point, at: _Scratch) -> None:
        f, anchor = head.f, self.anchor
        operands = (
            (self.keys, anchor.key, anchor.depth, anchor.position, at.keys, self.depth_room),
            (self.values, anchor.value, anchor.position, anchor.column, at.values, self.key_room),
        )
        for panels, operand, depth, column, packed, room in operands:
            count = head.size(extent(depth))
            for panel in f.loop(0, ceildiv(head.size(extent(column)), panels.width)):
                out = f.at(packed, panel * head.size(room * panels.width), self.element)
                panels.pack(head, operand, depth, 0, count, column, panel, out)
                if self.group > 1:
                    self._pair_rows(f, out, count, panels.width)

    def _pair_rows(self, f: Function, panel: Value, rows: Int, width: int) -> None:
        """Rounds a packed panel to bfloat16 in place: two rows become one row of words."""
        for row in f.loop(0, rows, 2):
            for column in range(0, width, self.lanes):
                places = (f.at(f.at(panel, row * width, "float"), n * width + column, "float") for n in (0, 1))
                low, high = (
                    round_to_bfloat16(f.load(each, "float", self.lanes), self.target).convert("zext", "i32")
                    for each in places
                )
                words = low | f.select(f.compare("slt", row + 1, rows), high << 16, 0)
                f.store(words, f.at(f.at(panel, row // 2 * width, "i32"), column, "i32"))

    def _visible_keys(self, last_row: Point) -> Int:
        """How many keys a block needs: under a causal mask, the later ones are hidden from all its rows."""
        f, anchor, score = last_row.f, self.anchor, self.anchor.score
        visible = last_row.size(extent(anchor.position))
        if (
            score.op == "where"
            and score.args[0].op == "inside"
            and score.args[2].op == "const"
            and score.args[2].tag == -math.inf
        ):
            for size in score.args[0].guard:
                if sizes.stride_of(size, anchor.position) == -1 and sizes.stride_of(size, anchor.row) in (0, 1):
                    count = f.maximum(last_row.size(sizes.substitute(size, {anchor.position: 0}) + 1), 1)
                    visible = f.minimum(visible, padded(count, self.lanes))
        return visible  # type: ignore[no-any-return]

    def _score(self, head: Point, at: _Scratch, frame: Frame, first: Value, rows: Value, visible: Int) -> None:
        f, anchor, keys = head.f, self.anchor, self.keys
        depth, stride = head.size(extent(anchor.depth)), head.size(self.score_stride)
        for row in f.loop(0, rows):
            line = f.at(at.queries, row * head.size(self.depth_room), self.element)
            for vectors in head.at({anchor.row: first + row}).along(anchor.depth, self.lanes, 0, depth, 4):
                for each in vectors:
                    query = f.like(each.value(anchor.query), self.element, self.lanes)
                    query = query if self.group == 1 else round_to_bfloat16(query, self.target)
                    f.store(query, f.at(line, each.bound[anchor.depth], query.element))
        for start in f.loop(0, visible, keys.width):
            tile = keys.tile_for(frame.helpers[: len(keys.tiles)], visible - start)
            panel = f.at(at.keys, start * head.size(self.depth_room), self.element)
            for _, row, height in row_tiles(f, rows, keys.rows):
                left = (f.at(at.query_rows, row, "ptr"), 1, 1, ceildiv(depth, self.group), 0, 1)
                out = f.at(at.scores, row * stride + start, self.element)
                f.call(tile, *TileCall(height, *left, panel, keys.width, out, stride, 0, panel, 0))

    def _softmax(self, head: Point, upcoming: Point, at: _Scratch, first: Value, rows: Value, visible: Int) -> None:
        """Leaves exp(score - peak) in place of each product. Two loops let the rows' long chains overlap."""
        f, anchor, element, lanes = head.f, self.anchor, self.element, self.lanes

        for row in f.loop(0, rows):
            line, peak = f.get(at.score_rows, row, "ptr"), f.variable(-math.inf, element, lanes)
            query = head.at({anchor.row: first + row})
            query.hoist([anchor.score])
            for (each,) in query.along(anchor.position, lanes, 0, visible, carry=[peak]):
                place = f.at(line, each.bound[anchor.position], element)
                each.values[self.keys.product] = f.load(place, element, lanes)
                score = f.like(each.value(anchor.score), element, lanes)
                score = score if each.mask is None else f.select(each.mask, score, -math.inf)
                f.store(score, place)
                peak.value = larger(peak.value, score)
            f.put(at.peaks, row, across_lanes(peak.value, larger))
        for row in f.loop(0, rows):
            line, total, shift = (
                f.get(at.score_rows, row, "ptr"),
                f.variable(0, element, lanes),
                f.get(at.peaks, row, element),
            )
            self._prefetch(head, upcoming, first + row)
            for key in f.loop(0, visible, lanes, [total]):
                weight = attention_exp(f.load(f.at(line, key, element), element, lanes) - shift, self.target)
                total.value += weight
                if self.group > 1:
                    weight = round_to_bfloat16(weight, self.target)
                f.store(weight, f.at(line, key, weight.element))
            f.put(at.totals, row, across_lanes(total.value, lambda a, b: a + b))

    def _prefetch(self, head: Point, upcoming: Point, row: Value) -> None:
        """While the exponentials leave memory idle: a row's destination, and that row of the next head's operands.

        A head's short pieces of rows escape the hardware's prefetcher.
        """
        anchor, (store, *_) = self.anchor, self.kernel.stores
        operands = ((anchor.query, anchor.depth), (anchor.key, anchor.depth), (anchor.value, anchor.column))
        places = [(head, store.slot, store.offset, store.value.dtype, anchor.column)] + [
            (upcoming, load.tag, load.offset, load.dtype, along)
            for operand, along in operands
            for load in subexpressions([operand])
            if load.op == "load" and not load.lookups and not load.variables.isdisjoint((anchor.row, anchor.position))
        ]
        for point, slot, offset, dtype, along in places:
            if isinstance(length := extent(along), int) and sizes.stride_of(offset, along) == 1:
                line = point.at({anchor.row: row, anchor.position: row, along: 0})
                start, _ = line.address(slot, offset, memory_type(dtype))
                for byte in range(0, min(length * dtype.itemsize, _PREFETCHED_BYTES), CACHE_LINE):
                    head.f.prefetch(head.f.at(start, byte, "i8"), level=2)

    def _mix(self, head: Point, at: _Scratch, frame: Frame, first: Value, rows: Value, visible: Int) -> None:
        f, anchor, values, element = head.f, self.anchor, self.values, self.element
        for panel in f.loop(0, head.size(self.value_panels)):
            start, columns = values.columns_of(head, anchor.column, panel)
            tile = values.tile_for(frame.helpers[len(self.keys.tiles) :], columns)
            for key in f.loop(0, f.maximum(visible, 1), _KEYS_PER_PASS):
                right = f.at(at.values, (panel * head.size(self.key_room) + key // self.group) * values.width, element)
                for _, row, height in row_tiles(f, rows, values.rows):
                    words = ceildiv(f.minimum(visible - key, _KEYS_PER_PASS), self.group)
                    left = (f.at(at.score_rows, row, "ptr"), 1, 1, words, key // self.group, 1)
                    out = f.at(at.sums, row * values.width, element)
                    f.call(tile, *TileCall(height, *left, right, values.width, out, values.width, key, right, 0))
            for row in f.loop(0, rows):
                total = f.get(at.totals, row, element)
                dead = ~(total > 0) if anchor.zero_nan_rows else total.eq(0)  # a total of 0 means no keys at all
                scale = f.constant(1, element) / total
                for vectors in head.at({anchor.row: first + row}).along(
                    anchor.column, self.lanes, start, columns, values.vectors
                ):
                    for each in vectors:
                        place = f.at(at.sums, row * values.width - start + each.bound[anchor.column], element)
                        each.values[self.keys.product] = f.select(dead, 0, f.load(place, element, self.lanes) * scale)
                        each.store(self.kernel.stores)
