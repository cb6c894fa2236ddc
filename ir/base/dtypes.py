"""Element types."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from hybrid.ir.base.errors import DTypeError

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
Number: TypeAlias = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so compare with `is` or `==`."""

    name: str
    kind: Literal["bool", "uint", "int", "float", "string"]
    itemsize: int
    is_complex = False  # scripts ask it

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            importlib.import_module("ml_dtypes")  # teaches NumPy the name; slow, and no other type needs it
        return np.dtype(object if self.kind == "string" else self.name)

    @property
    def is_floating_point(self) -> bool:
        """Whether this is a type of floats."""
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        """Whether it is a signed or unsigned integer, which `bool` is not."""
        return self.kind in ("int", "uint")

    @property
    def is_half(self) -> bool:
        """Whether it is float16 or bfloat16."""
        return self.kind == "float" and self.itemsize == 2

    @cached_property
    def limits(self) -> tuple[Number, Number]:
        """The values that no other is below, and above."""
        if self.kind == "float":
            return -np.inf, np.inf
        if self.kind == "bool":
            return False, True
        return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"hybrid.{self.name}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "string" if self.kind == "string" else (as_dtype, (self.name,))


bool_ = DType("bool", "bool", 1)
uint8, uint16, uint32, uint64 = (DType(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8))
int8, int16, int32, int64 = (DType(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8))
float16, float32, float64 = (DType(f"float{8 * size}", "float", size) for size in (2, 4, 8))
bfloat16 = DType("bfloat16", "float", 2)
string = DType("string", "string", 8)  # of a program's ports only: no tensor has it

DTYPES = {
    dtype.name: dtype
    for dtype in (bool_, uint8, uint16, uint32, uint64, int8, int16, int32, int64, float16, bfloat16, float32, float64)
}
_BY_NUMPY: dict[object, DType] = {dtype.numpy: dtype for dtype in DTYPES.values() if dtype is not bfloat16}


def as_dtype(spelling: Any) -> DType:
    """Our type for one of ours, a NumPy type of either byte order, or a name."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, np.dtype) and spelling in _BY_NUMPY:
        return _BY_NUMPY[spelling]
    try:
        return DTYPES[spelling if isinstance(spelling, str) else np.dtype(spelling).name]
    except (KeyError, TypeError):
        raise DTypeError(f"expected one of the types {', '.join(DTYPES)}, got {spelling}") from None


def scalar_array(value: Number, dtype: DType) -> Array:
    """A 0-d array. A float too large for the type becomes infinite; an integer too large is refused."""
    try:
        with np.errstate(over="ignore"):
            return np.array(value, dtype.numpy)
    except (OverflowError, ValueError):
        raise DTypeError(f"{value} does not fit in {dtype}") from None


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)
