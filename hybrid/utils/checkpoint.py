"""Saving memory by running part of a model again in the backward pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hybrid.autograd.backward_pass import backpropagate
from hybrid.core import casting, dispatch, tape
from hybrid.core.capture import active_trace
from hybrid.core.generator import get_rng_state, set_rng_state
from hybrid.ir.base.errors import ArgumentError, AutogradError
from hybrid.tensors import Tensor
from hybrid.utils.nests import mapped

__all__ = ["checkpoint", "checkpoint_sequential"]


def _tensors(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(nest, Tensor, lambda each: found.append(each) or each)  # type: ignore[func-returns-value]
    return found


def _records_since(start: int, outputs: Iterable[Tensor]) -> list[tape.Record]:
    """The part of the outputs' history that is newer than `start`."""
    pending, found = [dispatch.record_of(each) for each in outputs], dict[tape.Record, None]()
    while pending:
        if (entry := pending.pop()) is not None and entry.time > start and entry not in found:
            found[entry] = None
            pending += entry.parents
    return list(found)


class _Gate(tape.Record):
    """Where the gradients of a second run gather, on their way to a record that is older than that run."""

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
        return [gradient]


class _Segment(tape.Record):
    """Stands for all that a function recorded. Its parents are the older records that those led to."""

    has_outlets = True

    def __init__(self, parents: Sequence[tape.Record], run: Callable[[], Any], used: list[tape.Saved]) -> None:
        super().__init__("checkpoint", parents)
        self._run: Callable[[], Any] | None = run
        self._used, self._reached = used, tuple(parents)  # a segment around this one puts gates in `parents`

    @property
    def freed(self) -> bool:
        return self._run is None

    def release(self) -> None:
        self._run, self._used = None, []

    def propagate(self, gradient: list[tape.Share], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        if self._run is None:
            raise tape.freed(self.name)
        for each in self._used:
            each.check(self.name)
        gates = {parent: _Gate(self.name, ()) for parent in self._reached}
        start = tape.now()
        with tape.recording(True):
            outputs = dict(enumerate(_tensors(self._run())))
        records = _records_since(start, outputs.values())
        for entry in records:
            if any(each and each.time < start and each not in gates for each in entry.parents):
                raise AutogradError("checkpoint: the function used other tensors when it ran again")
            entry.parents = [gates.get(each, each) if each else None for each in entry.parents]
        seeds = []
        for position, part in gradient:
            output = outputs.get(position)
            if output is None or output._type != part._type or output._record is None or output._record.time < start:
                raise AutogradError("checkpoint: the function gave other results when it ran again")
            seeds.append((output._record, part))
        del outputs, records
        create_graph = tape.grad_mode.get()
        found = backpropagate(seeds, set(itertools.compress(gates.values(), wanted)), create_graph, create_graph)
        for parent, gate in gates.items():  # for gradients of these gradients
            gate.parents = [parent]
        return [found.get(gate) for gate in gates.values()]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only its arguments. The backward pass runs it again, with the same draws.

    Either value of `use_reentrant` behaves as PyTorch's False does.
    """
    trace = active_trace.get()
    if not tape.grad_mode.get() or (trace and trace.inference):
        return function(*args, **kwargs)
    draws, dtype = get_rng_state() if preserve_rng_state else None, casting.active.get()

    def run_again() -> Any:
        later = get_rng_state()
        set_rng_state(later if draws is None else draws)
        try:
            with casting.using(dtype):
                return function(*args, **kwargs)
        finally:
            if draws is not None:
                set_rng_state(later)

    inputs = _tensors((args, kwargs))
    used = [tape.Saved(each) for each in inputs]
    for each in inputs:
        dispatch.record_of(each)  # a view's record may be made on demand, and must be older than the run
    start = tape.now()
    returned = function(*args, **kwargs)
    records = _records_since(start, _tensors(returned))
    parents = list({each: None for entry in records for each in entry.parents if each and each.time < start})
    weights = (each.tensor() for each in parents if isinstance(each, tape.Leaf))
    segment = _Segment(parents, run_again, used + [tape.Saved(each) for each in weights if each is not None])
    positions = iter(range(len(_tensors(returned))))

    def linked(result: Tensor) -> Tensor:
        position, record = next(positions), dispatch.record_of(result)
        if record is None or record.time < start:
            return result
        # A write to an output must not reach an older tensor behind the tape's back.
        output = result.detach() if result._step is None else result.detach().clone()
        output._record = tape.Outlet(segment, position)
        return output

    return mapped(returned, Tensor, linked)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Runs layers in order, in so many equal segments. All but the last are checkpointed."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ArgumentError(f"segments: expected 1 to {len(layers)}, got {segments}")

    def through(part: Sequence[Callable[[Any], Any]], x: Any) -> Any:
        return functools.reduce(lambda value, layer: layer(value), part, x)

    size = len(layers) // segments
    for first in range(0, size * (segments - 1), size):
        input = checkpoint(through, layers[first : first + size], input, preserve_rng_state=preserve_rng_state)
    return through(layers[size * (segments - 1) :], input)
