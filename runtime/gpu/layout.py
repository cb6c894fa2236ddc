"""What a plan launches, given its named dimensions: pipelines, grids, and which buffers share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from hybrid.codegen.wgsl.language.module import ROUND, Shader
from hybrid.codegen.wgsl.language.scalars import fitting
from hybrid.codegen.wgsl.language.storage import stored_bytes
from hybrid.ir.base.dtypes import DType, float16
from hybrid.ir.base.errors import DeviceError
from hybrid.ir.base.sizes import Size, evaluate, leaves
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.kernel.kernels import Kernel
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.gpu.device import Device
from hybrid.runtime.gpu.pipelines import Pipeline

_MAX_GRID_WIDTH = 65535
_MAX_THREADS_IN_ALL = 1 << 31
_TYPICAL_DIM = 16


class Geometry(NamedTuple):
    """How a step is launched. That stays the same for as long as the dimensions `names` have these `values`."""

    pipeline: Pipeline
    nbytes: list[int]  # of each buffer
    pages: tuple[int, ...]  # how many bindings each buffer takes
    grid: tuple[int, int]
    rounds: int  # none if it has nothing to do
    names: tuple[str, ...]
    values: list[int]


class Dispatch(NamedTuple):
    pipeline: Pipeline
    sizes: tuple[int, ...]
    pages: tuple[tuple[int, int], ...]  # for each binding, a place in the call's list of blocks and a page of that
    grid: tuple[int, int]


class Layout(NamedTuple):
    """One call of a plan that has only steps.

    Its blocks are its inputs, its constants, its new outputs, and the buffers that its temporaries share.
    """

    output_classes: list[int]
    temporary_classes: list[int]  # largest first
    output_types: list[tuple[DType, tuple[int, ...]]]
    dispatches: list[Dispatch]
    can_fail: bool


class _Placement(NamedTuple):
    """Where a call's values are among its blocks. That holds while the temporaries keep their size classes."""

    classes: list[int]
    places: dict[Node, int]
    shared_classes: list[int]
    pages: dict[tuple[Step, tuple[int, ...]], tuple[tuple[int, int], ...]]  # by how many each buffer takes

    def pages_of(self, step: Step, counts: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        if (pages := self.pages.get((step, counts))) is None:
            pairs = zip(step.buffers, counts, strict=True)
            pages = self.pages[step, counts] = tuple((self.places[x], n) for x, count in pairs for n in range(count))
        return pages


class Planner:
    def __init__(self, device: Device, plan: Plan, halves: Collection[Node], recipes: Mapping[Node, Graph]) -> None:
        """`recipes` are for the plan's last inputs, which the host makes from the dimensions."""
        self.device, self.plan, self.halves, self.recipes = device, plan, halves, recipes
        self.constants = list(dict.fromkeys(n for step in plan.steps for n in step.buffers if n.op == "constant"))
        self._kernels = {step: self.as_stored(step) for step in plan.steps}
        self._pipelines: dict[tuple[Step, tuple[int, ...]], list[tuple[Size, Pipeline]]] = {}
        self._deciding: dict[tuple[Step, Pipeline], tuple[str, ...]] = {}
        self._geometries: dict[Step, Geometry] = {}
        self._placement: _Placement | None = None
        # The outputs that are inputs, written in place, each with its position among those.
        self.patched = {node: number for number, node in enumerate(plan.inputs) if node in plan.outputs}
        self.made = [node for node in plan.outputs if node not in self.patched]
        self.has_only_steps = all(isinstance(entry, Step) for entry in plan.schedule)

    def as_stored(self, step: Step) -> Kernel:
        pairs = zip(step.kernel.buffers, step.buffers, strict=True)
        buffers = tuple(buffer._replace(dtype=float16) if node in self.halves else buffer for buffer, node in pairs)
        return step.kernel if buffers == step.kernel.buffers else replace(step.kernel, buffers=buffers)

    def dtype(self, node: Node) -> DType:
        return float16 if node in self.halves else node.dtype

    def nbytes(self, node: Node, dims: Mapping[str, int]) -> int:
        return evaluate(node.type.numel, dims) * stored_bytes(self.dtype(node))

    def type(self, node: Node, dims: Mapping[str, int]) -> tuple[DType, tuple[int, ...]]:
        return self.dtype(node), tuple(evaluate(size, dims) for size in node.shape)

    def pipelines(self, step: Step, pages: tuple[int, ...] = ()) -> list[tuple[Size, Pipeline]]:
        """For buffers that take so many bindings; by default, as few as they ever do."""
        pages = pages or self._pages([self.nbytes(node, defaultdict(int)) for node in step.buffers])
        if (step, pages) not in self._pipelines:
            self._pipelines[step, pages] = self.device.pipelines.of_kernel(self._kernels[step], pages)
        return self._pipelines[step, pages]

    def _pages(self, nbytes: list[int]) -> tuple[int, ...]:
        return tuple([max(-(-each // self.device.target.page_bytes), 1) for each in nbytes])

    def build_pipelines(self) -> None:
        """A driver's compiler takes about 0.1 s for a shader, and lets go of the GIL, so several run at once."""
        distinct = {kernel: step for step, kernel in self._kernels.items()}
        if len(distinct) > 1:
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.pipelines, distinct.values()))
        for step in self.plan.steps:
            self.pipelines(step)

    @cached_property
    def _first_alike(self) -> dict[Step, Step]:
        """A model's layers repeat their steps, and one geometry serves all that are alike."""
        firsts: dict[object, Step] = {}
        return {
            step: firsts.setdefault((kernel, *[(node.shape, self.dtype(node)) for node in step.buffers]), step)
            for step, kernel in self._kernels.items()
        }

    @cached_property
    def _temporary_sizes(self) -> set[Size]:
        return {node.type.numel * stored_bytes(self.dtype(node)) for node in self.plan.lifetimes}

    def _placed(self, dims: Mapping[str, int]) -> _Placement:
        classes = [self.device.memory.size_class(evaluate(size, dims)) for size in self._temporary_sizes]
        if self._placement is None or self._placement.classes != classes:
            places = {node: number for number, node in enumerate((*self.plan.inputs, *self.constants, *self.made))}
            shares, shared_classes = self.sharing({node: self.nbytes(node, dims) for node in self.plan.lifetimes})
            places.update({node: len(places) + number for node, number in shares.items()})
            self._placement = _Placement(classes, places, shared_classes, {})
        return self._placement

    def layout(self, dims: Mapping[str, int]) -> Layout:
        placement, size_class = self._placed(dims), self.device.memory.size_class
        known: dict[Step, tuple[Geometry, list[tuple[int, ...]]]] = {}
        dispatches = []
        for step, first in self._first_alike.items():
            if step is first:
                geometry = self.geometry(step, dims)
                known[step] = geometry, [sizes_for(geometry.pipeline.shader, dims, n) for n in range(geometry.rounds)]
            geometry, rounds = known[first]
            for sizes in rounds:
                pages = placement.pages_of(step, geometry.pages)
                dispatches.append(Dispatch(geometry.pipeline, sizes, pages, geometry.grid))
        return Layout(
            [size_class(self.nbytes(node, dims)) for node in self.made],
            placement.shared_classes,
            [self.type(node, dims) for node in self.made],
            dispatches,
            any(dispatch.pipeline.shader.can_fail for dispatch in dispatches),
        )

    @cached_property
    def late_buffers(self) -> set[Node]:
        return {node for node in (*self.plan.outputs, *self.plan.lifetimes) if self.plan.is_late(node.type.numel)}

    @cached_property
    def slots(self) -> dict[Node, Node]:
        """Where sizes are not known ahead: for each temporary, the first of those that it shares a buffer with."""
        firsts: dict[tuple[bool, int], Node] = {}
        slots = {}
        for late in (False, True):
            spans = {node: span for node, span in self.plan.lifetimes.items() if (node in self.late_buffers) == late}
            numbers, _ = share(spans, {node: self.nbytes(node, defaultdict(lambda: _TYPICAL_DIM)) for node in spans})
            slots.update({node: firsts.setdefault((late, number), node) for node, number in numbers.items()})
        return slots

    def sharing(self, nbytes: Mapping[Node, int]) -> tuple[dict[Node, int], list[int]]:
        """For temporaries of these sizes, the numbers of their buffers, and the sizes of those."""
        classes = {node: self.device.memory.size_class(size) for node, size in nbytes.items()}
        if self.has_only_steps:
            return share(self.plan.lifetimes, classes)
        sizes: dict[Node, int] = {}
        for node, size in classes.items():
            sizes[self.slots[node]] = max(size, sizes.get(self.slots[node], 0))
        numbers = {slot: number for number, slot in enumerate(sizes)}
        return {node: numbers[self.slots[node]] for node in classes}, list(sizes.values())

    def geometry(self, step: Step, dims: Mapping[str, int]) -> Geometry:
        last = self._geometries.get(step)
        if last is None or last.values != [dims[name] for name in last.names]:
            last = self._geometries[step] = self.geometry_with(step, dims, {})
        return last

    def geometry_with(self, step: Step, dims: Mapping[str, int], rooms: Mapping[Node, int]) -> Geometry:
        """With at least so many bytes of some buffers bound."""
        nbytes = [max(self.nbytes(node, dims), rooms.get(node, 0)) for node in step.buffers]
        choices = self.pipelines(step, pages := self._pages(nbytes))
        pipeline = next(pipeline for suits, pipeline in choices if evaluate(suits, dims) >= 0)
        shader = pipeline.shader
        if (names := self._deciding.get((step, pipeline))) is None:
            sizes = [*(node.type.numel for node in step.buffers), *(suits for suits, _ in choices), *shader.extremes]
            sizes += [shader.workgroups, shader.trips, shader.rounds]
            names = self._deciding[step, pipeline] = tuple({atom.args[0] for size in sizes for atom in leaves(size)})
        values = [dims[name] for name in names]
        if not (workgroups := evaluate(shader.workgroups, dims)):
            return Geometry(pipeline, nbytes, pages, (0, 0), 0, names, values)
        if evaluate(shader.trips, dims) > self.device.max_trips or workgroups * shader.threads > _MAX_THREADS_IN_ALL:
            raise DeviceError(f"{step.name} has loops too long for one dispatch on {self.device.adapter.name}")
        for size in shader.extremes:
            fitting(evaluate(size, dims))
        height = -(-workgroups // _MAX_GRID_WIDTH)
        grid = -(-workgroups // height), height
        return Geometry(pipeline, nbytes, pages, grid, evaluate(shader.rounds, dims), names, values)


def sizes_for(shader: Shader, dims: Mapping[str, int], round_number: int) -> tuple[int, ...]:
    """The values of the shader's uniform."""
    return tuple([round_number if name == ROUND else fitting(dims[name]) for name in shader.dims])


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
