"""Loading a state into a tree of modules, wholly or not at all."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.tensors import Tensor

if TYPE_CHECKING:
    from hybrid.nn.module import Module


class IncompatibleKeys(NamedTuple):
    """The names that a module has and a state lacks, and the reverse."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load(root: Module, given: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    """Gives each module's `_load_from_state_dict` its part of the state."""
    if not isinstance(given, Mapping):
        raise ArgumentError(f"load_state_dict: expected a dictionary, got {type(given).__name__}")
    metadata = getattr(given, "_metadata", {})
    missing: list[str] = []
    unexpected = [name for name in given if not isinstance(name, str)]
    errors: list[str] = []
    tensors: dict[str, Tensor] = {}

    def visit(module: Module, state: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(
            state, prefix, dict(metadata.get(prefix[:-1], {})), True, missing, unexpected, errors
        )
        tensors.update((prefix + name, tensor) for name, tensor in persistent(module).items())
        for name, child in module._modules.items():
            if child is not None:
                inner = f"{prefix}{name}."
                visit(child, {key: value for key, value in state.items() if key.startswith(inner)}, inner)
        for hook in list(module._load_state_dict_post_hooks.values()):
            hook(module, IncompatibleKeys(missing, unexpected))

    with _undone_on_error(root) as overwritten:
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
