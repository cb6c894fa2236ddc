"""How an x86-64 CPU reports its features, under LLVM's names. Both the runtime and a C library ask it."""

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x80000000  # the first of the second range of leaves
HAS_XGETBV = 1 << 27  # in ECX of leaf 1
_YMM, _ZMM = 0x06, 0xE6  # the bits by which XGETBV says that the operating system saves these registers

# Each one's leaf, subleaf, register and bit in CPUID, and the registers that must be saved.
FLAGS = {
    "sse2": (1, 0, EDX, 26, 0),
    "sse3": (1, 0, ECX, 0, 0),
    "ssse3": (1, 0, ECX, 9, 0),
    "sse4.1": (1, 0, ECX, 19, 0),
    "sse4.2": (1, 0, ECX, 20, 0),
    "popcnt": (1, 0, ECX, 23, 0),
    "movbe": (1, 0, ECX, 22, 0),
    "avx": (1, 0, ECX, 28, _YMM),
    "fma": (1, 0, ECX, 12, _YMM),
    "f16c": (1, 0, ECX, 29, _YMM),
    "lzcnt": (EXTENDED + 1, 0, ECX, 5, 0),
    "bmi": (7, 0, EBX, 3, 0),
    "bmi2": (7, 0, EBX, 8, 0),
    "avx2": (7, 0, EBX, 5, _YMM),
    "avxvnni": (7, 1, EAX, 4, _YMM),
    "avx512f": (7, 0, EBX, 16, _ZMM),
    "avx512dq": (7, 0, EBX, 17, _ZMM),
    "avx512cd": (7, 0, EBX, 28, _ZMM),
    "avx512bw": (7, 0, EBX, 30, _ZMM),
    "avx512vl": (7, 0, EBX, 31, _ZMM),
    "avx512vnni": (7, 0, ECX, 11, _ZMM),
    "avx512bf16": (7, 1, EAX, 5, _ZMM),
}
LEAVES = tuple(dict.fromkeys((leaf, subleaf) for leaf, subleaf, *_ in FLAGS.values()))
