"""Each pointwise primitive in LLVM IR. Half-precision values are only moved and cast, as 16 bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hybrid.codegen.cpu.llvm import functions
from hybrid.codegen.cpu.llvm.emitter import BITS, Value
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import DType, bfloat16, bool_, float16, float32, float64


def element_type(dtype: DType) -> str:
    """The type in registers."""
    return {bool_: "i1", float32: "float", float64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is bool_ else element_type(dtype)


def _less(a: Value, b: Value, dtype: DType, or_equal: bool = False) -> Value:
    return a.function.compare(("u" if dtype.kind in ("uint", "bool") else "s") + ("le" if or_equal else "lt"), a, b)


def extreme(op: str, a: Value, b: Value, dtype: DType) -> Value:
    """NaN in either operand gives NaN. A failed comparison already keeps `a`, in one instruction."""
    f = a.function
    chosen = f.select(_less(a, b, dtype) if op == "maximum" else _less(b, a, dtype), b, a)
    return f.select(b.ne(b), b, chosen) if b.is_float else chosen


def larger(a: Value, b: Value) -> Value:
    """Of floats, in one instruction. A NaN may lose, so it must reach the result some other way."""
    return a.function.select(b > a, b, a)


def _divide(op: str, a: Value, b: Value, dtype: DType) -> Value:
    """The divisors that would trap, 0 and -1, never reach the instruction."""
    f = a.function
    if a.is_float:
        return f.binary("f" + op, a, b)
    if dtype.kind == "uint":
        return f.select(b.eq(0), 0, f.binary("u" + op, a, f.select(b.eq(0), 1, b)))
    result = f.binary("s" + op, a, f.select(b.eq(0) | b.eq(-1), 1, b))
    return f.select(b.eq(0), 0, f.select(b.eq(-1), -result, result))


def _power(base: Value, exponent: Value, dtype: DType) -> Value:
    f = base.function
    if base.is_float:
        return f.intrinsic("pow", base, exponent)
    lanes = max(base.lanes, exponent.lanes)
    result, square = f.variable(1, base.element, lanes), f.variable(base, base.element, lanes)
    rest = f.variable(exponent, base.element, lanes)
    with f.repeat([result, square, rest]) as again:
        result.value = f.select((rest.value & 1).eq(1), result.value * square.value, result.value)
        square.value, rest.value = square.value * square.value, f.binary("lshr", rest.value, 1)
        again.value = f.any(rest.value.ne(0))
    if dtype.kind == "uint":
        return result.value
    return f.select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result.value)


def _shift(op: str, a: Value, count: Value, dtype: DType) -> Value:
    """As in NumPy, a count past the width shifts everything out."""
    f, width = a.function, BITS[a.element]
    if count.name.isdigit() and int(count.name) < width:  # LLVM would not see through the selects below
        return f.binary("shl" if op == "shl" else "ashr" if dtype.kind == "int" else "lshr", a, count)
    fits = f.compare("ult", count, width)
    if op == "shr" and dtype.kind == "int":
        return a >> f.select(fits, count, width - 1)
    return f.select(fits, f.binary("shl" if op == "shl" else "lshr", a, count), 0)


def _from_half(bits: Value, dtype: DType) -> Value:
    f, wide = bits.function, bits.convert("zext", "i32")
    if dtype is bfloat16:
        return (wide << 16).convert("bitcast", "float")
    magnitude = wide & 0x7FFF
    denormal = (magnitude.convert("sitofp", "float") * 2.0**-24).convert("bitcast", "i32")
    rebiased = (magnitude << 13) + (f.select(magnitude >= 0x7C00, f.constant(224, "i32"), 112) << 23)
    return (f.select(magnitude < 0x400, denormal, rebiased) | (wide & 0x8000) << 16).convert("bitcast", "float")


def _to_half(x: Value, dtype: DType) -> Value:
    """Rounds to nearest, and ties to even."""
    f, bits = x.function, x.convert("bitcast", "i32")
    if dtype is bfloat16:
        return f.select(x.ne(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).convert("trunc", "i16")
    magnitude = bits & 0x7FFFFFFF
    normal = f.minimum((magnitude + (0xFFF - (112 << 23)) + (magnitude >> 13 & 1)) >> 13, 0x7C00)
    denormal = (f.intrinsic("fabs", x) + 0.5).convert("bitcast", "i32") - 0x3F000000  # the sum's last bit is 2**-24
    finite = f.select(magnitude < 113 << 23, denormal, normal)
    return (f.select(x.ne(x), 0x7E00, finite) | bits >> 16 & 0x8000).convert("trunc", "i16")


def _converts_halves(target: Target) -> bool:
    return "f16c" in target.features or target.isa == "neon"


def widened_halves(bits: Value, target: Target) -> Value:
    """Of the bits of float16 numbers, by the target's own instruction if it has one."""
    if not _converts_halves(target):
        return _from_half(bits, float16)
    return bits.convert("bitcast", "half").convert("fpext", "float")


def narrowed_floats(x: Value, target: Target) -> Value:
    """The inverse of `widened_halves`."""
    return x.convert("fptrunc", "half").convert("bitcast", "i16") if _converts_halves(target) else _to_half(x, float16)


def round_to_bfloat16(x: Value, target: Target) -> Value:
    """Like `cast`, but denormals may become 0."""
    if "avx512bf16" not in target.features or x.lanes != 16:
        return _to_half(x, bfloat16)
    return x.function.instruction("llvm.x86.avx512bf16.cvtneps2bf16.512", "bfloat", 16, x).convert("bitcast", "i16")


def cast(x: Value, source: DType, dtype: DType) -> Value:
    if source is dtype:
        return x
    if source.is_half:
        return cast(_from_half(x, source), float32, dtype)
    if dtype.is_half:
        return _to_half(cast(x, source, float32), dtype)
    element, f = element_type(dtype), x.function
    wider = BITS[element] > BITS[x.element]
    if dtype is bool_:
        return x.ne(0)
    if source.is_floating_point and dtype.is_floating_point:
        return x.convert("fpext" if wider else "fptrunc", element)
    if dtype.is_floating_point:
        return x.convert("sitofp" if source.kind == "int" else "uitofp", element)
    if source.is_floating_point:  # through a wide signed type, so that -1.0 wraps to 255 as in NumPy
        through = "i32" if dtype.itemsize < 4 else "i64" if dtype.kind == "uint" else element
        whole = x.convert("fptosi", through)
        if dtype.kind == "uint" and dtype.itemsize == 8:
            whole = f.select(x < 2.0**63, whole, x.convert("fptoui", through))
        return f.pure(f"freeze {whole}", through, whole.lanes, [whole]).convert("trunc", element)
    return x.convert("trunc" if not wider else "sext" if source.kind == "int" else "zext", element)


_PLAIN: dict[str, Callable[..., Value]] = {
    "log": functions.log,
    "tanh": functions.tanh,
    "floor": functions.floor,
    "round": functions.round_to_even,
    "neg": lambda a: -a,
    "not": lambda a: ~a,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "eq": lambda a, b: a.eq(b),
    "where": lambda condition, a, b: condition.function.select(condition, a, b),
}


def pointwise(op: str, args: Sequence[Value], source: DType, dtype: DType, target: Target) -> Value:
    """`source` is the type of the last operand, and `dtype` that of the result."""
    if op in _PLAIN:
        return _PLAIN[op](*args)
    a, b, f = args[0], args[-1], args[0].function
    match op:
        case "exp":
            return functions.exp(a, target)
        case "erf":
            return functions.erf(a, target)
        case "sin" | "cos":
            return functions.wave(op, a)
        case "sqrt" | "atan":
            return f.intrinsic(op, a)
        case "abs":
            return f.intrinsic("fabs", a) if a.is_float else a if dtype.kind == "uint" else f.select(a < 0, -a, a)
        case "div" | "fmod":
            return _divide("div" if op == "div" else "rem", a, b, dtype)
        case "pow":
            return _power(a, b, dtype)
        case "maximum" | "minimum":
            return extreme(op, a, b, dtype)
        case "lt" | "le":
            return _less(a, b, source, or_equal=op == "le")
        case "shl" | "shr":
            return _shift(op, a, b, dtype)
        case "bitcast":
            return a.convert("bitcast", element_type(dtype))
    assert op == "cast", op
    if source is float16 and dtype is not float16:
        return cast(widened_halves(a, target), float32, dtype)
    return cast(a, source, dtype)


def across_lanes(vector: Value, fold: Callable[[Value, Value], Value]) -> Value:
    """Folds a vector's lanes into one scalar, halving it at each step."""
    f = vector.function
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = fold(f.shuffle(vector, vector, range(half)), f.shuffle(vector, vector, range(half, 2 * half)))
    return vector
