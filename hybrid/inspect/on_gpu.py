"""The inside of a GPU program."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from hybrid.codegen.wgsl.passes.preparation import prepare
from hybrid.inspect.backends import Backend, Memory
from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.gpu.arrays import download, upload
from hybrid.runtime.gpu.layout import Planner, share
from hybrid.runtime.gpu.precision import HalfOverflow
from hybrid.runtime.gpu.program import GpuProgram


class Inside(Backend):
    def __init__(self, program: GpuProgram) -> None:
        self.program, self.executor = program, program._executor

    def options(self) -> dict[str, Any]:
        return {"device": "gpu", "precision": self.program.precision}

    def lower(self, after_pass: Callable[[str, Graph], None]) -> None:
        prepare(self.program._graph, after_pass)

    def code(self, step: Step) -> dict[str, list[str]]:
        _, choices = self.executor.planner.pipelines(step, defaultdict(int))
        return {"wgsl": [pipeline.shader.source for _, pipeline in choices]}

    def memory(self, dims: Mapping[str, int]) -> Memory:
        """Temporaries share whole buffers, which count here as if they lay end to end."""
        planner, lifetimes = self.executor.planner, self.program._plan.lifetimes
        sizes = {node: planner.nbytes(node, dims) for node in lifetimes}
        numbers, shared = share(lifetimes, {node: planner.device.memory.size_class(n) for node, n in sizes.items()})
        starts = list(accumulate(shared, initial=0))
        weights = sum(planner.nbytes(node, dims) for node in planner.constants)
        return Memory(weights, starts[-1], {node: (starts[numbers[node]], sizes[node]) for node in lifetimes})

    def run(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        executor, halves = copy.copy(self.executor), self.executor.planner.halves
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
