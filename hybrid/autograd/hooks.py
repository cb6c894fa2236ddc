"""Functions that a backward pass calls with a tensor's gradient."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from hybrid.core import dispatch, tape
from hybrid.core.capture import active_trace, note_effect
from hybrid.ir.base.errors import AutogradError

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_added_to_leaves = 0


class RemovableHandle:
    """A hook's place among a tensor's, until `remove` or the end of its `with` block."""

    def __init__(self, table: dict[RemovableHandle, Callable[..., Any]], hook: Callable[..., Any]) -> None:
        self._table = table
        table[self] = hook

    def remove(self) -> None:
        self._table.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class _Hooks:
    """What hangs on one record of the tape."""

    def __init__(self) -> None:
        self.on_gradient: dict[RemovableHandle, Callable[..., Any]] = {}
        self.on_accumulated: dict[RemovableHandle, Callable[..., Any]] = {}
        self.retainer: weakref.ref[Tensor] | None = None

    def run(self, gradient: Tensor) -> Tensor:
        """The gradient as the hooks leave it. They see a copy, as others may share the elements."""
        for hook in list(self.on_gradient.values()):
            note_effect("a hook on a tensor")
            returned = hook(given := gradient.clone())
            if returned is not None and getattr(returned, "_type", None) != gradient._type:
                raise AutogradError(f"expected None or a {gradient._type} tensor from a hook, got {returned!r}")
            gradient = given if returned is None else returned
        if self.retainer is not None and (tensor := self.retainer()) is not None:
            tensor.grad = gradient.to(tensor.device, copy=True) if tensor.grad is None else tensor.grad + gradient
        return gradient.clone()

    def follow(self, record: tape.Record | None) -> None:
        """After a write in place, a retained gradient is that of the new value. Hooks stay with the old one."""
        if record is not None and self.retainer is not None and record.hooks is not self:
            _hooks_on(record).retainer, self.retainer = self.retainer, None


def _hooks_on(record: tape.Record) -> _Hooks:
    if record.hooks is None:
        record.hooks = _Hooks()
    hooks: _Hooks = record.hooks
    return hooks


def _hooks_of(tensor: Tensor, name: str) -> _Hooks:
    global _added_to_leaves
    if (record := dispatch.record_of(tensor)) is None:
        raise AutogradError(f"{name}: the tensor does not require a gradient")
    _added_to_leaves += isinstance(record, tape.Leaf)
    return _hooks_on(record)


def register_hook(input: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Has each backward pass call `hook` with the tensor's gradient. A tensor that it returns replaces that.

    >>> x = hy.tensor(1.0, requires_grad=True)
    >>> handle = x.register_hook(lambda gradient: gradient * 10)
    >>> (2 * x).backward()
    >>> x.grad
    tensor(20.)
    """
    note_effect("adding a hook to a tensor")
    return RemovableHandle(_hooks_of(input, "register_hook").on_gradient, hook)


def register_post_accumulate_grad_hook(input: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Has `backward` call `hook` with this leaf, once every `grad` is filled in."""
    if not input.is_leaf:
        raise AutogradError("register_post_accumulate_grad_hook: only a leaf tensor accumulates a gradient")
    note_effect("adding a hook to a tensor")
    return RemovableHandle(_hooks_of(input, "register_post_accumulate_grad_hook").on_accumulated, hook)


def retain_grad(input: Tensor) -> None:
    """Has backward passes fill in `grad`, though the tensor is no leaf."""
    if not (input.is_leaf and input.requires_grad):
        _hooks_of(input, "retain_grad").retainer = weakref.ref(input)


def retains_grad(input: Tensor) -> bool:
    """Whether `retain_grad` was called on this tensor."""
    record = dispatch.record_of(input)
    return record is not None and record.hooks is not None and record.hooks.retainer is not None


def assume_no_new_hooks() -> None:
    """A compiled step that skips its Python would miss a hook that a parameter gets later."""
    if trace := active_trace.get():
        trace.assume("the hooks on tensors", lambda: (_added_to_leaves,))


def run_accumulated(reached: Iterable[tape.Record]) -> None:
    for record in reached:
        if record.hooks is not None and isinstance(record, tape.Leaf) and (leaf := record.tensor()) is not None:
            for hook in list(record.hooks.on_accumulated.values()):
                note_effect("a hook on a tensor")
                hook(leaf)
