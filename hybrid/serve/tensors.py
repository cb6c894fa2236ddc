"""Tensors as the protocol spells them: in JSON, and as raw bytes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import DTYPES, Array, DType, as_dtype, bool_, string
from hybrid.ir.graph.ports import Port
from hybrid.serve.json_text import ListText
from hybrid.serve.refusals import Refusal

DATATYPES = {dtype: name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP") for name, dtype in DTYPES.items()}
DATATYPES[string] = "BYTES"

# JSON has no number for these. Protobuf's JSON mapping spells them so, and NumPy and JavaScript read them.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_ELEMENTS: dict[str, set[type]] = {"bool": {bool}, "int": {int}, "uint": {int}, "float": {int, float}}
_ELEMENTS["string"] = {str}
_LENGTH_BYTES = 4  # before each string among raw bytes


def described(port: Port) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in port.shape]
    return {"name": port.name, "datatype": DATATYPES[port.dtype], "shape": shape}


def configured(port: Port) -> dict[str, Any]:
    """As Triton's model configuration spells it."""
    datatype = "STRING" if port.dtype is string else DATATYPES[port.dtype]
    return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": described(port)["shape"]}


def from_json(data: Any, dtype: DType, shape: Sequence[int]) -> Array:
    """`data` is flat, or nested as the shape is."""
    if isinstance(data, ListText):
        return _from_text(data, dtype, shape)
    values = data if isinstance(data, list) else [data]
    if values and isinstance(values[0], list):
        values = [values]
        for size in shape:
            if not all(isinstance(each, list) and len(each) == size for each in values):
                raise Refusal(f"its nested data does not have the shape {list(shape)}")
            values = list(chain.from_iterable(values))
    _check_count(len(values), shape)
    return _elements(values, dtype).reshape(shape)


def _from_text(data: ListText, dtype: DType, shape: Sequence[int]) -> Array:
    punctuation = data.punctuation()
    is_nested = punctuation.startswith(b"[[")
    if is_nested and not _spells(punctuation, shape):
        raise Refusal(f"its nested data does not have the shape {list(shape)}")
    parts = []
    for values in data.lists():
        for _ in shape[1:] if is_nested else ():
            if not all(type(each) is list for each in values):
                raise Refusal(f"its nested data does not have the shape {list(shape)}")
            values = list(chain.from_iterable(values))
        parts.append(_elements(values, dtype))
    _check_count(sum(map(len, parts)), shape)
    if not is_nested and not _spells(punctuation, [math.prod(shape)]):
        raise Refusal("the body is no valid JSON: its data has a comma too many")
    return np.concatenate(parts).reshape(shape)


def _spells(punctuation: bytes, shape: Sequence[int]) -> bool:
    """Whether these are the brackets and commas of lists nested as the shape is."""
    expected = b""
    for size in reversed(shape[: [*shape, 0].index(0) + 1]):
        if size * (len(expected) + 1) > len(punctuation):
            return False
        expected = b"[%s]" % ((expected + b",") * size)[:-1]
    return expected == punctuation


def _check_count(count: int, shape: Sequence[int]) -> None:
    if count != math.prod(shape):
        raise Refusal(f"the shape {list(shape)} has {math.prod(shape):,} elements, but its data has {count:,}")


def _elements(values: list[Any], dtype: DType) -> Array:
    allowed = _ELEMENTS[dtype.kind]
    if not allowed.issuperset(map(type, values)):
        values = [each if type(each) in allowed else _special(each, dtype) for each in values]
    try:
        with np.errstate(over="ignore"):
            read_as = np.float64 if dtype.is_half else dtype.numpy  # bfloat16 takes no integer past 63 bits
            return np.array(values, read_as).astype(dtype.numpy, copy=False)
    except OverflowError:
        raise Refusal(f"values from {min(values)} to {max(values)} do not fit in {DATATYPES[dtype]}") from None


def _special(value: Any, dtype: DType) -> float:
    if not (dtype.is_floating_point and isinstance(value, str) and value in _NOT_FINITE):
        raise Refusal(f"expected {DATATYPES[dtype]} data, got {reprlib.repr(value)}")
    return _NOT_FINITE[value]


def from_bytes(content: memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    if dtype is string:
        return _strings_from_bytes(content, shape)
    if len(content) != (expected := math.prod(shape) * dtype.itemsize):
        raise Refusal(f"{DATATYPES[dtype]} data of shape {list(shape)} has {expected:,} bytes, got {len(content):,}")
    raw = np.frombuffer(content, np.uint8)
    elements: Array = raw != 0 if dtype is bool_ else raw.copy().view(dtype.numpy)  # the copy is aligned
    return elements.reshape(shape)


def _strings_from_bytes(content: memoryview, shape: Sequence[int]) -> Array:
    texts: list[str] = []
    end, count = 0, math.prod(shape)
    while end < len(content) and len(texts) < count:
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(content[end:start], "little")
        texts.append(str(content[start:end], "utf-8", "backslashreplace"))
    if (end, len(texts)) != (len(content), count):
        raise Refusal(f"its {len(content):,} bytes are not {count:,} strings, each after its length in 4 bytes")
    return np.array(texts, object).reshape(shape)


def to_json(array: Array) -> Array | list[Any]:
    """The elements in row-major order, as orjson writes them."""
    if array.dtype == object:
        return list(array.flat)
    dtype, flat = as_dtype(array.dtype), array.ravel()
    flat = flat.astype(np.float32) if dtype.is_half else flat
    if not dtype.is_floating_point or np.isfinite(flat).all():
        return flat
    return [x if math.isfinite(x) else "NaN" if x != x else "-Infinity" if x < 0 else "Infinity" for x in flat.tolist()]


def to_bytes(array: Array) -> memoryview:
    if array.dtype == object:
        parts = (text.encode() for text in array.flat)
        return memoryview(b"".join(len(part).to_bytes(_LENGTH_BYTES, "little") + part for part in parts))
    return array.ravel().view(np.uint8).data
