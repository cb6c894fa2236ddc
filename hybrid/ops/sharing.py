"""Tensors in memory that several processes share."""

from __future__ import annotations

import weakref
from multiprocessing import heap
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch, gpu_tensors
from hybrid.core.capture import note_effect
from hybrid.core.storage import Storage, ViewStep
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.types import TensorType, inverse_order

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_arenas: weakref.WeakKeyDictionary[Storage, Any] = weakref.WeakKeyDictionary()


def share_memory_(input: Tensor) -> Tensor:
    """Moves the elements into shared memory. A process that gets the tensor from `multiprocessing` then shares them."""
    note_effect("sharing a tensor's memory")
    if is_shared(input):
        return input
    whole = dispatch.over(storage := input._storage, storage.type)
    if gpu_tensors.holds(input):
        raise UnsupportedError("share_memory_ takes a tensor on the CPU")
    elements = dispatch.array_of(whole)
    storage.before_write()
    _place(storage, heap.Arena(max(elements.nbytes, 1)), type(input))
    storage.data[...] = elements
    return input


def is_shared(input: Tensor) -> bool:
    """Whether the elements are in memory that processes can share."""
    return input._storage in _arenas


def _place(storage: Storage, arena: Any, kind: type) -> None:
    order = storage.order or range(len(storage.type.shape))
    shape: Any = [storage.type.shape[axis] for axis in order]
    storage.data = np.ndarray(shape, storage.type.dtype.numpy, arena.buffer).transpose(inverse_order(order))
    storage.shared, storage.loan, _arenas[storage] = True, weakref.ref(storage.data), arena
    for each in (kind, dispatch.over(storage, storage.type).__class__):
        ForkingPickler.register(each, _reduced)


def _reduced(x: Tensor) -> Any:
    if not is_shared(x):
        return x.__reduce__()
    whole = _arenas[x._storage], x._storage.type, x._storage.order
    return _attached, (type(x), *whole, x._type, x._step, x.requires_grad), getattr(x, "__dict__", None)


def _attached(
    kind: type[Tensor], arena: Any, whole: TensorType, order: Any, own: TensorType, step: ViewStep | None, trains: bool
) -> Tensor:
    storage = Storage(None, whole)
    storage.order = order
    _place(storage, arena, kind)
    x = object.__new__(kind)
    x._adopt(dispatch.over(storage, own, step))
    return x.requires_grad_(trains)
