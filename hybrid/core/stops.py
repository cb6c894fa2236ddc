"""Where a traced model stops or replaces its gradient. A trace for inference has no tape, so it is told of each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from hybrid.core import dispatch, tape
from hybrid.core.capture import Trace, active_trace
from hybrid.core.traced_size import TracedSize
from hybrid.ir.graph.members import Member
from hybrid.ir.graph.nodes import Graph, Node, Origin

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

F = TypeVar("F", bound="Callable[..., Tensor]")


class Block(NamedTuple):
    """Code that runs with gradients off. With a `doubt`, that might be only because it is being traced."""

    origin: Origin
    doubt: str | None


class Stops:
    """A detached tensor shares its storage, so the mark goes onto each value that is read through it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._detached: dict[Tensor, Origin] = {}
        self._untrainable: list[Node] = []
        self.block: Block | None = None

    def note_detached(self, tensor: Tensor) -> None:
        self._detached[tensor] = _active().place()

    def note_view(self, source: Tensor, view: Tensor) -> None:
        if origin := self._stop_of(source):
            self._detached[view] = origin

    def note_write(self, target: Tensor, value: Tensor) -> None:
        """The tape would not see it, and so would give other tensors on that storage a gradient that no graph has."""
        if self._stop_of(target):
            for node in (_active().root(target)[0], dispatch.value_of(value)):
                self._refuse(node, "a write in place under no_grad, or to a detached tensor")

    def read(self, tensor: Tensor, node: Node) -> Node:
        origin = self._stop_of(tensor)
        if origin is None or not _may_train(node):
            return node
        if self.block and self.block.doubt and tensor not in self._detached:
            self._refuse(node, self.block.doubt)
        builder = _active().builder
        builder.origin = origin
        return builder.add("detach", (node,), {})

    def refuse(self, tensor: Tensor | None, cause: str) -> None:
        """A module of the graph will raise an error if the tensor needs a gradient. Without one, it always will."""
        self._refuse(None if tensor is None else dispatch.value_of(tensor), cause)

    def with_refusals(self, graph: Graph) -> Graph:
        """The trace's finished graph, with the marks that no result reads."""
        if not self._untrainable:
            return graph
        needed = self._trace.builder.needed([*graph.results, *self._untrainable])
        return replace(graph, nodes=(*graph.parameters, *(node for node in needed if node.op != "input")))

    def _stop_of(self, tensor: Tensor) -> Origin | None:
        record = tensor._record  # inside `enable_grad`, the tape gives a history to tensors that it has detached
        if tensor in self._detached and (record is None or (type(record) is tape.Leaf and record.tensor() is tensor)):
            return self._detached[tensor]
        return self.block.origin if self.block else None

    def _refuse(self, node: Node | None, cause: str) -> None:
        if node is None or _may_train(node):
            builder = self._trace.builder
            operands = (node,) if node and _active() is self._trace else ()  # a region's values end with it
            builder.origin = _active().place()
            self._untrainable.append(builder.add("untrainable", operands, {"cause": cause}))


@contextmanager
def noting_stops(trace: Trace) -> Iterator[Stops]:
    """The trace lets go of them after the block, or the cycle would keep its weights alive."""
    trace.stops = Stops(trace)
    try:
        yield trace.stops
    finally:
        trace.stops = None


def active_stops() -> Stops | None:
    return trace.stops if (trace := active_trace.get()) else None


def with_own_gradient(function: F) -> F:
    """For a function that does more if its operands need a gradient. It takes tensors and settings by position."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Tensor:
        result, trace = function(*arguments), active_trace.get()
        if not (trace and trace.stops and result.dtype.is_floating_point) or result.requires_grad:
            return result
        if any(isinstance(each, TracedSize) for each in arguments):  # it has no meaning outside this trace
            return result
        tensors = filter(dispatch.is_tensor, arguments)
        marked = dispatch.apply("result_of", result, *tensors, function=call, arguments=_settings(arguments))
        return dispatch.laid_out(marked, result._storage.order) if result._step is None else marked

    return cast(F, call)


def _settings(value: Any) -> Any:
    return (
        tuple(map(_settings, value)) if isinstance(value, tuple | list) else ... if dispatch.is_tensor(value) else value
    )


def switch(enabled: bool, doubt: str | None = None) -> Block | None:
    """Hears that the model turns gradients on or off. It gives what `switch_back` takes."""
    if (stops := active_stops()) is None:
        return None
    before, stops.block = stops.block, None if enabled else Block(_active().place(), doubt)
    return before


def switch_back(before: Block | None) -> None:
    if stops := active_stops():
        stops.block = before


def _active() -> Trace:
    trace = active_trace.get()
    assert trace is not None
    return trace


def _may_train(node: Node) -> bool:
    if node.op == "constant":
        return isinstance(node.weight, Member) and node.dtype.is_floating_point
    return node.dtype.is_floating_point and node.op != "detach"
