"""The backward pass: from the tape's newest record to its leaves."""

from __future__ import annotations

import heapq
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.autograd import fused_gradients, rules, shortcut_gradients
from hybrid.autograd.sums import private_total, sum_of_two, total_of
from hybrid.core import devices, dispatch, gpu_tensors, layout
from hybrid.core.fused import FusedRecord
from hybrid.core.parts import Position
from hybrid.core.shortcuts import ShortcutRecord
from hybrid.core.tape import Leaf, OperationRecord, Part, Record, Share, Spare, recording
from hybrid.core.tensor_base import TensorBase

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_accumulating = threading.RLock()


class Gradients(dict[Record, "Tensor"]):
    """Nothing else refers to the gradients of the `spare` leaves."""

    def __init__(self) -> None:
        self.spare: set[Record] = set()


def _propagated(entry: Record, gradient: Any, wanted: Sequence[bool]) -> Sequence[Part | None]:
    if isinstance(entry, OperationRecord):
        return rules.propagate(entry, gradient, wanted)
    if isinstance(entry, ShortcutRecord):
        return shortcut_gradients.propagate(entry, gradient, wanted, backpropagate)
    if isinstance(entry, FusedRecord):
        return fused_gradients.propagate(entry, gradient, wanted, backpropagate)
    return entry.propagate(gradient, wanted)


def _leading_to(targets: Collection[Record], roots: Collection[Record]) -> set[Record]:
    """The records on a path from a root to a target. None is older than every target, so the search stops there."""
    reached, pending = set(roots), list(roots)
    oldest = min((each.time for each in targets), default=0)
    while pending:
        for parent in pending.pop().parents:
            if parent and parent.time > oldest and parent not in reached:
                reached.add(parent)
                pending.append(parent)
    useful = set(targets)
    for entry in sorted(reached, key=lambda entry: entry.time):
        if not useful.isdisjoint(entry.parents):
            useful.add(entry)
    return useful


def backpropagate(
    seeds: Sequence[tuple[Record, Tensor]], targets: Collection[Record] | None, retain_graph: bool, create_graph: bool
) -> Gradients:
    """The gradients at `targets`, or at every leaf. Records run newest first, which is a valid order."""
    useful = None if targets is None else _leading_to(targets, [entry for entry, _ in seeds])
    pending: dict[Record, list[Part]] = {}
    queue: list[tuple[int, Record]] = []
    found = Gradients()

    def send(entry: Record, part: Part) -> None:
        if type(entry) is Position and targets is None and entry.hooks is None and isinstance(part, TensorBase):
            entry, part = entry.parents[0], Share(entry.position, part)  # type: ignore[assignment]
        parts = pending.get(entry)
        if parts is None:
            pending[entry] = [part]
            heapq.heappush(queue, (-entry.time, entry))
        elif not entry.has_outlets and (total := sum_of_two(parts[-1], part)) is not None:
            parts[-1] = total
        else:
            parts.append(part)

    with recording(create_graph):
        for seed in seeds:
            send(*seed)
        while queue:
            entry = heapq.heappop(queue)[1]
            gradient: Any = pending.pop(entry)
            if entry.edits_gradient:
                gradient = private_total(gradient)
            elif not entry.has_outlets:
                first = gradient[0] if len(gradient) == 1 else None
                if type(first) is Spare and entry.hooks is None and isinstance(entry, Leaf):
                    found.spare.add(entry)
                gradient = first if isinstance(first, TensorBase) else total_of(gradient)
            if entry.hooks is not None:
                gradient = entry.hooks.run(gradient)
            if isinstance(entry, Leaf) if targets is None else entry in targets:
                found[entry] = dispatch.apply("copy", gradient) if entry.edits_gradient else gradient
            wanted = [parent is not None and (useful is None or parent in useful) for parent in entry.parents]
            if any(wanted):
                for parent, part in zip(entry.parents, _propagated(entry, gradient, wanted), strict=True):
                    if parent is not None and part is not None:
                        send(parent, part)
                if not retain_graph:
                    entry.release()
    return found


def accumulate(gradients: Gradients, create_graph: bool) -> None:
    """Adds to the `grad` of each leaf, which never shares memory with another tensor."""
    with recording(create_graph), _accumulating:
        for entry, gradient in gradients.items():
            if isinstance(entry, Leaf) and (leaf := entry.tensor()) is not None and leaf._record is entry:
                gradient = devices.moved_to(gradient, gpu_tensors.holds(leaf))  # zeros are made on the CPU
                if leaf.grad is None:
                    own = gradient if entry in gradients.spare else dispatch.apply("copy", gradient)
                    leaf.grad = dispatch.laid_out(own, layout.preserved(leaf))
                elif create_graph:
                    leaf.grad = leaf.grad + gradient
                else:
                    leaf.grad += gradient
