"""Calls of the native driver from Python: contexts, memory, and what to do when the driver pauses or fails."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from hybrid.codegen.cpu.driver.image import Context, Image, Place, Status
from hybrid.codegen.cpu.driver.layout import C_CONTIGUOUS, MAX_BUFFER_BYTES, NEEDS_WORKSPACE, UNFIT, WRITEABLE, Frame
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import ArgumentError, Error, OutOfRangeError, ShapeError
from hybrid.ir.base.types import condition_error
from hybrid.ir.graph.ports import Port, bind_dims
from hybrid.runtime.base.oversight import ask_to_go_on
from hybrid.runtime.cpu import loader
from hybrid.runtime.cpu.host import memory_bytes
from hybrid.runtime.cpu.memory import aligned_empty
from hybrid.runtime.cpu.native import native
from hybrid.runtime.cpu.recycling import recycled_empty

_CYCLES_WITH_GIL = 40_000
_LEAST_ROOM_BYTES = 1 << 12
_COPIED_BYTES = 1 << 17  # a smaller result is copied out of its room sooner than a new room is made
_BYTE = np.dtype(np.uint8)
_NOTHING = np.empty(0, _BYTE)

# All programs share these: one for each call that has run at the same time.
_idle_workspaces: list[Array] = []


class Linked(NamedTuple):
    """An image with all that it refers to. Its functions are loaded."""

    image: Image
    inputs: Sequence[Port]
    threads: int
    blocks: Sequence[Array]  # of packed weights
    constants: Sequence[int]  # the address in those for each of the image's
    host_functions: Sequence[Callable[[Array], Array]] = ()


class Call:
    """A context of the driver. It keeps its sizes and its rooms from one call to the next."""

    def __init__(self, registers: Array, frame: Sequence[int]) -> None:
        self.words, self.frame = registers.copy(), np.array(frame, np.int64)
        self.address = _address(self.words)
        self._arguments = [
            np.zeros(registers[count], np.int64) for count in (Context.EXTENT_COUNT, Context.BUFFER_COUNT)
        ]
        self.frame[[Frame.CONTEXT, Frame.DIMS, Frame.BUFFERS]] = self.address, *map(_address, self._arguments)
        self.rooms: dict[int, Array] = {}

    def shape(self, place: Place) -> list[int]:
        return self.words[place.shape : place.shape + place.rank].tolist()  # type: ignore[no-any-return]

    def view(self, place: Place) -> Array:
        """It does not keep its memory alive."""
        shape, dtype = self.shape(place), as_dtype(place.dtype).numpy
        start = self.words.item(place.base) + self.words.item(place.offset)
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(start)
        return ndarray(shape, dtype, memoryview(memory))


class Runner:
    """Any number of threads may call at once.

    For a profile, `clock` collects each step's cycles, and `watch` hears of each launch before it runs.
    """

    def __init__(
        self, linked: Linked, clock: Array | None = None, watch: Callable[[int, Call], None] | None = None
    ) -> None:
        self.linked, self._clock, self._watch = linked, clock, watch
        self.image = image = linked.image
        pool, self._enter, self._resume = native()
        self._code, self._registers = np.asarray(image.code, np.int64), np.array(image.registers, np.int64)
        links = {register: loader.address(symbol) for symbol, register in image.functions.items()}
        links |= {register: at for (register, _, _), at in zip(image.constants, linked.constants, strict=True)}
        links |= {Context.CODE: _address(self._code), Context.POOL: pool, Context.THREADS: linked.threads}
        links[Context.CLOCK] = 0 if clock is None else _address(clock)
        self._registers[list(links)] = list(links.values())
        self._late = [(number, place) for number, (place, nbytes) in enumerate(image.outputs) if nbytes is None]
        self._idle: list[Call] = []
        self._workspaces = _idle_workspaces
        self._allocators: tuple[Callable[..., Array], ...] = np.empty, recycled_empty
        weakref.finalize(self, _idle_workspaces.clear)  # they may have grown for this program alone

    def _new_call(self) -> Call:
        inputs, state = self.linked.inputs, set(self.image.state)
        outputs = [(place, nbytes) for place, nbytes in self.image.outputs if nbytes is not None]
        budget = 0 if self._watch else _CYCLES_WITH_GIL
        frame = [0, 0, 0, len(inputs), len(outputs), budget, id(ndarray), *map(id, self._allocators)]
        for position, port in enumerate(inputs):
            frame += (id(port.dtype.numpy), len(port.shape), C_CONTIGUOUS | WRITEABLE * (position in state), 0, 0)
        for place, nbytes in outputs:
            frame += (id(as_dtype(place.dtype).numpy), place.rank, 0, place.shape, nbytes)
        return Call(self._registers, frame)

    def attempt(self, *inputs: Any) -> Any:
        """One output or a tuple, if the inputs are arrays that need no conversion. Otherwise None, and nothing ran."""
        if inputs and type(inputs[0]) is not ndarray:
            return None
        try:
            call = self._idle.pop()
        except IndexError:
            call = self._new_call()
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _NOTHING
        results: list[Array] = []
        try:
            if (status := self._enter(call.frame, workspace, results, inputs)) or self._late:
                if status == UNFIT:
                    self._idle.append(call)
                    return None
                if status == NEEDS_WORKSPACE:
                    grows, workspace = len(workspace) > 0, _NOTHING  # the old one goes before its successor comes
                    workspace = self._new_workspace(call.words.item(Context.WORKSPACE_BYTES), grows)
                    status = self._enter(call.frame, workspace, results, inputs)
                self._finish(call, status, inputs, results)
        finally:
            self._workspaces.append(workspace)
        self._idle.append(call)  # one that failed may hold most of the memory, so it goes
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The inputs have the right types, and any shapes and strides."""
        if (results := self.attempt(*inputs)) is None:
            results = self._run_on_copies(inputs)
        return list(results) if type(results) is tuple else [results]

    def _run_on_copies(self, inputs: Sequence[Array]) -> Any:
        ports = self.linked.inputs
        bind_dims(ports, {}, [x.shape for x in inputs])
        for position in self.image.state:
            if not inputs[position].flags.writeable:
                raise ArgumentError(f"input {ports[position].name!r} is updated in place, but is read-only")
        # The view names the type as the port does; NumPy has two names for int64.
        copies = [
            np.asarray(x, port.dtype.numpy, "C").view(port.dtype.numpy) for x, port in zip(inputs, ports, strict=True)
        ]
        results = self.attempt(*copies)
        assert results is not None
        for position in self.image.state:
            inputs[position][...] = copies[position]
        return results

    def dims(self, call: Call) -> dict[str, int]:
        return {name: call.words.item(register) for name, register in self.image.dims.items()}

    def _new_workspace(self, size: int, grows: bool) -> Array:
        """With some to spare if sizes are rising, as each new workspace has all its pages still to fault in."""
        return aligned_empty((size + size // 4 * grows,), _BYTE)

    def _new_room(self, size: int, old_size: int) -> Array:
        return recycled_empty((max(size, 2 * old_size, _LEAST_ROOM_BYTES),), _BYTE)

    def _finish(self, call: Call, status: int, inputs: Sequence[Array], results: list[Array]) -> None:
        """Python runs at each pause, so a Ctrl-C arrives here."""
        while status:
            subject, detail = call.words.item(Context.SUBJECT), call.words.item(Context.DETAIL)
            if status == Status.NEEDS_ROOM and detail <= MAX_BUFFER_BYTES:
                self._enlarge(call, subject, detail)
            elif status == Status.CALLS_HOST:
                operand, result = map(call.view, self.image.host_calls[subject])
                result[...] = np.reshape(self.linked.host_functions[subject](operand.copy()), result.shape)
            elif status == Status.OVER_BUDGET and self._watch:
                self._watch(subject, call)
            elif status == Status.OVER_BUDGET:
                call.words[Context.BUDGET] = self._registers[Context.BUDGET]
            elif status == Status.TURNING:
                ask_to_go_on()
            else:
                raise self._error(call, status, inputs)
            status = self._resume(call.address)
        for number, place in self._late:
            room = call.rooms[place.base]
            result = ndarray(call.shape(place), as_dtype(place.dtype).numpy, room)
            if result.nbytes < max(len(room) // 2, _COPIED_BYTES):
                result = result.copy()
            else:  # the room goes to the caller
                call.words[place.base + 1] = 0
                del call.rooms[place.base]
            results.insert(number, result)

    def _enlarge(self, call: Call, register: int, size: int) -> None:
        old = call.rooms.get(register, _NOTHING)
        ask_to_go_on(size)
        try:
            if size + sum(map(len, call.rooms.values())) > memory_bytes():
                raise MemoryError
            room = self._new_room(size, len(old))
        except MemoryError:
            raise MemoryError(f"out of memory for a tensor of {size:,} bytes") from None
        room[: len(old)] = old
        call.words[register + 1] = 0  # so that it asks again if a Ctrl-C comes between the next two lines
        call.rooms[register] = room
        call.words[register : register + 2] = _address(room), len(room)

    def _error(self, call: Call, status: int, inputs: Sequence[Array]) -> Error:
        bind_dims(self.linked.inputs, {}, [x.shape for x in inputs])  # it explains a wrong shape
        subject, detail, index, limit = call.words[[Context.SUBJECT, Context.DETAIL, Context.INDEX, Context.LIMIT]]
        if status == Status.FAILED_CHECK:
            return condition_error(self.image.messages[subject], self.dims(call))
        if status == Status.BAD_INDEX:
            places = self.image.index_checks[subject]
            return OutOfRangeError(f"index {index} is out of range for a size of {limit} (at {places})")
        need = f"a tensor of {detail} bytes" if detail else "a count past 64 bits"
        return ShapeError(f"these sizes need {need}; the limit is {MAX_BUFFER_BYTES} bytes for a tensor")


def _address(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]
