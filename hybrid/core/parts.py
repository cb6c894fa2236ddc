"""Many slices of one host tensor, made at once. They are the views that `apply` would give, but cheaper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import dispatch, tape
from hybrid.core.storage import ViewStep
from hybrid.ir.base.types import TensorType, replaced

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def cut(x: Tensor, axis: int, starts: Sequence[Any], types: Sequence[TensorType]) -> list[Tensor]:
    """The slices of these types that begin at `starts` along the axis, with no history."""
    array, storage, last = dispatch.value_of(x), x._storage, x._step
    before, after, steps = (0,) * axis, (0,) * (array.ndim - axis - 1), (1,) * array.ndim
    whole, turned, parts = (slice(None),) * axis, last is not None and last.turned, []
    for start, type in zip(starts, types, strict=False):
        attrs = {"starts": (*before, start, *after), "steps": steps, "shape": type.shape}
        part = dispatch.over(storage, type, ViewStep(last, "slice", attrs, x._type, (), None, False, turned))
        part._viewed = (storage.data, storage.version, array[(*whole, slice(start, start + type.shape[axis]))])
        parts.append(part)
    return parts


def unbound(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The view at each position of an axis. They share one step of the tape."""
    dtype, shape = x._type
    count, thin, rest = int(shape[axis]), TensorType(dtype, replaced(shape, axis, 1)), replaced(shape, axis)  # type: ignore[arg-type]
    parts, rest_type, attrs = cut(x, axis, range(count), [thin] * count), TensorType(dtype, rest), {"shape": rest}
    recording, base = tape.grad_mode.get(), x._base[0] if x._base else x
    call = _Unbinding(history, thin, axis, count) if recording and (history := dispatch.record_of(x)) else None
    link = (base, base._record) if recording else None
    for position, part in enumerate(parts):
        last: Any = part._step
        root, version, array = part._viewed  # type: ignore[misc]
        part._step = ViewStep(last, "reshape", attrs, thin, (), None, False, last.turned)
        part._type, part._viewed, part._base = rest_type, (root, version, array.reshape(rest)), link
        part._record = call and tape.Outlet(call, position)
    return tuple(parts)


class _Unbinding(tape.Record):
    __slots__ = ("axis", "count", "thin")
    has_outlets = True

    def __init__(self, history: tape.Record, thin: TensorType, axis: int, count: int) -> None:
        super().__init__("unbind", [history])
        self.thin, self.axis, self.count = thin, axis, count

    def propagate(self, gradient: Sequence[tape.Share], wanted: Sequence[bool]) -> Sequence[Tensor]:
        (dtype, thin), axis = self.thin, self.axis
        whole = replaced(thin, axis, self.count)
        if len(gradient) == self.count and axis < len(thin) - 1:
            joined = dispatch.apply("concat", *[share.gradient for share in sorted(gradient)], axis=axis)
            return [dispatch.apply("reshape", joined, shape=whole)]
        given = dispatch.apply("concat", *[dispatch.apply("reshape", g, shape=thin) for _, g in gradient], axis=axis)
        positions = dispatch.from_array(np.array([position for position, _ in gradient], np.int64))
        zeros = dispatch.apply("broadcast", dispatch.scalar_tensor(0, dtype), shape=whole)
        return [dispatch.apply("scatter", zeros, positions, given, axis=axis, combine="set")]
