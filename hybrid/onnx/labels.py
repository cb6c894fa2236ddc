"""Strings and maps inside a model. Both are tensors there, and the program's edge translates them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.core.dispatch import from_array
from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.interface import Labels
from hybrid.onnx.known import import_trace
from hybrid.tensors import Tensor


@dataclass(frozen=True)
class Strings:
    """A tensor of strings, as their numbers in the model's vocabulary."""

    numbers: Tensor


@dataclass(frozen=True)
class Maps:
    """A map from the `keys` to numbers in each row."""

    rows: Tensor
    keys: Labels


def numbers_of(texts: Sequence[str] | Array) -> Array:
    """The strings join the vocabulary."""
    array, known = np.array(texts, object), import_trace().strings
    return np.array([known.setdefault(text, len(known)) for text in array.flat], np.int64).reshape(array.shape)


def strings(texts: Sequence[str] | Array) -> Strings:
    return Strings(from_array(numbers_of(texts)))


def plain(value: Any) -> Any:
    """The tensor behind strings, and any other value as it is."""
    return value.numbers if isinstance(value, Strings) else value
