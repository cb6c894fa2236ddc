"""Python's operators on tensors, as methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hybrid.core import dispatch, misuse, shortcuts
from hybrid.core.tensor_base import TensorBase
from hybrid.core.traced_size import TracedSize
from hybrid.ir.base.dtypes import float32, float64
from hybrid.ir.base.sizes import Sym

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Binary: TypeAlias = Callable[["Tensor", Any], "Tensor"]

_OPERANDS = (TensorBase, float, int, np.ndarray, Sym, TracedSize, np.integer, np.floating, np.bool_)


def _applied(function: Callable[[Any, Any], Tensor], operands: tuple[Any, Any], other: Any) -> Any:
    if isinstance(other, _OPERANDS):
        return shortcuts.call(function, operands)
    return misuse.with_complex(function.__name__, *operands) if isinstance(other, complex) else NotImplemented


def forward(function: Callable[[Any, Any], Tensor]) -> Binary:
    return lambda self, other: _applied(function, (self, other), other)


def reflected(function: Callable[[Any, Any], Tensor]) -> Binary:
    return lambda self, other: _applied(function, (other, self), other)


def arithmetic(function: Callable[[Any, Any], Tensor], mirrored: bool = False) -> Binary:
    """For a function that is the primitive of its name, wherever the types need no rule."""
    op, general = function.__name__, reflected(function) if mirrored else forward(function)

    def method(self: Tensor, other: Any) -> Tensor:
        if (dtype := self._type.dtype) is float32 or dtype is float64:
            if type(other) is float or type(other) is int:
                other = dispatch.scalar_tensor(other, dtype)
            if isinstance(other, TensorBase) and other._type.dtype is dtype:
                return dispatch.apply(op, other, self) if mirrored else dispatch.apply(op, self, other)  # type: ignore[arg-type]
        return general(self, other)

    return method
