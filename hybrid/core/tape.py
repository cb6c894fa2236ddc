"""The tape: each result points at the record of its operation, so threads share no list."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hybrid.core import dispatch, layout
from hybrid.core.capture import active_trace
from hybrid.core.storage import ViewStep, steps_between
from hybrid.ir.errors import AutogradError
from hybrid.ir.primitives import OPERATIONS
from hybrid.ir.sizes import Shape, Size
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


class Patch(NamedTuple):
    """A gradient that is zero outside one slice. The slices of a split join up without ever adding zeros."""

    values: Tensor
    whole: TensorType
    starts: Shape
    steps: tuple[int, ...]


class Share(NamedTuple):
    """The gradient of one output of a call that has several."""

    position: int
    gradient: Tensor


class Spare(NamedTuple):
    """A gradient that nothing else refers to, so that whoever gets it may change it in place."""

    values: Tensor


Part: TypeAlias = "Tensor | Patch | Share | Spare"


def zeros(like: TensorType) -> Tensor:
    return dispatch.apply("broadcast", dispatch.scalar_tensor(0, like.dtype), shape=like.shape)


def _total(parts: list[Any]) -> Tensor:
    dense = [part.values if isinstance(part, Spare) else part for part in parts if not isinstance(part, Patch)]
    patches = [part for part in parts if isinstance(part, Patch)]
    if patches and (joined := _tiled(patches)) is not None:
        dense, patches = [*dense, joined], []
    if len(patches) > 1 and _can_edit(parts):
        return private_total(parts)
    spread = (dispatch.apply("place", zeros(p.whole), p.values, starts=p.starts, steps=p.steps) for p in patches)
    return reduce(lambda a, b: dispatch.apply("add", a, b), itertools.chain(dense, spread))


def _can_edit(parts: list[Any]) -> bool:
    return not grad_mode.get() and all(dispatch.on_host(each[0] if isinstance(each, tuple) else each) for each in parts)


def private_total(parts: list[Any]) -> Tensor:
    """A total that nothing else refers to. On the host, each patch costs only its own elements."""
    if not _can_edit(parts):
        return dispatch.apply("copy", _total(parts))
    first, *rest = sorted(parts, key=lambda part: (not isinstance(part, Spare), isinstance(part, Patch)))
    if isinstance(first, Patch):
        first, rest = zeros(first.whole), parts
    total = first.values if isinstance(first, Spare) else dispatch.apply("copy", first)
    for part in rest:
        if isinstance(part, Patch):
            shape = part.values._type.shape
            dispatch.apply("slice", total, starts=part.starts, steps=part.steps, shape=shape).add_(part.values)
        else:
            total.add_(part.values if isinstance(part, Spare) else part)
    return total


def _tiled(patches: list[Patch]) -> Tensor | None:
    """The patches side by side, if they cover one axis exactly and all the others in full."""
    shape = patches[0].whole.shape
    cut = {axis for patch in patches for axis, size in enumerate(patch.values._type.shape) if size != shape[axis]}
    if len(cut) != 1 or any(set(patch.steps) != {1} for patch in patches):
        return None
    axis, ordered = cut.pop(), []
    by_start = {patch.starts[axis]: patch.values for patch in patches}
    reached: Size = 0
    while reached in by_start:
        ordered.append(by_start.pop(reached))
        reached += ordered[-1]._type.shape[axis]
    complete = len(ordered) == len(patches) and reached == shape[axis]
    return dispatch.apply("concat", *ordered, axis=axis) if complete else None


class Record:
    """A step of the tape. `parents` has the record of each operand that needs a gradient, and None for the rest."""

    __slots__ = ("name", "parents", "time")
    edits_gradient = False  # whether `propagate` changes what it is given

    def __init__(self, name: str, parents: Sequence[Record | None]) -> None:
        self.name, self.parents, self.time = name, parents, next(_clock)

    def total(self, parts: list[Part]) -> Any:
        """What `propagate` takes, from all that was sent to this record."""
        return _total(parts)

    def propagate(self, gradient: Any, wanted: Sequence[bool]) -> Sequence[Part | None]:
        """The gradient of each wanted operand."""
        return ()

    @property
    def freed(self) -> bool:
        """Whether `release` has made another `propagate` impossible."""
        return False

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

    def check(self, operation: str) -> None:
        if self.alias._storage.version != self.version:
            raise AutogradError(
                f"a {self.alias._type} tensor that {operation} saved for its gradient was changed in place "
                "afterwards; change a clone of it instead"
            )

    def restore(self, operation: str, record: Record | None) -> Tensor:
        self.check(operation)
        tensor = self.alias.detach()
        tensor._record = record
        return tensor


def freed(operation: str) -> AutogradError:
    return AutogradError(
        f"the tensors that {operation} saved were freed by an earlier backward; pass it retain_graph=True"
    )


class OperationRecord(Record):
    __slots__ = ("attrs", "saved", "types")

    attrs: Mapping[str, Any]
    saved: dict[str, Saved] | None
    types: tuple[TensorType, ...]

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Part | None]:
        if self.saved is None:
            raise freed(self.name)
        known = {**self.attrs, "g": gradient, "types": self.types, "b": None}
        for name, saved in self.saved.items():
            known[name] = saved.restore(self.name, self if name == "out" else self.parents[_OPERAND_NAMES.index(name)])
        gradients: list[Part | None] = [None] * len(wanted)
        trace = active_trace.get()
        for position in itertools.compress(itertools.count(), wanted):
            rule, parameters = _rule(self.name, position)
            known["position"] = position
            arguments = [known[name] for name in parameters]
            if trace and not grad_mode.get() and OPERATIONS[self.name].kind in ("composite", "contraction"):
                (part,) = trace.pure_call(_only_result, [rule, *arguments])
            else:
                part = rule(*arguments)
            gradients[position] = part if isinstance(part, Patch) else unbroadcast(part, self.types[position])
        return gradients

    @property
    def freed(self) -> bool:
        return self.saved is None

    def release(self) -> None:
        if self.saved:
            self.saved = None


def _only_result(function: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor]:
    return (function(*arguments),)


class Outlet(Record):
    """The record of one output of a call that has several."""

    __slots__ = ("position",)

    def __init__(self, call: Record, position: int) -> None:
        super().__init__(call.name, [call])
        self.position = position

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Share]:
        return [Share(self.position, gradient)]


@cache
def _rules() -> Mapping[str, Any]:
    from hybrid.core.gradients import RULES  # written with tensor operations, which need this module

    return RULES


def has_rule(op: str) -> bool:
    return op in _rules()


@cache
def _rule(op: str, position: int) -> tuple[Callable[..., Any], tuple[str, ...]]:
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
    entry.attrs, entry.types = attrs, tuple([operand._type for operand in operands])
    needed = {name for position, parent in enumerate(parents) if parent for name in _rule(op, position)[1]}
    if "transposed" in needed:
        entry.attrs = {**attrs, "transposed": tuple([_is_transposed(operand._step) for operand in operands])}
    if "starts" in needed and op == "concat":
        sizes = (each.shape[attrs["axis"]] for each in entry.types)
        entry.attrs = {**attrs, "starts": list(itertools.accumulate(sizes, initial=0))}
    available = [*zip(_OPERAND_NAMES, operands, strict=False), ("out", result)]
    entry.saved = {name: Saved(tensor) for name, tensor in available if name in needed}
    return entry


def _is_transposed(step: ViewStep | None) -> bool:
    return step is not None and step.op == "permute" and step.attrs["order"][-2] == len(step.attrs["order"]) - 1


def record_of(tensor: Tensor) -> Record | None:
    """The tensor's record. A view's is made anew after a write gave its base another history."""
    if tensor._base is not None and tensor._base[0]._record is not tensor._base[1]:
        view = base = tensor._base[0]
        with recording(True):
            for step in steps_between(base._step, tensor._step):
                view = dispatch.apply(step.op, view, *step.indices, **step.attrs)
        tensor._record, tensor._base = view._record, (base, base._record)
    return tensor._record


def unbroadcast(gradient: Tensor, operand: TensorType) -> Tensor:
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
            gradient = entry.total(pending.pop(entry))
            if isinstance(entry, Leaf) if targets is None else entry in targets:
                found[entry] = dispatch.apply("copy", gradient) if entry.edits_gradient else gradient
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
                gradient = gradient.to(leaf.device)  # zeros are made on the CPU
                if leaf.grad is None:
                    leaf.grad = dispatch.laid_out(dispatch.apply("copy", gradient), layout.preserved(leaf))
                elif create_graph:
                    leaf.grad = leaf.grad + gradient
                else:
                    leaf.grad += gradient


def clear_gradients(leaves: Iterable[Tensor], set_to_none: bool) -> None:
    for leaf in leaves:
        if set_to_none:
            leaf.grad = None
        elif leaf.grad is not None:
            leaf.grad = leaf.grad.detach().zero_()
