"""Operations whose gradient the user writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch, tape
from hybrid.ir.errors import AutogradError, ShapeError
from hybrid.ir.types import TensorType, with_rank

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor


class FunctionContext(tape.Joint):
    """What `forward` leaves for `backward`: saved tensors, and any attribute that it sets."""

    def __init__(self, function: type[Function], arguments: Sequence[Any]) -> None:
        super().__init__(function.__name__, arguments)
        self.needs_input_grad = tuple(parent is not None for parent in self.parents)
        self._function, self._materialize = function, True
        self._to_save: Sequence[Tensor | None] = ()
        self._constant: Sequence[Tensor] = ()
        self._inputs = [each._type if dispatch.is_tensor(each) else None for each in arguments]

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, an output that got no gradient gives `backward` None instead of zeros."""
        self._materialize = value

    def pull(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        if self._materialize:
            gradients = self.with_zeros(gradients)
        returned = self._function.backward(self, *gradients)
        parts = list(returned) if isinstance(returned, tuple) else [returned]
        if len(parts) < len(wanted) or any(part is not None for part in parts[len(wanted) :]):
            raise AutogradError(f"{self.name}.backward: expected {len(wanted)} gradients, got {len(parts)}")
        return [
            self._fitted(part, like) if needed and part is not None and like else None
            for part, like, needed in zip(parts, self._inputs, wanted, strict=False)
        ]

    def _fitted(self, gradient: Any, like: TensorType) -> Tensor:
        if not dispatch.is_tensor(gradient):
            raise AutogradError(f"{self.name}.backward: expected tensors or None, got {type(gradient).__name__}")
        shape = gradient._type.shape
        expected = with_rank(like.shape, len(shape))
        if len(expected) != len(shape) or any(a not in (1, b) for a, b in zip(expected, shape, strict=True)):
            raise ShapeError(f"{self.name}.backward: expected shape {list(like.shape)}, got {list(shape)}")
        return tape.unbroadcast(gradient.to(like.dtype), like)


class Function:
    """Subclasses define the static methods `forward(ctx, *inputs)` and `backward(ctx, *gradients)`."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None] | None = None  # with it, `forward` takes no ctx

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        context = FunctionContext(cls, arguments)
        with tape.recording(False):
            if cls.setup_context is None:
                returned = cls.forward(context, *arguments)
            else:
                returned = cls.forward(*arguments)
                cls.setup_context(context, arguments, returned)
        if not any(context.parents):
            return returned
        if not hasattr(cls, "backward"):
            raise AutogradError(f"{cls.__name__} has no backward, but an input requires a gradient")
        results = returned if isinstance(returned, tuple) else (returned,)
        outputs = context.link(results, context._to_save, arguments, context._constant)
        context._to_save = context._constant = ()
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]
