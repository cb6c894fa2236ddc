"""Scalers, encoders and maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid.core.dispatch import apply, checked, from_array
from hybrid.ir.base.dtypes import Array, float32, int64
from hybrid.ir.base.errors import DTypeError, FormatError, UnsupportedError
from hybrid.ir.base.sizes import product
from hybrid.ir.graph.interface import Labels
from hybrid.onnx.known import fixed_size, shape_of
from hybrid.onnx.operators.ml.tables import array_of, looked_up, ml_operator, precision_of, rows_of
from hybrid.onnx.operators.registry import one_of
from hybrid.onnx.values import Maps, Strings, numbers_of, plain, strings
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import cat, expand, view
from hybrid.tensors import Tensor


@ml_operator("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Tensor:
    dtype = precision_of(x)
    return ((converted(x, dtype) - from_array(array_of(offset, dtype))) * from_array(array_of(scale, dtype))).float()


@ml_operator("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    """MAX divides by the largest element, and not by the largest magnitude."""
    one_of("norm", norm, "MAX", "L1", "L2")
    x = x.float()
    if norm == "MAX":
        size = where(x.isnan(), -np.inf, x).amax(-1, keepdim=True)
    else:
        size = x.abs().sum(-1, keepdim=True) if norm == "L1" else x.square().sum(-1, keepdim=True).sqrt()
    return where(size == 0, x, x / size)


@ml_operator("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return converted(x > threshold, x.dtype)


@ml_operator("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    is_float = x.dtype.is_floating_point
    missing = replaced_value_float if is_float else replaced_value_int64
    if not (values := array_of(imputed_value_floats if is_float else imputed_value_int64s, x.dtype)).size:
        raise FormatError(f"it has no values to impute into {x.dtype}")
    return where(x.isnan() if np.isnan(missing) else x == missing, from_array(values), x)


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    x = x[None] if x.ndim == 1 else x
    return apply("take", x, view(converted(indices, int64), indices._type.numel), axis=x.ndim - 1)


@ml_operator("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut, or padded with zeros, to its count of features."""
    parts = []
    for x, wanted in zip(inputs, inputdimensions, strict=True):
        rows, *rest = shape_of(x) if x.ndim > 1 else (1, *shape_of(x))
        width = fixed_size(product(rest), "the number of features")
        parts.append(view(x.float(), rows, width)[:, :wanted])
        if wanted > width:
            parts.append(expand(from_array(np.zeros(1, np.float32)), rows, wanted - width))
    return cat(parts, 1)


def keys_for(x: Tensor | Strings, numbers: Any, texts: Any) -> Array:
    """The keys of the input's kind."""
    if not (keys := texts if isinstance(x, Strings) else numbers):
        raise DTypeError(f"it has no keys for {'strings' if isinstance(x, Strings) else 'numbers'}")
    return numbers_of(keys) if isinstance(x, Strings) else np.array(keys)


@ml_operator("OneHotEncoder", any_values=True)
def one_hot_encoder(
    x: Tensor | Strings, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Tensor:
    """Of equal categories, the last counts."""
    keys = keys_for(x, cats_int64s, cats_strings)
    hot = converted(plain(x), int64)[..., None] == from_array(keys)
    if len(places := {key: place for place, key in enumerate(keys.tolist())}) < len(keys):
        hot = hot & from_array(np.isin(np.arange(len(keys)), list(places.values())))
    if isinstance(x, Tensor) and x.dtype.is_floating_point:  # what NaN becomes as an integer varies
        hot = hot & ~x.isnan()[..., None]
    return hot.float() if zeros else checked(hot.float(), hot.any(-1), "a value is in no category")


@ml_operator("CategoryMapper", any_values=True)
def category_mapper(
    x: Tensor | Strings,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor | Strings:
    """Of equal keys, the last counts."""
    integers, texts = array_of(cats_int64s, int64)[::-1], numbers_of(cats_strings)[::-1]
    if isinstance(x, Strings):
        return looked_up(x.numbers, texts, integers, default_int64)
    return Strings(looked_up(x, integers, texts, numbers_of([default_string])[0]))


@ml_operator("LabelEncoder", any_values=True)
def label_encoder(
    x: Tensor | Strings,
    *,
    classes_strings: Sequence[str] = (),
    keys_strings: Sequence[str] = (),
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Tensor | Strings | None = None,
    values_strings: Sequence[str] = (),
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Tensor | Strings | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Tensor | Strings | None = None,
) -> Tensor | Strings:
    if classes_strings:
        defaults: dict[str, Any] = {"default_int64": default_int64, "default_string": default_string}
        return category_mapper(x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)
    keys = _one_list(keys_tensor, keys_strings, keys_int64s, keys_floats)
    values = _one_list(values_tensor, values_strings, values_int64s, values_floats)
    if isinstance(x, Strings) != isinstance(keys, Strings):
        raise DTypeError("its input and its keys must both be strings, or neither")
    dtype = plain(values).dtype
    default: Any = default_float if dtype.is_floating_point else default_int64
    if default_tensor is not None:
        (default,) = array_of(plain(default_tensor), dtype)
    elif isinstance(values, Strings):
        (default,) = numbers_of([default_string])
    found = looked_up(plain(x), array_of(plain(keys), plain(keys).dtype), array_of(plain(values), dtype), default)
    return Strings(found) if isinstance(values, Strings) else found


def _one_list(
    tensor: Tensor | Strings | None, texts: Sequence[str], integers: Sequence[int], floats: Sequence[float]
) -> Tensor | Strings:
    if tensor is not None:
        return tensor
    return strings(texts) if texts else from_array(array_of(integers, int64) if integers else array_of(floats, float32))


@ml_operator("ZipMap")
def zip_map(x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Maps:
    keys: Labels = tuple(map(str, classlabels_strings)) or tuple(map(int, classlabels_int64s))
    return Maps(rows_of(x, float32, len(keys)), keys)


@ml_operator("DictVectorizer", any_values=True, limits="of a map of numbers that is an input of the model")
def dict_vectorizer(x: Maps, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()) -> Tensor:
    columns: dict[object, int] = {key: column for column, key in enumerate(x.keys)}
    keys: Sequence[object] = string_vocabulary or int64_vocabulary
    if not columns.keys() >= set(keys):
        raise UnsupportedError("it must read an input of the model directly")
    return apply("take", x.rows, from_array(np.array([columns[key] for key in keys], np.int64)), axis=1)
