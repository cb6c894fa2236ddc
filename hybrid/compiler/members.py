"""Gives the parameters and buffers that a trace reads their names."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from hybrid.compiler.snapshot import Snapshot
from hybrid.core import dispatch
from hybrid.core.capture import outside_trace
from hybrid.core.storage import Storage, ViewStep, steps_between
from hybrid.ir.base.pages import paged_copy
from hybrid.ir.graph.members import Member, Role
from hybrid.nn.module import Module
from hybrid.tensors import Tensor


@dataclass(eq=False)
class _Entry:
    tensor: Tensor
    role: Role
    places: list[tuple[str, str]] = field(default_factory=list)  # the path of a model, and the name inside that
    member: Member | None = None

    def copied(self) -> Member:
        if self.member is None:
            with outside_trace():
                self.member = Member(paged_copy(dispatch.array_of(self.tensor)), (), self.role)
        return self.member


def reached_modules(function: Callable[..., Any], snapshot: Snapshot) -> list[tuple[str, Module]]:
    """A module's are named as in `named_modules`, and those that a function reaches by the way to them."""
    root = getattr(function, "__self__", function)
    modules = list(root.named_modules()) if isinstance(root, Module) else []
    for place in snapshot.places:
        if isinstance(place.owner, Module) and place.identity == id(place.owner._buffers):
            modules.append((place.path.removesuffix("._buffers").replace("._modules.", "."), place.owner))
    return modules


class Members:
    """Names are those of `state_dict`. If a function uses several models, each one's path comes first."""

    def __init__(self, function: Callable[..., Any], snapshot: Snapshot) -> None:
        self._entries: dict[tuple[Storage, ViewStep | None], _Entry] = {}
        modules = {id(module): (path, module) for path, module in reversed(reached_modules(function, snapshot))}
        inner = {id(child) for _, module in modules.values() for child in module._modules.values()}
        inner.discard(id(getattr(function, "__self__", function)))
        for path, model in (each for identity, each in reversed(modules.items()) if identity not in inner):
            for prefix, module in Module.named_modules(model, remove_duplicate=False):
                self._list(path, prefix, module)

    def _list(self, model: str, prefix: str, module: Module) -> None:
        for name, tensor in (module._parameters | module._buffers).items():
            if not hasattr(tensor, "_storage"):
                continue
            role: Role = "transient" if name in module._non_persistent_buffers_set else "buffer"
            if name in module._parameters:
                role = "parameter" if tensor.requires_grad else "frozen"
            entry = self._entries.setdefault((tensor._storage, tensor._step), _Entry(tensor.detach(), role))
            entry.places.append((model, f"{prefix}.{name}".lstrip(".")))

    def under(self, tensor: Tensor) -> tuple[Member, ViewStep | None] | None:
        """The member that a tensor is, or is a view of, and the last step that leads to that."""
        for step in (*reversed(steps_between(None, tensor._step)), None):
            if entry := self._entries.get((tensor._storage, step)):
                return entry.copied(), step
        return None

    def named(self, states: Collection[tuple[str, Storage]]) -> tuple[Member, ...]:
        """All those of the models that were read. A state under another name than its buffer's stands for itself."""
        used = {model for entry in self._entries.values() if entry.member for model, _ in entry.places}
        used = used or {""}
        members = []
        for entry in self._entries.values():
            places = [(model if len(used) > 1 else "", name) for model, name in entry.places if model in used]
            names = tuple(f"{model}.{name}".lstrip(".") for model, name in places)
            own = [name for name, storage in states if storage is entry.tensor._storage]
            if names and (entry.member or set(own) <= set(names)):
                members.append(entry.copied())
                members[-1].names = names
        return tuple(members)
