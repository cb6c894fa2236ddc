"""The Python state that a function can reach, so that what a call changes can be found and put back."""

from __future__ import annotations

import operator
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from hybrid.compiler.authors import author_of, module_name

_MAX_OBJECTS, _MAX_ITEMS = 200_000, 20_000  # beyond these it is data, which a function does not keep state in
_MISSING = object()
_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_STANDARD_HOLDERS = ("collections", "types", "argparse")  # other standard objects, such as loggers, are left alone


class Place(NamedTuple):
    """A container, with the contents that it had."""

    path: str
    owner: Any  # the nearest object that has attributes
    identity: object
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object]
    contents: dict[Any, Any]


class Change(NamedTuple):
    place: Place
    key: Any
    new: Any

    @property
    def what(self) -> str:
        named = isinstance(self.key, str) and self.key != "cell_contents"
        return f"{self.place.path}.{self.key}".lstrip(".") if named else self.place.path


def _refill(container: Any, contents: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        (container.update if isinstance(container, set) else container.extend)(contents.values())


def _read_named(read: Callable[[str], Any], names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        try:
            found[name] = read(name)
        except (AttributeError, KeyError, ValueError):  # unset, or an empty cell
            continue
    return found


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _random_state(value: Any) -> Callable[[], object] | None:
    """How to read a generator of Python's, NumPy's or PyTorch's."""
    kind = type(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    if module_name(kind).startswith("numpy.random"):
        return partial(pickle.dumps, value)
    if kind.__name__ == "Generator" and module_name(kind).startswith("torch"):
        return lambda: value.get_state().numpy().tobytes()
    return None


class Snapshot:
    """Follows attributes, containers, closures, and the globals that functions name. Tensors' elements are not kept."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.places: list[Place] = []
        self._generators: list[tuple[str, Callable[[], object], object]] = []
        self._pending: deque[tuple[str, Any, Any]] = deque(("", None, each) for each in roots)
        self._pending.append(("Python's random state", None, random.random.__self__))  # type: ignore[attr-defined]
        if (draws := sys.modules.get("numpy.random")) is not None:
            self._pending.append(("NumPy's random state", None, draws.random.__self__))
        if (torch := sys.modules.get("torch")) is not None:
            self._pending.append(("PyTorch's random state", None, torch.default_generator))
        seen: dict[int, Any] = {}
        while self._pending and len(seen) < _MAX_OBJECTS:
            path, owner, value = self._pending.popleft()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                self._visit(path, owner, value)

    def _keep(self, path: str, owner: Any, identity: object, read: Callable[[], Any], write: Any) -> None:
        self.places.append(place := Place(path, owner, identity, read, write, read()))
        for key, item in place.contents.items():
            self._pending.append((Change(place, key, item).what, owner, item))

    def _named(self, path: str, owner: Any, names: Iterable[str], read: Any, put: Any, delete: Any) -> None:
        names = tuple(dict.fromkeys(names))

        def write(contents: dict[str, Any]) -> None:
            now = _read_named(read, names)
            for name in (name for name in names if contents.get(name, _MISSING) is not now.get(name, _MISSING)):
                put(name, contents[name]) if name in contents else delete(name)

        self._keep(path, owner, (id(owner), names), partial(_read_named, read, names), write)

    def _visit(self, path: str, owner: Any, value: Any) -> None:
        kind = type(value)
        if read := _random_state(value):
            self._generators.append((path, read, read()))
        elif kind is types.FunctionType:
            self._function(value)
        elif kind in (types.MethodType, types.BuiltinMethodType, partial, property, staticmethod, classmethod):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            self._pending += [(path, owner, getattr(value, name, None)) for name in parts]
        elif issubclass(kind, type):
            if _is_users(value):
                self._named(value.__name__, value, vars(value), vars(value).__getitem__, *_setters(value, type))
                self._pending += [(path, owner, base) for base in value.__bases__]
        elif kind is not types.ModuleType:
            self._instance(path, owner, value)

    def _instance(self, path: str, owner: Any, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            self._pending += [(path, owner, item) for item in value] if len(value) <= _MAX_ITEMS else []
        elif issubclass(kind, dict | list | deque | set) and len(value) <= _MAX_ITEMS:
            read = partial(dict, value) if issubclass(kind, dict) else lambda: dict(enumerate(value))
            self._keep(path, owner, id(value), read, partial(_refill, value))
        if _is_users(kind) or module_name(kind).startswith(("hybrid.", *_STANDARD_HOLDERS)):
            self._pending.append((path, owner, kind))
            if kind.__dictoffset__:
                self._pending.append((path or kind.__name__, value, object.__getattribute__(value, "__dict__")))
            members = (vars(each).items() for each in kind.__mro__ if "__slots__" in vars(each) and _is_users(each))
            if slots := [name for items in members for name, x in items if type(x) is types.MemberDescriptorType]:
                self._named(path, value, slots, partial(object.__getattribute__, value), *_setters(value, object))

    def _function(self, function: types.FunctionType) -> None:
        self._pending.append(("", None, getattr(function, "__wrapped__", None)))
        if author_of(function.__globals__) != "user":
            return
        space = function.__globals__
        self._named("", space, _names_in(function.__code__), space.__getitem__, space.__setitem__, space.__delitem__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._named(name, cell, ["cell_contents"], partial(getattr, cell), *_setters(cell, object))
        self._pending += [("", None, each) for each in (function.__defaults__, function.__kwdefaults__)]

    def changes(self) -> list[Change]:
        found = []
        for place in self.places:
            old, new = place.contents, place.read()
            if len(old) != len(new) or not all(map(operator.is_, old.values(), new.values())):
                keys = (key for key in old | new if old.get(key, _MISSING) is not new.get(key, _MISSING))
                found += [Change(place, key, new.get(key)) for key in keys]
        return found

    def drawn_from(self) -> list[str]:
        """The generators of random numbers that have moved on."""
        return [path for path, read, state in self._generators if read() != state]

    @staticmethod
    def undo(changes: Iterable[Change]) -> None:
        for place in {id(change.place): change.place for change in changes}.values():
            place.write(place.contents)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.undo(self.changes())


def _setters(owner: Any, base: Any) -> tuple[Any, Any]:
    return partial(base.__setattr__, owner), partial(base.__delattr__, owner)


def _is_users(kind: type) -> bool:
    module = sys.modules.get(module_name(kind))
    return module is None or author_of(vars(module)) == "user"
