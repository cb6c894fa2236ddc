"""The instructions that this CPU has and its operating system has enabled, by LLVM's names, without loading LLVM."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from hybrid.runtime.cpu.code_memory import reserve, seal

# push rbx; mov r8, rcx; mov eax, [r8]; mov ecx, [r8+8]
_BEFORE = bytes.fromhex("53 4989c8 418b00 418b4808")
# mov [r8], eax; mov [r8+4], ebx; mov [r8+8], ecx; mov [r8+12], edx; pop rbx; ret
_AFTER = bytes.fromhex("418900 41895804 41894808 4189500c 5b c3")
_CPUID, _XGETBV = b"\x0f\xa2", b"\x0f\x01\xd0"
_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM = 0x06, 0xE6  # the registers that the system must save, as XGETBV reports them
_HAS_XGETBV = 1 << 27

# Each one's leaf, subleaf, register and bit in CPUID, and the registers that it needs.
_X86 = {
    "sse2": (1, 0, _EDX, 26, 0),
    "fma": (1, 0, _ECX, 12, _YMM),
    "movbe": (1, 0, _ECX, 22, 0),
    "avx": (1, 0, _ECX, 28, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "bmi": (7, 0, _EBX, 3, 0),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "bmi2": (7, 0, _EBX, 8, 0),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512cd": (7, 0, _EBX, 28, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "avx512bf16": (7, 1, _EAX, 5, _ZMM),
    "lzcnt": (0x80000001, 0, _ECX, 5, 0),
}


def _instruction(code: bytes) -> Callable[[int, int], list[int]]:
    """As a function from eax and ecx to the four registers."""
    function = _BEFORE + code + _AFTER
    seal(address := reserve(len(function)), function)
    native = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(address)

    def run(eax: int, ecx: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
        native(registers, None, None, registers)  # rcx is the first argument on Windows, and the fourth elsewhere
        return list(registers)

    return run


def x86_features() -> dict[str, bool]:
    cpuid = _instruction(_CPUID)
    last_basic, last_extended = cpuid(0, 0)[_EAX], cpuid(0x80000000, 0)[_EAX]
    leaves = {(leaf, 0): cpuid(leaf, 0) for leaf in (1, 7) if leaf <= last_basic}
    if (7, 0) in leaves and leaves[7, 0][_EAX] >= 1:
        leaves[7, 1] = cpuid(7, 1)
    if last_extended >= 0x80000001:
        leaves[0x80000001, 0] = cpuid(0x80000001, 0)
    saved = _instruction(_XGETBV)(0, 0)[_EAX] if leaves[1, 0][_ECX] & _HAS_XGETBV else 0
    return {
        name: (leaf, subleaf) in leaves and bool(leaves[leaf, subleaf][register] >> bit & 1) and saved & needs == needs
        for name, (leaf, subleaf, register, bit, needs) in _X86.items()
    }


def arm_features() -> dict[str, bool]:
    """Every AArch64 has NEON, and NumPy has asked the system about the dot product."""
    found = np.show_config("dicts")["SIMD Extensions"]
    return {"neon": True, "dotprod": "ASIMDDP" in (*found.get("baseline", ()), *found.get("found", ()))}
