"""What the CPU that runs the library can do, as a bit for each of `FEATURES`."""

from __future__ import annotations

from hybrid.codegen.cpu.cpuid import EAX, ECX, EXTENDED, FLAGS, HAS_XGETBV, LEAVES
from hybrid.codegen.cpu.library.writing import Body, Module, bytes_literal
from hybrid.codegen.cpu.llvm.emitter import Value, Variable
from hybrid.codegen.cpu.targets import Target

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 20
FEATURES = (*FLAGS, "dotprod")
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
    names = {*target.features, *(_BEFORE_AVX if "avx" in target.features else ())} - {"neon"}  # which every AArch64 has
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

    highest = {first: ask(first)[EAX] for first in (0, EXTENDED)}  # a leaf past these gives another's answer
    answers = {leaves: ask(*leaves) for leaves in LEAVES}
    saved = Variable(f.i32(0))
    with f.when((answers[1, 0][ECX] & HAS_XGETBV).ne(0), [saved]):
        saved.value = f.here("call x86_64_sysvcc i32 @xgetbv()", "i32")
    found = f.constant(0, "i64")
    for number, (leaf, subleaf, register, bit, needs) in enumerate(FLAGS.values()):
        usable = (highest[leaf & EXTENDED] >= leaf) & (saved.value & needs).eq(needs)
        found |= f.select(usable, answers[leaf, subleaf][register] >> bit & 1, 0) << number
    return found


def linux_arm_features(f: Body) -> Value:
    capabilities: Value = f.call("getauxval", _AT_HWCAP, result="i64")
    return (capabilities >> _HWCAP_ASIMDDP & 1) << FEATURES.index("dotprod")
