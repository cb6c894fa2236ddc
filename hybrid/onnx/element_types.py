"""ONNX's element types, by their numbers in `TensorProto.DataType`."""

from __future__ import annotations

from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import UnsupportedError

DTYPES = {
    1: dtypes.float32,
    2: dtypes.uint8,
    3: dtypes.int8,
    4: dtypes.uint16,
    5: dtypes.int16,
    6: dtypes.int32,
    7: dtypes.int64,
    9: dtypes.bool_,
    10: dtypes.float16,
    11: dtypes.float64,
    12: dtypes.uint32,
    13: dtypes.uint64,
    16: dtypes.bfloat16,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
STRING = 8

# Integers narrower than a byte: their bits, and the type that holds them here.
NARROW = {21: (4, dtypes.uint8), 22: (4, dtypes.int8), 25: (2, dtypes.uint8), 26: (2, dtypes.int8)}

_OTHER_NAMES = {
    0: "undefined",
    8: "string",
    14: "complex64",
    15: "complex128",
    17: "float8e4m3fn",
    18: "float8e4m3fnuz",
    19: "float8e5m2",
    20: "float8e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4e2m1",
    24: "float8e8m0",
    25: "uint2",
    26: "int2",
    27: "float6e2m3",
    28: "float6e3m2",
}


def type_name(code: int) -> str:
    """As the standard spells it."""
    name = DTYPES[code].name if code in DTYPES else _OTHER_NAMES.get(code, str(code))
    return {"float32": "float", "float64": "double"}.get(name, name)


def tensor_type_name(code: int) -> str:
    return f"tensor({type_name(code)})"


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {_OTHER_NAMES.get(code, code)} is not supported")
    return DTYPES[code]
