"""The state of a running trace: while one is active, operations append nodes instead of running."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from hybrid.core.storage import Storage
from hybrid.ir import builder
from hybrid.ir.builder import Builder
from hybrid.ir.dtypes import Array
from hybrid.ir.errors import TraceError
from hybrid.ir.graph import Node, Origin, ancestors, map_sizes
from hybrid.ir.interpreter import run_operation
from hybrid.ir.sizes import Sym
from hybrid.ir.types import TensorType

if TYPE_CHECKING:
    from hybrid.core.tensor import Tensor
    from hybrid.nn.module import Module

_FOREIGN = ("contextlib", "functools", "numpy", "hybrid")

active_trace: ContextVar[Trace | None] = ContextVar("active_trace", default=None)


def user_line() -> str:
    """`file:line` of the innermost caller that is not part of hybrid."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _FOREIGN:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def refuse_python_value(what: str) -> NoReturn:
    raise TraceError(
        f"{user_line()}: {what} is not known while tracing, so Python cannot branch on it or make a number of it; "
        "keep it in tensor operations, such as hybrid.where"
    )


def refuse_in_trace(what: str) -> None:
    if active_trace.get() is not None:
        raise TraceError(f"{user_line()}: {what} would happen only once, while tracing; do it outside the function")


@contextmanager
def outside_trace() -> Iterator[None]:
    """Runs a block eagerly, to make state that outlives the active trace."""
    token = active_trace.set(None)
    try:
        yield
    finally:
        active_trace.reset(token)


class Trace:
    """A trace for inference. Tensors from outside it, such as weights, become constants."""

    inference = True

    def __init__(self) -> None:
        self.builder = Builder()
        self.origin: Origin | None = None  # an importer sets it; otherwise nodes name the user's line
        self.module_path = ""
        self._module_paths: dict[int, str] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.histories: dict[Tensor, Any] = {}  # what writes replaced in outside tensors, to be put back
        self.rebound: dict[Tensor, Tensor] = {}  # outside tensors whose `data` was assigned, and what it was before
        self._captured: dict[Storage, Node] = {}
        self._constants: dict[Node, Array | None] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        if active_trace.get() is not None:
            raise TraceError(f"{user_line()}: a traced function cannot start a trace of its own")
        token = active_trace.set(self)
        try:
            with self.builder.active():
                yield
        finally:
            active_trace.reset(token)
            for tensor, record in self.histories.items():
                tensor._record = record
            for tensor, original in self.rebound.items():
                tensor._stand_on(original)

    def write_back(self) -> None:
        """What outlives a trace cannot stand on one of its nodes, so data that was assigned is copied at the end."""
        final = {}
        for tensor, original in self.rebound.items():
            if tensor._type != original._type:
                raise TraceError(f"assigning data turns a {original._type} tensor from outside into {tensor._type}")
            if tensor._storage is not original._storage or tensor._step is not original._step:
                final[original] = tensor.detach().clone()
        for original, value in final.items():
            original.copy_(value)

    @contextmanager
    def inside(self, module: Module) -> Iterator[None]:
        """Labels the nodes that a module's call makes with its path."""
        outer = self.module_path
        if id(module) not in self._module_paths:
            for path, each in module.named_modules(prefix=outer):
                self._module_paths.setdefault(id(each), path)
        self.module_path = self._module_paths[id(module)]
        try:
            yield
        finally:
            self.module_path = outer

    def emit(self, op: str, operands: tuple[Node, ...], attrs: Mapping[str, Any]) -> Node:
        self.builder.origin = self.origin or Origin(user_line(), self.module_path)
        return self.builder.add(op, operands, attrs)

    def read(self, storage: Storage) -> Node:
        """The node that a storage holds at this point of the trace."""
        if storage.owner is self:
            return storage.data  # type: ignore[no-any-return]
        if storage not in self._captured:
            self._captured[storage] = self.capture(storage)
        return self._captured[storage]

    def capture(self, storage: Storage) -> Node:
        """The node for a storage from outside the trace."""
        return builder.constant(np.array(settled(storage), order="C"))

    def write(self, storage: Storage, node: Node) -> None:
        if storage.owner is not self:
            raise TraceError(
                f"{user_line()}: a tensor from outside the traced function is changed in place, "
                "but a graph for inference keeps no state; change a clone of it"
            )
        storage.data = node

    def feed(self, source: Callable[[], Array], type: TensorType, what: str, undo: Callable[[], None]) -> Node:
        """A value that Python works out anew before each run. `undo` takes back the effects of one `source()`."""
        raise TraceError(f"{user_line()}: {what} differs from run to run, which a graph for inference cannot hold")

    def assume(self, what: str, read: Callable[[], object]) -> None:
        """Notes that the graph is right only while `read` gives what it gives now. For inference it is a snapshot."""

    def gradient(self, tensor: Tensor) -> Tensor | None:
        """`tensor.grad` at this point of the trace, which leaves the real one alone."""
        return self._gradients.get(tensor, tensor._grad)

    def set_gradient(self, tensor: Tensor, gradient: Tensor | None) -> None:
        self._gradients[tensor] = gradient

    def constant_value(self, node: Node) -> Array | None:
        """The node's value, if it depends on no input and no named dimension."""
        known = self._constants
        for each in ancestors([node], stop=known.__contains__):
            if each not in known:
                symbols: list[Sym] = []
                map_sizes(tuple(each.attrs.values()), symbols.append)
                operands = [value for operand in each.inputs if (value := known[operand]) is not None]
                fixed = each.op != "input" and not symbols and len(operands) == len(each.inputs)
                known[each] = run_operation(each.op, operands, each.attrs) if fixed else None
        return known[node]


def settled(storage: Storage) -> Any:
    """The data of a storage outside its trace. A constant that a trace made, and a module kept, stays usable."""
    if storage.owner is not None:
        value = storage.owner.constant_value(storage.data)
        if value is None:
            raise TraceError(f"{user_line()}: this tensor was made while tracing, and has no value outside that trace")
        storage.data, storage.owner = value.copy(), None
    return storage.data
