"""The multiply-add of each type. A 32-bit lane holds one float, or two bfloat16 or four bytes along the depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Value, vector_type
from hybrid.codegen.cpu.targets import Target

_BITS = {"i8": 8, "i16": 16, "bfloat": 16, "i32": 32}
_WORD_PAIRS = {
    "avx512": "llvm.x86.avx512.pmaddw.d.512",
    "avx2": "llvm.x86.avx2.pmadd.wd",
    "sse": "llvm.x86.sse2.pmadd.wd",
}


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


def _viewed(vector: Value, element: str) -> Value:
    """The same bits in lanes of another width."""
    lanes = vector.lanes * _BITS[vector.element] // _BITS[element]
    return vector.function.pure(f"bitcast {vector} to {vector_type(element, lanes)}", element, lanes, [vector])


def _call(name: str, like: Value, *arguments: Value) -> Value:
    f = like.function
    return f.pure(f.call_text(name, like.type, arguments), like.element, like.lanes, arguments)


def _instruction(name: str, element: str) -> Part:
    def multiply_add(left: Value, right: Value, total: Value) -> Value:
        return _call(name, total, total, _viewed(left, element), _viewed(right, element))

    return Part(multiply_add)


def _bfloat16_pairs(target: Target) -> list[Part]:
    if "avx512bf16" in target.features:
        return [_instruction("llvm.x86.avx512bf16.dpbf16ps.512", "bfloat")]

    def multiply_add(left: Value, right: Value, total: Value) -> Value:
        return total.function.fma(left.convert("bitcast", "float"), right.convert("bitcast", "float"), total)

    return [Part(multiply_add, half, half) for half in (lambda words: words << 16, lambda words: words & -0x10000)]


def _byte_quads(target: Target) -> list[Part]:
    """The left bytes are unsigned, and the right ones signed."""
    if not {"avx512vnni", "avxvnni"}.isdisjoint(target.features):
        return [_instruction(f"llvm.x86.avx512.vpdpbusd.{8 * target.vector_bytes}", "i8")]

    def add_pairs(left: Value, right: Value, total: Value) -> Value:
        return total + _call(_WORD_PAIRS[target.isa], total, _viewed(left, "i16"), _viewed(right, "i16"))

    def every_other_byte(shift: int) -> Part:
        return Part(
            add_pairs,
            lambda words: words >> shift & 0x00FF00FF,
            lambda words: _viewed(_viewed(words, "i16") << 8 - shift >> 8, "i32"),
        )

    def one_byte(shift: int) -> Part:
        return Part(
            lambda left, right, total: total + left * right,
            lambda words: words >> shift & 0xFF,
            lambda words: words << 24 - shift >> 24,
        )

    return list(map(every_other_byte, (0, 8)) if target.isa in _WORD_PAIRS else map(one_byte, (0, 8, 16, 24)))
