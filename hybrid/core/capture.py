"""The state of a running trace: while one is active, operations append nodes instead of running."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

from hybrid.core.storage import Storage, ViewStep
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import TraceError
from hybrid.ir.base.pages import paged_copy
from hybrid.ir.base.ranges import Ranges
from hybrid.ir.base.sizes import OWN_DIM_PREFIX, Size, Sym, dim, nonnegative, terms_of
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph import builder
from hybrid.ir.graph.builder import Builder
from hybrid.ir.graph.interpreter import run_node
from hybrid.ir.graph.nodes import Node, Origin, ancestors
from hybrid.runtime.gpu.transfers import placed

if TYPE_CHECKING:
    from hybrid.core.stops import Stops
    from hybrid.nn.module import Module
    from hybrid.tensors import Tensor

_FOREIGN = ("contextlib", "functools", "numpy", "hybrid")
_WIELDY_TEXT, _WIELDY_TERMS = 1000, 32
_epochs = itertools.count(1 << 48, 1 << 48)

active_trace: ContextVar[Trace | None] = ContextVar("active_trace", default=None)


def _is_unwieldy(size: Size) -> bool:
    """Whether more arithmetic on it would be slow to reason about, or could overflow in terms that cancel."""
    terms = terms_of(size)
    if sum(len(atom) for monomial, _ in terms for atom in monomial) > _WIELDY_TEXT or len(terms) > _WIELDY_TERMS:
        return True
    return len(terms) > 1 and any(len(monomial) - len(set(monomial)) > 1 for monomial, _ in terms)


def user_line() -> str:
    """`file:line` of the innermost caller that is not part of hybrid."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _FOREIGN:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def unknown(what: str) -> str:
    return (
        f"{what} is not known while tracing, so Python cannot branch on it or make a number of it; "
        "keep it in tensor operations, such as hybrid.where and hybrid.cond"
    )


def refuse_python_value(what: str) -> NoReturn:
    raise TraceError(f"{user_line()}: {unknown(what)}")


def note_effect(what: str) -> None:
    """Marks something that a graph cannot hold. A step then runs its Python at every call, and inference refuses."""
    if trace := active_trace.get():
        trace.note_effect(what)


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
    stands_for_eager = False  # whether the graph must make just the NumPy calls that eager mode would
    stops: Stops | None = None  # of a trace whose graph may become a module

    def __init__(self) -> None:
        self.builder = Builder()
        self.origin: Origin | None = None  # an importer sets it; otherwise nodes name the user's line
        self.modules: list[Module] = []  # those whose calls are under way
        self._module_paths: dict[int, str] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.histories: dict[Tensor, Any] = {}  # what writes replaced in outside tensors, to be put back
        self.rebound: dict[Tensor, Tensor] = {}  # outside tensors whose `data` was assigned, and what it was before
        self._captured: dict[Storage, Node] = {}
        self._constants: dict[Node, Array | None] = {}
        self._sent_to_gpu: set[Node] = set()
        self.numbers = itertools.count()  # for the names of new dimensions
        self.sizes_read: dict[Node, str] = {}  # the dimension that each of these scalars gave
        self.layout_margins: tuple[Size, ...] = ()  # where one is negative, some result would be laid out otherwise
        self._ranges = Ranges()
        self.renew_epoch()

    @property
    def ranges(self) -> Ranges:
        """What the conditions so far say about the dimensions."""
        return self._ranges.follow(self.builder.conditions)

    def new_dim(self, stem: str) -> str:
        """A name that no other dimension of the graph has."""
        return f"{OWN_DIM_PREFIX}{stem}{next(self.numbers)}"

    def size_of(self, scalar: Node) -> Size:
        """The dimension that the program reads from an int64 without axes."""
        if scalar not in self.sizes_read:
            self.sizes_read[scalar] = self.new_dim("n")
            self.emit("size_of", (scalar,), {"dims": (self.sizes_read[scalar],)})
        return dim(self.sizes_read[scalar])

    def wieldy(self, size: Size) -> Size:
        """The size itself or, if its expression has grown too long, dimensions that the program computes from it."""
        if isinstance(size, int) or not _is_unwieldy(size):
            return size
        value = self.emit("size", (), {"value": size})
        if nonnegative(size):
            return self.size_of(value)
        above, below = (self.size_of(builder.emit("maximum", x, 0)) for x in (value, builder.emit("neg", value)))
        return above - below

    def renew_epoch(self) -> None:
        """A view notes its storage's version plus the epoch, so that it never reuses a node of another trace."""
        self.epoch = next(_epochs)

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

    @property
    def module_path(self) -> str:
        """The path of the innermost module that is being called."""
        path = ""
        for module in self.modules:
            if id(module) not in self._module_paths:
                for name, each in module.named_modules(prefix=path):
                    self._module_paths.setdefault(id(each), name)
            path = self._module_paths[id(module)]
        return path

    def place(self) -> Origin:
        """The origin of a node that is made now."""
        return self.origin or Origin(user_line(), self.module_path)

    def emit(self, op: str, operands: tuple[Node, ...], attrs: Mapping[str, Any]) -> Node:
        if "shape" in attrs and Sym in map(type, attrs["shape"]):
            attrs = {**attrs, "shape": tuple(map(self.wieldy, attrs["shape"]))}
        self.check_request(attrs)
        self.builder.origin = self.place()
        return self.builder.add(op, operands, attrs)

    def check_request(self, attrs: Mapping[str, Any]) -> None:
        """An importer may refuse an operation here, before its type rule works on it."""

    def pure_call(self, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any]) -> Sequence[Tensor]:
        """Calls, off the tape, a function that depends on nothing but its tensors and hashable values."""
        return function(*arguments)

    def looping_call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        """A `pure_call` of a function whose loops should stay loops."""
        return tuple(function(*arguments))

    def call_in_region(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls a user's branch or loop body, whose Python runs now, however often a program will run its graph."""
        return function(*arguments)

    def adopt(self, storage: Storage) -> None:
        """Hears of each storage that is made in the trace."""

    def made(self, storage: Storage) -> bool:
        return storage.owner is self

    def root(self, tensor: Tensor) -> tuple[Node, ViewStep | None]:
        """The node that a tensor is a view of at this point of the trace, and the last step that leads to it."""
        storage = tensor._storage
        if storage.owner is self:
            return storage.data, None
        if storage not in self._captured:
            self._captured[storage] = builder.constant(paged_copy(placed(settled(storage), False)))
        return self._captured[storage], None

    def moved(self, tensor: Tensor, to_gpu: bool) -> Node | None:
        """The node of a copy on another device. A graph for inference has no devices, so it needs none."""
        if to_gpu and self.made(tensor._storage):
            self._sent_to_gpu.add(tensor._storage.data)
        return None

    def on_gpu(self, storage: Storage) -> bool:
        """Where a storage of this trace is. One that outlives the trace goes where eager mode would have put it."""
        return active_trace.get() is not self and not self._sent_to_gpu.isdisjoint(ancestors([storage.data]))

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

    def note_effect(self, what: str) -> None:
        raise TraceError(f"{user_line()}: {what} would happen only once, while tracing; do it outside the function")

    def reveal(self, storage: Storage, refusal: str) -> None:
        """Computes a storage's elements, since Python is about to look at them."""
        raise TraceError(f"{user_line()}: {refusal}")

    def settle(self, storage: Storage) -> None:
        """Gives a storage its elements for use outside the trace. A constant that something kept stays usable."""
        value = self.constant_value(storage.data)
        if value is None:
            raise TraceError(f"{user_line()}: this tensor was made while tracing, and has no value outside that trace")
        storage.data, storage.owner = placed(value.copy(), self.on_gpu(storage)), None

    def assume(self, what: str, read: Callable[[], tuple[Any, ...]]) -> None:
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
                operands = [value for operand in each.inputs if (value := known[operand]) is not None]
                fixed = each.op != "input" and not (each.dims or each.defines) and len(operands) == len(each.inputs)
                known[each] = self._evaluated(each, operands) if fixed else None
        return known[node]

    def _evaluated(self, node: Node, operands: list[Array]) -> Array:
        value: Array = run_node(node, operands, {})
        return value


def settled(storage: Storage) -> Any:
    """The data of a storage outside its trace."""
    while storage.owner is not None:
        storage.owner.settle(storage)
    return storage.data
