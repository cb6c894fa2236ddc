"""Functions that a module calls round its `forward`, its gradients and its state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from hybrid.autograd.function import Function, FunctionContext
from hybrid.autograd.hooks import RemovableHandle
from hybrid.core import tape
from hybrid.core.capture import note_effect
from hybrid.ir.base.errors import AutogradError, UnsupportedError
from hybrid.tensors import Tensor

Hooks: TypeAlias = dict[RemovableHandle, Callable[..., Any]]
_NONE: Mapping[Any, Any] = MappingProxyType({})


class Hook(RemovableHandle):
    """A function's place among a module's hooks, until `remove` or the end of a `with` block."""

    def __init__(
        self, hooks: Hooks, hook: Callable[..., Any], prepend: bool = False, with_kwargs: bool = False
    ) -> None:
        others = list(hooks) if prepend else []
        super().__init__(hooks, hook)
        self.with_kwargs = with_kwargs
        for each in others:
            hooks[each] = hooks.pop(each)


def _own(module: Hooked, table: str) -> Hooks:
    hooks: Hooks = vars(module).setdefault(table, {})
    return hooks


class Hooked:
    """The part of `Module` that registers hooks. Tables are made at need, since a compiled step guards each one."""

    _forward_hooks: Mapping[Hook, Callable[..., Any]] = _NONE
    _forward_pre_hooks: Mapping[Hook, Callable[..., Any]] = _NONE
    _backward_hooks: Mapping[Hook, Callable[..., Any]] = _NONE
    _backward_pre_hooks: Mapping[Hook, Callable[..., Any]] = _NONE
    _state_dict_hooks: Mapping[Hook, Callable[..., Any]] = _NONE
    _state_dict_pre_hooks: Mapping[Hook, Callable[..., Any]] = _NONE
    _load_state_dict_pre_hooks: Mapping[Hook, Callable[..., Any]] = _NONE
    _load_state_dict_post_hooks: Mapping[Hook, Callable[..., Any]] = _NONE

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        """Calls `hook(module, inputs, output)` after each `forward`. A result other than None replaces the output.

        >>> layer = nn.ReLU()
        >>> handle = layer.register_forward_hook(lambda module, inputs, output: print(output.shape))
        >>> _ = layer(hy.ones(2, 3))
        (2, 3)
        >>> handle.remove()
        """
        return Hook(_own(self, "_forward_hooks"), hook, prepend, with_kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> Hook:
        """Calls `hook(module, inputs)` before each `forward`. A result other than None replaces the inputs."""
        return Hook(_own(self, "_forward_pre_hooks"), hook, prepend, with_kwargs)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        """Calls `hook(module, grad_input, grad_output)`. A result other than None replaces `grad_input`."""
        return Hook(_own(self, "_backward_hooks"), hook, prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> Hook:
        """Refused: PyTorch gives such a hook the gradients of whichever of its own operations came last."""
        raise UnsupportedError("use register_full_backward_hook, whose grad_input belongs to the module's inputs")

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> Hook:
        """Calls `hook(module, grad_output)`. A result other than None replaces `grad_output`."""
        return Hook(_own(self, "_backward_pre_hooks"), hook, prepend)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        """Calls `hook(module, prefix, keep_vars)` before the module's state is gathered."""
        return Hook(_own(self, "_state_dict_pre_hooks"), hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> Hook:
        """Calls `hook(module, state_dict, prefix, local_metadata)`, which may change the gathered state."""
        return Hook(_own(self, "_state_dict_hooks"), hook)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> Hook:
        """Calls `hook` with the module and the arguments of `_load_from_state_dict`, before that loads."""
        return Hook(_own(self, "_load_state_dict_pre_hooks"), hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> Hook:
        """Calls `hook(module, incompatible_keys)` once the module and its children are loaded."""
        return Hook(_own(self, "_load_state_dict_post_hooks"), hook)


def call(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`forward` with its hooks."""
    for handle, hook in list(module._forward_pre_hooks.items()):
        if handle.with_kwargs:
            args, options = hook(module, args, options) or (args, options)
        elif (replacement := hook(module, args)) is not None:
            args = replacement if isinstance(replacement, tuple) else (replacement,)
    watch = _Watch(module) if (module._backward_hooks or module._backward_pre_hooks) and tape.grad_mode.get() else None
    args = watch.inputs(args) if watch else args
    output = module.forward(*args, **options)
    for handle, hook in list(module._forward_hooks.items()):
        replacement = hook(module, args, options, output) if handle.with_kwargs else hook(module, args, output)
        output = output if replacement is None else replacement
    return watch.outputs(output) if watch else output


class _Tap(Function):
    """Passes values on, and their gradients through a function."""

    @staticmethod
    def forward(ctx: Any, edit: Callable[..., Sequence[Any]], *values: Any) -> tuple[Any, ...]:
        ctx.edit = edit
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: FunctionContext, *gradients: Tensor | None) -> tuple[Any, ...]:
        return None, *vars(ctx)["edit"](gradients)


def _tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _tapped(edit: Callable[..., Sequence[Any]], values: Sequence[Any]) -> tuple[Any, ...]:
    passed = _Tap.apply(edit, *(each if _tracked(each) else None for each in values))
    return tuple(old if new is None else new for old, new in zip(values, passed, strict=True))


class _Watch:
    """The backward hooks of one call."""

    def __init__(self, module: Any) -> None:
        note_effect("a backward hook")
        self._module, self._grad_output = module, tuple[Any, ...]()
        self._hooks, self._pre_hooks = list(module._backward_hooks.values()), list(module._backward_pre_hooks.values())

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._count, self._reaches_inputs = len(args), any(map(_tracked, args))
        return _tapped(self._at_inputs, args)

    def outputs(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _tapped(self._at_outputs, [output])[0]
        return getattr(type(output), "_make", tuple)(_tapped(self._at_outputs, output))

    def _edited(self, hooks: list[Callable[..., Any]], gradients: tuple[Any, ...], *others: Any) -> tuple[Any, ...]:
        for hook in hooks:
            if (replacement := hook(self._module, gradients, *others)) is not None:
                if not isinstance(replacement, tuple | list) or len(replacement) != len(gradients):
                    raise AutogradError(f"a backward hook must give None, or a tuple of {len(gradients)} gradients")
                gradients = tuple(replacement)
        return gradients

    def _at_outputs(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        self._grad_output = self._edited(self._pre_hooks, gradients)
        if not self._reaches_inputs:
            self._at_inputs((None,) * self._count)
        return self._grad_output

    def _at_inputs(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._edited(self._hooks, gradients, self._grad_output)
