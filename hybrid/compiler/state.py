"""The values that a program keeps between its calls."""

from __future__ import annotations

import threading
from collections.abc import ItemsView, Iterator, Mapping, Sequence, ValuesView
from typing import Any

import numpy as np

from hybrid.compiler.tensor_side import tensor_side
from hybrid.core.tensor_base import is_tensor
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.types import type_of
from hybrid.ir.graph.ports import Port
from hybrid.runtime.base.inputs import host_input
from hybrid.runtime.cpu.memory import aligned_empty
from hybrid.runtime.gpu.transfers import placed


class ProgramState(Mapping[str, Array]):
    """A program's state by name. Reading gives a read-only copy, and assigning copies a value in."""

    def __init__(self, values: Mapping[str, Array], on_gpu: bool) -> None:
        self._on_gpu, self._lock = on_gpu, threading.Lock()
        self._ports = {name: Port(name, *type_of(value)) for name, value in values.items()}
        self._values = {name: self._own(value) for name, value in values.items()}

    def _own(self, value: Array) -> Any:
        if self._on_gpu:
            return placed(value, True)
        np.copyto(array := aligned_empty(value.shape, value.dtype), value)
        return array

    def _read(self, names: Sequence[str]) -> dict[str, Array]:
        if names:
            tensor_side().note_effect("reading a program's state")
        with self._lock:
            values = {name: np.array(placed(self._values[name], False)) for name in names}
        for value in values.values():
            value.flags.writeable = False  # a write would not reach the program
        return values

    def __getitem__(self, name: str) -> Array:
        return self._read([name])[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __contains__(self, name: object) -> bool:
        return name in self._ports

    def __iter__(self) -> Iterator[str]:
        return iter(self._ports)

    def __len__(self) -> int:
        return len(self._ports)

    def copy(self) -> dict[str, Array]:
        """All values, from between the same two calls."""
        return self._read(list(self._ports))

    def items(self) -> ItemsView[str, Array]:
        """Those of `copy()`."""
        return self.copy().items()

    def values(self) -> ValuesView[Array]:
        """Those of `copy()`."""
        return self.copy().values()

    def update(self, values: Mapping[str, Any]) -> None:
        """Sets some values at once, from arrays or tensors. If one does not fit, none is set."""
        if not isinstance(values, Mapping):
            raise ArgumentError(f"expected a mapping from names to values, got {type(values).__name__}")
        if values:
            tensor_side().note_effect("setting a program's state")
        checked = {name: self._own(self._checked(name, value)) for name, value in values.items()}
        with self._lock:
            self._values.update(checked)

    def _checked(self, name: str, value: Any) -> Array:
        if name not in self._ports:
            raise ArgumentError(f"the program has no state {name!r}; it has {list(self._ports)}")
        port = self._ports[name]
        try:
            array = host_input(port, tensor_side().array_of(value) if is_tensor(value) else value)
        except (DTypeError, ShapeError) as error:
            raise type(error)(f"state{str(error).removeprefix('input')}") from None
        if array.shape != port.shape:
            raise ShapeError(f"state {name!r}: expected shape {list(port.shape)}, got {list(array.shape)}")
        return array

    def __repr__(self) -> str:
        return f"<ProgramState ({', '.join(map(repr, self._ports.values()))})>"
