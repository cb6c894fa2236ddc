"""Tuples, lists and dictionaries of tensors at a program's edge, whose ports are the tensors one by one.

A form is plain JSON, so a saved program keeps it. It is a port's name, `{"value": ...}` for what is fixed, or
`{"kind": ..., "keys": [...], "items": [...]}`.
"""

from __future__ import annotations

import dataclasses
import reprlib
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybrid.core.tensor_base import is_tensor
from hybrid.core.torch_tensors import is_torch_tensor
from hybrid.ir.base.errors import ArgumentError, FormatError

Form: TypeAlias = Any

NESTS = "hybrid.nests"  # the key in a graph's metadata
MAX_DEPTH = 32
_FIXED = (type(None), bool, int, float, str)


class Record(dict[Any, Any]):
    """In the place of a dataclass, such as transformers' ModelOutput. Entries are attributes too, and numbered."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no {name!r} among {list(self)}")
        return self[name]

    def __missing__(self, position: Any) -> Any:
        if not isinstance(position, int):
            raise KeyError(position)
        return list(self.values())[position]


def is_leaf(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_tensor(value) or is_torch_tensor(value)


def entries_of(nest: Any) -> dict[Any, Any] | None:
    if isinstance(nest, Mapping):
        return dict(nest.items())
    if isinstance(nest, tuple | list):
        return dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def _kind_of(nest: Any) -> str:
    if isinstance(nest, Record):
        return "record"
    if dataclasses.is_dataclass(nest):
        return f"{type(nest).__module__}.{type(nest).__qualname__}"
    if isinstance(nest, tuple):
        return "named" if hasattr(nest, "_fields") else "tuple"
    return "list" if isinstance(nest, list) else "dict"


def described(nest: Any, name: str, ports: dict[str, Any], depth: int = 0) -> Form:
    """The form. Each tensor goes into `ports`, under `name` and the keys that lead to it."""
    if is_leaf(nest):
        name = name or "output"
        while name in ports:
            name += "'"
        ports[name] = nest
        return name
    if type(nest) in _FIXED:
        return {"value": nest}
    if (entries := entries_of(nest)) is None or not all(type(key) in (str, int) for key in entries):
        raise ArgumentError(
            f"{name or 'the result'}: expected tensors, numbers, strings and None, or tuples, lists, dataclasses and "
            f"dictionaries of them by string or integer, got {type(nest).__name__}"
        )
    if depth == MAX_DEPTH:
        raise ArgumentError(f"inputs and outputs may be nested at most {MAX_DEPTH} deep")
    names = (f"{name}.{key}" if name else key if isinstance(key, str) else f"output{key}" for key in entries)
    items = [described(item, inner, ports, depth + 1) for item, inner in zip(entries.values(), names, strict=True)]
    return {"kind": _kind_of(nest), "keys": list(entries), "items": items}


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """A nest of the same classes, with `change` applied to each tensor, in the order of `described`."""
    if is_leaf(nest):
        return change(nest)
    if (entries := entries_of(nest)) is None:
        return nest
    entries = {key: mapped(item, change) for key, item in entries.items()}
    if dataclasses.is_dataclass(nest) or hasattr(nest, "_fields"):
        return type(nest)(**entries)
    return entries if isinstance(nest, Mapping) else type(nest)(entries.values())


def renamed(form: Form, names: Mapping[str, str]) -> Form:
    if isinstance(form, str):
        return names.get(form, form)
    return {**form, "items": [renamed(item, names) for item in form["items"]]} if "items" in form else form


class Nests(NamedTuple):
    """`inputs` is the form of a dictionary of the arguments by name."""

    inputs: Form
    outputs: Form

    def as_metadata(self) -> dict[str, str]:
        """Nothing, if the ports say it all."""
        several = isinstance(self.outputs, dict) and self.outputs.get("kind") == "tuple" and self.outputs["items"][1:]
        forms = [*self.inputs["items"], *(self.outputs["items"] if several else [self.outputs])]
        if all(isinstance(each, str) for each in forms):
            return {}
        import json  # a kept program without nests starts sooner

        return {NESTS: json.dumps(self)}

    def flattened(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any] | None:
        """The value of each port, or None if the call gives the ports themselves."""
        forms = dict(zip(self.inputs["keys"], self.inputs["items"], strict=True))
        given = dict(zip(forms, args, strict=False))
        if len(args) > len(forms) or not named.keys() <= forms.keys() - given.keys():
            return None
        given |= named
        for key, form in forms.items():
            if (key not in given and any(_names(form))) or (not isinstance(form, str) and is_leaf(given.get(key))):
                return None
        return {name: value for key in given for name, value in _matched(forms[key], given[key], key)}

    def nested(self, ports: Mapping[str, Any]) -> Any:
        return _built(self.outputs, ports, any(map(is_torch_tensor, ports.values())))


def _names(form: Form, depth: int = 0) -> Iterator[str]:
    """Of its ports. It also checks a form that comes from a file."""
    match form:
        case str():
            yield form
        case {"value": value} if type(value) in _FIXED:
            pass
        case {"kind": str(), "keys": list(keys), "items": list(items)} if (
            depth <= MAX_DEPTH and len(keys) == len(items) and all(type(key) in (str, int) for key in keys)
        ):
            for item in items:
                yield from _names(item, depth + 1)
        case _:
            raise FormatError(f"expected the form of a nest, got {reprlib.repr(form)}")


def nests_in(metadata: Mapping[str, str], inputs: Sequence[str], outputs: Sequence[str]) -> Nests | None:
    if NESTS not in metadata:
        return None
    import json

    try:
        nests = Nests(*json.loads(metadata[NESTS]))
        fits = [list(_names(form)) for form in nests] == [list(inputs), list(outputs)] and "value" not in nests.inputs
    except (ValueError, TypeError, RecursionError):
        fits = False
    if not fits or isinstance(nests.inputs, str):
        raise FormatError("the nests of the inputs and outputs do not fit the ports")
    return nests


def _matched(form: Form, given: Any, where: str) -> Iterator[tuple[str, Any]]:
    if isinstance(form, str):
        yield form, given
    elif "value" in form:
        if type(given) is not type(form["value"]) or given != form["value"]:
            raise ArgumentError(f"{where} is fixed at {form['value']!r} in this program, got {reprlib.repr(given)}")
    else:
        entries = entries_of(given)
        if isinstance(given, tuple | list) and form["kind"] in ("tuple", "list", "named"):
            entries = dict(zip(form["keys"], given, strict=True)) if len(given) == len(form["keys"]) else None
        if entries is None or entries.keys() != set(form["keys"]):
            got = type(given).__name__ + (f" of {list(found)}" if (found := entries_of(given)) else "")
            raise ArgumentError(f"{where}: expected the entries {form['keys']}, got {got}")
        for key, item in zip(form["keys"], form["items"], strict=True):
            yield from _matched(item, entries[key], f"{where}.{key}")


def _built(form: Form, ports: Mapping[str, Any], for_torch: bool) -> Any:
    if isinstance(form, str) or "value" in form:
        return ports[form] if isinstance(form, str) else form["value"]
    kind, items = form["kind"], [_built(item, ports, for_torch) for item in form["items"]]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    if kind == "named":
        return _named_tuple(tuple(form["keys"]))(*items)
    entries = dict(zip(form["keys"], items, strict=True))
    if for_torch and (registered := _registered_class(kind)):
        return registered(**entries)
    return entries if kind == "dict" else Record(entries)


@lru_cache(maxsize=256)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Outputs", fields, rename=True)


def _registered_class(name: str) -> Any:
    """Only a dataclass that this process has declared to PyTorch as a container. A file's name imports nothing."""
    module, _, attribute = name.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    is_container = isinstance(found, type) and found in sys.modules["torch.utils._pytree"].SUPPORTED_NODES
    return found if is_container and dataclasses.is_dataclass(found) else None
