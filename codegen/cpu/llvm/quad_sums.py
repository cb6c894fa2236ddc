"""The quickest exact way, on each target, to sum the products of quads of codes and quads of levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.dot_products import (
    byte_pairs,
    has_byte_pairs,
    has_only_word_pairs,
    parts_of,
    signed_dot,
    viewed,
    word_pairs,
)
from hybrid.codegen.cpu.llvm.emitter import Value
from hybrid.codegen.cpu.targets import Target


class QuadSums(NamedTuple):
    """Levels lie within 127 of 0. Codes are unsigned, but for those of 8 bits."""

    add: Callable[[Value, Sequence[Value], Sequence[Value]], Value]  # of a total, codes and levels
    span: int = 1  # the quads that `add` takes
    signed: bool = False  # codes count as they are. Otherwise those of 8 bits count as 128 more


def quad_sums(bits: int, quads: int, target: Target) -> QuadSums:
    """For runs of at most `quads`."""
    if "dotprod" in target.features:
        return QuadSums(lambda total, codes, levels: signed_dot(codes[0], levels[0], total), signed=bits == 8)
    if has_byte_pairs(target) and has_only_word_pairs(target):
        return _in_pairs(bits, quads, target)

    def add_quad(total: Value, codes: Sequence[Value], levels: Sequence[Value]) -> Value:
        unsigned = codes[0] ^ 0x80808080 if bits == 8 else codes[0]
        for part in parts_of(4, target):
            total = part.multiply_add(part.left(unsigned), part.right(levels[0]), total)
        return total

    return QuadSums(add_quad)


def _in_pairs(bits: int, quads: int, target: Target) -> QuadSums:
    """Products are added in 16 bits for as long as they cannot overflow."""

    def add_quads(total: Value, codes: Sequence[Value], levels: Sequence[Value]) -> Value:
        pairs = reduce(add, map(_signed_pairs if bits == 8 else byte_pairs, codes, levels))
        return total + word_pairs(pairs, total.function.constant(1, "i16", pairs.lanes), target)

    largest_pair = 2 * 127 * min((1 << bits) - 1, 128)
    return QuadSums(add_quads, min(quads, 1 << (0x7FFF // largest_pair).bit_length() - 1), signed=bits == 8)


def _signed_pairs(quad: Value, levels: Value) -> Value:
    """The instruction wants one side unsigned, so the codes' signs move to the levels."""
    f, codes, levels = quad.function, viewed(quad, "i8"), viewed(levels, "i8")
    if codes.lanes == 32:
        signed = f.instruction("llvm.x86.avx2.psign.b", "i8", 32, levels, codes)
    else:
        signed = f.select(codes < 0, -levels, levels)
    return byte_pairs(viewed(f.select(codes < 0, -codes, codes), "i32"), viewed(signed, "i32"))
