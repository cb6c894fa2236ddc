"""The tape: each result points at the record of its operation, so threads share no list."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch
from hybrid.core.storage import steps_between
from hybrid.ir.errors import AutogradError
from hybrid.ir.types import TensorType, with_rank

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor

grad_mode: ContextVar[bool] = ContextVar("grad_mode", default=True)

_OPERAND_NAMES = "abcd"
_clock = itertools.count()
_accumulating = threading.RLock()


class recording:
    """Turns the tape on or off for a block, in this thread alone."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __enter__(self) -> None:
        self.token = grad_mode.set(self.enabled)

    def __exit__(self, *_: object) -> None:
        grad_mode.reset(self.token)


class Record:
    """A step of the tape. `parents` has the record of each operand that needs a gradient, and None for the rest."""

    __slots__ = ("name", "parents", "time")

    def __init__(self, name: str, parents: Sequence[Record | None]) -> None:
        self.name, self.parents, self.time = name, parents, next(_clock)

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        """The gradient of each wanted operand."""
        return ()

    def release(self) -> None:
        """Lets go of what was saved for `propagate`."""

    def __repr__(self) -> str:
        return f"<{self.name} backward>"


class Leaf(Record):
    """Where gradients end: in the `grad` of a tensor that no recorded operation made."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("leaf", ())
        self.tensor = weakref.ref(tensor)


class Saved:
    """A tensor kept for backward. It holds the storage alone, so a saved result makes no cycle."""

    __slots__ = ("alias", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.alias, self.version = tensor.detach(), tensor._storage.version

    def restore(self, operation: str, record: Record | None) -> Tensor:
        if self.alias._storage.version != self.version:
            raise AutogradError(
                f"a {self.alias._type} tensor that {operation} saved for its gradient was changed in place "
                "afterwards; change a clone of it instead"
            )
        tensor = self.alias.detach()
        tensor._record = record
        return tensor


class OperationRecord(Record):
    __slots__ = ("attrs", "saved", "types")

    attrs: Mapping[str, Any]
    saved: dict[str, Saved] | None
    types: list[TensorType]

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        if self.saved is None:
            raise AutogradError(
                f"the tensors that {self.name} saved were freed by an earlier backward; pass it retain_graph=True"
            )
        known = {**self.attrs, "g": gradient, "types": self.types}
        for name, saved in self.saved.items():
            known[name] = saved.restore(self.name, self if name == "out" else self.parents[_OPERAND_NAMES.index(name)])
        gradients: list[Tensor | None] = [None] * len(wanted)
        for position in itertools.compress(itertools.count(), wanted):
            rule, parameters = _rule(self.name, position)
            known["position"] = position
            gradients[position] = _unbroadcast(rule(*[known[name] for name in parameters]), self.types[position])
        return gradients

    def release(self) -> None:
        if self.saved:
            self.saved = None


@cache
def _rules() -> Mapping[str, Any]:
    from hybrid.core.gradients import RULES  # written with tensor operations, which need this module

    return RULES


def has_rule(op: str) -> bool:
    return op in _rules()


@cache
def _rule(op: str, position: int) -> tuple[Callable[..., Tensor], tuple[str, ...]]:
    """The rule for one operand, and its parameters' names, which say what the tape must save."""
    rules = _rules().get(op)
    rule = rules[position] if isinstance(rules, tuple) else rules
    if rule is None:
        raise AutogradError(f"{op} has no gradient for operand {position}")
    return rule, rule.__code__.co_varnames[: rule.__code__.co_argcount]


def record(
    op: str, operands: Sequence[Tensor], parents: Sequence[Record | None], attrs: Mapping[str, Any], result: Tensor
) -> Record:
    entry = OperationRecord(op, parents)
    entry.attrs, entry.types = attrs, [operand._type for operand in operands]
    needed = {name for position, parent in enumerate(parents) if parent for name in _rule(op, position)[1]}
    available = [*zip(_OPERAND_NAMES, operands, strict=False), ("out", result)]
    entry.saved = {name: Saved(tensor) for name, tensor in available if name in needed}
    return entry


def record_of(tensor: Tensor) -> Record | None:
    """The tensor's record. A view's is made anew after a write gave its base another history."""
    if tensor._base is not None and tensor._base[0]._record is not tensor._base[1]:
        view = base = tensor._base[0]
        with recording(True):
            for step in steps_between(base._step, tensor._step):
                view = dispatch.apply(step.op, view, **step.attrs)
        tensor._record, tensor._base = view._record, (base, base._record)
    return tensor._record


def _unbroadcast(gradient: Tensor, operand: TensorType) -> Tensor:
    shape = gradient._type.shape
    if shape == operand.shape:
        return gradient
    axes = tuple(axis for axis, size in enumerate(with_rank(operand.shape, len(shape))) if size == 1 != shape[axis])
    return dispatch.apply("reshape", dispatch.apply("sum", gradient, axes=axes), shape=operand.shape)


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
    pending: dict[Record, Tensor] = {}
    queue: list[tuple[int, Record]] = []
    found: dict[Record, Tensor] = {}

    def send(entry: Record, gradient: Tensor) -> None:
        if entry in pending:
            pending[entry] = dispatch.apply("add", pending[entry], gradient)
        else:
            pending[entry] = gradient
            heapq.heappush(queue, (-entry.time, entry))

    with recording(create_graph):
        for seed in seeds:
            send(*seed)
        while queue:
            entry = heapq.heappop(queue)[1]
            gradient = pending.pop(entry)
            if isinstance(entry, Leaf) if targets is None else entry in targets:
                found[entry] = gradient
            wanted = [parent is not None and (useful is None or parent in useful) for parent in entry.parents]
            if any(wanted):
                for parent, part in zip(entry.parents, entry.propagate(gradient, wanted), strict=True):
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
                if leaf.grad is None:
                    leaf.grad = dispatch.apply("copy", gradient)
                elif create_graph:
                    leaf.grad = leaf.grad + gradient
                else:
                    leaf.grad += gradient
