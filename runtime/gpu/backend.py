"""The GPU's part of the compile pipeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from hybrid.codegen.wgsl.passes.preparation import PASSES
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, DeviceError, DTypeError
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import Port, bind_dims
from hybrid.ir.graph.state import given_inputs
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.base.backend import Backend, Executable, Memory, Options
from hybrid.runtime.base.inputs import host_input
from hybrid.runtime.base.profile import Profile, profile_of
from hybrid.runtime.gpu import eager, roofline
from hybrid.runtime.gpu.arrays import DeviceArray, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.executor import Executor
from hybrid.runtime.gpu.resident import Resident


class GpuExecutable(Executable):
    """If any input is a tensor on the GPU, the results stay there, and the call waits only if it can fail."""

    def __init__(self, lowered: Graph, options: Options) -> None:
        self.options, self._ports = options, lowered.inputs
        self._updates = {state.output: state.input for state in lowered.states}
        self._given = len(given_inputs(lowered))  # the others are state that the program keeps
        own = [state for state in lowered.states if state.initial is not None]  # a caller's array may be shared
        self._executor = Executor(lowered, half=options.precision == "float16", in_place=own)
        self.plan = self._executor.planner.plan
        lowered_inputs, conditions = self._ports, self._executor.conditions
        self._dims = lru_cache(256)(lambda *shapes: bind_dims(lowered_inputs, conditions, shapes))

    def source(self, language: str, steps: Sequence[Step]) -> str:
        if language != "wgsl":
            raise ArgumentError(f"a GPU program has the source 'wgsl', got {language!r}")
        users: defaultdict[str, list[str]] = defaultdict(list)
        numbers = {step: number for number, step in enumerate(self.plan.steps)}
        for step in steps:
            for _, pipeline in self._executor.planner.pipelines(step):
                users[pipeline.shader.source].append(f"{numbers[step]} ({step.name})")
        return "\n".join(f"// Kernel {', '.join(names)}\n{source}" for source, names in users.items())

    def code(self, step: Step) -> dict[str, list[str]]:
        return {"wgsl": [pipeline.shader.source for _, pipeline in self._executor.planner.pipelines(step)]}

    def memory(self, dims: Mapping[str, int]) -> Memory:
        """Temporaries share whole buffers, which count here as if they lay end to end. Late ones have no place."""
        planner, lifetimes = self._executor.planner, self.plan.lifetimes
        sizes = {node: max(planner.nbytes(node, dims), 0) for node in lifetimes if node not in planner.late_buffers}
        numbers, shared = planner.sharing(sizes)
        starts = list(accumulate(shared, initial=0))
        weights = sum(planner.nbytes(node, dims) for node in planner.constants)
        return Memory(weights, starts[-1], {node: (starts[numbers[node]], size) for node, size in sizes.items()})

    def run_plan(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        outputs = self._executor.run_plan(plan, list(map(upload, inputs)), dims)
        for node, position in self._executor.planner.patched.items():
            inputs[position][...] = outputs[plan.outputs.index(node)]
        return outputs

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
        on_host = not any(isinstance(x, Resident) for x in inputs[: self._given])
        with shared_device().lock:  # so that no other thread's work splits this submission
            arrays, dims = self._on_device(inputs)
            outputs = (
                self._executor.run_to_host(arrays, dims, self._updates) if on_host else self._executor.run(arrays, dims)
            )
        for output, position in self._updates.items():
            inputs[position].replace(outputs[output])
        results = (array for number, array in enumerate(outputs) if number not in self._updates)
        return list(results if on_host else map(Resident, results))

    def fault(self) -> str | None:
        try:
            return shared_device().lock.loss()
        except DeviceError as error:  # in a forked child
            return str(error)

    def profile(self, inputs: Sequence[Any]) -> Profile:
        """Timestamps around each dispatch, as medians over calls. State is left as it is."""
        with (device := shared_device()).lock:
            times = self._executor.times(*self._on_device(inputs))
        return profile_of(self.plan.steps, times, partial(roofline.measure, device))


def _settle(options: Options) -> Options:
    if (options.isa, options.threads) != (None, None):
        raise ArgumentError("isa and threads are settings of the CPU, so they do not go with device='gpu'")
    if options.precision not in ("float32", "float16"):
        raise ArgumentError(f"precision: expected 'float32' or 'float16' on the GPU, got {options.precision!r}")
    return options


GPU = Backend(_settle, lambda options: PASSES, GpuExecutable)
