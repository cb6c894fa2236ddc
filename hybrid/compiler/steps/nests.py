"""The containers that a step's arguments and results come in: sequences, dictionaries, data classes and subclasses."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Iterator, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

from hybrid.nn.module import Module
from hybrid.optim.optimizer import Optimizer

MAX_DEPTH = 32
_BASES = (OrderedDict, defaultdict, dict, list, tuple)


class Form(NamedTuple):
    """A container without its parts. Those are its items, or its keys and values in turn, and then its attributes."""

    kind: type
    base: Any
    count: int  # type: ignore[assignment]
    attributes: tuple[str, ...]

    def filled(self, parts: Sequence[Any]) -> Any:
        """A new container. No code of its class runs."""
        items = parts[: self.count]
        made = tuple.__new__(self.kind, items) if self.base is tuple else self.base.__new__(self.kind)
        if self.base is list:
            list.extend(made, items)
        elif issubclass(self.base, dict):
            for key, item in zip(items[::2], items[1::2], strict=True):
                self.base.__setitem__(made, key, item)
        for name, part in zip(self.attributes, parts[self.count :], strict=True):
            object.__setattr__(made, name, part)
        return made


def opened(value: Any) -> tuple[Form, list[Any]] | None:
    """A container's form and parts. An object that holds a model or an optimizer is no mere container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return Form(kind, kind, len(value), ()), list(value)
    base: Any = next((each for each in _BASES if issubclass(kind, each)), object)
    record = dataclasses.is_dataclass(kind)
    if base is object and not (record or issubclass(kind, UserDict)):
        return None
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    for name, slot in (pair for each in kind.__mro__ if "__slots__" in vars(each) for pair in vars(each).items()):
        if type(slot) is MemberDescriptorType and hasattr(value, name):
            attributes[name] = getattr(value, name)
    if base is defaultdict:
        attributes["default_factory"] = value.default_factory
    if any(isinstance(each, Module | Optimizer) for each in (value, *attributes.values())):
        return None
    if issubclass(base, dict):
        items = [each for pair in base.items(value) for each in pair]
    else:
        items = [] if base is object else list(base.__iter__(value))
    return Form(kind, base, len(items), tuple(attributes)), [*items, *attributes.values()]


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """All that a nest holds, down to `MAX_DEPTH`."""
    if depth < MAX_DEPTH and (pair := opened(value)):
        for part in pair[1]:
            yield from leaves(part, depth + 1)
    else:
        yield value
