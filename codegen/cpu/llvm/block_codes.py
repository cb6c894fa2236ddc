"""Decodes the blocks of `ir/ops/panels.py`. A lane is a column, and its 32 bits hold a *quad*: four codes in a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.dot_products import viewed
from hybrid.codegen.cpu.llvm.emitter import Int, Value
from hybrid.codegen.cpu.llvm.scalar_ops import widened_halves
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.ops.gguf_types import NONLINEAR_LEVELS
from hybrid.ir.ops.panels import FLOAT_SLICE, FORMATS

_BYTE_SHUFFLES = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}  # by the words in a vector


class Group(NamedTuple):
    quads: Sequence[Value]
    scale: Value
    offset: Value | None = None


class Block(NamedTuple):
    """`lanes` columns of a panel's block. Places are those of the file's own block, in bytes."""

    kind: str
    start: Value
    column: Int
    lanes: int
    target: Target

    def _load(self, place: int, element: str) -> Value:
        f = self.start.function
        items = f.at(f.at(self.start, self.column, element), FORMATS[self.kind].place(place), "i8")
        return f.load(items, element, self.lanes)

    def half(self, place: int) -> Value:
        return widened_halves(self._load(place, "i16"), self.target)

    def word(self, place: int) -> Value:
        return self._load(place, "i32")

    def words(self, place: int, count: int = 8) -> list[Value]:
        return [self.word(place + 4 * number) for number in range(count)]

    def bits(self, place: int, first: int = 0, count: int = 8) -> Value:
        """Some bits of a byte, in a field of words that starts at a multiple of 4."""
        return self.word(place - place % 4) >> 8 * (place % 4) + first & (1 << count) - 1

    def floats(self) -> list[Value]:
        if self.kind == "F16":
            return [self.half(2 * number) for number in range(FLOAT_SLICE)]
        if self.kind == "F32":
            return [word.convert("bitcast", "float") for word in self.words(0)]
        return [half.convert("bitcast", "float") for word in self.words(0, 4) for half in (word << 16, word & -0x10000)]

    def groups(self, number: int) -> list[Group]:
        """Those of one of the block's slices."""
        return _DECODERS[self.kind](self, number)


def _picked(words: Sequence[Value], first: int, count: int, to: int = 0) -> list[Value]:
    """`count` bits of each byte, moved from bit `first` to bit `to`."""
    moved = (word.function.binary("lshr", word, first - to) if first >= to else word << to - first for word in words)
    return [word & ((1 << count) - 1 << to) * 0x01010101 for word in moved]


def _joined(low: Sequence[Value], high: Sequence[Value]) -> list[Value]:
    return [a | b for a, b in zip(low, high, strict=True)]


def _nibbles(block: Block, place: int) -> list[Value]:
    words = block.words(place, 4)
    return _picked(words, 0, 4) + _picked(words, 4, 4)


def _five_bits(block: Block, place: int) -> list[Value]:
    fifths = block.word(place)
    return _joined(_nibbles(block, place + 4), [_picked([fifths], quad, 1, 4)[0] for quad in range(8)])


def _nonlinear(quad: Value, target: Target) -> Value:
    f, codes = quad.function, viewed(quad, "i8")
    if "avx2" in target.features and quad.lanes in _BYTE_SHUFFLES:
        table = f.constants(NONLINEAR_LEVELS * (quad.lanes // 4), "i8")
        return viewed(f.instruction(_BYTE_SHUFFLES[quad.lanes], "i8", codes.lanes, table, codes), "i32")
    values = [f.constant(each, "i8", codes.lanes) for each in NONLINEAR_LEVELS]
    for bit in (1, 2, 4, 8):
        values = [f.select((codes & bit).eq(0), *pair) for pair in zip(values[::2], values[1::2], strict=True)]
    return viewed(values[0], "i32")


def _times(half: Value, factor: Value) -> Value:
    return half * factor.convert("sitofp", "float")


def _q2_k(block: Block, number: int) -> list[Group]:
    quads = _picked(block.words(16 + number // 4 * 32), number % 4 * 2, 2)
    scale, least = block.half(80), -block.half(82)
    return [
        Group(quads[4 * half : 4 * half + 4], _times(scale, block.bits(at, 0, 4)), _times(least, block.bits(at, 4, 4)))
        for half, at in enumerate((2 * number, 2 * number + 1))
    ]


def _q3_k(block: Block, number: int) -> list[Group]:
    low = _picked(block.words(32 + number // 4 * 32), number % 4 * 2, 2)
    quads, scale = _joined(low, _picked(block.words(0), number, 1, 2)), block.half(108)
    factors = (
        block.bits(96 + at % 8, at // 8 * 4, 4) | block.bits(104 + at % 4, at // 4 * 2, 2) << 4
        for at in (2 * number, 2 * number + 1)
    )
    return [Group(quads[4 * half : 4 * half + 4], _times(scale, each - 32)) for half, each in enumerate(factors)]


def _with_six_bit_scales(block: Block, number: int, quads: Sequence[Value]) -> list[Group]:
    def factor(which: int) -> Value:
        if number < 4:
            return block.bits(4 + 4 * which + number, 0, 6)
        return block.bits(8 + number, 4 * which, 4) | block.bits(4 * which + number, 6, 2) << 4

    return [Group(quads, _times(block.half(0), factor(0)), -_times(block.half(2), factor(1)))]


def _q4_k(block: Block, number: int) -> list[Group]:
    return _with_six_bit_scales(block, number, _picked(block.words(16 + number // 2 * 32), number % 2 * 4, 4))


def _q5_k(block: Block, number: int) -> list[Group]:
    low = _picked(block.words(48 + number // 2 * 32), number % 2 * 4, 4)
    return _with_six_bit_scales(block, number, _joined(low, _picked(block.words(16), number, 1, 4)))


def _q6_k(block: Block, number: int) -> list[Group]:
    low = _picked(block.words(number // 4 * 64 + number % 2 * 32), number % 4 // 2 * 4, 4)
    quads = _joined(low, _picked(block.words(128 + number // 4 * 32), number % 4 * 2, 2, 4))
    scale, factors = block.half(208), block.word(192 + number // 2 * 4)
    return [
        Group(quads[4 * half : 4 * half + 4], _times(scale, factors << 24 - 8 * (number % 2 * 2 + half) >> 24))
        for half in (0, 1)
    ]


_DECODERS: dict[str, Callable[[Block, int], list[Group]]] = {
    "Q8_0": lambda block, _: [Group(block.words(2), block.half(0))],
    "Q4_0": lambda block, _: [Group(_nibbles(block, 2), block.half(0))],
    "Q4_1": lambda block, _: [Group(_nibbles(block, 4), block.half(0), block.half(2))],
    "Q5_0": lambda block, _: [Group(_five_bits(block, 2), block.half(0))],
    "Q5_1": lambda block, _: [Group(_five_bits(block, 4), block.half(0), block.half(2))],
    "IQ4_NL": lambda block, _: [Group([_nonlinear(each, block.target) for each in _nibbles(block, 2)], block.half(0))],
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
