"""Modules that hold other modules or parameters."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from hybrid.complex_numbers.pairs import ComplexTensor
from hybrid.ir.base.errors import ArgumentError, OutOfRangeError
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.nn.tree import in_order_of_assignment
from hybrid.tensors import Tensor


def _items(container: Module) -> dict[str, Any]:
    if not isinstance(container, ParameterList | ParameterDict):
        return container._modules
    return dict(in_order_of_assignment(container)) if container._modules else container._parameters


def _put(container: Module, name: str, item: Any) -> None:
    if isinstance(item, ComplexTensor):
        raise ArgumentError("a container cannot hold a complex parameter; make it an attribute of a module")
    if isinstance(container, ParameterList | ParameterDict) and isinstance(item, Module):  # such as an inner list
        setattr(container, name, item)
    elif isinstance(container, ParameterList | ParameterDict):
        container.register_parameter(name, item if isinstance(item, Parameter | None) else Parameter(item))
    else:
        container.add_module(name, item)


def _renumber(container: _Listed, items: list[Any]) -> None:
    _Listed.extend(ParameterList() if isinstance(container, ParameterList) else ModuleList(), items)  # checks them
    for name in list(_items(container)):
        delattr(container, name)
    _Listed.extend(container, items)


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
        """Adds an item at the end."""
        number = len(_items(self))
        while str(number) in _items(self):  # a slice of a Sequential keeps its names
            number += 1
        _put(self, str(number), item)
        return self

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        _renumber(self, items)

    def __add__(self, other: Iterable[Any]) -> Any:
        kind = next(each for each in (Sequential, ModuleList, ParameterList) if isinstance(self, each))
        return kind().extend([*self, *other])

    def __iadd__(self, other: Iterable[Any]) -> Self:
        return _Listed.extend(self, other)

    def insert(self, index: int, module: Any) -> Self:
        """Puts an item before that position, and numbers all anew."""
        items = list(self)
        items.insert(index, module)
        _renumber(self, items)
        return self

    def pop(self, key: int | slice) -> Any:
        """Takes out an item, and numbers the rest anew."""
        item = self[key]
        del self[key]
        return item

    def extend(self, items: Iterable[Any]) -> Self:
        """Adds each of these items at the end."""
        for item in list(items):
            _Listed.append(self, item)
        return self


class ModuleList(_Listed):
    """A list of modules. Unlike those in a plain list, they are trained and saved with the module that holds it."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        if modules is not None:
            self.extend(modules)


class ParameterList(_Listed):
    """Parameters by position. A plain tensor becomes one."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        if values is not None:
            self.extend(values)


class Sequential(_Listed):
    """Calls its modules in turn. They are given one by one, or by name in one dictionary.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> model(hy.ones(5, 4)).shape
    (5, 2)
    >>> model[1]
    ReLU()
    """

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


class _Named(Module):
    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Adds or replaces entries, from a mapping or from pairs of a name and an entry."""
        for name, item in dict(modules).items():
            self[name] = item

    def __getitem__(self, name: str) -> Any:
        return _items(self)[name]

    def __setitem__(self, name: str, item: Any) -> None:
        _put(self, name, item)

    def __delitem__(self, name: str) -> None:
        if name not in _items(self):
            raise KeyError(name)
        delattr(self, name)

    def __len__(self) -> int:
        return len(_items(self))

    def __iter__(self) -> Iterator[str]:
        return iter(list(_items(self)))

    def items(self) -> list[tuple[str, Any]]:
        """Each name with its entry, in order."""
        return list(_items(self).items())

    def keys(self) -> list[str]:
        """The names, in order."""
        return list(_items(self))

    def values(self) -> list[Any]:
        """The entries, in order."""
        return list(_items(self).values())

    def pop(self, key: str) -> Any:
        """Removes the entry of that name, and returns it."""
        item = self[key]
        del self[key]
        return item

    def clear(self) -> None:
        """Removes all entries."""
        for name in self:
            del self[name]


class ModuleDict(_Named):
    """A dictionary of modules. Unlike those in a plain one, they are trained and saved with the module that holds
    it.
    """

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        if modules is not None:
            self.update(modules)


class ParameterDict(_Named):
    """Parameters by name. A plain tensor becomes one. As in PyTorch, the names of a plain dict are sorted."""

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        if parameters is not None:
            self.update(parameters)

    def update(self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Adds or replaces parameters, from a mapping or from pairs of a name and a parameter."""
        unordered = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        super().update(sorted(dict(parameters).items()) if unordered else parameters)

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter of that name, or `default`."""
        return self._parameters.get(key, default)
