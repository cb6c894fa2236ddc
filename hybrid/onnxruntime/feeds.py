"""A call's inputs, checked as ONNX Runtime checks them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array, string
from hybrid.ir.base.errors import DTypeError, ShapeError
from hybrid.ir.graph.ports import Port
from hybrid.onnx.declarations import Declared, port_dtype
from hybrid.onnxruntime.errors import InvalidArgument
from hybrid.onnxruntime.values import unwrapped
from hybrid.runtime.base.inputs import host_input


def checked_feed(declared: Declared, value: Any) -> Any:
    """An array, a list of them, a mapping or None."""
    value = unwrapped(value)
    if value is None and declared.kind == "optional":
        return None
    if declared.is_sequence:
        if not isinstance(value, list | tuple):
            raise InvalidArgument(f"input {declared.name!r}: expected a list of arrays, got {type(value).__name__}")
        return [_array(declared, unwrapped(each)) for each in value]
    if declared.kind == "map":
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, Mapping):
            raise InvalidArgument(f"input {declared.name!r}: expected one dictionary, got {type(value).__name__}")
        wanted = str if declared.spelling.startswith("map(string") else int | np.integer
        if not all(isinstance(key, wanted) for key in value):
            raise InvalidArgument(f"input {declared.name!r}: expected the keys of a {declared.spelling}")
        return dict(zip(value, _array(declared, list(value.values())).tolist(), strict=True))
    array = _array(declared, value)
    if (shape := declared.shape) is not None and (
        len(shape) != array.ndim
        or any(isinstance(n, int) and 0 <= n != given for n, given in zip(shape, array.shape, strict=True))
    ):
        raise InvalidArgument(f"input {declared.name!r}: expected shape {list(shape)}, got {list(array.shape)}")
    return array


def _array(declared: Declared, value: Any) -> Array:
    """A list takes the declared type, but an array must have it already."""
    dtype = port_dtype(declared)
    if isinstance(value, np.ndarray | np.generic) and dtype is not string and value.dtype != dtype.numpy:
        raise InvalidArgument(f"input {declared.name!r}: expected {declared.spelling}, got an array of {value.dtype}")
    try:
        return host_input(Port(declared.name, dtype, ()), value)
    except (DTypeError, ShapeError) as error:
        raise InvalidArgument(str(error)) from None
