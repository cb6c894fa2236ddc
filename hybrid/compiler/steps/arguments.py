"""The arguments of one call of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hybrid.compiler.steps import nests
from hybrid.compiler.steps.guards import is_plain, plain_key
from hybrid.core import dispatch, gpu_tensors, tape
from hybrid.ops.creation import as_tensor
from hybrid.tensors import Tensor

_MAX_PARTS = 5000


def description(tensor: Tensor) -> object:
    """All that a step can learn of a tensor without asking for its elements, or its gradient."""
    return tensor._type, gpu_tensors.holds(tensor), tensor._step is None, tensor.stride(), tensor._record


def _is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind not in "OSUMm"


class Arguments:
    """Calls with equal keys look the same to a step, apart from the elements of `tensors`."""

    def __init__(self, args: tuple[Any, ...], options: dict[str, Any], converting: bool) -> None:
        """With `converting`, tensors stand in for the arrays in tuples, lists and dictionaries."""
        self._args, self._options, self._converting = args, options, converting
        self.tensors: list[Tensor] = []  # the data; a tensor that requires a gradient is instead one of the objects
        self.nodes: list[Any] = []  # the tensors, arrays and containers, which another call may replace
        self.objects: list[Any] = []  # what counts by its identity
        self.arrays: list[Any] = []  # those that stay arrays
        self.plain: list[Any] = []
        self.complete = True
        self._of_arrays: dict[int, Tensor] = {}
        self._ends = [0]  # of each argument's part of `tensors`
        self._key: list[object] = [tape.grad_mode.get(), *options]
        for value in (*args, *options.values()):
            self._add(value, 0, converting)
            self._ends.append(len(self.tensors))
        self.key = tuple(self._key)

    def _add(self, value: Any, depth: int, converting: bool) -> None:
        if type(value) is Tensor and dispatch.record_of(value) is None:
            self._data(value, value)
        elif is_plain(value):
            self.plain.append(value)
            self._key.append(plain_key(value))
        elif _is_numeric(value) and converting:
            self._data(value, self._of_arrays.setdefault(id(value), as_tensor(value, device="cpu")))
        elif (pair := nests.opened(value)) is None:
            self.objects.append(value)
            self.arrays += [value] if _is_numeric(value) else []
            self._key.append(id(value))
        elif depth >= nests.MAX_DEPTH or len(self._key) + len(pair[1]) > _MAX_PARTS:
            self.complete = False
        else:
            self.nodes.append(value)
            self.objects.append(pair[0].kind)
            self._key.append(pair[0])
            for position, part in enumerate(pair[1]):
                self._add(part, depth + 1, converting and position < pair[0].count)

    def _data(self, node: Any, tensor: Tensor) -> None:
        self.nodes.append(node)
        self.tensors.append(tensor)
        self._key.append(description(tensor))

    @property
    def signature(self) -> object:
        """What programs are filed under."""
        arrays = [(each.dtype.str, each.shape) for each in self.arrays]
        return self.key[0], *[(each._type, gpu_tensors.holds(each)) for each in self.tensors], *arrays

    def __str__(self) -> str:
        arrays = (f"array of {each.dtype}{list(each.shape)}" for each in self.arrays)
        return f"({', '.join([*(str(each._type) for each in self.tensors), *arrays])})"

    def spread(self, entries: Sequence[Any]) -> list[Any]:
        """An entry for each of `tensors`, from one for each of those or else for each argument."""
        if len(entries) == len(self.tensors) or len(entries) != len(self._ends) - 1:
            return list(entries)
        return [entry for entry, span in zip(entries, pairwise(self._ends), strict=True) for _ in range(*span)]

    def again(self) -> Arguments:
        """The same arguments, as they are now."""
        return Arguments(self._args, self._options, self._converting)

    def passed_to(self, function: Callable[..., Any]) -> Any:
        """Calls it with the caller's own containers, in which tensors stand in for arrays meanwhile."""
        if not self._of_arrays:
            return function(*self._args, **self._options)
        swaps: list[tuple[Any, Any, Any, Any]] = []

        def converted(value: Any, depth: int) -> Any:
            if id(value) in self._of_arrays or depth > nests.MAX_DEPTH:
                return self._of_arrays.get(id(value), value)
            if isinstance(value, dict | list):
                for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
                    if (new := converted(old, depth + 1)) is not old:
                        value[key] = new
                        swaps.append((value, key, old, new))
            elif isinstance(value, tuple) and (pair := nests.opened(value)):
                parts = [converted(each, depth + 1) for each in pair[1]]
                if any(new is not old for new, old in zip(parts, pair[1], strict=True)):
                    return pair[0].filled(parts)
            return value

        try:
            return function(*converted(self._args, 0), **converted(dict(self._options), 0))
        finally:
            for container, key, old, new in swaps:
                present = key in container if isinstance(container, dict) else key < len(container)
                if present and container[key] is new:
                    container[key] = old
