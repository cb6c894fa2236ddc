"""A tensor's state, which is all that the layers below `Tensor` need of it."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard, cast

if TYPE_CHECKING:
    from hybrid.core import tape
    from hybrid.core.storage import Storage, ViewStep
    from hybrid.ir.base.types import TensorType
    from hybrid.tensors import Tensor


class _NotImportedYet:
    """Stands for `Tensor`, as `hybrid` imports nothing until it is used. Defining that class replaces it."""

    def __get__(self, instance: object, owner: type) -> Any:
        return import_module("hybrid.tensors").Tensor


class TensorBase:
    """It has one direct subclass, `Tensor`, which adds the operations. Every result is one of those."""

    __slots__ = ("__weakref__", "_base", "_grad", "_leaf", "_record", "_step", "_storage", "_type", "_viewed")

    _concrete: ClassVar[type[Tensor]] = cast("Any", _NotImportedYet())
    _storage: Storage
    _step: ViewStep | None  # the last of the steps that lead from the storage to this view
    _type: TensorType
    _viewed: tuple[Any, int, Any] | None  # this view's value, for the storage's data and version that come first
    _record: tape.Record | None
    _base: tuple[Tensor, tape.Record | None] | None  # what this is a view of, and its record when the view was made
    _grad: Tensor | None
    _leaf: tape.Leaf  # kept while the tensor is frozen, so that earlier uses still reach it once it is thawed

    def __init_subclass__(cls: Any) -> None:
        if TensorBase in cls.__bases__:
            TensorBase._concrete = cls


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a tensor or a parameter."""
    return isinstance(value, TensorBase)


def listed(results: Any) -> list[Any]:
    """A function's results, whether it gave one or a tuple."""
    return list(results) if isinstance(results, tuple) else [results]


def over(storage: Storage, type: TensorType, step: ViewStep | None = None) -> Tensor:
    """A tensor on a storage, with no gradient."""
    tensor = object.__new__(TensorBase._concrete)
    tensor._storage, tensor._type, tensor._step = storage, type, step
    tensor._record = tensor._base = tensor._viewed = tensor._grad = None
    return tensor
