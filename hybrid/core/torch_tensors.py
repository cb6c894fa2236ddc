"""PyTorch's tensors as arrays and back, in the same memory. Whoever holds such a tensor has imported PyTorch."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array, bfloat16
from hybrid.ir.base.errors import DTypeError


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_exported_program(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))


def is_torch_model(value: object) -> bool:
    """A module, a method of one, or an exported program."""
    module = getattr(sys.modules.get("torch.nn"), "Module", ())
    return is_exported_program(value) or isinstance(getattr(value, "__self__", value), module)


def as_array(tensor: Any) -> Array:
    """Only a tensor on another device is copied."""
    torch = sys.modules["torch"]
    try:
        narrow = tensor.dtype is torch.bfloat16
        array: Array = (tensor.detach().view(torch.int16) if narrow else tensor).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"cannot read a PyTorch tensor of {tensor.dtype} on {tensor.device}: {error}") from None
    return array.view(bfloat16.numpy) if narrow else array


def as_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # NumPy's kind for bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
