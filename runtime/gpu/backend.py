"""The GPU's part of the compile pipeline."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from hybrid.codegen.wgsl.passes.preparation import PASSES
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, DeviceError, DTypeError
from hybrid.ir.graph.nodes import Graph, Port, bind_dims
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.base.backend import Backend, Executable, Memory, Options
from hybrid.runtime.base.inputs import host_input
from hybrid.runtime.base.profile import Profile, launch_time, profile_of
from hybrid.runtime.gpu import eager, roofline
from hybrid.runtime.gpu.arrays import DeviceArray, download, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.executor import Executor
from hybrid.runtime.gpu.layout import Planner, share
from hybrid.runtime.gpu.precision import HalfOverflow
from hybrid.runtime.gpu.resident import Resident
from hybrid.runtime.gpu.timing import seconds_of

_PROFILE_RUNS = 5


class GpuExecutable(Executable):
    """If any input is a tensor on the GPU, the results stay there, and the call waits only if it can fail."""

    def __init__(self, lowered: Graph, options: Options) -> None:
        self.options, self._ports = options, lowered.inputs
        self._updates = {state.output: state.input for state in lowered.states}
        self._executor = Executor(lowered, half=options.precision == "float16")
        self.plan = self._executor.planner.plan
        lowered_inputs, conditions = self._ports, self._executor.conditions
        self._dims = lru_cache(256)(lambda *shapes: bind_dims(lowered_inputs, conditions, shapes))

    def source(self, language: str, steps: Sequence[Step]) -> str:
        if language != "wgsl":
            raise ArgumentError(f"a GPU program has the source 'wgsl', got {language!r}")
        users: defaultdict[str, list[str]] = defaultdict(list)
        numbers = {step: number for number, step in enumerate(self.plan.steps)}
        for step in steps:
            for _, pipeline in self._executor.planner.pipelines(step, defaultdict(int))[1]:
                users[pipeline.shader.source].append(f"{numbers[step]} ({step.name})")
        return "\n".join(f"// Kernel {', '.join(names)}\n{source}" for source, names in users.items())

    def code(self, step: Step) -> dict[str, list[str]]:
        _, choices = self._executor.planner.pipelines(step, defaultdict(int))
        return {"wgsl": [pipeline.shader.source for _, pipeline in choices]}

    def memory(self, dims: Mapping[str, int]) -> Memory:
        """Temporaries share whole buffers, which count here as if they lay end to end."""
        planner, lifetimes = self._executor.planner, self.plan.lifetimes
        sizes = {node: planner.nbytes(node, dims) for node in lifetimes}
        numbers, shared = share(lifetimes, {node: planner.device.memory.size_class(n) for node, n in sizes.items()})
        starts = list(accumulate(shared, initial=0))
        weights = sum(planner.nbytes(node, dims) for node in planner.constants)
        return Memory(weights, starts[-1], {node: (starts[numbers[node]], sizes[node]) for node in lifetimes})

    def run_plan(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        executor, halves = copy.copy(self._executor), self._executor.planner.halves
        planner = Planner(executor.device, plan, halves)
        executor._planners, executor._layouts = dict.fromkeys(executor._planners, planner), {}
        with executor.device.lock:
            planner.layout(dims)  # raises where the executor would turn to another plan
            outputs, verdict = executor.enqueue(list(map(upload, inputs)), dims)
            arrays = download(outputs)
        if verdict:
            with suppress(HalfOverflow):  # the values are wanted to see where it happens
                verdict.raise_fault()
        return arrays

    def accept(self, port: Port, value: Any) -> Any:
        if not isinstance(value, Resident):
            return host_input(port, value)
        given = value.type.dtype
        if given is port.dtype:
            return value
        if not port.dtype.is_floating_point and (
            given.is_floating_point or not np.can_cast(given.numpy, port.dtype.numpy)
        ):
            raise DTypeError(f"input {port.name!r}: expected {port.dtype}, got {given} on the GPU")
        return eager.run("cast", [value], {"dtype": port.dtype})

    def _on_device(self, inputs: Sequence[Any]) -> tuple[list[DeviceArray], dict[str, int]]:
        dims = self._dims(*[x.shape for x in inputs])
        return [eager.row_major(x) if isinstance(x, Resident) else upload(x) for x in inputs], dims

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        for position in self._updates.values():
            if not isinstance(inputs[position], Resident):
                raise DeviceError(f"input {self._ports[position].name!r} is updated on the GPU, but is on the CPU")
        with shared_device().lock:  # so that no other thread's work splits this submission
            if not any(isinstance(x, Resident) for x in inputs):
                return self._executor.run_to_host(*self._on_device(inputs))
            outputs = self._executor.run(*self._on_device(inputs))
        for output, position in self._updates.items():
            inputs[position].replace(outputs[output])
        return [Resident(array) for number, array in enumerate(outputs) if number not in self._updates]

    def fault(self) -> str | None:
        try:
            return shared_device().lock.loss()
        except DeviceError as error:  # in a forked child
            return str(error)

    def profile(self, inputs: Sequence[Any]) -> Profile:
        """Timestamps around each dispatch, as medians over calls. State is left as it is."""
        with (device := shared_device()).lock:
            arrays, dims = self._on_device(inputs)
            self._executor.run_to_host(arrays, dims)  # warms up, and raises what a call would
            call = self._executor.bind(arrays, dims)
            medians = np.median([seconds_of(device, call.launches) for _ in range(_PROFILE_RUNS)], axis=0)
        timed = (
            launch_time(step, dims, seconds, self._executor.planner.as_stored(step))._replace(flops=flops)
            for (step, *_, flops), seconds in zip(call.layout.dispatches, medians.tolist(), strict=True)
        )
        return profile_of(self.plan.steps, timed, partial(roofline.measure, device))


def _settle(options: Options) -> Options:
    if (options.isa, options.threads) != (None, None):
        raise ArgumentError("isa and threads are settings of the CPU, so they do not go with device='gpu'")
    if options.precision not in ("float32", "float16"):
        raise ArgumentError(f"precision: expected 'float32' or 'float16' on the GPU, got {options.precision!r}")
    return options


GPU = Backend(_settle, lambda options: PASSES, GpuExecutable)
