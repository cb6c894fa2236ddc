"""Weights that `torch.compile` passes in at each call, frozen into a program for as long as they stay the same."""

from __future__ import annotations

import ctypes
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.pages import paged_copy
from hybrid.pytorch.values import dtype_of

Run: TypeAlias = Callable[[Sequence[Any]], list[Any]]

_SAMPLES = 4  # along each of two axes
_WHOLE_BYTES = 4096
_PATIENCE = 8  # calls without a change before weights that have changed are frozen again; it grows with each change
_MAX_MODELS = 256

# For each storage, how often a possible write to it was seen. Several programs may watch one.
_writes: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()
_is_marked: Callable[[Any], bool] = torch._C._is_cow_tensor


def _stamp(weight: Any) -> tuple[int, int]:
    return -1 if weight.is_inference() else weight._version, weight.const_data_ptr()


def _has_other_holders(weight: Any) -> bool:
    """Whether anything else keeps its memory alive. The storage's own two owners are the tensor and Python's object."""
    return bool(weight._use_count() > 1 or torch._C._storage_Use_Count(weight.untyped_storage()._cdata) > 2)


class Watch:
    """Tells whether a weight still has the elements that it had. A small one is compared whole.

    `_version` misses writes through `.data` and those of fused optimizers. So the storage is marked as copy-on-write,
    with no second owner: PyTorch clears that mark whenever it hands out a pointer to write through. An array that
    already has the pointer writes unseen, so the mark counts only if nothing else holds the memory as it is set.
    Memory that is not PyTorch's cannot be marked. Where the watch cannot see all, it compares a few elements.
    """

    def __init__(self, weight: Any) -> None:
        self._storage = weight.untyped_storage()  # so that no other takes its address
        self._writes, self._seen = _writes.setdefault(self._storage, [0]), 0
        self._stamp, is_small = _stamp(weight), weight.nbytes <= _WHOLE_BYTES
        self._marked = not is_small and self._mark(weight)
        self._checksum = _summed(weight) if self._marked else 0
        self._is_alone = self._marked and not _has_other_holders(weight)
        self.sees_all = is_small or self._is_alone
        self._sample = np.empty(0) if self._is_alone else _elements(weight) if is_small else _spread_over(weight)
        self._sampled = self._sample.tobytes()

    def _mark(self, weight: Any) -> bool:
        if not _is_marked(weight):
            self._writes[0] += 1
            with suppress(RuntimeError):  # the memory is another library's, or a file's
                weight.detach()._lazy_clone()
        self._seen = self._writes[0]
        return _is_marked(weight)

    def holds(self, weight: Any) -> bool:
        if _stamp(weight) != self._stamp or self._sample.tobytes() != self._sampled:
            return False
        if not self._marked or (_is_marked(weight) and self._seen == self._writes[0]):
            return True
        if self._is_alone and _has_other_holders(weight):
            return False
        return _summed(weight) == self._checksum and self._mark(weight)  # most who ask for such a pointer only read


def _elements(weight: Any) -> Array:
    """Valid while the storage lives. `numpy()` would clear the mark, and count as a holder."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    memory = (ctypes.c_byte * (span * weight.itemsize if weight.numel() else 0)).from_address(weight.const_data_ptr())
    strides = [stride * weight.itemsize for stride in weight.stride()]
    return np.ndarray(weight.shape, dtype_of(weight.dtype).numpy, memoryview(memory), strides=strides)


def _summed(weight: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(_elements(weight)).reshape(-1).view(np.uint8).data)


def _spread_over(weight: Any) -> Array:
    """A view of a few elements."""
    array = _elements(weight)
    counts = (_SAMPLES**2,) if array.ndim == 1 else (_SAMPLES, _SAMPLES, *[1] * (array.ndim - 2))
    steps = (-(-size // count) for size, count in zip(array.shape, counts, strict=True))
    return array[tuple(slice(step // 2, None, step) for step in steps)]


@dataclass
class _Model:
    """One set of weights. Modules of one class share a graph, and so there may be several."""

    owners: list[weakref.ref[torch.Tensor]]
    patience: int
    steady: int = 0
    versions: list[tuple[int, int]] = field(default_factory=list)
    frozen: tuple[dict[int, Watch], Run] | None = None


class Freezer:
    """`build` compiles the graph with some inputs, by position, as constants.

    A weight whose changes might go unseen stays an input, unless it is `trusting`.
    """

    def __init__(self, positions: Sequence[int], build: Callable[[Mapping[int, Array]], Run], trusting: bool) -> None:
        self._positions, self._build, self._trusting = positions, build, trusting
        self._models: dict[tuple[int, ...], _Model] = {}
        self._general: Run | None = None
        self._first = True

    def runner(self, inputs: Sequence[Any]) -> Run:
        """One with these weights packed if they have been steady, and else one that takes them as inputs."""
        weights = [inputs[position] for position in self._positions]
        if weights and (model := self._model(weights)) and (frozen := self._frozen(model, weights)):
            return frozen
        if self._general is None:
            self._general = self._build({})
        return self._general

    def _model(self, weights: Sequence[torch.Tensor]) -> _Model | None:
        key, models = tuple(map(id, weights)), self._models
        if key not in models and len(models) < _MAX_MODELS:
            owners = [weakref.ref(each, lambda _: models.pop(key, None)) for each in weights]
            models[key], self._first = _Model(owners, 0 if self._first else 1), False
        return models.get(key)

    def _frozen(self, model: _Model, weights: Sequence[torch.Tensor]) -> Run | None:
        if frozen := model.frozen:
            if all(watch.holds(weights[number]) for number, watch in frozen[0].items()):
                return frozen[1]
            model.frozen, model.versions, model.patience = None, [], max(_PATIENCE, 4 * model.patience)
        versions = list(map(_stamp, weights))
        model.steady, model.versions = model.steady + 1 if versions == model.versions else 0, versions
        if model.steady < model.patience:
            return None
        watches = {number: each for number, each in enumerate(map(Watch, weights)) if each.sees_all or self._trusting}
        runner = self._build({self._positions[number]: paged_copy(_elements(weights[number])) for number in watches})
        model.frozen = watches, runner
        return runner
