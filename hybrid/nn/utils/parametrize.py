"""Tensors of a module that are computed from others at each use."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from hybrid.core import tape
from hybrid.ir.base.errors import ArgumentError, ShapeError, UnsupportedError
from hybrid.nn.containers import ModuleDict, ModuleList
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.tensors import Tensor

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "type_before_parametrizations",
]  # fmt: skip

_cache: ContextVar[dict[Module, Tensor] | None] = ContextVar("cache", default=None)


@contextmanager
def cached() -> Iterator[None]:
    """In this block, each parametrised tensor is computed once."""
    outer = _cache.get()
    token = _cache.set({} if outer is None else outer)
    try:
        yield
    finally:
        _cache.reset(token)


def _inverted(steps: Sequence[Any], value: Any) -> Any:
    """A step without a `right_inverse` counts as the identity."""
    with tape.recording(False):
        for step in reversed(steps):
            with suppress(NotImplementedError):
                value = step.right_inverse(value) if hasattr(step, "right_inverse") else value
    return value


class ParametrizationList(ModuleList):
    """The steps that make one tensor from `original`, or from `original0`, `original1` and so on."""

    def __init__(self, modules: Sequence[Module], original: Tensor) -> None:
        super().__init__(modules)
        parts = _inverted(modules, original)
        self.is_tensor = isinstance(parts, Tensor)
        self.ntensors = 1 if self.is_tensor else len(parts)
        if self.is_tensor:
            original.data = parts  # an optimizer may already hold this one
        for name, part in zip(self.__names(), [original] if self.is_tensor else parts, strict=True):
            if isinstance(original, Parameter):
                self.register_parameter(name, original if self.is_tensor else Parameter(part, original.requires_grad))
            else:
                self.register_buffer(name, part)

    def __names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{number}" for number in range(self.ntensors)]

    def right_inverse(self, value: Tensor) -> None:
        """Sets the originals so that they give `value`."""
        if lacking := [type(step).__name__ for step in self if not hasattr(step, "right_inverse")]:
            raise UnsupportedError(f"this tensor cannot be assigned, since {lacking[0]} has no right_inverse")
        parts = _inverted(list(self), value)
        for name, part in zip(self.__names(), [parts] if self.is_tensor else parts, strict=True):
            getattr(self, name).data = part

    def forward(self) -> Any:
        values = [getattr(self, name) for name in self.__names()]
        for step in self:
            values = [step(*values)]
        return values[0]


def _computed(name: str, module: Module) -> Any:
    steps, cache = module.parametrizations[name], _cache.get()
    if cache is None:
        return steps()
    if steps not in cache:
        cache[steps] = steps()
    return cache[steps]


def _assigned(name: str, module: Module, value: Tensor) -> None:
    module.parametrizations[name].right_inverse(value)


def _renew_class(module: Module, plain: type[Module]) -> None:
    """A new class each time, since copies of the module share the old one."""
    names = module._modules.get("parametrizations") or ()
    members = {name: property(functools.partial(_computed, name), functools.partial(_assigned, name)) for name in names}
    module.__class__ = type(f"Parametrized{plain.__name__}", (plain,), members) if members else plain


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of the module, or any, is parametrised."""
    table = module._modules.get("parametrizations")
    return isinstance(table, ModuleDict) and (bool(table) if tensor_name is None else tensor_name in table)


def type_before_parametrizations(module: Module) -> type[Module]:
    """The class that the module was made as."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    """From now on the tensor is `parametrization(tensor)`. Unless `unsafe`, that must keep its shape and type.

    >>> layer = nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "weight", nn.Softplus())
    >>> (layer.weight > 0).all()
    tensor(True)
    """
    further, plain = is_parametrized(module, tensor_name), type_before_parametrizations(module)
    if not further and (module._parameters | module._buffers).get(tensor_name) is None:
        raise ArgumentError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r}")
    parametrization.train(module.training)
    before = getattr(module, tensor_name)
    old = before.detach()
    steps = module.parametrizations[tensor_name] if further else ParametrizationList([parametrization], before)
    if not unsafe and (made := parametrization(before) if further else steps())._type != old._type:
        before.data = old
        raise ShapeError(f"a parametrization must keep {tensor_name} as {old._type}, got {made._type}")
    if further:
        steps.append(parametrization)
        return module
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    _renew_class(module, plain)
    return module


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Module:
    """Makes the tensor an ordinary one again, with its present value or else its original's."""
    if not is_parametrized(module, tensor_name):
        raise ArgumentError(f"{type(module).__name__} has no parametrization of {tensor_name!r}")
    steps, plain = module.parametrizations[tensor_name], type_before_parametrizations(module)
    if not (steps.is_tensor or leave_parametrized):
        raise ArgumentError(f"{tensor_name} is made from several tensors, so it has no original to go back to")
    if steps.is_tensor:
        tensor = steps.original
        tensor.data = steps() if leave_parametrized else tensor
    else:
        tensor = Parameter(steps(), steps.original0.requires_grad) if steps._parameters else steps()
    del module.parametrizations[tensor_name]
    if not module.parametrizations:
        del module.parametrizations
    _renew_class(module, plain)
    if isinstance(tensor, Parameter):
        module.register_parameter(tensor_name, tensor)
    else:
        module.register_buffer(tensor_name, tensor)
    return module
