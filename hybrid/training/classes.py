"""The classes and functions that a checkpoint may name. A name is only looked up, among what is imported already."""

from __future__ import annotations

import argparse
import enum
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hybrid import nn
from hybrid.ir.base.errors import ArgumentError, FormatError

_PURE = ("hybrid.ops.", "hybrid.nn.functional.", "hybrid.complex_numbers", "hybrid.fft", "hybrid.linalg")  # of tensors
_IMMUTABLE_TYPE = 1 << 8  # the flag of classes that are written in C
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)

_allowed: list[Any] = []


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Lets `load` make objects of these classes, and refer to these functions."""
    given = list(safe_globals)
    if unfit := [each for each in given if isinstance(each, tuple)]:
        raise ArgumentError(f"expected classes and functions, which go by their own names; got {unfit[0]!r}")
    _allowed.extend(given)


def get_safe_globals() -> list[Any]:
    """What `add_safe_globals` and `safe_globals` allow now."""
    return list(_allowed)


def clear_safe_globals() -> None:
    """Takes back all that `add_safe_globals` allowed."""
    _allowed.clear()


@contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, for the length of a block."""
    add_safe_globals(given := list(safe_globals))
    try:
        yield
    finally:
        for each in given:
            if each in _allowed:
                _allowed.remove(each)


def is_plain(kind: type) -> bool:
    """Whether its objects are their attributes and no more, so that making and dropping one runs no code."""
    return (
        kind in _NAMESPACES
        or (
            kind.__dictoffset__ != 0
            and not issubclass(kind, type | enum.Enum)  # a second object for a member would not equal it
            and not any(
                base.__flags__ & _IMMUTABLE_TYPE or "__del__" in vars(base) or vars(base).get("__slots__")
                for base in kind.__mro__[:-1]
                if base.__module__ != "typing"
            )
        )
    )


def name_of(value: Any) -> str | None:
    """`module:name` of a class or a function, if that leads back to it.

    Ours go only by their public names, since a checkpoint must outlast a move between files.
    """
    inner, home = getattr(value, "__qualname__", ""), getattr(value, "__module__", None) or ""
    modules = [home]
    if home.partition(".")[0] == "hybrid":
        enclosing = itertools.accumulate(home.split("."), "{}.{}".format)
        modules = [each for each in enclosing if inner in getattr(sys.modules.get(each), "__all__", ())]
    return next((name for each in modules if _find(name := f"{each}:{inner}") is value), None)


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    if module == "hybrid" and path in found.__all__:  # it fetches its names on first use
        return getattr(found, path)
    for part in path.split("."):
        if type(found) is types.ModuleType:  # `getattr` could run a hook that imports
            found = vars(found).get(part)
        else:
            found = type.__getattribute__(found, "__dict__").get(part) if issubclass(type(found), type) else None
    return found


def _imported(name: str) -> Any:
    if (found := _find(name)) is None:
        raise FormatError(f"needs {name!r}, and load imports nothing; import or define that first")
    return found


def _is_module_class(value: Any) -> bool:
    return issubclass(type(value), type) and any(base is nn.Module for base in value.__mro__)


def class_named(name: str, any_class: bool) -> type:
    """For an object to be made of: a module, a data class, a namespace, or one that the caller allows."""
    kind: type = _imported(name)
    if not issubclass(type(kind), type) or not is_plain(kind):
        raise FormatError(f"has an object of {name!r}, which cannot be made without running code")
    names = {name for base in kind.__mro__ for name in vars(base)}
    holds_data = kind in _NAMESPACES or ("__dataclass_fields__" in names and "__call__" not in names)
    if not (any_class or holds_data or _is_module_class(kind) or any(each is kind for each in _allowed)):
        raise FormatError(f"has an object of {name!r}; allow that with safe_globals, or pass weights_only=False")
    return kind


def callable_named(name: str) -> Any:
    """For a module to keep, and perhaps to call: a layer's class, a function of tensors, or one that is allowed."""
    found = _imported(name)
    is_pure = type(found) is types.FunctionType and inspect.unwrap(found).__module__.startswith(_PURE)
    if not (is_pure or _is_module_class(found) or any(each is found for each in _allowed)):
        raise FormatError(f"refers to {name!r}, which a module could call; allow that with safe_globals")
    return found
