"""What a user passes for an input, as the array that the input needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array, as_dtype, string
from hybrid.ir.base.errors import DTypeError, ShapeError
from hybrid.ir.graph.ports import Port


def host_input(port: Port, value: Any) -> Array:
    """The value as an array of the port's type. Floats may be rounded; integers must stay what they are."""
    if port.dtype is string:
        return _strings(port, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"input {port.name!r}: expected nested lists of equal lengths: {error}") from None
    wanted = port.dtype
    if array.dtype == wanted.numpy:
        return array
    try:
        given = as_dtype(array.dtype)
    except DTypeError:
        raise DTypeError(
            f"input {port.name!r}: expected {wanted}, got {type(value).__name__} of {array.dtype}"
        ) from None
    if array.size and not wanted.is_floating_point:
        if given.is_floating_point:
            raise DTypeError(f"input {port.name!r}: expected {wanted}, got {given}")
        if int(array.min()) < wanted.limits[0] or int(array.max()) > wanted.limits[1]:
            raise DTypeError(f"input {port.name!r}: values from {array.min()} to {array.max()} do not fit in {wanted}")
    with np.errstate(over="ignore"):
        return array.astype(wanted.numpy, order="C")


def _strings(port: Port, value: Any) -> Array:
    """An array of `str` objects. Bytes are taken for UTF-8."""
    array = np.asarray(value, object)
    if {str}.issuperset(map(type, items := array.ravel().tolist())):
        return array
    if strangers := [type(each).__name__ for each in items if not isinstance(each, str | bytes)]:
        raise DTypeError(f"input {port.name!r}: expected strings, got {strangers[0]}")
    texts = [each.decode(errors="backslashreplace") if isinstance(each, bytes) else str(each) for each in items]
    return np.array(texts, object).reshape(array.shape)
