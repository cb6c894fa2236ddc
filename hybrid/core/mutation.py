"""Writes in place. For the tape and for traces, a write through a view is a pure update of its base."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hybrid.core import dispatch, gpu_tensors, tape
from hybrid.core.capture import active_trace
from hybrid.core.storage import steps_between
from hybrid.ir.errors import ArgumentError, AutogradError
from hybrid.ir.types import inverse_order

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor


def write(target: Tensor, value: Tensor) -> Tensor:
    """Sets the target's elements to `value`, broadcast and converted."""
    if value._type.dtype is not target._type.dtype:
        value = dispatch.apply("cast", value, dtype=target._type.dtype)
    if gpu_tensors.holds(value) != gpu_tensors.holds(target) and active_trace.get() is None:
        value = gpu_tensors.moved(value, gpu_tensors.holds(target))
    if value._type.shape != target._type.shape:
        value = dispatch.apply("broadcast", value, shape=target._type.shape)
    base = target._base[0] if target._base else target
    history = base._record
    if tape.grad_mode.get() and (history or tape.record_of(value)):
        if isinstance(history, tape.Leaf):
            raise AutogradError("a leaf tensor that requires a gradient can be changed in place only under no_grad()")
        history = dispatch.apply("copy", _merged(base, target, value))._record
    with tape.recording(False):
        _store(target, value)
    if history is not base._record and (trace := active_trace.get()) and base._storage.owner is not trace:
        trace.histories.setdefault(base, base._record)
    base._record = history
    return target


def _store(target: Tensor, value: Tensor) -> None:
    storage, trace = target._storage, active_trace.get()
    if trace is None and gpu_tensors.holds(target):
        return gpu_tensors.overwrite(storage, _merged(dispatch.over(storage, storage.type), target, value))
    if trace is None and dispatch.shares_storage_memory(target):
        destination = dispatch.value_of(target)
    else:
        whole = dispatch.over(storage, storage.type)
        value, destination = _merged(whole, target, value), storage.data
    if trace:
        trace.write(storage, dispatch.value_of(value))
    elif destination.flags.writeable:
        np.copyto(destination, dispatch.value_of(value))
    else:
        raise ArgumentError("cannot write to a tensor that is expanded, or made from a read-only array; clone it first")
    storage.version += 1


def _merged(base: Tensor, view: Tensor, value: Tensor) -> Tensor:
    """What `base` would be with its view set to `value`."""
    steps = steps_between(base._step, view._step)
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
