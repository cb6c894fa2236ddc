"""What a model's values are at import. Strings, maps and sequences are made of tensors, which `edges` gives ports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from hybrid.core.dispatch import from_array
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.graph.interface import Labels
from hybrid.onnx.known import import_trace
from hybrid.tensors import Tensor

ONLY_APPENDS = "a loop that is not unrolled can only append to a sequence that it carries"


@dataclass(frozen=True)
class Strings:
    """A tensor of strings, as their numbers in the model's vocabulary."""

    numbers: Tensor


@dataclass(frozen=True)
class Maps:
    """A map from the `keys` to numbers in each row."""

    rows: Tensor
    keys: Labels


@dataclass(frozen=True)
class Narrow:
    """Integers of 2 or 4 bits, each held in a byte. They can be dequantised, and no more."""

    tensor: Tensor


@dataclass(frozen=True)
class Stacked:
    """A sequence whose length is dynamic, along the first axis of one tensor."""

    rows: Tensor


@dataclass(frozen=True)
class Joined:
    """A sequence whose length is dynamic, of tensors that may differ in their first size, end to end."""

    whole: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class Growing:
    """A sequence that a loop carries, as one turn sees it: all that it can do is to append."""

    start: object
    added: tuple[Tensor, ...] = ()

    def appended_in(self, later: object) -> tuple[Tensor, ...]:
        if not isinstance(later, Growing) or later.start is not self.start:
            raise UnsupportedError(ONLY_APPENDS)
        return later.added


# A sequence of fixed length is a list, unpacked at import. None is an absent input, or an optional without a value.
Value: TypeAlias = Tensor | list[Tensor] | Stacked | Joined | Growing | Narrow | Strings | Maps | None


class Subgraph(Protocol):
    def __call__(self, *inputs: Value) -> list[Value]: ...


def numbers_of(texts: Sequence[str] | Array) -> Array:
    """The strings join the vocabulary."""
    array, known = np.array(texts, object), import_trace().strings
    return np.array([known.setdefault(text, len(known)) for text in array.flat], np.int64).reshape(array.shape)


def strings(texts: Sequence[str] | Array) -> Strings:
    return Strings(from_array(numbers_of(texts)))


def plain(value: Any) -> Any:
    """The tensor behind strings, and any other value as it is."""
    return value.numbers if isinstance(value, Strings) else value
