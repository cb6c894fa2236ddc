"""Writes in place. For the tape and for traces, a write through a view is a pure update of its base."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hybrid.core import devices, dispatch, gpu_tensors, tape
from hybrid.core.capture import active_trace
from hybrid.core.storage import ViewStep, route
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, AutogradError
from hybrid.ir.base.types import inverse_order
from hybrid.ir.graph.interpreter import run_operation

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

Key: TypeAlias = "tuple[Tensor | slice, ...]"


def write(target: Tensor, value: Tensor) -> Tensor:
    """Sets the target's elements to `value`, broadcast and converted."""
    if _written_plainly(target, value):
        return target
    if value._type.dtype is not target._type.dtype:
        value = dispatch.apply("cast", value, dtype=target._type.dtype)
    if gpu_tensors.holds(value) != gpu_tensors.holds(target):
        value = devices.moved_to(value, gpu_tensors.holds(target))
    if value._type.shape != target._type.shape:
        value = dispatch.apply("broadcast", value, shape=target._type.shape)
    base = target._base[0] if target._base else target
    history = base._record
    if _is_recorded(base, value):
        if base is not target and dispatch.on_host(target):
            history = _PartialWrite(base, target, value)
        else:
            history = dispatch.apply("copy", _merged(base, target, value))._record
    with tape.recording(False):
        _store(target, value)
    if history is not base._record and (trace := active_trace.get()) and not trace.made(base._storage):
        trace.histories.setdefault(base, base._record)
    set_history(base, history)
    return target


def _written_plainly(target: Tensor, value: Tensor) -> bool:
    """Serves the usual write: to a whole host tensor, off the tape, of a number or a tensor of the same type."""
    storage, (dtype, shape) = target._storage, value._type
    if (
        target._step is not None
        or target._base is not None
        or storage.owner is not None
        or type(array := storage.data) is not np.ndarray
        or (dtype, shape or target._type.shape) != target._type
        or active_trace.get()
        or (tape.grad_mode.get() and (target._record or dispatch.record_of(value)))
        or type(elements := dispatch.value_of(value)) is not np.ndarray
    ):
        return False
    storage.before_write()
    _writable(array)[...] = elements
    storage.version += 1
    return True


def write_at(target: Tensor, key: Key, value: Tensor, adds: bool = False) -> bool:
    """Sets `target[key]`, or adds to it, touching no other element. False if that takes a host array and there is none.

    The key has whole slices, and index tensors that are the caller's own and within bounds.
    """
    if not all(dispatch.on_host(each) for each in (target, value, *key) if dispatch.is_tensor(each)):
        return False
    if (destination := dispatch.window_of(target)) is None:
        return False
    base = target._base[0] if target._base else target
    history = _PartialWrite(base, target, value, key, adds) if _is_recorded(base, value) else base._record
    places: Any = tuple(dispatch.value_of(each) if dispatch.is_tensor(each) else each for each in key)
    elements = run_operation("copy", [dispatch.value_of(value)], {})  # they may be the target's own
    target._storage.before_write()
    if adds:
        with np.errstate(all="ignore"):
            np.add.at(_writable(destination), places, elements)
    else:
        _writable(destination)[places] = elements
    target._storage.version += 1
    set_history(base, history)
    return True


def set_history(base: Tensor, history: tape.Record | None) -> None:
    """Gives a tensor that was changed in place its new record."""
    if base._record is not None and base._record.hooks is not None:
        base._record.hooks.follow(history)
    base._record = history


def _is_recorded(base: Tensor, value: Tensor) -> bool:
    if not tape.grad_mode.get() or not (base._record or dispatch.record_of(value)):
        return False
    if isinstance(base._record, tape.Leaf):
        raise AutogradError("a leaf tensor that requires a gradient can be changed in place only under no_grad()")
    return True


class _PartialWrite(tape.Record):
    """A write to part of a host tensor. Its gradient also goes in place, so a loop of them costs what it writes."""

    __slots__ = ("adds", "key", "steps")
    edits_gradient = True

    def __init__(self, base: Tensor, target: Tensor, value: Tensor, key: Key = (), adds: bool = False) -> None:
        super().__init__("write", [base._record, dispatch.record_of(value)])
        self.steps, self.key, self.adds = route(base, target), key, adds

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[tape.Part | None]:
        region = _followed(gradient, self.steps)
        written = region[self.key].clone() if wanted[1] else None
        if wanted[0] and not self.adds:
            region[self.key] = 0
        return [tape.Spare(gradient) if wanted[0] else None, written]


def _followed(tensor: Tensor, steps: Sequence[ViewStep]) -> Tensor:
    for step in steps:
        tensor = dispatch.apply(step.op, tensor, *step.indices, **step.attrs)
    return tensor


def _writable(array: Array) -> Array:
    if not array.size:  # NumPy would refuse even to write nothing to a read-only one
        return array.copy()
    if not array.flags.writeable:
        raise ArgumentError("cannot write to a tensor that is expanded, or made from a read-only array; clone it first")
    return array


def _store(target: Tensor, value: Tensor) -> None:
    storage, trace = target._storage, active_trace.get()
    if 0 in target._type.shape:
        storage.version += 1
        return None
    if trace is None and gpu_tensors.holds(target):
        merged = _merged(dispatch.over(storage, storage.type), target, value)
        return gpu_tensors.overwrite(storage, dispatch.value_of(merged))
    if trace and trace.stops:
        trace.stops.note_write(target, value)
    if trace or (destination := dispatch.window_of(target)) is None:
        whole = dispatch.over(storage, storage.type)
        value, destination = _merged(whole, target, value), storage.data
    if trace:
        trace.write(storage, dispatch.value_of(value))
    else:
        storage.before_write()
        np.copyto(_writable(destination), dispatch.value_of(value))
    storage.version += 1


def _merged(base: Tensor, view: Tensor, value: Tensor) -> Tensor:
    """What `base` would be with its view set to `value`."""
    steps = route(base, view)
    sources = [base]
    for step in steps[:-1]:
        sources.append(dispatch.apply(step.op, sources[-1], *step.indices, **step.attrs))
    for step, source in reversed(list(zip(steps, sources, strict=False))):
        if step.op == "permute":
            value = dispatch.apply("permute", value, order=inverse_order(step.attrs["order"]))
        elif step.op == "slice":
            value = dispatch.apply("place", source, value, starts=step.attrs["starts"], steps=step.attrs["steps"])
        elif step.op == "take":
            value = dispatch.apply("scatter", source, *step.indices, value, **step.attrs, combine="set")
        elif step.op == "reshape":
            value = dispatch.apply("reshape", value, shape=step.source.shape)
        else:
            raise ArgumentError("cannot write to an expanded or unfolded tensor; clone it first")
    return value
