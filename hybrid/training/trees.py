"""The nesting of a checkpoint, as JSON values that name its arrays."""

from __future__ import annotations

import enum
import math
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.complex_numbers.pairs import ComplexTensor
from hybrid.core import dispatch
from hybrid.core.capture import outside_trace
from hybrid.core.devices import Device
from hybrid.ir.base.dtypes import DTYPES, Array, DType
from hybrid.ir.base.errors import ArgumentError, DeviceError
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.nn.tree import TABLES
from hybrid.ops.creation import from_numpy
from hybrid.sparse import SparseTensor, sparse_coo_tensor
from hybrid.tensors import Tensor
from hybrid.training import classes

MAX_DEPTH = 64


class Encoder:
    """`version` is the oldest that holds what it has met."""

    def __init__(self) -> None:
        self.arrays: dict[str, Tensor | Array] = {}
        self.version = 1
        self._numbers: dict[int, int] = {}  # of tensors and objects, in the order of the tree
        self._met: list[Any] = []

    def _note(self, value: Any) -> None:
        self._numbers.setdefault(id(value), len(self._met))
        self._met.append(value)

    def encoded(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if len(path) > MAX_DEPTH:
            raise ArgumentError(f"a checkpoint nests at most {MAX_DEPTH} deep; does it contain itself?")
        if self.version > 1 and id(value) in self._numbers:
            return {"again": self._numbers[id(value)]}
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not hasattr(value, "mask")):
            return self._array(value, path)
        if self.version > 1 and isinstance(value, enum.Enum):  # as a number or a string, it would fail a test with `is`
            raise _unfit(value, path)
        if isinstance(value, np.bool_ | np.integer | np.floating):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, int | float | str | None):
            return value
        is_module = isinstance(value, Module)
        if isinstance(value, Mapping) and not is_module and all(isinstance(key, int | str) for key in value):
            node = {"dict": [[key, self.encoded(item, (*path, key))] for key, item in value.items()]}
            if isinstance(value, OrderedDict) and "_metadata" in vars(value):  # the versions of a state's modules
                node["metadata"] = self.encoded(vars(value)["_metadata"], (*path, "_metadata"))
            return node
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": self._items(value, path)}
        self.version = 2
        return self._object(value, path)

    def _items(self, items: Iterable[Any], path: tuple[Any, ...]) -> list[Any]:
        return [self.encoded(item, (*path, number)) for number, item in enumerate(items)]

    def _array(self, value: Tensor | Array, path: tuple[Any, ...]) -> Any:
        # Without a module's tables, its names are those of `state_dict`.
        name = ".".join(str(key) for key in path if self.version == 1 or key not in TABLES) or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = value
        if not isinstance(value, Tensor):
            return {"array": name}
        self._note(value)
        marks = {"parameter": isinstance(value, Parameter), "requires_grad": value.requires_grad}
        return {"tensor": name} | {mark: True for mark, holds in marks.items() if holds}

    def _object(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if kind in (set, frozenset) and all(isinstance(each, int | str) for each in value):
            return {kind.__name__: sorted(value, key=repr)}
        for tag, spelled in (("dtype", DType), ("device", Device), ("path", Path)):
            if isinstance(value, spelled):
                return {tag: str(value)}
        if isinstance(value, ComplexTensor):
            return {"complex": self._items((value.real, value.imag), path)}
        if isinstance(value, SparseTensor):
            return {"sparse": self._items((value._indices(), value._values()), path), "shape": list(value.shape)}
        if isinstance(value, type | types.FunctionType) and (name := classes.name_of(value)):
            return {"callable": name}
        if classes.is_plain(kind) and not isinstance(value, Mapping) and (name := classes.name_of(kind)):
            self._note(value)
            attributes = {key: self.encoded(item, (*path, key)) for key, item in vars(value).items()}
            return {"object": name, "attributes": attributes}
        raise _unfit(value, path)


def _unfit(value: Any, path: tuple[Any, ...]) -> ArgumentError:
    return ArgumentError(
        f"cannot save the {type(value).__name__} at {list(path)}: expected tensors, arrays, numbers, strings, None, "
        "lists, tuples, dictionaries with string or integer keys, and modules and plain objects of top-level "
        "classes; for any other model or an optimizer, save its state_dict()"
    )


class Decoder:
    """Raises one of Python's own errors if the tree is malformed."""

    def __init__(self, arrays: Mapping[str, Array], place: Callable[[Tensor, str], Tensor], any_class: bool) -> None:
        self._arrays, self._place, self._any_class = arrays, place, any_class
        self._met: list[Any] = []

    def decoded(self, node: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep")
        match node:
            case int() | float() | str() | None:
                return node
            case {"tensor": name}:
                self._met.append(self._tensor(self._arrays[name], bool(node.get("parameter"))))
                return self._met[-1].requires_grad_(bool(node.get("requires_grad")))
            case {"array": name}:
                return self._arrays[name]
            case {"float": text}:
                return float(text)
            case {"dict": pairs, "metadata": {"dict": _} as versions}:
                state = OrderedDict(self.decoded({"dict": pairs}, depth))
                vars(state)["_metadata"] = self.decoded(versions, depth + 1)
                return state
            case {"dict": pairs}:
                return {key: self.decoded(item, depth + 1) for key, item in pairs}
            case {"list": items}:
                return [self.decoded(item, depth + 1) for item in items]
            case {"tuple": items}:
                return tuple(self.decoded(item, depth + 1) for item in items)
            case {"complex": [real, imag]}:
                return ComplexTensor(self.decoded(real, depth + 1), self.decoded(imag, depth + 1))
            case {"sparse": [indices, values], "shape": list(shape)}:
                return sparse_coo_tensor(self.decoded(indices, depth + 1), self.decoded(values, depth + 1), shape)
            case {"set": list(items)}:
                return set(items)
            case {"frozenset": list(items)}:
                return frozenset(items)
            case {"dtype": str(name)}:
                return DTYPES[name]
            case {"device": str(name)}:
                return _device(name)
            case {"path": str(text)}:
                return Path(text)
            case {"callable": str(name)}:
                return classes.callable_named(name)
            case {"object": str(name), "attributes": dict(attributes)}:
                return self._object(classes.class_named(name, self._any_class), attributes, depth + 1)
            case {"again": int(number)} if 0 <= number < len(self._met):
                return self._met[number]
        raise ValueError(f"unknown entry {str(node)[:40]}")

    def _tensor(self, array: Array, is_parameter: bool) -> Tensor:
        if not is_parameter:
            return self._place(from_numpy(array), "cpu")
        with outside_trace():  # no array outside can change it, which spares a compiled step some checks
            return Parameter(self._place(dispatch.from_array(array), "cpu"), requires_grad=False)

    def _object(self, kind: type, attributes: dict[str, Any], depth: int) -> Any:
        """No method of the class runs: not `__new__`, `__init__`, `__setattr__` or `__setstate__`."""
        made: Any = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
        self._met.append(made)
        own = object.__getattribute__(made, "__dict__")
        usual = vars(Module()) if issubclass(kind, Module) else {}
        own.update(usual | {key: self.decoded(item, depth) for key, item in attributes.items()})
        for key, empty in usual.items():
            if isinstance(empty, dict | set) and type(own[key]) is not (dict if isinstance(empty, dict) else set):
                raise ValueError(f"a module's {key} is no {type(empty).__name__}")
        return made


def _device(name: str) -> Device:
    try:
        return Device(name)
    except DeviceError as error:
        raise ValueError(str(error)) from None
