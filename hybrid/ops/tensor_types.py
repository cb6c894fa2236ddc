"""PyTorch's old names for a tensor of one type, which both make and recognise tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hybrid.core import devices, dispatch
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import DType, as_dtype
from hybrid.ops import creation
from hybrid.ops.promotion import get_default_dtype, set_default_dtype

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_STEMS = {
    "Float": dtypes.float32, "Double": dtypes.float64, "Half": dtypes.float16, "BFloat16": dtypes.bfloat16,
    "Long": dtypes.int64, "Int": dtypes.int32, "Short": dtypes.int16, "Char": dtypes.int8, "Byte": dtypes.uint8,
    "Bool": dtypes.bool_,
}  # fmt: skip


class TypedConstructor(type):
    dtype: DType

    def __call__(cls, *data: Any, device: devices.DeviceLike = None) -> Tensor:
        return creation.typed(data, cls.dtype, device)

    def __instancecheck__(cls, value: object) -> bool:
        return dispatch.is_tensor(value) and value.dtype is cls.dtype and value.device == devices.CPU


def _constructor(stem: str, dtype: DType) -> TypedConstructor:
    doc = f"A tensor of {dtype}, from sizes or from one sequence of elements."
    return TypedConstructor(f"{stem}Tensor", (), {"dtype": dtype, "__module__": "hybrid", "__doc__": doc})


(
    FloatTensor, DoubleTensor, HalfTensor, BFloat16Tensor, LongTensor, IntTensor, ShortTensor, CharTensor, ByteTensor,
    BoolTensor,
) = (_constructor(*each) for each in _STEMS.items())  # fmt: skip


def of_type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Converts to a type, or to that of a typed constructor. With none, it gives PyTorch's name for the present one."""
    names = {f"torch.{stem}Tensor": each for stem, each in _STEMS.items()}
    if dtype is None:
        return next((name for name, each in names.items() if each is input.dtype), str(input.dtype))
    if isinstance(dtype, TypedConstructor) or dtype in names:
        return input.to(devices.CPU, names.get(dtype) or dtype.dtype)
    if isinstance(dtype, type) and isinstance(input, dtype):  # `Tensor` itself stands for the default type
        return input.to(devices.CPU, get_default_dtype())
    return input.to(as_dtype(dtype))


def set_default_tensor_type(t: Any) -> None:
    """`set_default_dtype`, by a typed constructor or its name."""
    set_default_dtype(of_type(creation.zeros(()), t).dtype)
