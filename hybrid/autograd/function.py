"""Operations whose gradient the user writes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.autograd.sums import total_of, unbroadcast, zeros
from hybrid.core import dispatch, tape
from hybrid.core.stops import active_stops
from hybrid.core.tensor_base import listed
from hybrid.ir.base.errors import AutogradError, ShapeError
from hybrid.ir.base.types import TensorType, with_rank

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class FunctionContext:
    """What `forward` leaves for `backward`: saved tensors, and any attribute that it sets."""

    def __init__(self, call: _Call) -> None:
        self.needs_input_grad = tuple(parent is not None for parent in call.parents)
        self.__call: _Call = weakref.proxy(call)  # the record holds the context

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        return self.__call.saved_tensors()

    saved_variables = saved_tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `backward`, which finds them in `saved_tensors`."""
        self.__call.to_save = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Says that these outputs have no gradient."""
        self.__call.constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, an output that got no gradient gives `backward` None instead of zeros."""
        self.__call.materialize = value


def _types(values: Sequence[Any]) -> list[TensorType | None]:
    return [each._type if dispatch.is_tensor(each) else None for each in values]


class _Call(tape.Record):
    """The record of one call of a `Function`."""

    has_outlets = True

    def __init__(self, function: type[Function], arguments: Sequence[Any]) -> None:
        on = tape.grad_mode.get()
        parents = [dispatch.record_of(each) if on and dispatch.is_tensor(each) else None for each in arguments]
        super().__init__(function.__name__, parents)
        self.context, self.materialize = FunctionContext(self), True
        self.to_save: Sequence[Tensor | None] = ()
        self.constant: Sequence[Tensor] = ()
        self._function, self._inputs, self._outputs = function, _types(arguments), _types(())
        # With each tensor goes its record, or for an output its position, since that record points back here.
        self._saved: list[tuple[tape.Saved, tape.Record | int | None] | None] | None = []

    def link(self, results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        """The results, with this call as their history. Saves what `forward` asked for."""
        outputs, positions, self._outputs = list(results), {}, _types(results)
        for position, result in enumerate(results):
            if (
                dispatch.is_tensor(result)
                and result.is_floating_point()
                and all(result is not x for x in self.constant)
            ):
                # A write to an output must not reach an argument behind the tape's back.
                shared = any(dispatch.is_tensor(each) and each._storage is result._storage for each in arguments)
                outputs[position] = result.detach().clone() if shared else result.detach()
                outputs[position]._record = tape.Outlet(self, position)
                if not shared:
                    positions[id(result)] = position
        self._saved = [
            None if x is None else (tape.Saved(x), positions.get(id(x), dispatch.record_of(x))) for x in self.to_save
        ]
        self.to_save = self.constant = ()
        return outputs

    def saved_tensors(self) -> tuple[Any, ...]:
        if self._saved is None:
            raise tape.freed(self.name)
        return tuple(
            pair and pair[0].restore(self.name, tape.Outlet(self, pair[1]) if isinstance(pair[1], int) else pair[1])
            for pair in self._saved
        )

    @property
    def freed(self) -> bool:
        return self._saved is None

    def release(self) -> None:
        if self._saved:
            self._saved = None

    def _totals(self, parts: list[Any]) -> list[Tensor | None]:
        totals: list[Tensor | None] = []
        for position, like in enumerate(self._outputs):
            if shares := [part.gradient for part in parts if part.position == position]:
                totals.append(total_of(shares))
            else:
                totals.append(zeros(like) if like and self.materialize else None)
        return totals

    def propagate(self, gradient: list[tape.Share], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        parts = listed(self._function.backward(self.context, *self._totals(gradient)))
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
        return unbroadcast(gradient.to(like.dtype), like)


class _Once(tape.Record):
    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
        raise AutogradError(f"{self.name} is marked once_differentiable, so its results have no gradient")


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a `backward` off the tape. To differentiate its results is then an error."""

    @functools.wraps(fn)
    def backward(ctx: FunctionContext, *gradients: Any) -> Any:
        with tape.recording(False):
            returned = fn(ctx, *gradients)
        if not tape.grad_mode.get():
            return returned
        sources = [dispatch.record_of(x) for x in (*gradients, *ctx.saved_tensors) if dispatch.is_tensor(x)]
        parts = [x.detach() if dispatch.is_tensor(x) else x for x in listed(returned)]
        for part in filter(dispatch.is_tensor, parts) if any(sources) else ():
            part._record = _Once(fn.__qualname__, sources)
        return tuple(parts)

    return backward


class Function:
    """Subclasses define the static methods `forward(ctx, *inputs)` and `backward(ctx, *gradients)`.

    Call it through `apply`.

    >>> class RoundThrough(hy.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         return x.round()
    ...
    ...     @staticmethod
    ...     def backward(ctx, gradient):
    ...         return gradient
    >>> x = hy.tensor(0.3, requires_grad=True)
    >>> RoundThrough.apply(x).backward()
    >>> x.grad
    tensor(1.)
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None] | None = None  # with it, `forward` takes no ctx

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        """Runs `forward` on these inputs, and records `backward` as its gradient."""
        if (stops := active_stops()) and not cls.__module__.startswith("hybrid."):  # ours follow their forward
            for each in filter(dispatch.is_tensor, arguments):
                stops.refuse(each, f"the custom function {cls.__name__}")
        call = _Call(cls, arguments)
        with tape.recording(False):
            if cls.setup_context is None:
                returned = cls.forward(call.context, *arguments)
            else:
                returned = cls.forward(*arguments)
                cls.setup_context(call.context, arguments, returned)
        if not any(call.parents):
            return returned
        if not hasattr(cls, "backward"):
            raise AutogradError(f"{cls.__name__} has no backward, but an input requires a gradient")
        outputs = call.link(listed(returned), arguments)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]
