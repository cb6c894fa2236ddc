"""One call of a plan with loops, branches or sizes from data: the host follows it, and queues launches as it goes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import DeviceError, ShapeError
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.plan.steps import ReadSize, Step, walk
from hybrid.runtime.base.oversight import ask_to_go_on
from hybrid.runtime.base.profile import KernelTime, add_launch, launch_time
from hybrid.runtime.gpu.arrays import DeviceArray, download, upload
from hybrid.runtime.gpu.layout import Geometry, Planner, sizes_for
from hybrid.runtime.gpu.memory import Block
from hybrid.runtime.gpu.pipelines import SHARED_SIZES_BYTES, TooManyBindings
from hybrid.runtime.gpu.queue import OFFSET_ALIGNMENT, Launch, Verdict
from hybrid.runtime.gpu.timing import seconds_of

_BATCH_LAUNCHES = 256
_BATCHES_AHEAD = 8  # of the device. That bounds the driver's memory, and the wait after a Ctrl-C.
_DOUBLING_BYTES = 4 << 20  # up to here buffers come in powers of two, so that a new size mostly meets an old buffer
_ROW_WORDS = OFFSET_ALIGNMENT // 4


class Walker:
    """Use it under the device's lock. It leaves the workspace alone, since a host function may use the GPU too."""

    def __init__(
        self,
        planner: Planner,
        given: Mapping[Node, Block],
        dims: Mapping[str, int],
        overlooked: tuple[type[Exception], ...] = (),
    ) -> None:
        self._planner, self._device, self._overlooked = planner, planner.device, overlooked
        self._dims = {**dims, **dict.fromkeys(planner.plan.late_dims, 0)}
        self._given, self._blocks = given, dict(given)
        # Late buffers that outgrew a binding. They may be read after their type shrank.
        self._paged: dict[Node, int] = {}
        self._bound: dict[Step, tuple[Geometry, Any]] = {}
        self._launches: list[Launch] = []  # the batch that is not queued yet,
        self._sizes = np.zeros(SHARED_SIZES_BYTES // 4, np.int32)  # with its sizes
        self._words = self._batches = 0
        self._verdicts: list[Verdict] = []
        self._has_called_host = False
        self._made_for: dict[Node, list[int]] = {}  # the dimensions that each recipe was last run with

    def run(self) -> tuple[list[DeviceArray], list[Verdict]]:
        """The outputs, which are sound only if the verdicts are, once the queue has been read."""
        planner, dims = self._planner, self._dims
        try:
            for entry in walk(planner.plan.schedule, dims):
                if isinstance(entry, Step):
                    self._launch(entry)
                elif isinstance(entry, ReadSize):
                    dims[entry.name] = self._read(entry.buffer)[0].item()
                else:
                    self._has_called_host = True
                    self._write(entry.result, entry.function(*self._read(entry.operand)))
        except TooManyBindings as error:
            if self._has_called_host:  # to start again under a plan that fuses less would repeat its effects
                raise DeviceError(str(error)) from None
            raise
        except ShapeError:
            self._read()  # a fault that came before it goes first
            raise
        self._send()
        return [self._array(node) for node in planner.plan.outputs], self._verdicts

    def run_to_end(self) -> list[DeviceArray]:
        outputs, _ = self.run()
        self._read()
        return outputs

    def _launch(self, step: Step) -> None:
        if self._paged and not self._paged.keys().isdisjoint(step.buffers):
            geometry = self._planner.geometry_with(step, self._dims, self._paged)
        else:
            geometry = self._planner.geometry(step, self._dims)
        if not geometry.rounds:
            return
        if recipes := self._planner.recipes:
            for node in filter(recipes.__contains__, step.buffers):
                self._refresh(node, recipes[node])
        if (bound := self._bound.get(step)) is None or bound[0] is not geometry:
            bound = self._bound[step] = geometry, self._bind(step, geometry)
        handle, shader = geometry.pipeline.handle, geometry.pipeline.shader
        for number in range(geometry.rounds):
            sizes = sizes_for(shader, self._dims, number)
            if len(self._launches) == _BATCH_LAUNCHES or self._words + len(sizes) > len(self._sizes):
                self._send()
                if self._batches >= _BATCHES_AHEAD:
                    self._read()
            self._add(step, geometry, Launch(handle, bound[1], geometry.grid, shader.can_fail, self._place(sizes)))

    def _refresh(self, node: Node, recipe: Graph) -> None:
        values = [self._dims[name] for name in recipe.dims]
        if self._made_for.get(node) != values:
            self._send()  # what reads the old value goes first
            self._write(node, interpret(recipe, [], self._dims)[0])
            self._made_for[node] = values

    def _add(self, step: Step, geometry: Geometry, launch: Launch) -> None:
        self._launches.append(launch)

    def _place(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if not sizes:
            return ()
        start = self._words
        self._sizes[start : start + len(sizes)] = sizes
        self._words += -(-len(sizes) // _ROW_WORDS) * _ROW_WORDS
        return (4 * start,)

    def _bind(self, step: Step, geometry: Geometry) -> Any:
        for node, nbytes in zip(step.buffers, geometry.nbytes, strict=True):
            self._room(node, nbytes)
        numbers = [self._blocks[self._planner.slots.get(node, node)].number for node in step.buffers]
        pages = tuple(
            [(number, n) for number, count in zip(numbers, geometry.pages, strict=True) for n in range(count)]
        )
        pipelines, layout, shader = self._device.pipelines, geometry.pipeline.layout, geometry.pipeline.shader
        return pipelines.bind_group(layout, pipelines.shared_sizes, len(shader.dims), shader.can_fail, pages)

    def _room(self, node: Node, nbytes: int) -> Block:
        """The node's block, after it has grown to `nbytes`. A branch that is not taken thus costs no memory."""
        slot, memory = self._planner.slots.get(node, node), self._device.memory
        if nbytes > self._device.target.page_bytes and node in self._planner.late_buffers:
            self._paged[node] = max(nbytes, self._paged.get(node, 0))
        old = self._blocks.get(slot)
        if old is not None and (nbytes <= old.buffer.size or node in self._given):
            return old
        ask_to_go_on(nbytes)
        ample = 1 << max(nbytes - 1, 0).bit_length() if nbytes <= _DOUBLING_BYTES else nbytes
        grows = old is not None and node in self._planner.late_buffers
        if old is not None:
            self._send()  # the old buffer may be destroyed once it is idle
            self._bound.clear()
            ample = max(ample, old.buffer.size * 3 // 2 * grows)
        new = self._blocks[slot] = memory.take(memory.size_class(max(nbytes, min(ample, memory.max_bytes))))
        if old is not None and grows:
            self._device.queue.copy(old.buffer, new.buffer)
        return new

    def _array(self, node: Node) -> DeviceArray:
        block = self._room(node, self._planner.nbytes(node, self._dims))
        return DeviceArray(block, *self._planner.type(node, self._dims))

    def _read(self, *nodes: Node) -> list[Array]:
        """Waits for the device, and raises its fault: a spoiled value must not steer a loop or size a buffer."""
        ask_to_go_on()
        self._send()
        arrays = download(list(map(self._array, nodes)))
        verdicts, self._verdicts, self._batches = self._verdicts, [], 0
        for verdict in verdicts:
            with suppress(*self._overlooked):
                verdict.raise_fault()
        return arrays

    def _write(self, node: Node, value: Array) -> None:
        array = self._array(node)
        value = np.asarray(value, node.dtype.numpy)
        if value.shape != array.shape:
            raise ShapeError(f"a host function gave the shape {list(value.shape)}, and not {list(array.shape)}")
        upload(value, array.block)

    def _send(self) -> None:
        if self._words:
            self._device.queue.write(self._device.pipelines.shared_sizes, self._sizes[: self._words])
        if self._launches:
            self._queue(self._launches)
            self._batches += 1
        self._launches, self._words = [], 0

    def _queue(self, launches: list[Launch]) -> None:
        if verdict := self._device.queue.add(launches, any(launch.can_fail for launch in launches)):
            self._verdicts.append(verdict)


class TimingWalker(Walker):
    """Times each launch, and sees no faults."""

    def __init__(self, planner: Planner, given: Mapping[Node, Block], dims: Mapping[str, int]) -> None:
        super().__init__(planner, given, dims)
        self.totals = {step: KernelTime(step) for step in planner.plan.steps}
        self._work: list[KernelTime] = []  # of the batch
        self._last: dict[Step, tuple[Geometry, KernelTime]] = {}

    def _add(self, step: Step, geometry: Geometry, launch: Launch) -> None:
        super()._add(step, geometry, launch)
        if step not in self._last or self._last[step][0] is not geometry:
            work = launch_time(step, self._dims, 0.0, self._planner.as_stored(step))
            self._last[step] = geometry, work._replace(flops=work.flops // geometry.rounds)
        self._work.append(self._last[step][1])

    def _queue(self, launches: list[Launch]) -> None:
        for work, seconds in zip(self._work, seconds_of(self._device, launches).tolist(), strict=True):
            add_launch(self.totals, work._replace(seconds=seconds))
        self._work.clear()
