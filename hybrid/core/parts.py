"""Many slices of one host tensor, made at once. They are the views that `apply` would give, but cheaper."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch, tape
from hybrid.core.storage import ViewStep
from hybrid.core.tensor_base import over
from hybrid.ir.base.types import TensorType, replaced

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


_MOST_REMEMBERED = 1024


def _slices(axis: int, starts: Sequence[Any], types: Sequence[TensorType]) -> list[tuple[Any, Any]]:
    return (_worked_out if len(types) <= _MOST_REMEMBERED else _worked_out.__wrapped__)(axis, starts, types)


@lru_cache(maxsize=64)
def _worked_out(axis: int, starts: Sequence[Any], types: Sequence[TensorType]) -> list[tuple[Any, Any]]:
    """The attributes of each slice, and NumPy's key for it."""
    rank, whole = len(types[0].shape), (slice(None),) * axis
    return [
        (
            {"starts": replaced((0,) * rank, axis, start), "steps": (1,) * rank, "shape": type.shape},
            (*whole, slice(start, start + type.shape[axis])),
        )
        for start, type in zip(starts, types, strict=False)
    ]


def cut(x: Tensor, axis: int, starts: Sequence[Any], types: Sequence[TensorType]) -> list[Tensor]:
    """The slices of these types that begin at `starts` along the axis, with no history."""
    array, storage, last, whole, parts = dispatch.value_of(x), x._storage, x._step, x._type, []
    turned = last is not None and last.turned
    for type, (attrs, key) in zip(types, _slices(axis, starts, types), strict=True):
        part = over(storage, type, ViewStep(last, "slice", attrs, whole, (), None, False, turned))
        part._viewed = (storage.data, storage.version, array[key])
        parts.append(part)
    return parts


def unbound(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The view at each position of an axis. They share one step of the tape."""
    array, storage, last, whole = dispatch.value_of(x), x._storage, x._step, x._type
    count, (dtype, shape) = array.shape[axis], whole
    thin, rest = TensorType(dtype, replaced(shape, axis, 1)), TensorType(dtype, replaced(shape, axis))
    recording, base = tape.grad_mode.get(), x._base[0] if x._base else x
    call = _Unbinding(history, thin, axis, count) if recording and (history := dispatch.record_of(x)) else None
    link, turned = (base, base._record) if recording else None, last is not None and last.turned
    rows, dropped, parts = array.transpose(axis, *replaced(tuple(range(len(shape))), axis)), {"shape": rest.shape}, []
    for position, (attrs, _) in enumerate(_slices(axis, range(count), (thin,) * count) if count else ()):
        step = ViewStep(last, "slice", attrs, whole, (), None, False, turned)
        part = over(storage, rest, ViewStep(step, "reshape", dropped, thin, (), None, False, turned))
        part._viewed, part._base = (storage.data, storage.version, rows[position, ...]), link
        part._record = call and Position(call, position)
        parts.append(part)
    return tuple(parts)


class Position(tape.Outlet):
    """An outlet of `unbound`, which adds up its shares itself. So a gradient need not wait here."""

    __slots__ = ()


class _Unbinding(tape.Record):
    __slots__ = ("axis", "count", "thin")
    has_outlets = True

    def __init__(self, history: tape.Record, thin: TensorType, axis: int, count: int) -> None:
        super().__init__("unbind", [history])
        self.thin, self.axis, self.count = thin, axis, count

    def propagate(self, gradient: Sequence[tape.Share], wanted: Sequence[bool]) -> Sequence[tape.Part]:
        (dtype, thin), axis = self.thin, self.axis
        whole = replaced(thin, axis, self.count)
        totals: dict[int, Tensor] = {}
        for position, part in gradient:
            totals[position] = dispatch.apply("add", totals[position], part) if position in totals else part
        if len(totals) == self.count and axis < len(thin) - 1:
            joined = dispatch.apply("concat", *map(totals.__getitem__, range(self.count)), axis=axis)
            return [tape.Spare(dispatch.apply("reshape", joined, shape=whole))]
        given = dispatch.apply(
            "concat", *[dispatch.apply("reshape", g, shape=thin) for g in totals.values()], axis=axis
        )
        positions = dispatch.from_array(np.array(list(totals), np.int64))
        zeros = dispatch.apply("broadcast", dispatch.scalar_tensor(0, dtype), shape=whole)
        return [dispatch.apply("scatter", zeros, positions, given, axis=axis, combine="set")]
