"""What the operators share: attributes as arrays, rows of features, and looking numbers up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.core.dispatch import apply, from_array, value_of
from hybrid.ir.base.dtypes import Array, DType, float32, float64, int32, int64
from hybrid.ir.base.errors import DTypeError, FormatError, ShapeError, UnsupportedError
from hybrid.ir.base.types import require_equal
from hybrid.onnx.known import import_trace, shape_of
from hybrid.onnx.operators.registry import Build, operator
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import view
from hybrid.tensors import Tensor

_MAX_TABLE_ELEMENTS = 1 << 28


def ml_operator(name: str, **options: Any) -> Callable[[Build], Build]:
    return operator(f"ai.onnx.ml.{name}", **options)


def array_of(attribute: Any, dtype: DType) -> Array:
    """A list or a tensor, in one row."""
    if isinstance(attribute, Tensor):
        attribute = import_trace().constant(value_of(attribute))
    return np.asarray(() if attribute is None else attribute, dtype.numpy).ravel()


def table_of(attribute: Any, what: str, *shape: int, dtype: DType = float32) -> Array:
    """With one size of -1, which takes up the rest."""
    try:
        return array_of(attribute, dtype).reshape(shape)
    except ValueError:
        wanted = " by ".join("some" if size < 0 else str(size) for size in shape)
        raise FormatError(f"{what}: expected {wanted} values, got {np.size(attribute)}") from None


def filled(shape: tuple[int, ...], value: float, dtype: DType) -> Array:
    """A table that a few bytes of a model can ask for."""
    if np.prod(shape, dtype=float) > _MAX_TABLE_ELEMENTS:
        raise UnsupportedError(f"a table of shape {list(shape)} is past the limit of {_MAX_TABLE_ELEMENTS:,} elements")
    return np.full(shape, value, dtype.numpy)


def precision_of(x: Tensor) -> DType:
    return float64 if x.dtype is float64 else float32


def rows_of(x: Tensor, dtype: DType = float32, features: int | None = None) -> Tensor:
    """As [rows, features]; a vector is one row."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"expected a row of features or a matrix of them, got shape {list(shape_of(x))}")
    rows, width = (1, *shape_of(x))[-2:]
    if features is not None:
        require_equal(width, features, lambda: f"expected {features} features, got {width}")
    return view(converted(x, dtype), rows, width if features is None else features)


def ordinals(x: Tensor) -> tuple[Tensor, Tensor]:
    """Integers that order as the floats do, with the two zeros equal; and where the floats are NaN.

    Comparing those is exact on every device, whatever it does with denormals.
    """
    integer = int64 if x.dtype is float64 else int32
    bits = apply("bitcast", x, dtype=integer)
    magnitude = bits & integer.limits[1]
    return where(bits < 0, -magnitude, magnitude), magnitude > int(ordinals_of(np.array(np.inf, x.dtype.numpy)))


def ordinals_of(array: Array) -> Array:
    """The same integers for an array. That of NaN is the largest."""
    bits = array.view(f"i{array.itemsize}")
    largest = np.iinfo(bits.dtype).max
    return np.where(np.isnan(array), largest, np.where(bits < 0, -(bits & largest), bits))


def looked_up(x: Tensor, keys: Array, values: Array, default: Any) -> Tensor:
    """The value of the first key that equals each element, by a binary search. NaN equals NaN."""
    if len(keys) != len(values):
        raise FormatError(f"it has {len(keys)} keys, but {len(values)} values")
    if x.dtype.is_floating_point != (keys.dtype.kind == "f"):
        raise DTypeError(f"expected an input of the keys' type, {keys.dtype}, got {x.dtype}")
    if x.dtype.is_floating_point:
        numbers, is_nan = ordinals(x)
        x, keys = where(is_nan, numbers.dtype.limits[1], numbers), ordinals_of(keys.astype(x.dtype.numpy))
    x, (keys, firsts) = converted(x, int64), np.unique(keys.astype(np.int64), return_index=True)
    steps = len(keys).bit_length()
    spare = (1 << steps) - len(keys)
    keys_table = from_array(np.append(keys, np.full(spare, int64.limits[1])))
    values_table = from_array(np.append(values[firsts], np.full(spare, default, values.dtype)))
    place = x * 0
    for step in (1 << bit for bit in reversed(range(steps))):
        place = where(apply("take", keys_table, place + (step - 1), axis=0) < x, place + step, place)
    place = where(apply("take", keys_table, place, axis=0) == x, place, len(keys))
    return apply("take", values_table, place, axis=0)
