"""Methods that write a function's result over its first operand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybrid.core import misuse, mutation, tape
from hybrid.core.tensor_base import is_tensor
from hybrid.ir.base.errors import DTypeError
from hybrid.ops.promotion import CATEGORY

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = f"{function.__name__}_"
    function = misuse.explaining(getattr(function, "__wrapped__", function), name)

    def method(self: Tensor, *args: Any, **options: Any) -> Tensor:
        # The tape may save the operands, and must not see the write.
        before = self
        if tape.grad_mode.get() and any(is_tensor(x) and x.requires_grad for x in (self, *args, *options.values())):
            before = self.clone()
            args = tuple(before if arg is self else arg for arg in args)
        result = function(before, *args, **options)
        if CATEGORY[result._type.dtype.kind] > CATEGORY[self._type.dtype.kind]:
            raise DTypeError(f"cannot store a {result.dtype} result in place in a tensor of {self.dtype}")
        return mutation.write(self, result)

    method.__name__, method.__doc__ = name, f"`{name[:-1]}`, written in place."
    return method
