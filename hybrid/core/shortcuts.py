"""A pure function that keeps meeting the same types runs as its bare NumPy calls, and takes one step of the tape.

Those are the calls that it would have made, so the bits do not depend on whether it has a shortcut yet. Only a
gradient that is differentiated in turn may add up its parts in another order.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from numpy import ndarray

from hybrid.core import dispatch, layout, tape
from hybrid.core.capture import active_trace, outside_trace
from hybrid.core.rehearsal import Rehearsal, Slot, require, root_of
from hybrid.core.storage import Storage, dense_strides
from hybrid.core.tensor_base import TensorBase, over
from hybrid.ir.base.dtypes import Array, DType
from hybrid.ir.base.errors import Error
from hybrid.ir.graph.nodes import Node, ancestors
from hybrid.ir.graph.recipes import QUIET, Recipe
from hybrid.ir.ops.primitives import OPERATIONS

# From this much work, a fused function runs as a compiled program. Below it, NumPy is done before one is found.
threshold: ContextVar[float] = ContextVar("threshold", default=1 << 15)

CALLS_BEFORE = 16  # making a shortcut takes about as long as these did
_MOST_SIGNATURES = 4096
_MOST_COPIED = 1 << 15  # elements
_PLAIN = frozenset({int, str, type(None), type(...), DType})

_calls: dict[Any, int] = {}
_shortcuts: dict[Any, Shortcut | None] = {}


def forget() -> None:
    """For when a setting changes what functions do."""
    _shortcuts.clear()
    _calls.clear()


def call(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
    """`function(*arguments, **options)`, with autocast off."""
    if active_trace.get():
        return function(*arguments, **options or {})
    recording = tape.grad_mode.get()
    key: list[Any] = [function, recording, threshold.get(), tuple(options) if options else None]
    operands, arrays, parents = [], [], []
    for each in (*arguments, *options.values()) if options else arguments:
        if isinstance(each, TensorBase):
            storage, step = each._storage, each._step
            array = storage.data if step is None and storage.owner is None else dispatch.value_of(each)  # type: ignore[arg-type]
            if type(array) is not ndarray:
                break
            parent = each._record if each._base is None else dispatch.record_of(each)  # type: ignore[arg-type]
            key += each._type, parent is None
            if storage.order is not None or (step is not None and step.turned):
                key += layout.strides_of(each), tape.is_transposed(step)  # type: ignore[arg-type]
            elif step is not None:  # it may be expanded, or have gaps; the array tells that sooner than the steps do
                key += array.strides, None
            operands.append(each)
            arrays.append(array)
            parents.append(parent)
        elif type(each) in _PLAIN:
            key.append(each)
        elif (spelling := _spelled(each)) is None:
            break
        else:
            key.append(spelling)
    else:
        signature = tuple(key)
        if (shortcut := _shortcuts.get(signature)) is not None:
            try:
                return shortcut.run(operands, arrays, parents)
            except Error:  # the function raises it again, in its own words
                pass
        elif operands and signature not in _shortcuts:
            _count(signature, function, arguments, options or {})
    return function(*arguments, **options) if options else function(*arguments)


def _spelled(value: Any) -> tuple[Any, ...] | None:
    """Equal only for values that mean the same, which 1, 1.0 and True do not, nor 0.0 and -0.0."""
    kind = type(value)
    if kind is float:
        return kind, value.hex()
    if kind is bool or kind in _PLAIN or (kind is FunctionType and value.__module__.startswith("hybrid.")):
        return kind, value
    if kind is slice:
        value = value.start, value.stop, value.step
    elif not isinstance(value, tuple | list):
        return None
    parts = tuple(map(_spelled, value))
    return None if None in parts else (kind, parts)


def _count(signature: Any, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> None:
    for table in (_calls, _shortcuts):
        if len(table) > _MOST_SIGNATURES:
            table.clear()
    _calls[signature] = count = _calls.get(signature, 0) + 1
    if count >= CALLS_BEFORE:
        _shortcuts[signature] = None
        with contextlib.suppress(Exception):  # the call itself reports a true error
            _shortcuts[signature] = Shortcut(function, [*map(_kept, (*arguments, *options.values()))], tuple(options))


def _kept(argument: Any) -> Any:
    if not dispatch.is_tensor(argument):
        return copy.deepcopy(argument)
    turned, strides = layout.is_turned(argument), layout.strides_of(argument)
    is_plain = not turned and (argument._step is None or strides == dense_strides(argument._type.shape))
    transposed = tape.is_transposed(argument._step)
    return Slot(argument._type, argument.requires_grad, None if is_plain else strides, turned, transposed)


class Shortcut:
    """Its recipe gives the results, then what their gradient reads, then the operands that those were made from."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str]) -> None:
        self.function, self.arguments, self.names = function, arguments, names
        self.gradients: dict[tuple[bool, ...], Any] = {}  # the backward pass makes these
        trace = Rehearsal(function, arguments, names)
        self._several = type(trace.returned) if isinstance(trace.returned, tuple) else None
        self._results = [(each._type, trace.order_of(each)) for each in trace.results]
        self._name = trace.record.name if trace.record else ""
        self.uses = [number for _, number in trace.uses]
        storages = {each._storage: number for number, each in enumerate((*trace.operands, *trace.results))}
        # Each operand or result that the tape would have saved: as what type, and for which operation.
        self.watched = {
            storages[each.alias._storage]: (each.alias._type, operation)
            for operation, each in reversed(trace.saved)
            if each.alias._storage in storages
        }
        with trace.active(), tape.recording(False):
            nodes = self._outputs(trace, storages)
        self._steps = Recipe(trace.builder.finish(nodes)).steps

    def _outputs(self, trace: Rehearsal, storages: dict[Storage, int]) -> list[Node]:
        inputs, nodes = trace.builder.parameters, []
        exposed = set(inputs)  # the memory that a user can write to

        def private(node: Node) -> Node:
            while root_of(node) in exposed:
                require(node.type.numel < _MOST_COPIED)  # type: ignore[operator]
                node = trace.emit("copy", (node,), {})
            return node

        for node in map(dispatch.value_of, trace.results):
            require(OPERATIONS[root_of(node, ("reshape", "permute")).op].kind != "view")
            nodes.append(private(node))
            exposed.add(root_of(nodes[-1]))
        for _, each in trace.saved:
            node = dispatch.value_of(each.alias)
            nodes.append(node if each.alias._storage in storages else private(node))
        self.saved_count, read = len(trace.saved), set(ancestors(nodes[len(trace.results) :]))
        # For a gradient that is differentiated in turn, the function runs again on what these were.
        self.sources = [number for number, node in enumerate(inputs) if node in read]
        return nodes + [
            inputs[number] if number in self.watched else private(inputs[number]) for number in self.sources
        ]

    def run(self, operands: list[Any], arrays: Sequence[Array], parents: Sequence[tape.Record | None]) -> Any:
        values, placeless, results = QUIET.copy().run(self._steps, *arrays), True, []
        for each in operands:
            placeless = placeless and each._storage.placeless
        for value, (type, order) in zip(values, self._results, strict=False):
            storage = Storage(value, type, None, placeless)
            storage.order = order
            results.append(over(storage, type))
        if self.uses:
            results[0]._record = record = ShortcutRecord(self._name, [parents[number] for number in self.uses])
            operands += results
            record.shortcut, record.values = self, values[len(results) :]
            record.versions = [(storage := operands[number]._storage, storage.version) for number in self.watched]
        return results[0] if self._several is None else tuple.__new__(self._several, results)


class ShortcutRecord(tape.Record):
    """Plain data: the backward pass makes its gradient's recipe."""

    __slots__ = ("shortcut", "values", "versions")

    shortcut: Shortcut
    values: list[Array] | None
    versions: list[tuple[Storage, int]]

    @property
    def freed(self) -> bool:
        return self.values is None

    def release(self) -> None:
        if self.values:
            self.values, self.versions = None, []

    def written_out(self) -> list[tape.Record]:
        """The steps that the function would have put on the tape, oldest first. They are only for reading."""
        with outside_trace(), tape.recording(True):
            trace = Rehearsal(self.shortcut.function, self.shortcut.arguments, self.shortcut.names)
        parents = {leaf: parent for (leaf, _), parent in zip(trace.uses, self.parents, strict=True)}
        for step in trace.steps:
            step.parents = [each and parents.get(each, each) for each in step.parents]
            if self.freed:
                step.release()
        return trace.steps[::-1]
