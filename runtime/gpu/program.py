"""The program that runs on the GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hybrid.ir.base.errors import ArgumentError, DeviceError, DTypeError
from hybrid.ir.graph.nodes import Graph, Port, bind_dims
from hybrid.ir.plan.steps import Step
from hybrid.runtime.base.profile import Profile, launch_time, profile_of
from hybrid.runtime.gpu import eager, roofline
from hybrid.runtime.gpu.arrays import DeviceArray, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.executor import Executor
from hybrid.runtime.gpu.resident import Resident
from hybrid.runtime.gpu.timing import seconds_of
from hybrid.runtime.program import Program, host_input

_PROFILE_RUNS = 5


class GpuProgram(Program):
    """If any input is a tensor on the GPU, the results stay there, and the call waits only if it can fail."""

    device = "gpu"

    def __init__(self, graph: Graph, precision: str = "float32", updates: Mapping[int, int] | None = None) -> None:
        super().__init__(graph, updates)
        if precision not in ("float32", "float16"):
            raise ArgumentError(f"precision: expected 'float32' or 'float16' on the GPU, got {precision!r}")
        self.precision = precision
        self._executor = Executor(graph, half=precision == "float16")
        self._plan = self._executor.planner.plan
        inputs, conditions = self.inputs, self._executor.conditions
        self._dims = lru_cache(256)(lambda *shapes: bind_dims(inputs, conditions, shapes))

    def _source(self, language: str, steps: Sequence[Step]) -> str:
        if language != "wgsl":
            raise ArgumentError(f"a GPU program has the source 'wgsl', got {language!r}")
        users: defaultdict[str, list[str]] = defaultdict(list)
        numbers = {step: number for number, step in enumerate(self._plan.steps)}
        for step in steps:
            for _, pipeline in self._executor.planner.pipelines(step, defaultdict(int))[1]:
                users[pipeline.shader.source].append(f"{numbers[step]} ({step.name})")
        return "\n".join(f"// Kernel {', '.join(names)}\n{source}" for source, names in users.items())

    def _convert(self, port: Port, value: Any) -> Any:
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

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        for position in self._updates.values():
            if not isinstance(inputs[position], Resident):
                raise DeviceError(f"input {self.inputs[position].name!r} is updated on the GPU, but is on the CPU")
        with shared_device().lock:  # so that no other thread's work splits this submission
            if not any(isinstance(x, Resident) for x in inputs):
                return self._executor.run_to_host(*self._on_device(inputs))
            outputs = self._executor.run(*self._on_device(inputs))
        for output, position in self._updates.items():
            inputs[position].replace(outputs[output])
        return [Resident(array) for number, array in enumerate(outputs) if number not in self._updates]

    def _fault(self) -> str | None:
        """Why no call can succeed any more, if that is so."""
        try:
            return shared_device().lock.loss()
        except DeviceError as error:  # in a forked child
            return str(error)

    def _profile(self, inputs: Sequence[Any]) -> Profile:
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
        return profile_of(self.kernels, timed, partial(roofline.measure, device))
