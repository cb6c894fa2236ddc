"""What the CPU that runs the library can do, as a bit for each of `FEATURES`."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.codegen.cpu.library.writing import Body, Module, bytes_literal
from hybrid.codegen.cpu.llvm.emitter import Value, Variable
from hybrid.codegen.cpu.targets import Target

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM = 0x06, 0xE6  # the bits of XCR0 by which the operating system says that it saves these registers
_EXTENDED = 0x80000000
_OSXSAVE = 1 << 27
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 20


class _Flag(NamedTuple):
    leaf: int
    subleaf: int
    register: int
    bit: int
    saved: int = 0


_X86 = {
    "sse3": _Flag(1, 0, _ECX, 0),
    "ssse3": _Flag(1, 0, _ECX, 9),
    "sse4.1": _Flag(1, 0, _ECX, 19),
    "sse4.2": _Flag(1, 0, _ECX, 20),
    "popcnt": _Flag(1, 0, _ECX, 23),
    "movbe": _Flag(1, 0, _ECX, 22),
    "avx": _Flag(1, 0, _ECX, 28, _YMM),
    "fma": _Flag(1, 0, _ECX, 12, _YMM),
    "f16c": _Flag(1, 0, _ECX, 29, _YMM),
    "lzcnt": _Flag(_EXTENDED + 1, 0, _ECX, 5),
    "bmi": _Flag(7, 0, _EBX, 3),
    "bmi2": _Flag(7, 0, _EBX, 8),
    "avx2": _Flag(7, 0, _EBX, 5, _YMM),
    "avxvnni": _Flag(7, 1, _EAX, 4, _YMM),
    "avx512f": _Flag(7, 0, _EBX, 16, _ZMM),
    "avx512dq": _Flag(7, 0, _EBX, 17, _ZMM),
    "avx512cd": _Flag(7, 0, _EBX, 28, _ZMM),
    "avx512bw": _Flag(7, 0, _EBX, 30, _ZMM),
    "avx512vl": _Flag(7, 0, _EBX, 31, _ZMM),
    "avx512vnni": _Flag(7, 0, _ECX, 11, _ZMM),
    "avx512bf16": _Flag(7, 1, _EAX, 5, _ZMM),
}
FEATURES = (*_X86, "dotprod")
_ALWAYS = ("sse2", "neon")
_BEFORE_AVX = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")  # LLVM takes them for granted with it

# LLVM assembles text only for the machine that it runs on, so these few instructions are given as bytes.
_CPUID = (  # void (uint32_t registers[4], uint32_t leaf, uint32_t subleaf)
    "53"  # push rbx
    "89f0 89d1 0fa2"  # mov eax, esi; mov ecx, edx; cpuid
    "8907 895f04 894f08 89570c"  # store eax, ebx, ecx and edx from [rdi] on
    "5b c3"  # pop rbx; ret
)
_XGETBV = "31c9 0f01d0 c3"  # xor ecx, ecx; xgetbv; ret


def needed_by(target: Target) -> int:
    names = {*target.features, *(_BEFORE_AVX if "avx" in target.features else ())}.difference(_ALWAYS)
    return sum(1 << FEATURES.index(name) for name in names)


def define_in_bytes(module: Module, signature: str, code: str) -> None:
    """A function of x86-64 machine code."""
    start = bytes_literal(bytes.fromhex(code))
    module.definitions.append(f"define x86_64_sysvcc {signature} naked nounwind prologue {start} {{ unreachable }}")


def x86_features(f: Body) -> Value:
    """A vector instruction counts only if the operating system saves its registers."""
    define_in_bytes(f.module, "void @cpuid(ptr %registers, i32 %leaf, i32 %subleaf)", _CPUID)
    define_in_bytes(f.module, "i32 @xgetbv()", _XGETBV)
    registers = f.stack("i32", 4)

    def ask(leaf: int, subleaf: int = 0) -> list[Value]:
        f.do(f"call x86_64_sysvcc void @cpuid({registers}, {f.i32(leaf)}, {f.i32(subleaf)})")
        return [f.get(registers, number, "i32").convert("zext", "i64") for number in range(4)]

    highest = {first: ask(first)[_EAX] for first in (0, _EXTENDED)}  # a leaf past these gives another's answer
    answers = {leaves: ask(*leaves) for leaves in dict.fromkeys(flag[:2] for flag in _X86.values())}
    saved = Variable(f.i32(0))
    with f.when((answers[1, 0][_ECX] & _OSXSAVE).ne(0), [saved]):
        saved.value = f.here("call x86_64_sysvcc i32 @xgetbv()", "i32")
    found = f.constant(0, "i64")
    for number, flag in enumerate(_X86.values()):
        usable = (highest[flag.leaf & _EXTENDED] >= flag.leaf) & (saved.value & flag.saved).eq(flag.saved)
        found |= f.select(usable, answers[flag[:2]][flag.register] >> flag.bit & 1, 0) << number
    return found


def linux_arm_features(f: Body) -> Value:
    capabilities: Value = f.call("getauxval", _AT_HWCAP, result="i64")
    return (capabilities >> _HWCAP_ASIMDDP & 1) << FEATURES.index("dotprod")
