"""What the calls in one of PyTorch's pickles stand for. Each known one has a function here; none is ever imported."""

from __future__ import annotations

import argparse
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import DTYPES, Array, DType
from hybrid.ir.base.errors import FormatError
from hybrid.ir.ops.type_rules import MAX_RANK
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.nn.tree import TABLES
from hybrid.ops.creation import from_numpy
from hybrid.tensors import Tensor
from hybrid.training.pickles import Call, Global, Persistent

MAX_DEPTH = 128
MAX_REPEATED = 1 << 31  # elements of a view that is larger than its storage, as an expanded one is

_MAX_KEY_PARTS = 64
_MAPPINGS: dict[str, Callable[[], dict[Any, Any]]] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": dict,
    "collections.Counter": Counter,
}
_NAMESPACES = {"argparse.Namespace": argparse.Namespace, "types.SimpleNamespace": SimpleNamespace}
_SETS = {"builtins.set": set, "builtins.frozenset": frozenset}


class Block(NamedTuple):
    """A storage's bytes, the type that the file gives them, and the device that they were saved from."""

    content: Array
    dtype: DType
    location: str


class Record(SimpleNamespace):
    """Stands for an object whose class is not run: `kind` is its name, and the rest is what the file has for it."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Values:
    """Turns what `read_pickle` gave into tensors and containers. `budget` bounds the elements that it copies."""

    def __init__(
        self, blocks: Mapping[Persistent, Any], place: Callable[[Tensor, str], Tensor], records: bool, budget: int
    ) -> None:
        self._blocks, self._place, self._records, self._budget = blocks, place, records, budget
        self._made: dict[int, Any] = {}
        self._unknown: dict[str, None] = {}

    def whole(self, root: Any) -> Any:
        try:
            value = self._value(root, 0)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            if self._records or not self._unknown:
                raise FormatError(f"has a value that cannot be rebuilt: {str(error)[:200]}") from None
        if self._unknown and not self._records:
            raise FormatError(
                f"needs the code of {', '.join(map(ascii, list(self._unknown)[:10]))}, and load runs none; with "
                "weights_only=False, such objects come as plain records, and modules with their weights alone"
            )
        return value

    def _spend(self, count: int) -> None:
        self._budget -= count
        if self._budget < 0:
            raise ValueError("it repeats its contents far beyond its own size")

    def _value(self, node: Any, depth: int) -> Any:
        if type(node) is Global:
            return _named(node.name)
        if type(node) not in (tuple, list, Call, Persistent):
            return node
        if id(node) not in self._made:
            if depth > MAX_DEPTH:
                raise ValueError(f"it nests more than {MAX_DEPTH} deep")
            if type(node) is Call:
                self._made[id(node)] = self._called(node, depth + 1)
            elif type(node) is Persistent:
                self._made[id(node)] = self._value(self._blocks[node], depth + 1)
            else:
                self._made[id(node)] = type(node)([self._value(each, depth + 1) for each in node])
        return self._made[id(node)]

    def _key(self, node: Any, depth: int) -> Any:
        """Hashing a tuple takes as long as it has parts, however few bytes spell them."""
        parts = [key := self._value(node, depth)]
        for part in parts:
            parts += part if type(part) in (tuple, frozenset) else ()
            if len(parts) > _MAX_KEY_PARTS or (type(part) is int and part.bit_length() > 64):
                raise ValueError("a key is too large")
        return key

    def _called(self, call: Call, depth: int) -> Any:
        function = self._blocks[call.function] if type(call.function) is Persistent else call.function
        if type(function) is not Global or type(call.arguments) is not tuple:
            raise ValueError("it calls something that has no name")
        name = function.name.replace("numpy.core.", "numpy._core.").replace("pathlib._local.", "pathlib.")
        if name in _MAPPINGS:
            return self._mapping(name, call, depth)
        if name in _SETS:
            items = [*(call.arguments[0] if call.arguments else ()), *call.items]
            self._spend(len(items))
            return _SETS[name](self._key(each, depth) for each in items)
        if name in ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type"):
            call.function, call.arguments = call.arguments[0], call.arguments[2]  # a subclass becomes a plain tensor
            return self._value(call, depth)
        if name not in _NAMESPACES and name not in _FUNCTIONS and name not in _FROM_STATE:
            return self._record(name, call, depth)
        arguments, state = self._value(call.arguments, depth), self._value(call.state, depth)
        given = (*arguments, *(state if type(state) is tuple else [state]))
        self._spend(sum(1 + len(each) if isinstance(each, str | bytes | tuple | list | dict) else 1 for each in given))
        if name in _NAMESPACES:
            return _NAMESPACES[name](**(state or {}))
        if name in _FROM_STATE:
            return _FROM_STATE[name](arguments, state)
        value = _FUNCTIONS[name](*arguments)
        if name.startswith("torch._utils._rebuild_tensor"):
            needs_gradient = len(arguments) > 4 and arguments[4] is True
            return self._place(value, arguments[0].location).requires_grad_(needs_gradient)
        return value

    def _mapping(self, name: str, call: Call, depth: int) -> dict[Any, Any]:
        mapping = self._made[id(call)] = _MAPPINGS[name]()
        first = call.arguments[0] if call.arguments and name != "collections.defaultdict" else ()
        pairs = [*(first.pairs if type(first) is Call else first), *call.pairs]
        self._spend(len(pairs))
        for key, item in pairs:
            mapping[self._key(key, depth)] = self._value(item, depth)
        if type(mapping) is OrderedDict and "_metadata" in (state := self._value(call.state, depth) or {}):
            vars(mapping)["_metadata"] = state["_metadata"]
        return mapping

    def _record(self, name: str, call: Call, depth: int) -> Any:
        if name.startswith("torch._utils._rebuild"):
            raise ValueError(f"only dense tensors are read, and one comes from {name}")
        self._unknown[name] = None
        record = self._made[id(call)] = Record(kind=name)
        record.arguments, record.state = self._value(call.arguments, depth), self._value(call.state, depth)
        record.items = [self._value(each, depth) for each in call.items]
        record.entries = {self._key(key, depth): self._value(item, depth) for key, item in call.pairs}
        if isinstance(record.state, dict) and set(TABLES) <= record.state.keys():
            self._spend(sum(len(record.state[table]) for table in TABLES))
            return _weights_of(record.state)
        return record


def _named(name: str) -> Any:
    """A type of elements, or else just the name."""
    return DTYPES.get(name.removeprefix("torch."), name) if name.startswith("torch.") else name


def _weights_of(state: Mapping[str, Any]) -> Module:
    """A module without a `forward`, whose `state_dict` is that of PyTorch's."""
    module = Module()
    module._parameters.update(state["_parameters"])
    module._buffers.update(state["_buffers"])
    module._modules.update(state["_modules"])
    module._non_persistent_buffers_set.update(module._buffers.keys() & state.get("_non_persistent_buffers_set", set()))
    for table, kind in ((module._parameters, Tensor), (module._buffers, Tensor), (module._modules, Module)):
        if not all(type(name) is str and isinstance(each, kind | None) for name, each in table.items()):
            raise ValueError("a module holds something other than tensors and modules")
    return module


def _tensor(block: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None, marks: Any = None) -> Tensor:
    if type(block) is not Block or not isinstance(dtype := dtype or block.dtype, DType):
        raise ValueError(f"expected a storage of one of the types {', '.join(DTYPES)}")
    if marks and any(marks.values()):
        raise ValueError("a tensor is a negated or conjugate view; call resolve_neg() before saving it")
    numbers = (offset, *shape, *strides)
    if not len(shape) == len(strides) <= MAX_RANK or not all(type(x) is int and 0 <= x < 1 << 48 for x in numbers):
        raise ValueError("a tensor has no valid offset, shape and strides")
    if (dtype.kind == "bool") != (block.dtype.kind == "bool"):
        raise ValueError(f"a storage of {block.dtype} is read as {dtype}")
    length, count = len(block.content) // dtype.itemsize, math.prod(shape)
    if not count:
        return from_numpy(np.empty(shape, dtype.numpy))
    if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= length:
        raise ValueError(f"a tensor of shape {list(shape)} reaches past its storage of {length:,} elements")
    if count > max(length, MAX_REPEATED):
        raise ValueError(f"a tensor of shape {list(shape)} repeats its storage past {MAX_REPEATED:,} elements")
    steps = [stride * dtype.itemsize for stride in strides]
    return from_numpy(np.ndarray(shape, dtype.numpy, block.content, offset * dtype.itemsize, steps))


def _numpy_type(arguments: Any, state: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcSU]\d{1,6}", arguments[0]) or state[1] not in ("<", ">", "|", "="):
        raise ValueError(f"only NumPy arrays of numbers and text are read, got the type {arguments[0]!r}")
    return np.dtype(f"{state[1]}{arguments[0]}")


def _numpy_array(content: Any, dtype: Any, shape: Any = (), order: Any = "C") -> Array:
    if not isinstance(dtype, np.dtype) or not isinstance(content, str | bytes):
        raise ValueError("a NumPy value has no valid type and bytes")
    content = content.encode("latin-1") if isinstance(content, str) else content  # as Python 2 wrote it
    return np.frombuffer(content, dtype).reshape(shape, order=order).copy("K")


def _bytes(text: Any = "", encoding: Any = "latin1") -> bytes:
    if type(text) is bytes:
        return text
    if type(text) is not str or encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes are not spelled in Latin-1")
    return text.encode("latin-1")


def _parameter(data: Any, requires_grad: Any, *_: Any) -> Parameter:
    return Parameter(data, requires_grad is True)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": lambda *given: _tensor(*given[:4], *[None, *given[6:]]),
    "torch._utils._rebuild_tensor_v3": lambda *given: _tensor(*given[:4], *given[6:]),
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.Size": tuple,
    "torch.device": lambda kind, index=None: kind + ("" if index is None else f":{index:d}"),
    "torch.torch_version.TorchVersion": str.__str__,
    "numpy._core.multiarray.scalar": lambda dtype, content: _numpy_array(content, dtype)[()],
    "numpy._core.numeric._frombuffer": _numpy_array,
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *given: bytearray(_bytes(*given)),
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    "pathlib.PosixPath": Path,
    "pathlib.WindowsPath": PureWindowsPath,
}
_FROM_STATE: dict[str, Callable[[Any, Any], Any]] = {
    "numpy.dtype": _numpy_type,
    "numpy._core.multiarray._reconstruct": lambda _, x: _numpy_array(x[4], x[2], x[1], "F" if x[3] else "C"),
}
