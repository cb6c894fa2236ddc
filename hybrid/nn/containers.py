"""Modules that hold other modules or parameters."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from hybrid.core.tensor import Tensor
from hybrid.ir.errors import OutOfRangeError
from hybrid.nn.module import Module, Parameter


class _Listed(Module):
    _kind: type = Module

    def __len__(self) -> int:
        return len(self._entries(self._kind))

    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in self._entries(self._kind))

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise OutOfRangeError(f"index {index} is out of range for a {type(self).__name__} of {len(self)}")
        return self._entries(self._kind)[index][0]

    def __getitem__(self, index: int | slice) -> Any:
        return self._part(index) if isinstance(index, slice) else vars(self)[self._name_at(index)]

    def _part(self, index: slice) -> Any:
        return type(self)().extend(list(self)[index])

    def __setitem__(self, index: int, item: Any) -> None:
        self._register(self._name_at(index), item, self._kind)

    def append(self, item: Any) -> Self:
        number = len(self)
        while str(number) in vars(self):  # a slice of a Sequential keeps its names
            number += 1
        self._register(str(number), item, self._kind)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        for item in list(items):
            self.append(item)
        return self


class ModuleList(_Listed):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class ParameterList(_Listed):
    _kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(values or ())

    def append(self, item: Any) -> Self:
        return super().append(item if isinstance(item, Parameter | None) else Parameter(item))


class Sequential(_Listed):
    """Calls its modules in turn. They are given one by one, or by name in one dictionary."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _part(self, index: slice) -> Any:
        return Sequential(dict(self._entries(Module)[index]))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self.add_module(name, module)

    def __getitem__(self, name: str) -> Any:
        return dict(self.items())[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self.items())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def items(self) -> list[tuple[str, Any]]:
        return self._entries(Module)

    def keys(self) -> list[str]:
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        return [module for _, module in self.items()]
