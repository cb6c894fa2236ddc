"""Tracing a function that changes buffers. One run finds them, and the next has them as inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from hybrid.compiler.members import Members, reached_modules
from hybrid.compiler.snapshot import Snapshot
from hybrid.core import dispatch, generator, mutation
from hybrid.core.capture import Trace, user_line
from hybrid.core.storage import Storage, ViewStep, steps_between
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ShapeError, TraceError
from hybrid.ir.base.types import TensorType, require_equal
from hybrid.ir.graph import builder
from hybrid.ir.graph.members import Member
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.ir.graph.state import OLD
from hybrid.tensors import Tensor

# How a call changes a buffer: `self.h.add_(x)`, `self.h = x` or `self.h.data = x`.
Way: TypeAlias = Literal["written", "assigned", "data"]


@dataclass(eq=False)
class Buffer:
    """An entry in a module's table, with what it held before tracing."""

    name: str
    table: dict[str, Any]
    key: str
    original: Tensor


class MoreState(Exception):
    """A run changed buffers that it had taken for constants, so it has to be made again."""

    def __init__(self, found: Mapping[Buffer, Way]) -> None:
        self.found = found


def buffers_of(function: Callable[..., Any], snapshot: Snapshot) -> list[Buffer]:
    """A module's are named as in `named_buffers`, and those that a function reaches by the way to them."""
    buffers: dict[str, Buffer] = {}
    seen: set[int] = set()
    for path, module in reached_modules(function, snapshot):
        for key, tensor in () if id(module) in seen else module._buffers.items():
            name = f"{path}.{key}".lstrip(".")
            while name in buffers or name == RANDOM_KEY:
                name += "'"
            if tensor is not None:
                buffers[name] = Buffer(name, module._buffers, key, tensor.detach())
        seen.add(id(module))
    return list(buffers.values())


class StateTrace(Trace):
    """Writes to buffers go to stand-ins, so that the modules stay as they are."""

    def __init__(self, buffers: list[Buffer], ports: Mapping[Buffer, Way], members: Members) -> None:
        super().__init__()
        self._buffers, self._ports, self._members = buffers, ports, members
        self._writable = {each.original._storage for each in buffers}
        self._inputs: dict[str, Node] = {}
        self._first: StateTrace | None = None
        self._read: set[Storage] = set()
        self._written: dict[Storage, Node] = {}
        self._key: Tensor | None = None
        self._entries: dict[Buffer, Any] = {}  # as the run found them
        self._starts: dict[Buffer, Storage] = {}
        self.region_changes: list[str] = []  # the Python values that branches and loops changed

    def again(self) -> StateTrace:
        """A trace that shares this one's nodes, so it is quick. Of what this left behind, it reads only constants."""
        rerun = StateTrace(self._buffers, self._ports, self._members)
        rerun._first, rerun.builder, rerun._captured, rerun._inputs = self, self.builder, self._captured, self._inputs
        return rerun

    def root(self, tensor: Tensor) -> tuple[Node, ViewStep | None]:
        storage, first = tensor._storage, self._first
        if storage.owner is None:
            self._read.add(storage)
        elif first and storage.owner is first and first.constant_value(storage.data) is not None:
            return storage.data, None
        if storage in self._written:
            return self._written[storage], None
        if storage.owner is None and (found := self._members.under(tensor)):
            return builder.constant(found[0]), found[1]
        return super().root(tensor)

    def write(self, storage: Storage, node: Node) -> None:
        if storage.owner is self:
            storage.data = node
        elif storage in self._writable:
            self._written[storage] = node
        else:
            _refuse_outside_write()

    def feed(self, source: Callable[[], Array], type: TensorType, what: str, undo: Callable[[], None]) -> Node:
        if what != generator.DRAW:
            return super().feed(source, type, what, undo)
        drawn, self._key = generator.split_key(self._input(RANDOM_KEY, type) if self._key is None else self._key)
        return drawn

    def call_in_region(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        before = Snapshot([function, arguments])
        returned = function(*arguments)
        self.region_changes += [each.what for each in before.changes()]
        return returned

    def _input(self, name: str, type: TensorType) -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = self.builder.parameter(OLD + name, type)
        return dispatch.from_node(self._inputs[name])

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Inside `active`: the ports hold their inputs for the length of the block."""
        versions = {storage: storage.version for storage in self._writable}
        self._entries = {buffer: buffer.table.get(buffer.key) for buffer in self._buffers}
        try:
            self._starts = {buffer: self._stand_in(buffer, way)._storage for buffer, way in self._ports.items()}
            yield
        finally:
            for buffer in self._ports:
                buffer.table[buffer.key] = self._entries[buffer]
            for storage, version in versions.items():  # or a backward pass that is yet to come would object
                storage.version = version

    def new_state(self) -> dict[str, Node]:
        """What the call leaves behind, by name."""
        if found := self._newly_assigned() or self._newly_written():
            raise MoreState(found)
        state = {buffer.name: _fitted(buffer) for buffer in self._ports}
        self._check_aliases()
        return state if self._key is None else {**state, RANDOM_KEY: dispatch.value_of(self._key)}

    def _stand_in(self, buffer: Buffer, way: Way) -> Tensor:
        old = self._input(buffer.name, buffer.original._type)
        if way == "written":  # so that every view of it follows
            return mutation.write(buffer.original, old)
        if way == "data":
            buffer.table[buffer.key].data = old
        else:
            buffer.table[buffer.key] = old
        return old

    def _newly_assigned(self) -> dict[Buffer, Way]:
        """The buffers that have new tensors, and are no ports yet."""
        found: dict[Buffer, Way] = {}
        unclaimed = {id(tensor) for tensor, old in self.rebound.items() if not _same_view(tensor, old)}
        unclaimed -= {id(self._entries[buffer]) for buffer in self._ports}
        for buffer, entry in self._entries.items():
            new, old = buffer.table.get(buffer.key), buffer.original
            if buffer in self._ports or new is None or entry is None:
                continue
            if new is entry and id(entry) in unclaimed:
                found[buffer] = "data"
            elif not _same_view(new, self.rebound.get(entry, entry)) and new is not entry:
                constant = new._storage.owner is not self or self.constant_value(new._storage.data) is not None
                constant &= new._storage not in self._written
                if constant and not self._first:  # it may be a table that is made once
                    continue
                if new._type == old._type or (not constant and old._storage in self._read):
                    found[buffer] = "assigned"
            if buffer in found:
                unclaimed.discard(id(entry))
                _fitted(buffer)
        if unclaimed:
            _refuse_outside_write()
        return found

    def _newly_written(self) -> dict[Buffer, Way]:
        found: dict[Buffer, Way] = {}
        known = {buffer.original._storage for buffer, way in self._ports.items() if way == "written"}
        for storage in (each for each in self._written if each not in known):
            views = [buffer for buffer in self._buffers if buffer.original._storage is storage]
            whole = next((each for each in views if each not in self._ports and _is_whole(each.original)), None)
            if whole is None:
                _refuse_alias(views[0])
            found[whole] = "written"
        return found

    def _check_aliases(self) -> None:
        """Each state has its own memory, so no tensor that a later call writes to may be seen from elsewhere."""
        ends = {buffer: buffer.table[buffer.key]._storage for buffer in self._ports}
        written = [buffer for buffer, way in self._ports.items() if way == "written" or self._starts[buffer].version]
        for buffer in written:  # it grows by those that hand their tensors on to such a one
            written += [each for each in self._ports if self._starts[each] is ends[buffer] and each not in written]
            own = buffer.original._storage
            twins = [each for each in self._buffers if each is not buffer and each.original._storage is own]
            if self._ports[buffer] == "written":
                seen = ends[buffer] is not own or any(each in self._ports for each in twins)
            else:
                seen = ends[buffer].owner is not self or own in self._read or bool(twins)
            arrays = (each.data for each in self._read if each is not own and each.shared and own.shared)
            seen |= any(np.shares_memory(own.data, array) for array in arrays)
            if seen or list(ends.values()).count(ends[buffer]) > 1:
                _refuse_alias(buffer)

    def members(self) -> tuple[Member, ...]:
        """Once the trace has ended."""
        return self._members.named([(buffer.name, buffer.original._storage) for buffer in self._ports])

    def initial_values(self) -> list[Array]:
        """Once the trace has ended. The key is a draw from the default generator."""
        values = [np.array(dispatch.array_of(buffer.original), order="C") for buffer in self._ports]
        return values if self._key is None else [*values, generator.new_key()]


def _same_view(a: Tensor, b: Tensor) -> bool:
    return a._storage is b._storage and a._step is b._step


def _is_whole(view: Tensor) -> bool:
    """Whether it has each element of its storage once."""
    distinct = all(step.op in ("reshape", "permute", "slice") for step in steps_between(None, view._step))
    return distinct and view._type.numel == view._storage.type.numel


def _fitted(buffer: Buffer) -> Node:
    """The buffer's new value, in the type of its old one. Each call checks a size that is dynamic."""
    new, old = buffer.table.get(buffer.key), buffer.original._type
    problem = (
        f"the buffer {buffer.name!r} would go from {old} to {None if new is None else new._type}, but state keeps "
        "its type and shape; give it its full size from the start"
    )
    if new is None or new.dtype is not old.dtype or new.ndim != len(old.shape):
        raise TraceError(problem)
    try:
        for pair in zip(new._type.shape, old.shape, strict=True):
            require_equal(*pair, lambda: problem)
    except ShapeError:
        raise TraceError(problem) from None
    return dispatch.value_of(new if new._type == old else dispatch.apply("reshape", new, shape=old.shape))  # type: ignore[no-any-return]


def _refuse_outside_write() -> NoReturn:
    raise TraceError(
        f"{user_line()}: a tensor from outside the traced function is changed in place, but only a module's buffers "
        "can be state; register it with register_buffer, or change a clone of it"
    )


def _refuse_alias(buffer: Buffer) -> NoReturn:
    raise TraceError(
        f"the buffer {buffer.name!r} is changed in place while it shares memory with another tensor, but each state "
        "has memory of its own; give the buffer a clone"
    )
