"""The trace of one call of a step. It is lazy: operations gather until a value is needed, and run as one program.

The step's Python really runs, on the real tensors, so whatever it keeps or changes is as in eager mode.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hybrid.compiler.program import Program
from hybrid.compiler.steps.drawing import CHANNELS_FIRST, Drawing, Feed
from hybrid.compiler.steps.launch import Launch, Launcher
from hybrid.compiler.steps.outlines import Outline, Stroke, Work
from hybrid.compiler.steps.sketch import Sketchbook
from hybrid.core import dispatch
from hybrid.core.capture import Trace, active_trace, outside_trace, settled, user_line
from hybrid.core.layout import CHANNELS_LAST
from hybrid.core.storage import Storage, ViewStep
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import Error, TraceError
from hybrid.ir.base.types import type_of
from hybrid.ir.graph.nodes import Node
from hybrid.runtime.gpu.resident import Resident
from hybrid.runtime.gpu.transfers import placed
from hybrid.tensors import Tensor

_LARGEST_SNAPSHOT = 1 << 18  # copying more would take longer than running a program of its own
_LARGEST_OBSERVED_SNAPSHOT = 1 << 24  # an observed call is rare, and should compile what the fast path will run
_PATIENCE = 5.0  # seconds that another thread waits for a step that makes no progress


class Assumption(NamedTuple):
    what: str
    read: Callable[[], Any]
    value: Any


class Run(NamedTuple):
    """What a trace ran. `sources` has a storage, an argument's view, a feed or an array for each input."""

    outline: Outline
    numbers: list[Any]
    sources: dict[Stroke, Storage | ViewStep | Feed | Array]
    made: list[Storage]
    written: list[Storage]


def _undo_feeds(sources: dict[Stroke, Any]) -> None:
    for source in reversed(sources.values()):
        if isinstance(source, Feed):
            source.undo()


def _lies_channels_last(value: Any) -> bool:
    image = type(value) is np.ndarray and value.ndim == 4 and not value.flags.c_contiguous
    return image and value.transpose(CHANNELS_LAST).flags.c_contiguous


class _Abandoned(Trace):
    """The owner of the tensors that a failed program should have computed."""

    def settle(self, storage: Storage) -> NoReturn:
        raise TraceError(f"{user_line()}: this tensor has no value, since the compiled step that made it failed")


class StepTrace(Drawing):
    def __init__(
        self,
        sketchbook: Sketchbook,
        arguments: Sequence[Tensor],
        dynamic_axes: Sequence[Collection[int]],
        compile: Callable[[Work, str], Program],
    ) -> None:
        super().__init__(sketchbook)
        self.effect: str | None = None  # the first thing that only running the Python again would do again
        self.careful = True  # Python may change, or look at, arrays that share memory with tensors
        self.runs: list[Run] = []
        self.assumptions: list[Assumption] = []
        self.found_gradients: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}  # read before they were set
        self.replaced_gradients: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}
        self._launch: Launcher = Launch.__call__
        self.on_effect: Callable[[], None] | None = None
        self._compile = compile
        self._given = {each._storage for each in arguments}
        self._given_views = {each._step: each for each in arguments if each._step is not None}
        self._dynamic_axes = {
            x._step or x._storage: axes for x, axes in zip(arguments, dynamic_axes, strict=False) if axes
        }
        self._thread: int | None = threading.get_ident()
        self._flushing = self._ending = False
        self._begin()

    def _begin(self) -> None:
        super()._begin()
        self._inputs: dict[Storage | ViewStep, Stroke] = {}
        self._snapshots: dict[Stroke, bytes] = {}
        self._turned: set[Stroke] = set()  # images that go in as they lie, with their channels last
        self._watched: list[Storage] = []
        self._made: list[weakref.ref[Storage]] = []
        self._written: dict[Storage, tuple[Stroke, Any]] = {}  # with its input, and where its elements are

    # Storages

    def adopt(self, storage: Storage) -> None:
        self._made.append(weakref.ref(storage))
        if self._urgent and storage.data.inputs:
            self.flush()

    def made(self, storage: Storage) -> bool:
        return storage.owner is self and storage not in self._written

    def root(self, tensor: Tensor) -> tuple[Node, ViewStep | None]:
        """An argument that is a view goes in by itself, since the next call's may be another part of its base."""
        storage, step = tensor._storage, tensor._step
        if storage.owner is self:
            return storage.data, None
        if self._given_views and storage in self._given:
            while step is not None and step not in self._given_views:
                step = step.previous
            if step is not None:
                return self._read(storage, step), step
        stroke = self._read(storage, None, may_turn=self.effect is not None)
        return self.emit("permute", (stroke,), {"order": CHANNELS_FIRST}) if stroke in self._turned else stroke, None

    def _read(self, storage: Storage, step: ViewStep | None, may_turn: bool = False) -> Stroke:
        stroke, watched = self._inputs.get(step or storage), self.careful and storage.lent
        if stroke is not None and not watched:
            return stroke
        value = settled(storage)
        if step is not None:
            with outside_trace():
                value = dispatch.value_of(self._given_views[step])
        snapshot, largest = None, _LARGEST_OBSERVED_SNAPSHOT if self.on_effect else _LARGEST_SNAPSHOT
        if watched and value.nbytes > largest and storage not in self._given:
            self._urgent = True  # the operation that reads it runs before Python can change it
        elif watched:
            snapshot = value.tobytes()
        if stroke is None or self._snapshots.get(stroke) != snapshot:
            if stroke is not None:
                self.note("an array that a tensor shares is changed")
            on_gpu = type(value) is Resident or (None if storage.placeless or not value.shape else False)
            value_type = storage.type if step is None else self._given_views[step]._type
            if snapshot is not None:
                value = np.frombuffer(snapshot, value.dtype).reshape(value.shape)
            if turning := may_turn and not storage.lent and _lies_channels_last(value):
                value_type = type_of(value := value.transpose(CHANNELS_LAST))
            stroke = self._inputs[step or storage] = self._input(step or storage, value, value_type, on_gpu)
            if turning:
                self._turned.add(stroke)
            if snapshot is not None:
                self._snapshots[stroke] = snapshot
            else:
                storage.readers += (self._keep,)
                self._watched.append(storage)
        return stroke

    def _keep(self, storage: Storage) -> None:
        """Code outside the trace, as in a thread that the step waits for, is about to overwrite an input."""
        if active_trace.get() is not self and not self._flushing:
            inputs, values = self._inputs, self._values  # its own thread may replace them meanwhile
            sources: list[Storage | ViewStep] = [x for x, view in self._given_views.items() if view._storage is storage]
            for source in (storage, *sources):
                if (stroke := inputs.pop(source, None)) is not None and stroke in values:
                    values[stroke] = copy.copy(values[stroke])

    def write(self, storage: Storage, node: Node) -> None:
        first = storage.owner is not self
        if first:
            storage.before_write()
            if self._inputs.get(storage) in self._turned:
                del self._inputs[storage]
            self._written[storage] = self._read(storage, None), storage.data
        storage.data, storage.owner = node, self
        if self._urgent or (first and storage.lent and (self.careful or storage in self._given)):
            self.flush()

    def become_careful(self) -> None:
        """Ends a stretch of code that was known to touch no array."""
        if not self.careful:
            self.careful = True
            if any(each.lent for each in (*self._inputs, *self._given) if isinstance(each, Storage)):
                self.flush()

    # What the Python reads and does

    def note(self, effect: str) -> None:
        """Records why a later call cannot skip the Python."""
        if self.effect is None:
            self.effect = f"{effect} at {user_line()}"
            if self.on_effect:
                self.on_effect()

    def note_effect(self, what: str) -> None:
        self.note(f"of {what}")

    def reveal(self, storage: Storage, refusal: str) -> None:
        self.note("it needs a tensor's value")
        if storage.owner is self or storage in self._inputs or storage in self._given:
            self.flush()

    def assume(self, what: str, read: Callable[[], tuple[Any, ...]]) -> None:
        self.assumptions.append(Assumption(what, read, read()))

    def gradient(self, tensor: Tensor) -> Tensor | None:
        known = self.replaced_gradients.get(id(tensor))
        if known is None or known[0]() is not tensor:
            self.found_gradients[id(tensor)] = weakref.ref(tensor), tensor._grad
        return tensor._grad

    def set_gradient(self, tensor: Tensor, gradient: Tensor | None) -> None:
        known = self.replaced_gradients.get(id(tensor))
        if known is None or known[0]() is not tensor:
            self.replaced_gradients[id(tensor)] = weakref.ref(tensor), tensor._grad
        tensor._grad = gradient

    # Running

    def settle(self, storage: Storage) -> None:
        """Code outside the trace needs a value. Another thread has to wait until the step gets there."""
        if self._thread in (None, threading.get_ident()):
            return self.flush()
        seen, waited, pause = self._end, 0.0, threading.Event()
        while storage.owner is self:
            pause.wait(0.001)
            seen, waited = self._end, waited + 0.001 if seen is self._end and not self._flushing else 0.0
            if waited > _PATIENCE:
                raise TraceError(
                    f"{user_line()}: a compiled step in another thread has yet to compute this tensor, and seems "
                    "to wait for this thread; hand over tensor.numpy() instead"
                )
        settled(storage)

    def undoable(self, launch: Launcher) -> Callable[[], None]:
        """Has `launch` run each program. The result puts back the tensors, gradients and feeds from outside."""
        copies: dict[Storage, Any] = {}

        def launch_on_copies(program: Launch, inputs: list[Any]) -> list[Any]:
            for storage, (_, home) in self._written.items():
                copies.setdefault(storage, copy.copy(home))
            return launch(program, inputs)

        def undo() -> None:
            for tensor, original in self.rebound.items():
                tensor._stand_on(original)
            for storage, before in copies.items():
                if type(before) is Resident:
                    storage.data = before
                else:
                    np.copyto(storage.data, before)
                storage.version += 1
            for ref, before in self.replaced_gradients.values():
                if (owner := ref()) is not None:
                    owner._grad = before
            for tensor, record in self.histories.items():
                tensor._record = record
            for run in reversed(self.runs):
                _undo_feeds(run.sources)

        self._launch = launch_on_copies
        return undo

    def finish(self) -> None:
        """Runs what is left, as the step ends."""
        try:
            self._ending = True
            self.flush()
        finally:
            self._thread = None

    def flush(self) -> None:
        """Runs the gathered operations. Every tensor that is still alive gets its value, or else nothing changes."""
        made = [storage for ref in self._made if (storage := ref()) is not None]
        self._flushing = True
        try:
            if made or self._written or self._calls or self._end.checks:
                self._run(made)
        except BaseException:
            self._take_back(made)
            raise
        finally:
            self._flushing = False
            for storage in self._watched:
                storage.readers = tuple([each for each in storage.readers if each != self._keep])
            self._begin()

    def _run(self, made: list[Storage]) -> None:
        strokes = [storage.data for storage in made]
        if self.effect and not self._ending:  # the step's next program wants images as they lie
            strokes = [self.emit("permute", (x,), {"order": CHANNELS_LAST}) if x.channels_last else x for x in strokes]
        results = (*strokes, *self._calls)
        changes = tuple([(old, storage.data) for storage, (old, _) in self._written.items()])
        declared = {self._inputs[x]: axes for x, axes in self._dynamic_axes.items() if x in self._inputs}
        outline, numbers = self._sketchbook.prepared(self._end, results, changes, self._values, declared, self._compile)
        for storage, (stroke, home) in self._written.items():
            self._values[stroke] = home
            for step, view in self._given_views.items():  # the program would overwrite it before reading it
                if view._storage is storage and step in self._inputs and type(home) is not Resident:
                    self._values[self._inputs[step]] = self._values[self._inputs[step]].copy()
        launch = Launch(outline, numbers)
        try:
            arrays = self._launch(launch, list(map(self._values.__getitem__, outline.inputs)))
        except Error:
            raise
        except BaseException:  # an interrupt arrives once the program has run, so its feeds count
            self._sources = {}
            raise
        for storage, stroke, array in zip(made, strokes, arrays, strict=False):
            storage.data, storage.owner = array if stroke is storage.data else array.transpose(CHANNELS_FIRST), None
        self._return_written()
        self.runs.append(Run(outline, numbers, self._sources, made, list(self._written)))

    def _return_written(self) -> None:
        for storage, (_, home) in self._written.items():
            storage.data, storage.owner = home, None

    def _take_back(self, made: list[Storage]) -> None:
        self.note("it failed")
        self._return_written()
        _undo_feeds(self._sources)
        lost = _Abandoned()
        for storage in made:
            if storage.owner is self and storage.data.known:  # state that was made on first use
                value = np.array(self.constant_value(storage.data))
                storage.data, storage.owner = placed(value, self.on_gpu(storage)), None
            elif storage.owner is self:
                storage.owner = lost
        for ref, before in self.replaced_gradients.values():
            tensor = ref()
            if tensor is not None and (tensor._grad is None or tensor._grad._storage.owner is lost):
                tensor._grad = None if before is None or before._storage.owner is lost else before
        for tensor, original in self.rebound.items():
            if tensor._storage.owner is lost:
                tensor._stand_on(original)
        for tensor, record in self.histories.items():
            tensor._record = record
