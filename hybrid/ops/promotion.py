"""PyTorch's rules for the type that mixed operands are computed in."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from hybrid.core import dispatch, shortcuts
from hybrid.core.capture import note_effect
from hybrid.core.traced_size import TracedFloat, TracedSize, TracedTest
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError, DTypeError
from hybrid.ir.base.sizes import Sym

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Operand: TypeAlias = "Tensor | dispatch.Scalar | dtypes.Array"

CATEGORY = {"bool": 0, "uint": 1, "int": 1, "float": 2}

_default = dtypes.float32


def set_default_dtype(d: DType) -> None:
    """Chooses the type of Python's floats in tensors, and of what factories and layers make."""
    global _default
    if not (isinstance(d, DType) and d.is_floating_point):
        raise DTypeError(f"set_default_dtype: expected a floating-point type, got {d!r}")
    note_effect("setting the default type")
    _default = d
    shortcuts.forget()


def get_default_dtype() -> DType:
    """float32, until `set_default_dtype`."""
    return _default


def promote_types(a: DType, b: DType) -> DType:
    """The type that tensors of these two are computed in."""
    if a is b or CATEGORY[a.kind] != CATEGORY[b.kind]:
        return a if CATEGORY[a.kind] >= CATEGORY[b.kind] else b
    if a.is_half and b.is_half:
        return dtypes.float32
    if a.kind == b.kind:
        return a if a.itemsize > b.itemsize else b
    if dtypes.uint64 in (a, b):
        raise DTypeError(f"no type holds both {a} and {b}")
    return dtypes.as_dtype(np.promote_types(a.numpy, b.numpy))


def _strength_and_type(operand: Any) -> tuple[int, DType]:
    if dispatch.is_tensor(operand):
        return 2 if operand._type.shape else 1, operand._type.dtype
    if isinstance(operand, float | np.floating | TracedFloat):
        return 0, _default
    if isinstance(operand, bool | np.bool_ | TracedTest):
        return 0, dtypes.bool_
    if isinstance(operand, int | np.integer | Sym | TracedSize):
        return 0, dtypes.int64
    raise ArgumentError(f"expected a tensor or a number, got {type(operand).__name__}")


def promoted(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands as tensors of one type. Within a category, numbers yield to 0-d tensors, and those to the rest."""
    first, last = operands[0], operands[-1]
    if len(operands) <= 2 and dispatch.is_tensor(first) and (dtype := first._type.dtype).kind == "float":
        # The usual cases, which need no rule.
        if type(last) is float or type(last) is int:
            return [first, dispatch.scalar_tensor(last, dtype)]
        if dispatch.is_tensor(last) and last._type.dtype is dtype:
            return [first, last][: len(operands)]
    given: list[Any] = [dispatch.from_array(native(x)) if isinstance(x, np.ndarray) else x for x in operands]
    strength, dtype = _strength_and_type(given[0])
    for operand in given[1:]:
        other_strength, other = _strength_and_type(operand)
        mine, theirs = (CATEGORY[dtype.kind], strength), (CATEGORY[other.kind], other_strength)
        if mine == theirs:
            dtype = promote_types(dtype, other)
        elif theirs > mine:
            strength, dtype = other_strength, other
    if floating and dtype.kind != "float":
        dtype = _default
    return [converted(x, dtype) if dispatch.is_tensor(x) else dispatch.scalar_tensor(x, dtype) for x in given]


def native(array: dtypes.Array) -> dtypes.Array:
    """A private copy in this machine's byte order."""
    return np.array(array, dtypes.as_dtype(array.dtype).numpy)


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x._type.dtype is dtype else dispatch.apply("cast", x, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    """A half-precision tensor as float32, and any other as it is."""
    return converted(x, dtypes.float32) if x._type.dtype.is_half else x


def rounded_once(formula: Callable[..., Tensor], *operands: Operand) -> Tensor:
    """A formula of the operands as floats. Its steps take float32 at least, since they may overflow half precision."""
    given = promoted(*operands, floating=True)
    return converted(formula(*map(widened, given)), given[0].dtype)


class FloatLimits(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    tiny: float

    @property
    def smallest_normal(self) -> float:
        return self.tiny


def finfo(dtype: DType | None = None) -> FloatLimits:
    """The `bits`, `eps`, `max`, `min` and `tiny` of a floating-point type.

    >>> hy.finfo(hy.float16).max
    65504.0
    """
    dtype = dtype or _default
    formats = {"float16": (10, 15), "bfloat16": (7, 127), "float32": (23, 127), "float64": (52, 1023)}
    if str(dtype) not in formats:
        raise DTypeError(f"finfo: expected a floating-point type, got {dtype}")
    fraction, exponent = formats[str(dtype)]
    largest = (2 - 2.0**-fraction) * 2.0**exponent
    return FloatLimits(8 * dtype.itemsize, 2.0**-fraction, largest, -largest, 2.0 ** (1 - exponent))


class IntegerLimits(NamedTuple):
    bits: int
    max: int
    min: int


def iinfo(dtype: DType) -> IntegerLimits:
    """The width and range of an integer type."""
    if not (isinstance(dtype, DType) and dtype.is_integer):
        raise DTypeError(f"iinfo: expected an integer type, got {dtype}")
    return IntegerLimits(8 * dtype.itemsize, int(dtype.limits[1]), int(dtype.limits[0]))


def result_type(tensor: Operand, other: Operand) -> DType:
    """The type that these operands are computed in."""
    return promoted(tensor, other)[0].dtype


def can_cast(from_: DType, to: DType) -> bool:
    """Whether a result of the first type may be written in place into a tensor of the second."""
    return CATEGORY[from_.kind] <= CATEGORY[to.kind]
