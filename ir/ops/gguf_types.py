"""GGUF's tensor types as a file holds them. `panels.py` lays their blocks out for the CPU, `packing.py` for the GPU."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.ir.base.dtypes import bfloat16, float16, float32


class Encoding(NamedTuple):
    """A block has its factors at one end, and its codes at the other. A plain float is a factor without codes."""

    number: int  # in a file
    elements: int  # of a block
    size: int  # of a block, in bytes
    factors: slice = slice(0, 0)  # their bytes; beside codes they are float16

    @property
    def codes(self) -> slice:
        return slice(0, self.factors.start) if self.factors.start else slice(self.factors.stop, self.size)


FLOATS = {"F32": float32, "F16": float16, "BF16": bfloat16}
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of IQ4_NL's codes

RUNNABLE = {
    "F32": Encoding(0, 1, 4, slice(0, 4)),
    "F16": Encoding(1, 1, 2, slice(0, 2)),
    "BF16": Encoding(30, 1, 2, slice(0, 2)),
    "Q8_0": Encoding(8, 32, 34, slice(0, 2)),
    "Q4_0": Encoding(2, 32, 18, slice(0, 2)),
    "Q4_1": Encoding(3, 32, 20, slice(0, 4)),
    "Q5_0": Encoding(6, 32, 22, slice(0, 2)),
    "Q5_1": Encoding(7, 32, 24, slice(0, 4)),
    "Q2_K": Encoding(10, 256, 84, slice(80, 84)),
    "Q3_K": Encoding(11, 256, 110, slice(108, 110)),
    "Q4_K": Encoding(12, 256, 144, slice(0, 4)),
    "Q5_K": Encoding(13, 256, 176, slice(0, 4)),
    "Q6_K": Encoding(14, 256, 210, slice(208, 210)),
    "IQ4_NL": Encoding(20, 32, 18, slice(0, 2)),
}
# Of the others, only the sizes are known, so that a file with them can be checked and listed.
ENCODINGS = RUNNABLE | {
    "Q8_K": Encoding(15, 256, 292),
    "IQ2_XXS": Encoding(16, 256, 66),
    "IQ2_XS": Encoding(17, 256, 74),
    "IQ3_XXS": Encoding(18, 256, 98),
    "IQ1_S": Encoding(19, 256, 50),
    "IQ3_S": Encoding(21, 256, 110),
    "IQ2_S": Encoding(22, 256, 82),
    "IQ4_XS": Encoding(23, 256, 136),
    "I8": Encoding(24, 1, 1),
    "I16": Encoding(25, 1, 2),
    "I32": Encoding(26, 1, 4),
    "I64": Encoding(27, 1, 8),
    "F64": Encoding(28, 1, 8),
    "IQ1_M": Encoding(29, 256, 56),
    "TQ1_0": Encoding(34, 256, 54),
    "TQ2_0": Encoding(35, 256, 66),
    "MXFP4": Encoding(39, 32, 17),
    "NVFP4": Encoding(40, 64, 36),
    "Q1_0": Encoding(41, 128, 18),
}
