"""The backward pass: from the tape's newest record to its leaves."""

from __future__ import annotations

import heapq
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.autograd import fused_gradients, rules
from hybrid.autograd.sums import private_total, total_of
from hybrid.core import dispatch, layout
from hybrid.core.fused import FusedRecord
from hybrid.core.tape import Leaf, OperationRecord, Part, Record, recording

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_accumulating = threading.RLock()


def _propagated(entry: Record, gradient: Any, wanted: Sequence[bool]) -> Sequence[Part | None]:
    if isinstance(entry, OperationRecord):
        return rules.propagate(entry, gradient, wanted)
    if isinstance(entry, FusedRecord):
        return fused_gradients.propagate(entry, gradient, wanted, backpropagate)
    return entry.propagate(gradient, wanted)


def _leading_to(targets: Collection[Record], roots: Collection[Record]) -> set[Record]:
    """The records on a path from a root to a target."""
    reached, pending = set(roots), list(roots)
    while pending:
        for parent in pending.pop().parents:
            if parent and parent not in reached:
                reached.add(parent)
                pending.append(parent)
    useful = set(targets)
    for entry in sorted(reached, key=lambda entry: entry.time):
        if not useful.isdisjoint(entry.parents):
            useful.add(entry)
    return useful


def backpropagate(
    seeds: Sequence[tuple[Record, Tensor]], targets: Collection[Record] | None, retain_graph: bool, create_graph: bool
) -> dict[Record, Tensor]:
    """The gradients at `targets`, or at every leaf. Records run newest first, which is a valid order."""
    useful = None if targets is None else _leading_to(targets, [entry for entry, _ in seeds])
    pending: dict[Record, list[Part]] = {}
    queue: list[tuple[int, Record]] = []
    found: dict[Record, Tensor] = {}

    def send(entry: Record, part: Part) -> None:
        parts = pending.setdefault(entry, [])
        if not parts:
            heapq.heappush(queue, (-entry.time, entry))
        if parts and dispatch.is_tensor(part) and dispatch.is_tensor(parts[-1]):
            parts[-1] = dispatch.apply("add", parts[-1], part)
        else:
            parts.append(part)

    with recording(create_graph):
        for seed in seeds:
            send(*seed)
        while queue:
            entry = heapq.heappop(queue)[1]
            gradient: Any = pending.pop(entry)
            if not entry.has_outlets:
                gradient = private_total(gradient) if entry.edits_gradient else total_of(gradient)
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


def accumulate(gradients: Mapping[Record, Tensor], create_graph: bool) -> None:
    """Adds to the `grad` of each leaf, which never shares memory with another tensor."""
    with recording(create_graph), _accumulating:
        for entry, gradient in gradients.items():
            if isinstance(entry, Leaf) and (leaf := entry.tensor()) is not None and leaf._record is entry:
                gradient = gradient.to(leaf.device)  # zeros are made on the CPU
                if leaf.grad is None:
                    leaf.grad = dispatch.laid_out(dispatch.apply("copy", gradient), layout.preserved(leaf))
                elif create_graph:
                    leaf.grad = leaf.grad + gradient
                else:
                    leaf.grad += gradient
