"""The methods by which a tensor leaves the library: as an array, a number, text or a copy."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import devices, dispatch, printing, tape
from hybrid.core.capture import active_trace
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import AutogradError, ShapeError
from hybrid.ops import promotion

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def numpy(self: Tensor, *, force: bool = False) -> Array:
    """The elements as an array that shares their memory. `force` first detaches them, and takes them to the CPU."""
    if force:
        return self.detach().cpu().numpy()
    if self.requires_grad and tape.grad_mode.get():
        raise AutogradError("an array would lose this tensor's gradient; use tensor.detach().numpy()")
    return dispatch.shared_array(self)


def as_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    return np.array(self.numpy(), dtype, copy=copy)


def item(self: Tensor) -> Any:
    """The one element, as a Python number."""
    array = dispatch.array_of(self)
    if array.size != 1:
        raise ShapeError(f"expected a tensor of one element, got shape {list(array.shape)}")
    return array.item()


def tolist(self: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return dispatch.array_of(self).tolist()


def formatted(self: Tensor, spec: str) -> str:
    return format(self.item(), spec) if spec or not (self.ndim or _is_symbolic(self)) else repr(self)


def _is_symbolic(self: Tensor) -> bool:
    """Whether it has no elements to show, as in a trace for inference."""
    trace = active_trace.get() or self._storage.owner
    return trace is not None and trace.inference


def described(self: Tensor) -> str:
    if _is_symbolic(self):
        return f"tensor(<traced {self._type}>)"
    parts = [np.array2string(dispatch.array_of(self), separator=", ", prefix="tensor(", **printing.options)]
    if self.device != devices.CPU:
        parts.append(f"device='{self.device}'")
    if self.dtype not in (promotion.get_default_dtype(), dtypes.int64, dtypes.bool_):
        parts.append(f"dtype={self.dtype!r}")
    if self.requires_grad:
        parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
    return f"tensor({', '.join(parts)})"


def dlpack(self: Tensor, **options: Any) -> Any:
    return self.numpy().__dlpack__(**options)


def dlpack_device(self: Tensor) -> Any:
    return self.detach().numpy().__dlpack_device__()


def _leaf_on(self: Tensor, elements: Tensor) -> Tensor:
    leaf = object.__new__(type(self))
    leaf._adopt(elements)
    return leaf.requires_grad_(self.requires_grad)


def copied(self: Tensor) -> Tensor:
    """Shares the elements, as in PyTorch."""
    return _leaf_on(self, self)


def deep_copied(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """As in PyTorch, tensors that share elements still do so, and `grad` is kept. A parameter stands alone."""
    if type(self) is not self._concrete:
        return _leaf_on(self, self.detach().clone())
    storage = self._storage
    if storage not in memo:
        memo[storage] = dispatch.over(storage, storage.type).clone()._storage
    result = _leaf_on(self, dispatch.over(memo[storage], self._type, self._step))
    result.grad = copy.deepcopy(self.grad, memo)
    return result
