"""Modules that hold other modules or parameters."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from hybrid.ir.base.errors import OutOfRangeError
from hybrid.nn.module import Module, Parameter
from hybrid.tensors import Tensor


def _items(container: _Listed) -> dict[str, Any]:
    return container._parameters if isinstance(container, ParameterList) else container._modules


def _put(container: _Listed, name: str, item: Any) -> None:
    if isinstance(container, ParameterList):
        container.register_parameter(name, item if isinstance(item, Parameter | None) else Parameter(item))
    else:
        container.add_module(name, item)


class _Listed(Module):
    def __len__(self) -> int:
        return len(_items(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(list(_items(self).values()))

    def __name_at(self, index: int) -> str:
        names = list(_items(self))
        if not -len(names) <= operator.index(index) < len(names):
            raise OutOfRangeError(f"index {index} is out of range for a {type(self).__name__} of {len(names)}")
        return names[index]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(_items(self).values())[index])
        return _items(self)[self.__name_at(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        _put(self, self.__name_at(index), item)

    def append(self, item: Any) -> Self:
        number = len(_items(self))
        while str(number) in _items(self):  # a slice of a Sequential keeps its names
            number += 1
        _put(self, str(number), item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        for item in list(items):
            _Listed.append(self, item)
        return self


class ModuleList(_Listed):
    """Modules by position."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        if modules is not None:
            self.extend(modules)


class ParameterList(_Listed):
    """Parameters by position. A plain tensor becomes one."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        if values is not None:
            self.extend(values)


class Sequential(_Listed):
    """Calls its modules in turn. They are given one by one, or by name in one dictionary."""

    def __init__(self, *modules: Any) -> None:
        named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if named else ((str(n), each) for n, each in enumerate(modules)):
            self.add_module(name, module)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        # A subclass with a constructor of its own may take anything, but only its `forward` gives the right numbers.
        kind = Sequential if type(self).forward is Sequential.forward else type(self)
        return kind(OrderedDict(list(self._modules.items())[index]))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    """Modules by name."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        if modules is not None:
            self.update(modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def __getitem__(self, name: str) -> Any:
        return self._modules[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._modules))

    def items(self) -> list[tuple[str, Any]]:
        return list(self._modules.items())

    def keys(self) -> list[str]:
        return list(self._modules)

    def values(self) -> list[Any]:
        return list(self._modules.values())
