"""Loading a state into a tree of modules, wholly or not at all."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.nn.parameter import Parameter
from hybrid.ops import creation
from hybrid.tensors import Tensor

if TYPE_CHECKING:
    from hybrid.nn.module import Module

_ASSIGN = "assign_to_params_buffers"


class IncompatibleKeys(NamedTuple):
    """The names that a module has and a state lacks, and the reverse."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load(root: Module, given: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    """Gives each module's `_load_from_state_dict` its part of the state."""
    if not isinstance(given, Mapping):
        raise ArgumentError(f"load_state_dict: expected a dictionary, got {type(given).__name__}")
    metadata = getattr(given, "_metadata", {})
    missing: list[str] = []
    unexpected = [name for name in given if not isinstance(name, str)]
    errors: list[str] = []
    tensors: dict[str, Tensor] = {}

    def visit(module: Module, state: dict[str, Any], prefix: str) -> None:
        settings = {**metadata.get(prefix[:-1], {}), **({_ASSIGN: True} if assign else {})}
        module._load_from_state_dict(state, prefix, settings, True, missing, unexpected, errors)
        tensors.update((prefix + name, tensor) for name, tensor in persistent(module).items())
        for name, child in module._modules.items():
            if child is not None:
                inner = f"{prefix}{name}."
                visit(child, {key: value for key, value in state.items() if key.startswith(inner)}, inner)
        for hook in list(module._load_state_dict_post_hooks.values()):
            hook(module, IncompatibleKeys(missing, unexpected))

    with _undone_on_error(root) as guarded:
        overwritten = set() if assign else guarded
        state = OrderedDict(
            (name, value.detach().clone() if isinstance(value, Tensor) and value._storage in overwritten else value)
            for name, value in given.items()
            if isinstance(name, str)
        )
        visit(root, state, "")
        # Files keep tied weights under one name.
        found = {tensor for name, tensor in tensors.items() if name in given and name not in missing}
        missing = [name for name in missing if tensors.get(name) not in found]
        if strict and (missing or unexpected):
            raise ArgumentError(f"the state does not fit {type(root).__name__}: {missing=}, {unexpected=}")
        if errors:
            raise ShapeError("; ".join(errors))
    return IncompatibleKeys(missing, unexpected)


def load_own(
    module: Module, state: Mapping[str, Any], prefix: str, settings: Mapping[str, Any], errors: list[str]
) -> list[str]:
    """Loads the module's own tensors, and gives the keys that it looked for."""
    own = persistent(module)
    for name, tensor in own.items():
        if prefix + name not in state:
            continue
        value = creation.as_tensor(state[prefix + name])
        if value.shape != tensor.shape:
            errors.append(f"{prefix}{name}: expected shape {list(tensor.shape)}, got {list(value.shape)}")
        elif not settings.get(_ASSIGN):
            tensor.detach().copy_(value.detach().to(tensor))
        elif name in module._parameters:
            parameter = value if isinstance(value, Parameter) else Parameter(value, False)
            setattr(module, name, parameter.requires_grad_(tensor.requires_grad))
        else:
            setattr(module, name, value.detach())
    return [prefix + name for name in own]


def persistent(module: Module) -> dict[str, Tensor]:
    """The module's own tensors that belong in its state."""
    return {
        name: tensor
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and (name in module._parameters or name not in module._non_persistent_buffers_set)
    }


@contextmanager
def _undone_on_error(root: Module) -> Iterator[set[object]]:
    """Gives the storages that it guards. No check beforehand would do: an override may rename or resize anything."""
    modules = list(root.modules())
    kinds = list(map(type, modules))  # a lazy layer changes its class as it loads
    holders: list[Any] = [vars(module) for module in modules]
    holders += [value for holder in holders for value in holder.values() if isinstance(value, dict | list | set)]
    contents = list(map(copy.copy, holders))
    tensors = {tensor: tensor.detach() for module in modules for tensor in persistent(module).values()}
    values = [(alias._storage.version, alias.clone()) for alias in tensors.values()]
    try:
        yield {alias._storage for alias in tensors.values()}
    except BaseException:
        for module, kind in zip(modules, kinds, strict=True):
            if type(module) is not kind:
                module.__class__ = kind
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(content)
        for (tensor, alias), (version, value) in zip(tensors.items(), values, strict=True):
            tensor.data = alias if alias._storage.version == version else alias.copy_(value)
        raise
