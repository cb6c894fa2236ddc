"""A plan with its machine code and packed weights, and the table that runs it for one set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hybrid.codegen.cpu.runner import MAX_ADDRESSES, Record, Table, Workspace
from hybrid.codegen.cpu.schedules.choice import schedule_for
from hybrid.codegen.cpu.schedules.schedule import SCRATCH_HEADER, Module, Schedule
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ShapeError, UnsupportedError
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.nodes import Node
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.cpu import jit, pool
from hybrid.runtime.cpu.memory import aligned, aligned_empty, plan_arena
from hybrid.runtime.cpu.recycling import recycled_empty

_CYCLES_PER_THREAD = 4_000  # less work than this does not repay handing it over
_CYCLES_PER_TASK = 40_000
_TASKS_PER_THREAD = 8  # enough for the fast to relieve the slow, and few enough to keep each one's data warm
_CYCLES_WITH_GIL = 40_000
_ALIGNED_OUTPUT_BYTES = 1 << 15
_IN_PLACE_BYTES = 1 << 20
_MAX_BUFFER_BYTES = 1 << 46


class Binding(NamedTuple):
    table: Array
    workspace_bytes: int
    outputs: tuple[tuple[Callable[..., Array], tuple[int, ...], np.dtype[Any]], ...]  # allocator, shape and type
    launches: list[tuple[Step, Mapping[str, int]]]


def schedules_of(plan: Plan, target: Target, threads: int = 1) -> dict[Step, Schedule]:
    """Equal kernels share a schedule."""
    distinct = {step.kernel.digest: step.kernel for step in plan.steps}
    made = {digest: schedule_for(kernel, target, threads) for digest, kernel in distinct.items()}
    return {step: made[step.kernel.digest] for step in plan.steps}


def modules_of(schedules: Mapping[Step, Schedule]) -> list[Module]:
    return list({each.symbol: each for main in schedules.values() for each in (main, *main.helpers)}.values())


class Executable:
    def __init__(self, plan: Plan, target: Target, threads: int) -> None:
        self.plan, self.threads = plan, threads
        self.schedules = schedules_of(plan, target, threads)
        if any(len(step.buffers) + len(each.helpers) > MAX_ADDRESSES for step, each in self.schedules.items()):
            raise UnsupportedError(f"a kernel would read more than {MAX_ADDRESSES} tensors")
        jit.load(modules_of(self.schedules), target)
        self._pool = pool.native().pool
        self._weights, self._constants = self._pack_constants()

    def _pack_constants(self) -> tuple[Array, dict[tuple[Step, int], int]]:
        """One block, in the order of use, so that reading ahead runs on into the next layer's weights.

        A large table that needs no rearranging, such as an embedding, stays where it is.
        """
        starts: dict[tuple[Node, object], int] = {}
        places: dict[tuple[Step, int], int] = {}
        in_place: dict[tuple[Step, int], int] = {}
        parts, size = [], 0
        for step, schedule in self.schedules.items():
            for slot, node in enumerate(step.buffers):
                if node.op == "constant":
                    key, value = (node, schedule.layout(slot)), node.attrs["value"]
                    if key[1] is None and value.flags.c_contiguous and value.nbytes >= _IN_PLACE_BYTES:
                        in_place[step, slot] = value.__array_interface__["data"][0]
                        continue
                    if key not in starts:
                        end = size + schedule.arranged_length(slot, value) * value.itemsize
                        parts.append((schedule, slot, value, slice(size, end)))
                        starts[key], size = size, aligned(end)
                    places[step, slot] = starts[key]
        weights = aligned_empty((size,), np.dtype(np.uint8))
        for schedule, slot, value, span in parts:
            schedule.arrange(slot, value, weights[span].view(value.dtype))
        base = weights.__array_interface__["data"][0]
        return weights, in_place | {place: base + start for place, start in places.items()}

    def bind(self, dims: Mapping[str, int]) -> Binding:
        plan = self.plan
        bases = {node: number + 1 for number, node in enumerate((*plan.inputs, *plan.outputs))}
        sizes = {node: evaluate(node.type.nbytes, dims) for node in (*plan.lifetimes, *plan.outputs)}
        if (largest := max(sizes.values(), default=0)) > _MAX_BUFFER_BYTES:
            raise ShapeError(f"these sizes need a tensor of {largest} bytes; the limit is {_MAX_BUFFER_BYTES}")
        offsets, arena_bytes = plan_arena(plan.lifetimes, sizes)
        arena = aligned(8 * (Workspace.BASES + len(bases) + 1))
        words: list[int] = []
        launches = []
        scratch = total_cycles = 0
        threads = 1
        for step, seen in plan.launches(dims):
            schedule = self.schedules[step]
            cycles = schedule.cycles(seen)
            sharing = max(min(self.threads, cycles // _CYCLES_PER_THREAD), 1)
            launch = schedule.launch(seen, sharing)
            if launch.units == 0:
                continue
            rounds = 1 if sharing == 1 else max(min(cycles // sharing // _CYCLES_PER_TASK, _TASKS_PER_THREAD), 1)
            tasks = min(launch.units, sharing * rounds)
            addresses = [
                (-1, self._constants[step, slot])
                if node.op == "constant"
                else (bases[node], 0)
                if node in bases
                else (0, arena + offsets[node])
                for slot, node in enumerate(step.buffers)
            ] + [(-1, jit.address(helper.symbol)) for helper in schedule.helpers]
            rest = [word for pair in addresses for word in pair]
            rest += [*(seen[atom.args[0]] for atom in step.kernel.dims), *launch.parameters]
            words += [Record.HEADER + len(rest), jit.address(schedule.symbol), launch.units, tasks]
            words += [schedule.flushes_denormals, len(addresses), *rest]
            launches.append((step, seen))
            scratch, total_cycles = max(scratch, SCRATCH_HEADER + aligned(launch.scratch_bytes)), total_cycles + cycles
            threads = max(threads, min(tasks, self.threads))
        header = dict.fromkeys(range(Table.HEADER), 0)
        header[Table.POOL], header[Table.THREADS], header[Table.STEPS] = self._pool, threads, len(launches)
        header[Table.SCRATCH_OFFSET], header[Table.SCRATCH_BYTES] = arena + arena_bytes, scratch
        header[Table.RELEASES_GIL] = total_cycles > _CYCLES_WITH_GIL
        outputs = tuple(
            (
                recycled_empty if sizes[node] >= _ALIGNED_OUTPUT_BYTES else np.empty,
                tuple(evaluate(size, dims) for size in node.shape),
                node.dtype.numpy,
            )
            for node in plan.outputs
        )
        table = np.array([*header.values(), *words], np.int64)
        return Binding(table, arena + arena_bytes + threads * scratch, outputs, launches)
