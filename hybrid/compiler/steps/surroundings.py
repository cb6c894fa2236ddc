"""Everything outside a step that its code can have read, with a guard on each value.

The search starts at the step, and follows the globals, closures and attributes that the code which ran mentions.
It accepts only objects whose whole state it can see. Anything else, such as an array, a file, an iterator or a
function written in C that is not known to be pure, is `NotUnderstood`.
"""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from hybrid.compiler.authors import author_of, module_name
from hybrid.compiler.steps.guards import PLAIN, Guards, is_plain
from hybrid.compiler.steps.histories import CUT
from hybrid.compiler.steps.observer import NotUnderstood, Observer
from hybrid.compiler.steps.recording import Assumption
from hybrid.core import casting, devices, tape
from hybrid.core.generator import Generator
from hybrid.core.storage import Storage, steps_between
from hybrid.ir.base.dtypes import DType
from hybrid.nn.module import Module
from hybrid.optim.rules import Rule, RuleOptimizer
from hybrid.tensors import Tensor

MAX_GUARDS = 50_000

_MISSING = object()
_PURE_BUILTINS = (
    "abs all any callable chr classmethod divmod enumerate filter isinstance issubclass iter len map max min next "
    "ord pow property reversed round slice sorted staticmethod sum super type zip"
)
_CONTAINERS = (OrderedDict, dict, list, deque, set, frozenset, tuple)
# The classes written in C whose instances hide nothing from the search.
_OPEN_CLASSES = frozenset({object, type, defaultdict, types.SimpleNamespace, *_CONTAINERS, *PLAIN})
_PURE = {
    id(each): each
    for each in (
        *_OPEN_CLASSES,
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(each for each in vars(builtins).values() if isinstance(each, type) and issubclass(each, BaseException)),
        *(each for module in (math, itertools) for name, each in vars(module).items() if not name.startswith("_")),
        *(getattr(operator, name) for name in operator.__all__ if name not in ("attrgetter", "methodcaller")),
        *(each for each in vars(np).values() if isinstance(each, np.ufunc)),
        *np.sctypeDict.values(),
        *(partial, functools.reduce, np.ndarray, types.GenericAlias),
    )
}
_SEALED = (DType, devices.Device, Generator, tape.recording, Rule)  # immutable, or their methods tell the trace
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_FUNCTIONS = (types.FunctionType, staticmethod, classmethod, property)


def _is_special(name: Any) -> bool:
    return type(name) is str and name.startswith("__") and name.endswith("__")


def _is_ours(kind: type) -> bool:
    return module_name(kind).partition(".")[0] == "hybrid"


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _slot_value(slot: types.MemberDescriptorType, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _MISSING


def _written_in_c(kind: type) -> bool:
    native = (*_C_METHODS, types.BuiltinFunctionType, types.GetSetDescriptorType)
    return any(
        isinstance(each, native) and kind in (getattr(each, "__objclass__", None), getattr(each, "__self__", None))
        for name, each in vars(kind).items()
        if name not in ("__dict__", "__weakref__")
    )


class Surroundings:
    """While `guards` raise no objection, the observed code, given equal arguments, would do the same again."""

    def __init__(self, roots: Mapping[str, Any], observer: Observer, assumptions: Iterable[Assumption]) -> None:
        self.observer, self.guards = observer, Guards()
        self.objects: dict[int, Any] = {}  # with the storages and view steps of the tensors
        self.storages: list[Storage] = []
        self._mentions = observer.mentions()
        self._codes = {id(each.code): each.code for each in observer.ran.values()}
        self._unexplained = self._codes.keys() - observer.nested_codes()
        self._tables: dict[int, str] = {}  # a module's members are named as its attributes
        self._private: dict[int, str] = {}
        self._entries: set[tuple[int, Any]] = set()
        self._pending = deque(roots.items())
        self.guards.value("the default device", devices.get_default_device)
        self.guards.value("autocast", casting.active.get)
        for ran, (name, *attributes) in self._mentions.paths:
            self._global(ran.namespace, ran.builtins, name, attributes)
        for code, namespace in observer.ours.values():
            self._our_globals(namespace, code.co_names)
        self._search()
        for what, read, value in assumptions:
            self.guards.report(what, read, value)
            self._pending += [(what, each) for each in value if isinstance(each, Tensor)]
        self._search()
        for identity in self._private.keys() & self.objects.keys():
            raise NotUnderstood(f"it can read {self._private[identity]}, which may change at every step")
        for identity in self._unexplained:
            raise NotUnderstood(f"{self._codes[identity].co_qualname} ran, and it is unclear who called it")

    def _search(self) -> None:
        while self._pending:
            path, value = self._pending.popleft()
            if not (id(value) in self.objects or id(value) in _PURE or value is _MISSING or is_plain(value)):
                self.objects[id(value)] = value
                self._visit(path, value)
            if len(self.guards) > MAX_GUARDS:
                raise NotUnderstood(f"it can read over {MAX_GUARDS:,} Python values, {path} among them")

    def _refuse(self, path: str, value: Any) -> NoReturn:
        kind = value if isinstance(value, type) else type(value)
        named = isinstance(value, types.BuiltinFunctionType | type)
        raise NotUnderstood(f"it uses {path}" + ("" if named else f", of type {kind.__name__}"))

    def _entry(self, path: str, mapping: Mapping[Any, Any], key: Any, owner: Any = None) -> Any:
        read = partial(mapping.get, key, _MISSING)
        if (identity := (id(owner or mapping), key)) in self._entries:
            return read()
        self._entries.add(identity)
        return self.guards.value(path, read)

    def _global(self, namespace: dict[str, Any], fallback: dict[str, Any], path: str, attributes: list[str]) -> None:
        """Of a module that is named with an attribute, as in `np.pi`, that attribute alone is read."""
        value = self._entry(path, namespace, path)
        if value is _MISSING:
            value = self._entry(path, fallback, path)
        for name in attributes:
            if type(value) is not types.ModuleType or name not in vars(value):
                break
            path = f"{path}.{name}"
            value = self._entry(path, vars(value), name)
        self._pending.append((path, value))

    def _our_globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        """A user may patch a function that our layers call, such as `F.linear`."""
        for name in names:
            if callable(value := namespace.get(name)):
                self._entry(f"{namespace['__name__']}.{name}", namespace, name)
            elif type(value) is types.ModuleType and (id(namespace), name) not in self._entries:
                self._our_globals(vars(value), tuple(each for each in names if callable(vars(value).get(each))))

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if "__name__" in self._mentions.read and issubclass(kind, type | types.FunctionType):
            self.guards.value(f"the name of {path}", partial(getattr, value, "__name__"))
        if kind.__dictoffset__ and not issubclass(kind, type | types.ModuleType):
            self._attributes(value.__name__ if kind is types.FunctionType else path, value)
        if kind is types.FunctionType:
            self._function(path, value)
        elif kind is types.MethodType:
            self._pending += [(path, value.__func__), (path.rpartition(".")[0] or "self", value.__self__)]
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            if isinstance(value.__self__, types.ModuleType | None):
                self._refuse(path, value)
            self._pending.append((path, value.__self__))
        elif kind in _C_METHODS:
            self._pending.append((path, value.__objclass__))
        elif kind in (partial, slice, *_FUNCTIONS):
            parts = ("func", "args", "keywords", "start", "stop", "step", "fget", "fset", "fdel", "__func__")
            self._pending += [(path, getattr(value, name, None)) for name in parts]
        elif kind is types.ModuleType:
            for name in (*self._mentions.read, *self._mentions.called, "__getattr__"):
                self._pending.append((f"{path}.{name}", self._entry(f"{path}.{name}", vars(value), name)))
        elif issubclass(kind, type):
            self._class(value)
        elif not (issubclass(kind, _SEALED) and _is_ours(kind)) and kind.__name__ != "_tuplegetter":
            self._instance(path, value)

    def _function(self, path: str, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__name__
        if id(code) in self.observer.unseen:
            raise NotUnderstood(f"hybrid calls {function.__qualname__} for it")
        if id(code) not in self._codes:
            if author_of(function.__globals__) == "hybrid":  # a decorator of ours
                self._pending.append((path, getattr(function, "__wrapped__", None)))
        else:
            self._unexplained.discard(id(code))
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                value = self.guards.value(f"{name}.{part}", partial(getattr, function, part))
                self._pending.append((f"the defaults of {name}", None if part == "__code__" else value))
            for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._pending.append((variable, self.guards.value(variable, partial(_cell_value, cell))))

    def _mentioned(self, attributes: Mapping[Any, Any], ours: bool) -> list[Any]:
        """`optimizer.step()` does not mention a counter called `step`, since calling that would have failed."""
        _, read, called, by_us = self._mentions
        return [
            name
            for name, value in attributes.items()
            if name in read or (ours and name in by_us) or (name in called and not is_plain(value))
        ]

    def _attributes(self, path: str, value: Any) -> None:
        """Any object with a `__dict__` can carry a user's state, even a function or one of ours."""
        attributes = _own_attributes(value)
        if attributes or type(value) is not types.FunctionType:
            self.guards.value(f"the attributes of {path}", partial(_own_attributes, value))
        self.guards.items(f"the attributes of {path}", attributes.keys())  # a new one may hide its class's
        for name in self._read_of(path, value, attributes):
            self._pending.append((f"{path}.{name}", self._entry(f"{path}.{name}", attributes, name)))

    def _class(self, kind: type) -> None:
        if _written_in_c(kind) and kind not in _OPEN_CLASSES:
            self._refuse(kind.__name__, kind)
        members, ours = vars(kind), any(map(_is_ours, kind.__mro__))
        mentioned = self._mentioned(members, ours)
        if _is_ours(kind):  # a user may patch any of its methods
            self.guards.items(f"the attributes of {kind.__name__}", members.values())
        else:
            self.guards.items(f"the attributes of {kind.__name__}", members.keys())
            self.guards.value(f"the bases of {kind.__name__}", partial(getattr, kind, "__mro__"))
            acting = (name for name, each in members.items() if callable(each) or hasattr(type(each), "__get__"))
            mentioned += [name for name in acting if _is_special(name) or type(members[name]) in _FUNCTIONS]
        for name in mentioned:
            value = members[name] if _is_ours(kind) else self._entry(f"{kind.__name__}.{name}", members, name, kind)
            slot = isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType)
            if type(value) in _FUNCTIONS or (not slot and (name in self._mentions.read or not _is_ours(kind))):
                self._pending.append((f"{kind.__name__}.{name}", value))
        self._pending += [(kind.__name__, each) for each in (*kind.__bases__, type(kind))]

    def _instance(self, path: str, value: Any) -> None:
        kind = type(value)
        if any(base not in _OPEN_CLASSES and _written_in_c(base) for base in kind.__mro__):
            self._refuse(path, value)
        if isinstance(value, Tensor):
            self._tensor(path, value)
        if base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
            self._container(path, value, base)
        if kind in _CONTAINERS:
            return
        self._pending.append((path, self.guards.value(f"the class of {path}", partial(type, value))))
        for owner in (each for each in kind.__mro__ if each is not Tensor):
            for name in self._mentioned(vars(owner), ours=False):
                if type(slot := vars(owner)[name]) is types.MemberDescriptorType:
                    read = partial(_slot_value, slot, value)
                    self._pending.append((f"{path}.{name}", self.guards.value(f"{path}.{name}", read)))

    def _read_of(self, path: str, value: Any, attributes: dict[str, Any]) -> list[str]:
        """The attributes that the step can have read, directly or through hybrid."""
        if isinstance(value, types.SimpleNamespace):  # it compares and prints them all, unobserved
            return list(attributes)
        names = self._mentioned(attributes, any(map(_is_ours, type(value).__mro__)) and not isinstance(value, _SEALED))
        if isinstance(value, RuleOptimizer):  # its step reports what it assumes, and feeds the numbers to each run
            private = (value.param_groups, value.state, *value.param_groups, *value.state.values())
            self._private |= {id(each): f"the settings or the state of {path}" for each in private}
            return [name for name in names if name in self._mentions.read or name not in ("param_groups", "state")]
        if isinstance(value, Module):
            self._tables |= {id(attributes[table]): path for table in _MEMBERS}
            layer = any(_is_ours(each) for each in type(value).__mro__ if each not in Module.__mro__)
            shown = "extra_repr" in self._mentions.ours or "extra_repr" in self._mentions.called
            names += [*attributes] if layer or shown else [*_MEMBERS, "training"]  # these may read any setting
        return [*names, *(name for name in ("__wrapped__", "__array_interface__") if name in attributes)]

    def _container(self, path: str, value: Any, base: Any) -> None:
        if issubclass(base, dict):
            self.guards.items(f"the keys of {path}", base.keys(value))
            for key, item in base.items(value):
                name = f"{path}[{key!r}]" if is_plain(key) else f"an entry of {path}"
                name = f"{self._tables[id(value)]}.{key}" if id(value) in self._tables else name
                self._pending += [(name, key), (name, item)]
                self.guards.value(name, partial(dict.get, value, key, _MISSING))
            if isinstance(value, defaultdict):
                self._pending.append((path, self.guards.value(path, partial(getattr, value, "default_factory"))))
            return
        if base not in (tuple, frozenset):
            if type(value) is not base:
                self._refuse(path, value)
            self.guards.items(f"the contents of {path}", value)
        self._pending += [(f"{path}[{number}]", item) for number, item in enumerate(base.__iter__(value))]

    def _tensor(self, path: str, tensor: Tensor) -> None:
        if not tensor.is_leaf and tensor.grad_fn is not CUT:
            raise NotUnderstood(f"{path} has a history")
        self.guards.value(f"the memory of {path}", partial(getattr, tensor, "_storage"))
        self.guards.value(f"the view of {path}", partial(getattr, tensor, "_step"))
        self.guards.value(f"{path}.requires_grad", partial(getattr, tensor, "_record"))
        self.storages.append(tensor._storage)
        self.objects |= {id(each): each for each in (tensor._storage, *steps_between(None, tensor._step))}
        if tensor._base is not None:
            self._pending.append((f"the base of {path}", tensor._base[0]))


def _own_attributes(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
