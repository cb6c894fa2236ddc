"""The instructions that this CPU has and its operating system has enabled, by LLVM's names, without loading LLVM."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from hybrid.codegen.cpu.cpuid import EAX, ECX, EXTENDED, FLAGS, HAS_XGETBV, LEAVES
from hybrid.runtime.cpu.code_memory import reserve, seal

# push rbx; mov r8, rcx; mov eax, [r8]; mov ecx, [r8+8]
_BEFORE = bytes.fromhex("53 4989c8 418b00 418b4808")
# mov [r8], eax; mov [r8+4], ebx; mov [r8+8], ecx; mov [r8+12], edx; pop rbx; ret
_AFTER = bytes.fromhex("418900 41895804 41894808 4189500c 5b c3")
_CPUID, _XGETBV = b"\x0f\xa2", b"\x0f\x01\xd0"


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
    highest = {first: cpuid(first, 0)[EAX] for first in (0, EXTENDED)}  # a leaf past these gives another's answer
    answers = {leaves: cpuid(*leaves) for leaves in LEAVES}
    saved = _instruction(_XGETBV)(0, 0)[EAX] if answers[1, 0][ECX] & HAS_XGETBV else 0
    return {
        name: leaf <= highest[leaf & EXTENDED] and saved & needs == needs and bool(answers[leaf, sub][word] >> bit & 1)
        for name, (leaf, sub, word, bit, needs) in FLAGS.items()
    }


def arm_features() -> dict[str, bool]:
    """Every AArch64 has NEON, and NumPy has asked the system about the dot product."""
    found = np.show_config("dicts")["SIMD Extensions"]
    return {"neon": True, "dotprod": "ASIMDDP" in (*found.get("baseline", ()), *found.get("found", ()))}
