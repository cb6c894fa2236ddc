"""The Python values that a traced step may have read, so that a change to one is noticed.

The search starts at the step and follows closures, globals, containers and attributes. It looks only at
names that the code it has met mentions, so a counter that the step never reads causes no recompiling.
"""

from __future__ import annotations

import array
import dis
import io
import itertools
import operator
import pickle
import random
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hybrid.core.tensor import Tensor
from hybrid.ir.errors import TraceError
from hybrid.nn.module import Module
from hybrid.optim.optimizer import parameters_of
from hybrid.optim.updates import RuleOptimizer

MAX_WATCHED = 200_000
MISSING = object()

_PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, deque, KeysView, ValuesView, ItemsView, array.array, bytearray)
_LOOKUPS = frozenset({"getattr", "hasattr", "setattr", "attrgetter", "vars", "__dict__"})  # they take names as strings
_LISTINGS = frozenset({"vars", "__dict__", "asdict", "astuple"})  # they read every attribute
_EVERY_NAME = "*"
_BOOKKEEPING = ("training", "_forward_hooks", "_parameters", "_buffers", "_modules", "_Module__order")  # of a module
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"
_PROTOCOLS = "call get getattr getitem contains len iter next enter exit bool int float index array neg"
# These run without being named.
_IMPLICIT = {"forward", "_function", *(f"__{name}__" for name in _PROTOCOLS.split())}
_IMPLICIT |= {f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")}
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"hybrid", "numpy"}


class Watch(NamedTuple):
    what: str
    read: Callable[[], Any]
    value: Any
    write: Callable[[Any], Any] | None = None  # puts a value back
    switch: bool = False  # a step may set it, as it may a module's mode, and each call then does so too


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return isinstance(a, _PLAIN) and bool(a == b) and (a != 0 or str(a) == str(b))  # -0.0 is not 0.0


class Watches:
    def __init__(self, watches: Iterable[Watch]) -> None:
        self.watches = list(watches)
        self._reads, self._values = [each.read for each in self.watches], [each.value for each in self.watches]

    def changed(self) -> list[Watch]:
        now = list(map(operator.call, self._reads))
        suspects = itertools.compress(itertools.count(), map(operator.is_not, now, self._values))
        return [self.watches[number] for number in suspects if not same(now[number], self._values[number])]


def _is_library(module_name: Any) -> bool:
    """Whether code is known not to read values that its caller changes. Our layers' attributes count apart."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _loads_method(instruction: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):
        return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
    return instruction.opname == "LOAD_METHOD"


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _put(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        del mapping[key]
    else:
        mapping[key] = value


class _Class(NamedTuple):
    """A class that is met through an instance or a subclass, so that the step cannot be calling it."""

    kind: type


class _Search:
    def __init__(self, names: set[str], called: set[str], roots: Mapping[str, Any]) -> None:
        """`names` are the attributes that code reads or sets, and `called` those that it only calls."""
        self.names, self.called = names, called
        self.watches: list[Watch] = []
        self.generators: list[Watch] = []
        self._seen: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._pending = deque(roots.items())
        while self._pending:
            path, value = self._pending.popleft()
            if isinstance(value, _Class):
                self._class(value.kind, constructed=False)
            elif not isinstance(value, _PLAIN) and value is not MISSING and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(path, value)
            if len(self.watches) > MAX_WATCHED:
                raise TraceError(
                    f"the step can reach over {MAX_WATCHED} Python values, {path} among them; pass data in"
                )

    def _note(self, what: str, read: Callable[[], Any], write: Callable[[Any], Any] | None = None) -> Any:
        self.watches.append(Watch(what, read, read(), write))
        return self.watches[-1].value

    def _switch(self, what: str, owner: Any, name: str) -> None:
        read = partial(getattr, owner, name)
        self.watches.append(Watch(what, read, read(), partial(setattr, owner, name), switch=True))

    def _generator(self, what: str, read: Callable[[], Any]) -> None:
        self.generators.append(Watch(what, read, read()))

    def _mentioned(self, attributes: Mapping[str, Any]) -> list[str]:
        """`optimizer.step()` does not mention a counter called `step`."""
        return [
            name
            for name, value in attributes.items()
            if name in self.names or (name in self.called and (callable(value) or hasattr(type(value), "__get__")))
        ]

    def _entry(self, path: str, mapping: Any, key: Any) -> None:
        self._pending.append((path, self._note(path, partial(mapping.get, key, MISSING), partial(_put, mapping, key))))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._note(f"the memory of {path}", partial(getattr, value, "_storage"))
            self._note(f"the view of {path}", partial(getattr, value, "_step"))
            if value.is_leaf:
                self._switch(f"{path}.requires_grad", value, "requires_grad")
        elif isinstance(value, np.ndarray):
            self._note(f"the contents of {path}", value.tobytes)
            if value.dtype == object:
                self._pending.append((path, tuple(value.flat)))
        elif value is random or isinstance(value, random.Random):
            self._generator("Python's random state" if value is random else path, value.getstate)
        elif value is np.random or (value is np and "random" in self.names):
            self._generator("NumPy's random state", lambda: pickle.dumps(np.random.get_state()))
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            self._generator(path, partial(pickle.dumps, value))
        elif isinstance(value, Iterator) and _is_library(type(value).__module__) and not isinstance(value, io.IOBase):
            if not (hasattr(value, "__length_hint__") or isinstance(value, itertools.count)):  # no progress shows
                raise TraceError(f"the step can reach the iterator {path}, whose items it would freeze; pass them in")
            self._generator(path, partial(_progress, value))
        elif isinstance(value, UserDict | UserList | ChainMap):
            self._pending.append((path, value.maps if isinstance(value, ChainMap) else value.data))
            self._attributes(path, value)
        elif isinstance(value, dict | types.MappingProxyType):
            self._note(f"the size of {path}", value.__len__, partial(_truncate, value))
            for key in value:
                self._entry(f"{path}[{key!r}]", value, key)
            self._attributes(path, value)
        elif isinstance(value, _COLLECTIONS):
            if not isinstance(value, tuple | frozenset):
                restore = partial(value.__setitem__, slice(None)) if isinstance(value, list) else None
                self._note(f"the contents of {path}", partial(list, value), restore)
            self._pending += [(f"{path}[{number}]", item) for number, item in enumerate(value)]
            self._attributes(path, value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value, constructed=True)
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._namespace(value, self._mentioned(vars(value)))
        elif isinstance(value, types.MethodType):
            self.called.add(value.__name__)
            self._pending += [
                (path.rpartition(".")[0] or f"the owner of {path}", value.__self__),
                (path, value.__func__),
            ]
        elif isinstance(value, types.BuiltinMethodType):
            self._pending.append((path, value.__self__))
        elif isinstance(value, partial):
            self._pending += [(path, value.func), (path, value.args), (path, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append((path, value.fget if isinstance(value, property) else value.__func__))
        else:
            self._attributes(path, value)

    def _function(self, function: types.FunctionType) -> None:
        self._pending.append(("", getattr(function, "__wrapped__", None)))
        if _is_library(function.__globals__.get("__name__")):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            value = self._note(name, partial(_cell_value, cell), partial(setattr, cell, "cell_contents"))
            self._pending.append((name, _Class(value) if name == "__class__" else value))  # super() makes that one
        self._namespace(function, self._mentioned(vars(function)))
        self._pending.append((f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__)))
        used: dict[str, None] = {}
        for code in _codes(function.__code__):
            if not _LOOKUPS.isdisjoint(code.co_names):
                self.names.update(each for each in code.co_consts if isinstance(each, str))
            if not _LISTINGS.isdisjoint(code.co_names):
                self.names.add(_EVERY_NAME)
            for each in dis.get_instructions(code):
                if each.opname.endswith("_GLOBAL"):
                    used[each.argval] = None
                elif each.opname == "STORE_ATTR" and code.co_name in _CONSTRUCTORS:
                    pass  # it sets up a new object, and says nothing about those that exist
                elif each.opname.endswith(("_ATTR", "_METHOD")):
                    (self.called if _loads_method(each) else self.names).add(each.argval)
                elif each.opname == "IMPORT_NAME":
                    self._pending.append((each.argval, sys.modules.get(each.argval)))
                elif each.opname == "IMPORT_FROM":
                    self.names.add(each.argval)
        for name in used:
            self._entry(name, function.__globals__, name)

    def _namespace(self, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            self._entry(f"{owner.__name__}.{name}", vars(owner), name)

    def _class(self, kind: type, constructed: bool) -> None:
        if _is_library(kind.__module__):
            return
        if constructed:
            self._namespace(kind, [name for name in _CONSTRUCTORS if name in vars(kind)])
        if kind not in self._classes:
            self._classes.add(kind)
            self._namespace(kind, [name for name in self._mentioned(vars(kind)) if name not in _CONSTRUCTORS])
        self._pending += [(kind.__name__, base if constructed else _Class(base)) for base in kind.__bases__]

    def _attributes(self, path: str, value: Any) -> None:
        self._pending.append((path, _Class(type(value))))
        listed = _EVERY_NAME in self.names and _is_data(value)
        for name in (each for kind in type(value).__mro__ for each in getattr(kind, "__slots__", ())):
            if listed or name in self.names or name in self.called:
                self._pending.append(
                    (f"{path}.{name}", self._note(f"{path}.{name}", partial(getattr, value, name, None)))
                )
        try:
            attributes = value.__getattribute__("__dict__")  # getattr would go on to `__getattr__`
        except AttributeError:
            return
        names = list(attributes) if listed else self._mentioned(attributes)
        # A new attribute may hide its class's, or what getattr would default to.
        count = partial(_named_count, attributes, self.names)
        if isinstance(value, RuleOptimizer):  # its own step says what of its state it depends on
            self._pending.append((f"{path}'s parameters", tuple(parameters_of(value))))
            names = [name for name in names if name != "state"]
        if isinstance(value, Module):
            self._switch(f"the mode of {path}", value, "training")
            self._pending.append((f"the hooks of {path}", value._forward_hooks))
            for table in (value._parameters, value._buffers, value._modules):
                self._note(f"the attributes of {path}", table.__len__, partial(_truncate, table))
                for name in table:
                    self._entry(f"{path}.{name}", table, name)
            ours = any(kind is not Module and kind.__module__.startswith("hybrid.") for kind in type(value).__mro__)
            members = [name for name, item in attributes.items() if ours or isinstance(item, Tensor | Module | None)]
            names = [name for name in dict.fromkeys(names + members) if name not in _BOOKKEEPING]
            count = partial(_member_count, attributes)
        for name in names:
            self._entry(f"{path}.{name}", attributes, name)
        size = len(attributes)
        self._note(f"the attributes of {path}", count, lambda _: _truncate(attributes, size))


def _is_data(value: Any) -> bool:
    """Whether `vars` may be meant for it. A library's other objects, such as loggers, change by themselves."""
    return type(value).__name__.endswith("Namespace") or not _is_library(type(value).__module__)


def _member_count(attributes: dict[str, Any]) -> int:
    return len(attributes)


def _named_count(attributes: dict[str, Any], names: set[str]) -> int:
    return len(names.intersection(attributes))


def _truncate(mapping: Any, size: int) -> None:
    while len(mapping) > size:
        mapping.popitem()


def _progress(iterator: Any) -> tuple[int, str]:
    """What shows of how far an iterator has got."""
    return operator.length_hint(iterator), repr(iterator)


def reachable(roots: Mapping[str, Any]) -> tuple[list[Watch], list[Watch]]:
    """Watches on what code can read from `roots`; and on the generators there, which only the step must not move."""
    names: set[str] = set()
    called = set(_IMPLICIT)
    while True:
        known = len(names) + len(called)
        search = _Search(names, called, roots)
        if len(names) + len(called) == known:
            return search.watches, search.generators
