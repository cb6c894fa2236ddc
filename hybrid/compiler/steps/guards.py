"""Guards: Python values as they were once, and a quick test of whether they still are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import numpy as np

from hybrid.core.size import Size

PLAIN = frozenset({bool, int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)})
_SCALARS = PLAIN | {each for each in np.sctypeDict.values() if issubclass(each, np.number | np.bool_)}


def is_plain(value: Any) -> bool:
    """Whether a value is immutable, and leads to no other."""
    return type(value) in _SCALARS or issubclass(type(value), np.dtype)


def plain_key(value: Any) -> object:
    """Equal for plain values that no code could tell apart, which 1 and True, or 0.0 and -0.0, are not."""
    return type(value), value if type(value) in (int, str, bytes) else repr(value)


def same(a: Any, b: Any) -> bool:
    """Whether `a` is `b`, or an immutable value that could stand for it."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (tuple, Size):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return is_plain(a) and plain_key(a) == plain_key(b)


def change(what: str, old: Any, new: Any) -> str:
    """Words for a value that is no longer the same."""
    shown = all(isinstance(each, int | float | str | None) and len(repr(each)) < 40 for each in (old, new))
    return f"{what} changed from {old!r} to {new!r}" if shown else f"{what} changed"


class Guards:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._reports: list[tuple[str, Callable[[], Any], Any]] = []
        self._collections: list[Collection[Any]] = []
        self._collection_names: list[str] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []

    def __len__(self) -> int:
        return len(self._values) + len(self._items)

    def value(self, what: str, read: Callable[[], Any]) -> Any:
        """Guards what `read` gives now, and returns it."""
        self._names.append(what)
        self._reads.append(read)
        self._values.append(read())
        return self._values[-1]

    def report(self, what: str, read: Callable[[], tuple[Any, ...]], value: tuple[Any, ...]) -> None:
        """Guards a tuple that `read` makes anew each time."""
        self._reports.append((what, read, value))

    def items(self, what: str, collection: Collection[Any]) -> None:
        """Guards the items of a built-in collection, or of a dictionary's view."""
        self._collection_names.append(what)
        self._collections.append(collection)
        self._lengths.append(len(collection))
        self._items += collection

    def objection(self) -> str | None:
        """The first change, in words."""
        now = list(map(operator.call, self._reads))
        if not all(map(operator.is_, now, self._values)):
            for what, old, new in zip(self._names, self._values, now, strict=True):
                if not same(old, new):
                    return change(what, old, new)
        if list(map(len, self._collections)) != self._lengths or not all(
            map(operator.is_, chain.from_iterable(self._collections), self._items)
        ):
            end = 0
            for what, items, length in zip(self._collection_names, self._collections, self._lengths, strict=True):
                before, end = self._items[end : end + length], end + length
                if not same(tuple(before), tuple(items)):
                    return f"{what} changed"
        return next((f"{what} changed" for what, read, value in self._reports if not same(value, read())), None)
