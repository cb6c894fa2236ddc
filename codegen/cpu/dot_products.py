"""Multiply-adds of narrow types. Each 32-bit lane holds two bfloat16 or four bytes, neighbours along the depth."""

from __future__ import annotations

from hybrid.codegen.cpu.emitter import Value, vector_type
from hybrid.codegen.cpu.targets import Target

_WORD_PAIRS = {
    "avx512": "llvm.x86.avx512.pmaddw.d.512",
    "avx2": "llvm.x86.avx2.pmadd.wd",
    "sse": "llvm.x86.sse2.pmadd.wd",
}


def _split(words: Value, element: str, parts: int) -> Value:
    lanes = words.lanes * parts
    return words.function.pure(f"bitcast {words} to {vector_type(element, lanes)}", element, lanes, [words])


def _call(name: str, like: Value, *arguments: Value) -> Value:
    f = like.function
    return f.pure(f.call_text(name, like.type, arguments), like.element, like.lanes, arguments)


def bfloat16_pairs(left: Value, right: Value, total: Value, target: Target) -> Value:
    f = total.function
    if "avx512bf16" in target.features:
        return _call(
            "llvm.x86.avx512bf16.dpbf16ps.512", total, total, _split(left, "bfloat", 2), _split(right, "bfloat", 2)
        )
    for a, b in ((left << 16, right << 16), (left & -0x10000, right & -0x10000)):
        total = f.fma(a.convert("bitcast", "float"), b.convert("bitcast", "float"), total)
    return total


def byte_quads(left: Value, right: Value, total: Value, target: Target) -> Value:
    """The left bytes are unsigned, and the right ones signed."""
    f = total.function
    if not {"avx512vnni", "avxvnni"}.isdisjoint(target.features):
        return _call(
            f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, _split(left, "i8", 4), _split(right, "i8", 4)
        )
    if target.isa in _WORD_PAIRS:
        a, b = _split(left, "i16", 2), _split(right, "i16", 2)
        for pair in ((a & 0xFF, b << 8 >> 8), (f.binary("lshr", a, 8), b >> 8)):
            total += _call(_WORD_PAIRS[target.isa], total, *pair)
        return total
    for shift in (0, 8, 16, 24):
        total += (left >> shift & 0xFF) * (right << 24 - shift >> 24)
    return total
