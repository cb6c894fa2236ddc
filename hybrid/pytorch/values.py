"""What PyTorch's values are while a graph is imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hybrid.core import dispatch
from hybrid.core.torch_tensors import as_array
from hybrid.ir.base.dtypes import DTYPES, DType
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.pages import paged_copy
from hybrid.ir.base.sizes import Shape
from hybrid.tensors import Tensor

_DTYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Complex:
    """A tensor of complex numbers, which only some operators take."""

    real: Tensor
    imag: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"hybrid has no type for {dtype}")
    return _DTYPES[dtype]


def shape_of(x: Tensor | Complex) -> Shape:
    return (x.real if isinstance(x, Complex) else x)._type.shape


def constant(tensor: torch.Tensor) -> Any:
    """A copy, in the active trace."""
    if tensor.is_complex():
        return Complex(constant(tensor.real), constant(tensor.imag))
    return dispatch.from_array(paged_copy(as_array(tensor)))
