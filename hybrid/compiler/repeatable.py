"""A graph stands for every later call, so a traced function must do the same each time. A second run shows that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hybrid.compiler.snapshot import Change, Snapshot
from hybrid.compiler.stateful import MoreState, StateTrace
from hybrid.compiler.steps import nests
from hybrid.compiler.witness import Witness
from hybrid.core import dispatch
from hybrid.ir.base.errors import Error, TraceError
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.weights import Weight
from hybrid.nn.module import Module
from hybrid.tensors import Tensor


def repeatable_graph(
    function: Callable[..., Any], before: Snapshot, run: Callable[[StateTrace], Graph], trace: StateTrace
) -> tuple[Graph, Witness]:
    """What `run` gives, if it gives that twice. Modules, and whatever kept a traced tensor, are put back."""
    try:
        graph, witness = run(trace), Witness()
        changes, drawn = before.changes(), set(before.drawn_from())
        between = Snapshot([function]) if changes or drawn else before
        try:
            with witness.watching():
                same = _equivalent(graph, run(trace.again()))
        except Error:
            same = False
        finally:
            changed = {each.place.identity for each in changes}
            again = [each for each in between.changes() if each.place.identity in changed]
            between.undo(again)
        if sources := ["the operating system"] if witness.seeded else [*drawn.intersection(between.drawn_from())]:
            raise TraceError(
                f"the function draws random numbers from {sources[0]}, which a graph for inference cannot hold; "
                "pass them in as an input"
            )
        for what in trace.region_changes:
            if "._buffers." in what or witness.looks_at(what):
                raise TraceError(
                    f"a branch or a loop changes {what}, which would happen just once, while tracing; "
                    "return the new value from it instead"
                )
        counters = [each for each in again if _counts(each) or (_advances(each) and witness.looks_at(each.what))]
        if counters or not same:
            state = counters or changes
            raise TraceError(
                f"the function does not do the same at each call{f', as it changes {state[0].what}' if state else ''}"
                "; only a buffer that has its full size from the start can be state, so keep what changes in one "
                "(see register_buffer), or pass it in as an input"
            )
        if witness.refusal:
            raise TraceError(
                f"{witness.refusal}. The function catches this error, and so would go another way than in eager mode"
            ) from witness.refusal
        return graph, witness
    except MoreState:
        before.undo(before.changes())  # the run that counts is yet to come
        raise
    finally:
        before.undo([each for each in before.changes() if _to_undo(each)])


def _counts(change: Change) -> bool:
    """Whether a module's number moved on. Its effect may show only after many calls."""
    old = change.place.contents.get(change.key)
    if not isinstance(change.place.owner, Module):
        return False
    if isinstance(old, Tensor) and isinstance(change.new, Tensor):
        values = [_known_elements(each) for each in (old, change.new)]
        return None not in values and values[0] != values[1]
    return isinstance(old, int | float) and old != change.new


def _advances(change: Change) -> bool:
    """Whether a number moved on or a container grew, as in a warm-up or a delay line."""
    old = change.place.contents.get(change.key)
    return change.key not in change.place.contents or (isinstance(old, int | float) and old != change.new)


def _known_elements(tensor: Tensor) -> bytes | None:
    storage = tensor._storage
    if storage.owner and storage.owner.constant_value(storage.data) is None:
        return None
    return dispatch.array_of(tensor).tobytes()


def _to_undo(change: Change) -> bool:
    held = (each._storage for each in nests.leaves(change.new) if isinstance(each, Tensor))
    return isinstance(change.place.owner, Module) or any(
        x.owner and x.owner.constant_value(x.data) is None for x in held
    )


def _equivalent(first: Graph, second: Graph) -> bool:
    """Two runs of one trace share all their nodes, but for large constants and loops, and what is made from those."""
    if len(first.results) != len(second.results) or len(first.parameters) != len(second.parameters):
        return False
    if first.defined.keys() != second.defined.keys():
        return False
    matched: set[tuple[Node, Node]] = set(zip(first.parameters, second.parameters, strict=True))
    pending = [*zip(first.results, second.results, strict=True)]
    pending += [(node, second.defined[name]) for name, node in first.defined.items()]
    while pending:
        a, b = pair = pending.pop()
        if a is not b and pair not in matched:
            alike = (a.op, a.type, len(a.inputs), a.attrs.keys()) == (b.op, b.type, len(b.inputs), b.attrs.keys())
            if not alike or a.op == "input" or not all(_equal(a.attrs[name], b.attrs[name]) for name in a.attrs):
                return False
            matched.add(pair)
            pending += zip(a.inputs, b.inputs, strict=True)
    return True


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Graph):
        return _equivalent(a, b)
    return a.read().tobytes() == b.read().tobytes() if isinstance(a, Weight) else bool(a == b)
