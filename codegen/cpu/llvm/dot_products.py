"""The multiply-add of each type. A 32-bit lane holds one float, or two bfloat16 or four bytes along the depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.emitter import BITS, Function, Value, vector_type
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import int32

_WORD_PAIRS = {
    "avx512": "llvm.x86.avx512.pmaddw.d.512",
    "avx2": "llvm.x86.avx2.pmadd.wd",
    "sse": "llvm.x86.sse2.pmadd.wd",
}
_BYTE_PAIRS = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}  # by the words in a vector
_VNNI = frozenset({"avx512vnni", "avxvnni"})


class Part(NamedTuple):
    """Without an instruction for a whole dot product, it takes several parts that each pick from both words."""

    multiply_add: Callable[[Value, Value, Value], Value]  # of left, right and the total
    left: Callable[[Value], Value] = lambda words: words
    right: Callable[[Value], Value] = lambda words: words


def parts_of(group: int, target: Target) -> list[Part]:
    """`group` is the number of operands in a lane."""
    if group == 1:
        return [Part(lambda left, right, total: total.function.fma(left, right, total))]
    return _bfloat16_pairs(target) if group == 2 else _byte_quads(target)


def viewed(vector: Value, element: str) -> Value:
    """The same bits in lanes of another width."""
    if vector.element == element:
        return vector
    lanes = vector.lanes * BITS[vector.element] // BITS[element]
    return vector.function.pure(f"bitcast {vector} to {vector_type(element, lanes)}", element, lanes, [vector])


def has_only_word_pairs(target: Target) -> bool:
    """Whether it has `word_pairs`, but no whole dot product of bytes."""
    return target.isa in _WORD_PAIRS and _VNNI.isdisjoint(target.features)


def word_pairs(a: Value, b: Value, target: Target) -> Value:
    """The sums of neighbouring products of signed 16-bit words, in 32 bits."""
    operands = viewed(a, "i16"), viewed(b, "i16")
    return a.function.instruction(_WORD_PAIRS[target.isa], "i32", target.vector_bytes // 4, *operands)


def has_byte_pairs(target: Target) -> bool:
    return "avx2" in target.features


def byte_pairs(unsigned: Value, signed: Value) -> Value:
    """The sums of neighbouring products of the bytes in 32-bit lanes. They saturate at 16 bits."""
    operands = viewed(unsigned, "i8"), viewed(signed, "i8")
    return signed.function.instruction(_BYTE_PAIRS[signed.lanes], "i16", 2 * signed.lanes, *operands)


def _dot(name: str, element: str) -> Part:
    """A whole dot product in one instruction."""

    def multiply_add(left: Value, right: Value, total: Value) -> Value:
        operands = total, viewed(left, element), viewed(right, element)
        return total.function.instruction(name, total.element, total.lanes, *operands)

    return Part(multiply_add)


signed_dot = _dot("llvm.aarch64.neon.sdot.v4i32.v16i8", "i8").multiply_add  # NEON's: both operands are signed


def _bfloat16_pairs(target: Target) -> list[Part]:
    if "avx512bf16" in target.features:
        return [_dot("llvm.x86.avx512bf16.dpbf16ps.512", "bfloat")]

    def multiply_add(left: Value, right: Value, total: Value) -> Value:
        return total.function.fma(left.convert("bitcast", "float"), right.convert("bitcast", "float"), total)

    return [Part(multiply_add, half, half) for half in (lambda words: words << 16, lambda words: words & -0x10000)]


def _byte_quads(target: Target) -> list[Part]:
    """The left bytes are unsigned, and the right ones signed."""
    if not _VNNI.isdisjoint(target.features):
        return [_dot(f"llvm.x86.avx512.vpdpbusd.{8 * target.vector_bytes}", "i8")]

    def add_pairs(left: Value, right: Value, total: Value) -> Value:
        return total + word_pairs(left, right, target)

    def every_other_byte(shift: int) -> Part:
        return Part(
            add_pairs,
            lambda words: words >> shift & 0x00FF00FF,
            lambda words: viewed(viewed(words, "i16") << 8 - shift >> 8, "i32"),
        )

    def one_byte(shift: int) -> Part:
        return Part(
            lambda left, right, total: total + left * right,
            lambda words: words >> shift & 0xFF,
            lambda words: words << 24 - shift >> 24,
        )

    return list(map(every_other_byte, (0, 8)) if target.isa in _WORD_PAIRS else map(one_byte, (0, 8, 16, 24)))


class ByteSums(NamedTuple):
    """Sums the products of unsigned codes and signed bytes, four in each lane."""

    zero: Callable[[Function], Value]
    add: Callable[[Value, Value, Value], Value]  # of codes, bytes and the total
    finish: Callable[[Value], Value] = lambda total: total  # gives 32 bits in each lane


def small_byte_sums(bits: int, count: int, target: Target) -> ByteSums:
    """For `count` codes of this width, and bytes within 127 of 0. Sums that fit in 16 bits are quicker."""
    parts, fits = _byte_quads(target), ((1 << bits) - 1) * 127 * (count // 2) < 1 << 15
    if fits and has_byte_pairs(target) and has_only_word_pairs(target):
        halves = 2 * target.lanes(int32)
        return ByteSums(
            lambda f: f.constant(0, "i16", halves),
            lambda codes, levels, total: total + byte_pairs(codes, levels),
            lambda total: word_pairs(total, total.function.constant(1, "i16", halves), target),
        )

    def add(codes: Value, levels: Value, total: Value) -> Value:
        for part in parts:
            total = part.multiply_add(part.left(codes), part.right(levels), total)
        return total

    return ByteSums(lambda f: f.constant(0, "i32", target.lanes(int32)), add)
