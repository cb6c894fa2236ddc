"""The tape: each result points at the record of its operation, so threads share no list."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hybrid.core.storage import ViewStep
from hybrid.ir.base.errors import AutogradError
from hybrid.ir.base.sizes import Shape
from hybrid.ir.base.types import TensorType

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

grad_mode: ContextVar[bool] = ContextVar("grad_mode", default=True)

_clock = itertools.count()

# The operations that have a gradient rule, and what it reads: the operands `a` and `b`, and the result `out`. A tuple
# has an entry for each operand's gradient. The tape saves nothing else.
READS: dict[str, str | tuple[str, ...]] = {
    **dict.fromkeys(("floor", "round", "neg", "add", "sub", "copy", "cast", "sum", "cumsum", "overlap_add"), ""),
    **dict.fromkeys(("reshape", "permute", "broadcast", "slice", "window", "place", "concat"), ""),
    **dict.fromkeys(("exp", "tanh", "sqrt", "relu", "sigmoid", "softmax", "log_softmax"), "out"),
    **dict.fromkeys(("log", "erf", "sin", "cos", "atan", "abs", "prod", "where", "gelu", "pooled_max"), "a"),
    **dict.fromkeys(("maximum", "minimum", "standardize"), "a b"),
    **dict.fromkeys(("max", "min"), "a out"),
    **dict.fromkeys(("take", "scatter"), "b"),
    **dict.fromkeys(("mul", "matmul", "conv"), ("b", "a")),
    "div": ("b", "a b"),
    "fmod": ("", "a b"),
    "pow": ("a b", "a b out"),
}


def now() -> int:
    """A time after that of every record so far, and before that of any later one."""
    return next(_clock)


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


class Record:
    """A step of the tape. `parents` has the record of each operand that needs a gradient, and None for the rest."""

    __slots__ = ("hooks", "name", "parents", "time")
    edits_gradient = False  # whether `propagate` changes what it is given
    has_outlets = False  # whether `propagate` takes the list of shares, and not one total

    def __init__(self, name: str, parents: Sequence[Record | None]) -> None:
        self.name, self.parents, self.time = name, parents, next(_clock)
        self.hooks: Any = None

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
            raise changed(self.alias._type, operation)

    def restore(self, operation: str, record: Record | None) -> Tensor:
        self.check(operation)
        tensor = self.alias.detach()
        tensor._record = record
        return tensor


def changed(type: TensorType, operation: str) -> AutogradError:
    return AutogradError(
        f"a {type} tensor that {operation} saved for its gradient was changed in place afterwards; "
        "change a clone of it instead"
    )


def freed(operation: str) -> AutogradError:
    return AutogradError(
        f"the tensors that {operation} saved were freed by an earlier backward; pass it retain_graph=True"
    )


class OperationRecord(Record):
    """Plain data: the backward pass has the rules."""

    __slots__ = ("attrs", "saved", "types")

    attrs: Mapping[str, Any]
    saved: dict[str, Saved] | None
    types: tuple[TensorType, ...]

    @property
    def freed(self) -> bool:
        return self.saved is None

    def release(self) -> None:
        if self.saved:
            self.saved = None


class Outlet(Record):
    """The record of one output of a call that has several."""

    __slots__ = ("position",)

    def __init__(self, call: Record, position: int) -> None:
        self.name, self.parents, self.time, self.hooks, self.position = call.name, (call,), next(_clock), None, position

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> Sequence[Share]:
        return [Share(self.position, gradient)]


def record(
    op: str,
    operands: Sequence[Tensor],
    types: tuple[TensorType, ...],
    parents: Sequence[Record | None],
    attrs: Mapping[str, Any],
    result: Tensor,
) -> Record:
    entry = OperationRecord(op, parents)
    entry.attrs, entry.types = attrs, types
    if op == "matmul":
        entry.attrs = {**attrs, "transposed": tuple([is_transposed(operand._step) for operand in operands])}
    elif op == "concat":
        sizes = [each.shape[attrs["axis"]] for each in types]
        entry.attrs = {**attrs, "starts": tuple(itertools.accumulate(sizes, initial=0))}
    entry.saved = saved = {}
    if reads := READS.get(op):
        needed = reads if isinstance(reads, str) else " ".join(itertools.compress(reads, parents))
        for name in needed.split():
            if name != "b" or len(operands) > 1:
                saved[name] = Saved(result if name == "out" else operands[name == "b"])
    return entry


def is_transposed(step: ViewStep | None) -> bool:
    return step is not None and step.op == "permute" and step.attrs["order"][-2:-1] == (len(step.source.shape) - 1,)


def clear_gradients(leaves: Iterable[Tensor], set_to_none: bool) -> None:
    for leaf in leaves:
        if set_to_none:
            leaf.grad = None
        elif leaf.grad is not None:
            leaf.grad = leaf.grad.detach().zero_()
