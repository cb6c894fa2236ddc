"""Runs a graph on the GPU. Compiled programs and eager operations both come through here."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hybrid.codegen.wgsl.language.storage import register_type
from hybrid.codegen.wgsl.passes.patching import patch_in_place, patched_inputs
from hybrid.codegen.wgsl.passes.scratch import with_scratch
from hybrid.codegen.wgsl.passes.size_arithmetic import lift_size_arithmetic
from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.nodes import Graph, Node, State
from hybrid.ir.plan.fusion import fuse
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.base.profile import KernelTime
from hybrid.runtime.gpu.arrays import DeviceArray, copied, download, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.layout import Dispatch, Layout, Planner
from hybrid.runtime.gpu.memory import Block
from hybrid.runtime.gpu.pipelines import TooManyBindings
from hybrid.runtime.gpu.precision import HalfOverflow, half_buffers
from hybrid.runtime.gpu.queue import Launch, Verdict
from hybrid.runtime.gpu.walker import TimingWalker, Walker

_LAYOUTS_KEPT = 64
_BINDINGS_KEPT = 4
_FEWEST_BUFFERS = 3
_PROFILE_RUNS = 5

_Value = TypeVar("_Value")


def _remembered(cache: dict[Any, _Value], key: object, value: _Value, capacity: int) -> _Value:
    if len(cache) == capacity:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


class _Ready(NamedTuple):
    planner: Planner
    layout: Layout
    constants: list[Block]
    launches: dict[tuple[int, ...], list[Launch]]  # by the numbers of the blocks that they are bound to


class Executor:
    """Takes a lowered graph. Builds all pipelines and uploads the weights when it is made."""

    def __init__(self, graph: Graph, half: bool = False, in_place: Sequence[State] = (), undoes: bool = True) -> None:
        """A run may patch the states `in_place` in their own arrays. With `undoes`, one that fails restores those."""
        self.device, self._half, self._undoes = shared_device(), half, undoes
        self._in_place = {state.output: state.input for state in in_place}
        self._graph, self._recipes = lift_size_arithmetic(graph)
        self.conditions = self._graph.conditions
        for node in (*self._graph.parameters, *self._graph.results):
            register_type(node.dtype)
        self._uploaded: dict[tuple[Node, bool], Block] = {}
        self._planners: dict[int, Planner] = {}
        self._layouts: dict[tuple[tuple[str, int], ...], _Ready] = {}
        with self.device.lock:
            self.planner = self._within_bindings(lambda planner: planner)

    def _within_bindings(self, use: Callable[[Planner], _Value]) -> _Value:
        """A buffer that exceeds one binding takes several. If that leaves too few, less is fused."""
        bindings = self.device.pipelines.max_bindings
        for max_buffers in (bindings - 1, bindings // 2):  # the status may need one
            with suppress(TooManyBindings):
                return use(self._planner(max_buffers))
        return use(self._planner(_FEWEST_BUFFERS))

    def _planner(self, max_buffers: int) -> Planner:
        if max_buffers not in self._planners:
            plan = with_scratch(patch_in_place(fuse(self._graph, max_buffers), self._in_place, self._undoes))
            planner = Planner(self.device, plan, half_buffers(plan) if self._half else (), self._recipes)
            planner.build_pipelines()
            self._constants(planner)
            self._planners[max_buffers] = planner
        return self._planners[max_buffers]

    def _constants(self, planner: Planner) -> list[Block]:
        keys = [(node, node in planner.halves) for node in planner.constants]
        for node, half in keys:
            if (node, half) not in self._uploaded:
                value = node.weight.read()
                self._uploaded[node, half] = upload(value.astype(np.float16) if half else value).block
        return [self._uploaded[key] for key in keys]

    def _ready(self, dims: Mapping[str, int]) -> _Ready:
        if (ready := self._layouts.get(key := tuple(dims.items()))) is None:
            ready = _remembered(self._layouts, key, self._make_ready(dims), _LAYOUTS_KEPT)
        return ready

    def _make_ready(self, dims: Mapping[str, int]) -> _Ready:
        planner, layout = self._within_bindings(lambda planner: (planner, planner.layout(dims)))
        from_sizes = [upload(interpret(recipe, [], dims)[0]).block for recipe in self._recipes.values()]
        return _Ready(planner, layout, from_sizes + self._constants(planner), {})

    def _given(self, planner: Planner, inputs: Sequence[DeviceArray]) -> dict[Node, Block]:
        given = {node: array.block for node, array in zip(planner.plan.inputs, inputs, strict=False)}
        return given | dict(zip(planner.constants, self._constants(planner), strict=True))

    def _enqueue(
        self, inputs: Sequence[DeviceArray], dims: Mapping[str, int], cannot_fail: bool = False
    ) -> tuple[list[DeviceArray], list[Verdict]]:
        """Under the device's lock. The outputs are sound only if the verdicts are, once the queue has been read."""
        if not self.planner.has_only_steps:
            return self._within_bindings(lambda planner: Walker(planner, self._given(planner, inputs), dims).run())
        planner, layout, constants, known = self._ready(dims)
        outputs = list(map(self.device.memory.take, layout.output_classes))
        temporaries = self.device.memory.workspace(layout.temporary_classes)
        key = (*[array.block.number for array in inputs], *[block.number for block in outputs], *temporaries)
        if (launches := known.get(key)) is None:
            numbers = (*key[: len(inputs)], *(block.number for block in constants), *key[len(inputs) :])
            launches = [self._launch(dispatch, numbers) for dispatch in layout.dispatches]
            _remembered(known, key, launches, _BINDINGS_KEPT)
        verdict = self.device.queue.add(launches, layout.can_fail and not cannot_fail)
        arrays = [DeviceArray(block, *type) for block, type in zip(outputs, layout.output_types, strict=True)]
        if planner.patched:
            made = iter(arrays)
            arrays = [inputs[planner.patched[x]] if x in planner.patched else next(made) for x in planner.plan.outputs]
        return arrays, [verdict] if verdict else []

    def _launch(self, dispatch: Dispatch, numbers: Sequence[int]) -> Launch:
        """`numbers` are those of the call's blocks."""
        pipeline, sizes, pages, grid = dispatch
        pipelines, can_fail = self.device.pipelines, pipeline.shader.can_fail
        uniform, offset = pipelines.place_of(sizes) if sizes else (None, 0)
        bound = tuple([(numbers[place], page) for place, page in pages])
        bind_group = pipelines.bind_group(pipeline.layout, uniform, len(sizes), can_fail, bound)
        return Launch(pipeline.handle, bind_group, grid, can_fail, (offset,) if sizes else ())

    def _undo(self, inputs: Sequence[DeviceArray], notes: Sequence[DeviceArray], dims: Mapping[str, int]) -> None:
        """Puts back what a failed run's patches overwrote. That is rare, so it goes through the host."""
        noted = download(notes)
        patches = list(zip(patched_inputs(self._ready(dims).planner.plan), noted[::2], noted[1::2], strict=True))
        for position, offsets, values in reversed(patches):
            (state,) = download([inputs[position]])
            state.reshape(-1)[offsets[offsets >= 0]] = values[offsets >= 0]
            upload(state, inputs[position].block)

    def _finished(
        self,
        inputs: Sequence[DeviceArray],
        dims: Mapping[str, int],
        collect: Callable[[list[DeviceArray], bool], list[Any]],
        cannot_fail: bool = False,
    ) -> list[Any]:
        """What `collect` makes of one run's outputs. It is told whether there are verdicts that it must wait for."""
        with shared_device().lock:
            outputs, verdicts = self._enqueue(inputs, dims, cannot_fail)
            count = len(self._graph.results)
            try:
                results = collect(outputs[:count], bool(verdicts))
                for verdict in verdicts:
                    verdict.raise_fault()
            except BaseException:
                if outputs[count:]:
                    self._undo(inputs, outputs[count:], dims)
                raise
        return results

    def run(
        self, inputs: Sequence[DeviceArray], dims: Mapping[str, int], cannot_fail: bool = False
    ) -> list[DeviceArray]:
        """Queues one run, and gives the outputs that it will fill.

        A run that may meet a fault is waited for, so that no caller ever holds, or stores, a spoiled result.
        """
        return self._finished(inputs, dims, self._waited, cannot_fail)

    def _waited(self, outputs: list[DeviceArray], may_fail: bool) -> list[DeviceArray]:
        if may_fail:
            self.device.queue.read([])
        return outputs

    def run_to_host(
        self, inputs: Sequence[DeviceArray], dims: Mapping[str, int], staying: Container[int] = ()
    ) -> list[Any]:
        """Like `run`, with the verdict and all outputs but those that are `staying` in one readback."""

        def read(outputs: list[DeviceArray], _: bool) -> list[Any]:
            arrays = iter(download([array for number, array in enumerate(outputs) if number not in staying]))
            return [array if number in staying else next(arrays) for number, array in enumerate(outputs)]

        return self._finished(inputs, dims, read)

    def run_plan(self, plan: Plan, inputs: Sequence[DeviceArray], dims: Mapping[str, int]) -> list[Array]:
        """Runs another plan of the same steps. A value beyond float16 is no fault, so that it can be looked at."""
        planner = Planner(self.device, plan, self.planner.halves, self._recipes)
        with shared_device().lock:
            return download(Walker(planner, self._given(planner, inputs), dims, (HalfOverflow,)).run_to_end())

    def times(self, inputs: Sequence[DeviceArray], dims: Mapping[str, int]) -> list[KernelTime]:
        """Each step's figures, with its time as the median over calls."""

        def fresh() -> list[DeviceArray]:
            return [copied(x) if number in self._in_place.values() else x for number, x in enumerate(inputs)]

        def timed(planner: Planner) -> dict[Step, KernelTime]:
            walker = TimingWalker(planner, self._given(planner, fresh()), dims)
            walker.run()
            return walker.totals

        with shared_device().lock:
            self.run_to_host(fresh(), dims)  # warms up, and raises what a call would
            runs = [self._within_bindings(timed) for _ in range(_PROFILE_RUNS)]
        return [total._replace(seconds=median(run[step].seconds for run in runs)) for step, total in runs[0].items()]
