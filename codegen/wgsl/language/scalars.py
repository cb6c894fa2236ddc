"""The pointwise primitives in WGSL, on one value or on four lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybrid.codegen.wgsl.language.library import has_function
from hybrid.codegen.wgsl.language.storage import register_type
from hybrid.ir.base.dtypes import DType, Number, bool_, float16, float32, uint32, uint64
from hybrid.ir.base.errors import DeviceError
from hybrid.ir.kernel.expressions import fold_identity


class Value(NamedTuple):
    """WGSL text, and whether it is a vector of four lanes."""

    text: str
    wide: bool = False

    def widened(self, wide: bool = True) -> str:
        return f"vec4({self.text})" if wide and not self.wide else self.text

    def lane(self, number: int) -> Value:
        return Value(f"{self.text}.{'xyzw'[number]}") if self.wide else self


# Whatever is missing here, or needs more care for some type, is `<operation>_<type>` in library.wgsl.
_BUILT_IN = {
    "floor": "floor({0})",
    "round": "round({0})",
    "neg": "-{0}",
    "abs": "abs({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "not": "~{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "eq": "{0} == {1}",
    "lt": "({0} < {1})",  # bare, `a < b, c > d` would parse as a template
    "le": "{0} <= {1}",
}
_SPECIAL = {
    "u32": {"neg": "~{0} + 1u"},
    "bool": {
        "not": "!{0}",
        "xor": "{0} != {1}",
        "maximum": "{0} | {1}",
        "minimum": "{0} & {1}",
        "lt": "!{0} & {1}",
        "le": "!{0} | {1}",
    },
}
_COMPARISONS = ("eq", "lt", "le")


def type_name(dtype: DType, wide: bool) -> str:
    return f"vec4<{register_type(dtype)}>" if wide else register_type(dtype)


def literal(value: Number, dtype: DType) -> Value:
    match register_type(dtype):
        case "bool":
            return Value("true" if value else "false")
        case "u32":
            return Value(f"{value}u")
        case "i32":
            return Value(f"{value}i" if value >= 0 and fitting(int(value)) >= 0 else f"i32({fitting(int(value))})")
    number = np.float32(value)
    # Nine digits of the largest float are a larger number, which Tint refuses.
    if np.finfo(np.float32).tiny <= abs(number) < np.finfo(np.float32).max or number.view(np.uint32) == 0:
        return Value(f"{float(number):.9g}f" if number >= 0 else f"({float(number):.9g}f)")
    return Value(f"from_bits({number.view(np.uint32):#x}u)")


def is_checked(dtype: DType) -> bool:
    """Whether it is a 64-bit integer, which the GPU holds in 32 bits for as long as it fits."""
    return dtype.is_integer and dtype.itemsize == 8


def fits(value: int) -> bool:
    return -(2**31) <= value < 2**31


def fitting(value: int) -> int:
    if not fits(value):
        raise DeviceError(f"the integer {value} does not fit in the 32 bits that the GPU computes with")
    return value


def identity(fold: str, dtype: DType) -> Number:
    """What leaves a fold unchanged, among the values that the GPU can hold."""
    value = fold_identity(fold, dtype)
    return max(-(2**31), min(value, 2**31 - 1)) if is_checked(dtype) else value


def call(function: str, *operands: Value) -> Value:
    """A function of the library, lane by lane if any operand is wide."""
    wide = any(operand.wide for operand in operands)
    name = f"{function}_x4" if wide else function
    return Value(f"{name}({', '.join(operand.widened(wide) for operand in operands)})", wide)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    wide = condition.wide or if_true.wide or if_false.wide
    return Value(f"select({if_false.widened(wide)}, {if_true.widened(wide)}, {condition.text})", wide)


def operate(op: str, dtype: DType, operands: Sequence[Value]) -> Value:
    """A primitive on operands of type `dtype`, whose texts must be names, literals or calls."""
    held = register_type(dtype)
    if op == "eq" and held == "f32" and operands[0] == operands[1]:
        nan = call("is_nan", operands[0])
        return Value(f"!{nan.text}", nan.wide)
    candidates = [f"{op}_i64", f"{op}_{held}"] if is_checked(dtype) else [f"{op}_{held}"]
    function = next(filter(has_function, candidates), None)
    if function:
        result = call(function, *operands)
    else:
        wide = any(operand.wide for operand in operands)
        form = _SPECIAL.get(held, {}).get(op) or _BUILT_IN[op]
        result = Value(form.format(*(operand.widened(wide) for operand in operands)), wide)
    return result if op in _COMPARISONS else _confined(result, dtype)


def operate_as_written(op: str, dtype: DType, operands: Sequence[Value]) -> Value:
    """Like `operate`, but hidden from the driver's algebra, which ignores rounding, NaN and infinity."""
    if not dtype.is_floating_point or op not in ("add", "sub", "mul", "exp", "log", "sqrt"):
        return operate(op, dtype, operands)
    if op == "sub" and operands[0] == operands[1]:
        operands = [operands[0], call("opaque", operands[1])]
    return call("opaque", operate(op, dtype, operands))


def _confined(value: Value, dtype: DType) -> Value:
    """A register's value as one of `dtype`, which may be narrower than the register."""
    if dtype is uint64:
        return call("not_negative", value)
    if dtype.is_integer and dtype.itemsize < 4:
        return Value(f"extractBits({value.text}, 0u, {8 * dtype.itemsize}u)", value.wide)
    return value


def _converted(value: Value, dtype: DType) -> Value:
    return Value(f"{type_name(dtype, value.wide)}({value.text})", value.wide)


def _half_name(dtype: DType) -> str:
    return "f16" if dtype is float16 else "bf16"


def cast(value: Value, source: DType, dtype: DType) -> Value:
    if dtype.is_half:
        return call(f"round_{_half_name(dtype)}", _converted(value, float32))
    if dtype is bool_ and source.is_floating_point:
        return select(call("is_nan", value), Value("true"), _converted(value, dtype))
    if is_checked(dtype) and source.is_floating_point:
        return _confined(call("i64_of_f32", value), dtype)
    if is_checked(dtype) and source is uint32:
        return call("not_negative", _converted(value, dtype))
    if dtype.is_integer and source.is_floating_point:
        value = call("u32_of_f32" if dtype is uint32 else "i32_of_f32", value)
    return _confined(_converted(value, dtype), dtype)


def bitcast(value: Value, source: DType, dtype: DType) -> Value:
    if source.is_half:
        value = call(f"bits_of_{_half_name(source)}", value)
    if dtype.is_half:
        return call(f"{_half_name(dtype)}_of_bits", _converted(value, uint32))
    return _confined(Value(f"bitcast<{type_name(dtype, value.wide)}>({value.text})", value.wide), dtype)


def multiply_add(dtype: DType, a: Value, b: Value, total: Value) -> Value:
    if dtype.is_floating_point:
        return Value(f"fma({a.widened()}, {b.widened()}, {total.widened()})", True)
    return operate("add", dtype, [total, operate("mul", dtype, [a, b])])
