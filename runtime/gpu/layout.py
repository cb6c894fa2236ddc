"""What one call of a plan launches, given its named dimensions: pipelines, grids, and which buffers share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from hybrid.codegen.wgsl.language.module import ROUND
from hybrid.codegen.wgsl.language.scalars import fitting
from hybrid.codegen.wgsl.language.storage import stored_bytes
from hybrid.ir.base.dtypes import DType, float16
from hybrid.ir.base.errors import DeviceError
from hybrid.ir.base.sizes import Size, evaluate
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.kernels import Kernel
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.gpu.device import Device
from hybrid.runtime.gpu.pipelines import Pipeline

_MAX_GRID_WIDTH = 65535
_MAX_THREADS_IN_ALL = 1 << 31


class Dispatch(NamedTuple):
    step: Step
    pipeline: Pipeline
    sizes: tuple[int, ...]
    pages: tuple[tuple[int, int], ...]  # for each binding, a place in the call's list of blocks and a page of that
    grid: tuple[int, int]
    flops: int


class Layout(NamedTuple):
    """A call's blocks are its inputs, its constants, its outputs, and the buffers that its temporaries share."""

    output_classes: list[int]
    temporary_classes: list[int]  # largest first
    output_types: list[tuple[DType, tuple[int, ...]]]
    dispatches: list[Dispatch]
    can_fail: bool


class Planner:
    def __init__(self, device: Device, plan: Plan, halves: Collection[Node]) -> None:
        self.device, self.plan, self.halves = device, plan, halves
        self.constants = list(dict.fromkeys(n for step in plan.steps for n in step.buffers if n.op == "constant"))
        self._kernels = {step: self.as_stored(step) for step in plan.steps}
        self._pipelines: dict[tuple[Step, tuple[int, ...]], list[tuple[Size, Pipeline]]] = {}

    def as_stored(self, step: Step) -> Kernel:
        pairs = zip(step.kernel.buffers, step.buffers, strict=True)
        buffers = tuple(buffer._replace(dtype=float16) if node in self.halves else buffer for buffer, node in pairs)
        return step.kernel if buffers == step.kernel.buffers else replace(step.kernel, buffers=buffers)

    def _dtype(self, node: Node) -> DType:
        return float16 if node in self.halves else node.dtype

    def nbytes(self, node: Node, dims: Mapping[str, int]) -> int:
        return evaluate(node.type.numel, dims) * stored_bytes(self._dtype(node))

    def pipelines(self, step: Step, dims: Mapping[str, int]) -> tuple[tuple[int, ...], list[tuple[Size, Pipeline]]]:
        """How many bindings each of the step's buffers takes, and the step's pipelines for that."""
        page_bytes = self.device.target.page_bytes
        pages = tuple(max(-(-self.nbytes(node, dims) // page_bytes), 1) for node in step.buffers)
        if (step, pages) not in self._pipelines:
            self._pipelines[step, pages] = self.device.pipelines.of_kernel(self._kernels[step], pages)
        return pages, self._pipelines[step, pages]

    def build_pipelines(self) -> None:
        """A driver's compiler takes about 0.1 s for a shader, and lets go of the GIL, so several run at once."""
        distinct = {kernel: step for step, kernel in self._kernels.items()}
        if len(distinct) > 1:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda step: self.pipelines(step, defaultdict(int)), distinct.values()))
        for step in self.plan.steps:
            self.pipelines(step, defaultdict(int))

    def layout(self, dims: Mapping[str, int]) -> Layout:
        plan, size_class = self.plan, self.device.memory.size_class
        places = {node: number for number, node in enumerate((*plan.inputs, *self.constants, *plan.outputs))}
        classes = {node: size_class(self.nbytes(node, dims)) for node in (*plan.outputs, *plan.lifetimes)}
        shares, shared_classes = share(plan.lifetimes, classes)
        places.update({node: len(places) + number for node, number in shares.items()})
        dispatches = [each for step, seen in plan.launches(dims) for each in self._dispatches(step, seen, places)]
        return Layout(
            [classes[node] for node in plan.outputs],
            shared_classes,
            [(self._dtype(node), tuple(evaluate(size, dims) for size in node.shape)) for node in plan.outputs],
            dispatches,
            any(dispatch.pipeline.shader.can_fail for dispatch in dispatches),
        )

    def _dispatches(self, step: Step, dims: Mapping[str, int], places: Mapping[Node, int]) -> list[Dispatch]:
        counts, choices = self.pipelines(step, dims)
        pipeline = next(pipeline for suits, pipeline in choices if evaluate(suits, dims) >= 0)
        shader = pipeline.shader
        if not (workgroups := evaluate(shader.workgroups, dims)):
            return []
        if evaluate(shader.trips, dims) > self.device.max_trips or workgroups * shader.threads > _MAX_THREADS_IN_ALL:
            raise DeviceError(f"{step.name} has loops too long for one dispatch on {self.device.adapter.name}")
        for size in shader.extremes:
            fitting(evaluate(size, dims))
        height = -(-workgroups // _MAX_GRID_WIDTH)
        pages = tuple((places[node], page) for node, n in zip(step.buffers, counts, strict=True) for page in range(n))
        rounds = evaluate(shader.rounds, dims)
        return [
            Dispatch(
                step,
                pipeline,
                tuple(number if name == ROUND else fitting(dims[name]) for name in shader.dims),
                pages,
                (-(-workgroups // height), height),
                evaluate(step.kernel.flops, dims) // rounds,
            )
            for number in range(rounds)
        ]


def share(lifetimes: Mapping[Node, tuple[int, int]], classes: Mapping[Node, int]) -> tuple[dict[Node, int], list[int]]:
    """Gives each temporary the best fit among the buffers that are free by then.

    Returns their numbers, and their sizes from the largest down.
    """
    numbers: dict[Node, int] = {}
    sizes: list[int] = []
    free: set[int] = set()
    starting, ending = defaultdict(list), defaultdict(list)
    for node, (first, last) in lifetimes.items():
        starting[first].append(node)
        ending[last].append(node)
    for time in sorted({*starting, *ending}):
        for node in starting[time]:
            wanted = classes[node]
            best = min(free, key=lambda n: (sizes[n] < wanted, abs(sizes[n] - wanted), n), default=len(sizes))
            sizes[best : best + 1] = [max([wanted, *sizes[best : best + 1]])]
            numbers[node] = best
            free.discard(best)
        free.update(numbers[node] for node in ending[time])
    ranks = {number: rank for rank, number in enumerate(sorted(range(len(sizes)), key=lambda n: -sizes[n]))}
    return {node: ranks[number] for node, number in numbers.items()}, sorted(sizes, reverse=True)
