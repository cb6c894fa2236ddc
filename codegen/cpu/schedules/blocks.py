"""A coarse matrix product, in bytes: weights of 2 to 8 bits by activations that are rounded block by block.

A thread rounds its rows once, into scratch memory. The weights stay as the file packs them, so a 32-bit lane holds
8 to 32 neighbours along the depth. Each *plane* of it, the same bits of its four bytes, takes one dot product, and the
activations are stored in that order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybrid.codegen.cpu.counts import Dims, Number, counted, maximum
from hybrid.codegen.cpu.llvm.dot_products import small_byte_sums
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable, ceildiv
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.llvm.scalar_ops import across_lanes
from hybrid.codegen.cpu.schedules.decoding import DecodingSchedule, Rows
from hybrid.codegen.cpu.schedules.schedule import CACHE_LINE, Frame, Launch, padded
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import float32, uint8
from hybrid.ir.base.sizes import Atom, evaluate, of_atom
from hybrid.ir.kernel.expressions import Expr, Substitution, const, index
from hybrid.ir.kernel.kernels import Contraction, Kernel, extent

_BLOCKS = (32, 16)  # activations with one scale
_TILE_ROWS = 4
_MAX_BLOCK_ROWS = 128
_PREFETCH_BYTES = 1024
_ROUNDER = 1.5 * 2**23  # adding it leaves a small float's nearest integer in the low bits


class Coded(NamedTuple):
    """A right operand that is `(code - zero) * scale`, where only the code changes inside a block."""

    bytes: Expr
    bits: int
    zero: Expr
    scale: Expr
    block: int


def _factors(expr: Expr) -> Iterator[Expr]:
    if expr.op == "mul":
        for each in expr.args:
            yield from _factors(each)
    else:
        yield expr


def _code(expr: Expr, depth: Atom) -> tuple[Expr, int] | None:
    """The load and the width of unsigned codes, as `passes.narrow` spells them."""
    while expr.op == "cast":
        expr = expr.args[0]
    if expr.op == "load":
        return (expr, 8) if expr.dtype is uint8 else None
    for bits in (2, 4):
        if expr.op == "and" and expr.args[0].op == "shr" and expr.args[1] == const((1 << bits) - 1, expr.dtype):
            word, shift = expr.args[0].args
            place = Expr("cast", expr.dtype, [index(of_atom(depth) % (8 // bits))])
            if shift == Expr("mul", expr.dtype, [place, const(bits, expr.dtype)]) and (byte := _code(word, depth)):
                return (byte[0], bits) if byte[1] == 8 else None
    return None


def coded_in_blocks(kernel: Kernel, loads: dict[Expr, Rows]) -> Coded | None:
    anchor = kernel.anchor
    assert isinstance(anchor, Contraction)
    depth, dense = anchor.depth, sizes.stride_of(anchor.left.offset, anchor.depth) == 1
    if not anchor.coarse or anchor.batch or anchor.left.dtype is not float32 or not dense:
        return None
    factors = list(_factors(anchor.right))
    for number, steps in enumerate(factors):
        code, zero = steps.args if steps.op == "sub" else (steps, const(0, float32))
        found = _code(code, depth)
        if not found or found[0] not in loads or loads[found[0]].row != of_atom(depth) // (8 // found[1]):
            continue
        scale, *others = factors[:number] + factors[number + 1 :] or [const(1, float32)]
        for other in others:
            scale = Expr("mul", float32, [scale, other])
        for block in (each for each in _BLOCKS if extent(depth) % each == 0):
            inner = sizes.var("inner", block)
            split = Substitution({depth: of_atom(sizes.var("block", extent(depth) // block)) * block + of_atom(inner)})
            if inner not in split(zero).variables | split(scale).variables:
                return Coded(*found, zero, scale, block)
    return None


class BlockSchedule(DecodingSchedule):
    """In scratch memory, a block of a row is its bytes, their scale, and their sum times that scale."""

    parameter_count = 1

    def __init__(self, kernel: Kernel, target: Target, loads: dict[Expr, Rows], coded: Coded) -> None:
        super().__init__(kernel, target, loads)
        self.coded, self.helpers, self.planes = coded, (), 8 // coded.bits
        self.packings[coded.bytes.tag] = self.packings[coded.bytes.tag]._replace(group=4)
        self.blocks, self.block_bytes = evaluate(self.depth, {}) // coded.block, coded.block + 8
        self.row_bytes = padded(self.blocks * self.block_bytes)
        self.number = sizes.var("block", self.blocks)
        at_start = Substitution({self.anchor.depth: of_atom(self.number) * coded.block})
        self.zero, self.scale = (at_start(self.in_panel(each)) for each in (coded.zero, coded.scale))

    def launch(self, dims: Dims, threads: Number) -> Launch:
        rows, columns = counted(extent(*self.anchor.rows), dims), counted(extent(self.anchor.column), dims)
        block_rows = padded(maximum(ceildiv(rows, maximum(ceildiv(rows, _MAX_BLOCK_ROWS), 1)), 1), _TILE_ROWS)
        scratch = padded(_TILE_ROWS * self.panels.row_bytes) + block_rows * self.row_bytes
        return Launch(ceildiv(rows, block_rows) * ceildiv(columns, self.panels.width), scratch, (block_rows,))

    def emit(self, f: Function, frame: Frame) -> None:
        origin, (block_rows,), sums = frame.origin, frame.parameters, frame.scratch
        rounded = f.at(frame.scratch, padded(_TILE_ROWS * self.panels.row_bytes), "i8")
        panels = ceildiv(origin.size(extent(self.anchor.column)), self.panels.width)
        for unit in f.loop(frame.begin, frame.end):
            block, panel = divmod(unit, panels)
            first = block * block_rows
            rows = f.minimum(origin.size(extent(*self.anchor.rows)) - first, block_rows)
            with frame.unless_prepared(block):
                for row in f.loop(0, rows):
                    start = origin.at_offset(self.anchor.rows, first + row).at({self.anchor.depth: 0})
                    self._round(f, self.row_address(start), f.at(rounded, row * self.row_bytes, "i8"))
            whole = rows // _TILE_ROWS * _TILE_ROWS
            for height, begin, end in ((_TILE_ROWS, 0, whole), (1, whole, rows)):
                for row in f.loop(begin, end, height):
                    self.epilogue.prefetch(origin, first + row, height, panel)
                    self._tile(self.at_panel(origin, panel), f.at(rounded, row * self.row_bytes, "i8"), height, sums)
                    self.epilogue.from_memory(origin, first + row, height, panel, sums)

    def _round(self, f: Function, row: Value, out: Value) -> None:
        size, planes = self.coded.block, self.planes
        words = range(0, size, 4 * planes)
        order = [word + byte * planes + plane for word in words for plane in range(planes) for byte in range(4)]
        for number in f.loop(0, self.blocks):
            x = f.load(f.at(row, number * size, "float"), "float", size)
            # As integers, magnitudes keep their order, and NaN is the largest. So it reaches the result.
            peak = f.maximum(across_lanes(x.convert("bitcast", "i32") & 0x7FFFFFFF, f.maximum), 1 << 26)
            scale = peak.convert("bitcast", "float") * (1 / 127)
            levels = f.fma(x, f.constant(1, "float") / scale, _ROUNDER).convert("bitcast", "i32") << 24 >> 24
            place, narrow = f.at(out, number * self.block_bytes, "i8"), levels.convert("trunc", "i8")
            f.store(f.shuffle(narrow, narrow, order), place)
            total = across_lanes(levels, lambda a, b: a + b).convert("sitofp", "float")
            f.store(scale, f.at(place, size, "i8"))
            f.store(total * scale, f.at(place, size + 4, "i8"))

    def _tile(self, panel: Point, rounded: Value, height: int, sums: Value) -> None:
        """The integer sums of a block fill the registers, so a tall tile keeps its totals in memory."""
        f, panels, lanes, size = panel.f, self.panels, self.panels.lanes, self.coded.block
        cells = [(row, vector) for row in range(height) for vector in range(panels.vectors)]
        places = {(row, vector): f.at(sums, row * panels.width + vector * lanes, "float") for row, vector in cells}
        held = {cell: f.variable(0, "float", lanes) for cell in cells if height == 1}
        for cell in () if held else cells:
            f.store(f.constant(0, "float", lanes), places[cell])
        columns = self.columns_at(panel)
        for each in columns:
            each.hoist([self.zero, self.scale])
        for number in f.loop(0, self.blocks, carry=list(held.values())):
            start = f.at(rounded, number * self.block_bytes, "i8")
            rows = [f.at(start, row * self.row_bytes, "i8") for row in range(height)]
            dots = self._dots(f, panel.buffers[self.coded.bytes.tag], number, rows)
            for vector, column in enumerate(each.at({self.number: number}) for each in columns):
                scale = column.value(self.scale)
                offset = -column.value(self.zero) * scale
                for row, address in enumerate(rows):
                    own, own_sum = (f.load(f.at(address, size + at, "i8"), "float") for at in (0, 4))
                    cell = row, vector
                    total = held[cell].value if held else f.load(places[cell], "float", lanes)
                    total = f.fma(dots[cell].convert("sitofp", "float"), scale * own, f.fma(offset, own_sum, total))
                    if held:
                        held[cell].value = total
                    else:
                        f.store(total, places[cell])
        for cell, variable in held.items():
            f.store(variable.value, places[cell])

    def _dots(self, f: Function, codes: Value, number: Int, rows: Sequence[Value]) -> dict[tuple[int, int], Value]:
        """One block's sums, by row and vector."""
        panels, lanes, bits = self.panels, self.panels.lanes, self.coded.bits
        words, summer = self.coded.block * bits // 32, small_byte_sums(bits, self.coded.block, self.target)
        start, mask = f.at(codes, number * (words * panels.width), "i32"), ((1 << bits) - 1) * 0x01010101
        totals = {(row, n): Variable(summer.zero(f)) for row in range(len(rows)) for n in range(panels.vectors)}
        if len(rows) == 1:
            for byte in range(0, 4 * words * panels.width, CACHE_LINE):
                f.prefetch(f.at(start, _PREFETCH_BYTES + byte, "i8"), level=1)
        # Unrolled, a tall tile would be reordered until it spills.
        for word in range(words) if len(rows) == 1 else f.loop(0, words, carry=list(totals.values())):
            line = f.at(start, word * panels.width, "i32")
            packed = [f.load(f.at(line, vector * lanes, "i32"), "i32", lanes) for vector in range(panels.vectors)]
            for plane in range(self.planes):
                weights = [f.binary("lshr", each, plane * bits) & mask for each in packed]
                for row, address in enumerate(rows):
                    levels = f.like(f.get(f.at(address, word * self.planes, "i32"), plane, "i32"), "i32", lanes)
                    for vector, each in enumerate(weights):
                        totals[row, vector].value = summer.add(each, levels, totals[row, vector].value)
        return {cell: summer.finish(total.value) for cell, total in totals.items()}
