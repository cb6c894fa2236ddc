"""The instruction sets that we generate code for."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.ir.base.dtypes import DType


class Target(NamedTuple):
    """All that a schedule may assume about the machine."""

    isa: str
    arch: str  # "x86_64", "aarch64", or for the generic target whatever the host is
    features: tuple[str, ...]
    vector_bytes: int  # 0 without a vector unit
    registers: int
    fma: bool

    @property
    def model(self) -> str:
        """LLVM's name for the CPU. It is no real one, so the code depends on the target alone."""
        return {"avx512": "x86-64-v4", "avx2": "x86-64-v3"}.get(self.isa, "")

    @property
    def tile_vectors(self) -> int:
        """The usual width of a register tile. SSE's tile is as wide as AVX2's, so they share packed weights."""
        return 4 if self.registers >= 32 or self.isa == "sse" else 2

    def lanes(self, dtype: DType) -> int:
        """Types narrower than 32 bits count as 32 bits wide, since they mostly meet floats."""
        return max(self.vector_bytes // max(dtype.itemsize, 4), 1)


_AVX2 = ("avx", "avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")  # the x86-64-v3 level

# Best first.
VECTOR_TARGETS = (
    Target("avx512", "x86_64", (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"), 64, 32, True),
    Target("avx2", "x86_64", _AVX2, 32, 16, True),
    Target("sse", "x86_64", ("sse2",), 16, 16, False),
    Target("neon", "aarch64", ("neon",), 16, 32, True),
)
# Dot products of narrow types, which a target gains where the host has them.
EXTENSIONS = {"avx512": ("avx512bf16", "avx512vnni"), "avx2": ("avxvnni",), "neon": ("dotprod",)}
ISAS = (*(target.isa for target in VECTOR_TARGETS), "generic")


def generic_target(arch: str) -> Target:
    return Target("generic", arch, (), 0, 16, False)
