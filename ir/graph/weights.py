"""The payload of a constant: a value that never changes, though the place of its bytes may.

A `Stored` weight has bytes. A `Derived` one has only a recipe, so a transposed or widened weight takes memory only
while it is read. Once a back end has packed a weight, its copy takes the place of those bytes: see `handover`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.encodings import Bits
from hybrid.ir.base.types import TensorType, type_of
from hybrid.ir.ops.primitives import OPERATIONS

Recover: TypeAlias = Callable[[], Array]

SMALL = 1 << 12  # a weight of no more elements is not worth deferring, releasing or keeping narrow


class Weight(ABC):
    """`dtype`, `shape`, `size` and `nbytes` are those of the array that `read` gives."""

    stored_bytes: int  # that it takes to hold the value
    encoding: Bits | None = None
    steps = 0  # the operations that reading it runs

    def __init__(self, type: TensorType) -> None:
        self.type, self.dtype, self.shape = type, type.dtype.numpy, cast("tuple[int, ...]", type.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * type.dtype.itemsize

    @abstractmethod
    def read(self) -> Array:
        """The elements, which the caller must not change. This may take as long as copying them."""

    def content(self) -> Array:
        """What a file holds of it: the elements, or the bytes of its encoding."""
        return self.read()

    def with_elements(self, elements: Array) -> Stored:
        """Others of the same type, in the same encoding."""
        return Stored(self.encoding.encode(elements) if self.encoding else elements, self.encoding, self.type)

    def peak(self) -> float:
        """The largest magnitude, or NaN if there is one."""
        elements = self.read()
        return float(np.maximum(float(elements.max(initial=0)), -float(elements.min(initial=0))))

    @property
    def is_narrow(self) -> bool:
        """Whether it is large, and held in clearly fewer bytes than its elements have."""
        return self.size > SMALL and self.stored_bytes < 0.7 * self.nbytes

    @property
    def held_as(self) -> str:
        """What its bytes are, for people: "float16" or "int4"."""
        name = self.type.dtype.name
        return name.replace("8", str(self.encoding.bits)) if self.encoding else name

    def item(self) -> Any:
        return self.read().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<weight {self.type}>"


class Stored(Weight):
    """An array, or the bytes that an encoding makes of an array of this type."""

    def __init__(self, content: Array, encoding: Bits | None = None, type: TensorType | None = None) -> None:
        super().__init__(type or type_of(content))
        self.encoding, self.stored_bytes = encoding, content.nbytes
        self._content: Array | Recover = content

    def read(self) -> Array:
        if callable(content := self._content):
            return content()
        return self.encoding.decode(content, self.dtype, self.shape) if self.encoding else content

    def content(self) -> Array:
        if callable(content := self._content):
            return self.encoding.encode(content()) if self.encoding else content()
        return content

    def rest_on(self, recover: Recover) -> None:
        """Lets its bytes go, since `recover` gives the elements out of memory that is held anyway."""
        if self.size > SMALL:
            self._content = recover

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.content(), self.encoding, self.type)


class Derived(Weight):
    """An operation on other weights: a primitive, or one of two that only weights have.

    "shrink" is a cast to a `dtype` that holds each element, and "join" puts several elements of an `encoding`
    into each word, along an `axis`.
    """

    def __init__(self, op: str, operands: Sequence[Weight], attrs: Mapping[str, Any], type: TensorType) -> None:
        super().__init__(type)
        self.op, self.operands, self.attrs = op, tuple(operands), attrs
        self.steps = 1 + sum(each.steps for each in operands)
        self.stored_bytes = sum(each.stored_bytes for each in set(operands))
        if op == "slice":
            self.stored_bytes = self.stored_bytes * self.size // max(operands[0].size, 1)

    @property
    def held_as(self) -> str:
        return max(self.operands, key=lambda each: each.stored_bytes).held_as if self.operands else super().held_as

    @np.errstate(all="ignore")
    def read(self) -> Array:
        operands = [each.read() for each in self.operands]
        if self.op == "join":
            return cast(Bits, self.attrs["encoding"]).joined(operands[0], self.attrs["axis"], self.dtype)
        return np.asarray(OPERATIONS["cast" if self.op == "shrink" else self.op].run(*operands, **self.attrs))


def as_weight(value: Weight | Array) -> Weight:
    return value if isinstance(value, Weight) else Stored(value)


def derived(op: str, *operands: Weight | Array, **attrs: Any) -> Derived:
    """The result of a primitive, which is not computed yet."""
    weights = list(map(as_weight, operands))
    return Derived(op, weights, attrs, OPERATIONS[op].infer(*(each.type for each in weights), **attrs))
