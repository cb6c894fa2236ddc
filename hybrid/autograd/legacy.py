"""What older scripts import from autograd."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch
from hybrid.ir.base.errors import ArgumentError

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class _AnyTensor(type):
    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        if not dispatch.is_tensor(data):
            raise ArgumentError(f"Variable: expected a tensor, got {type(data).__name__}")
        if volatile:
            warnings.warn("volatile has no effect, as in PyTorch; use no_grad()", stacklevel=2)
        return data.detach().requires_grad_(requires_grad)

    def __instancecheck__(cls, value: object) -> bool:
        return dispatch.is_tensor(value)


class Variable(metaclass=_AnyTensor):
    """`Variable(x, requires_grad)` is `x.detach().requires_grad_(requires_grad)`."""
