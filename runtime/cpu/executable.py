"""A plan with its machine code and packed weights, and the table that runs it for one set of sizes."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from hybrid.codegen.cpu.runner import MAX_ADDRESSES, NOT_CONTIGUOUS, Record, Table, Workspace
from hybrid.codegen.cpu.schedules.choice import schedule_for
from hybrid.codegen.cpu.schedules.schedule import SCRATCH_HEADER, Module, Schedule
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, DeviceError, OutOfRangeError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.nodes import Port, bind_dims
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.base.backend import Executable, Memory, Options
from hybrid.runtime.base.inputs import host_input
from hybrid.runtime.base.profile import Profile, launch_time, profile_of
from hybrid.runtime.cpu import jit, pool, roofline
from hybrid.runtime.cpu.constants import pack_constants
from hybrid.runtime.cpu.host import host_target
from hybrid.runtime.cpu.memory import aligned, aligned_empty, plan_arena
from hybrid.runtime.cpu.recycling import recycled_empty
from hybrid.runtime.gpu.resident import Resident

_CYCLES_PER_THREAD = 4_000  # less work than this does not repay handing it over
_CYCLES_PER_TASK = 40_000
_TASKS_PER_THREAD = 8  # enough for the fast to relieve the slow, and few enough to keep each one's data warm
_CYCLES_WITH_GIL = 40_000
_ALIGNED_OUTPUT_BYTES = 1 << 15
_MAX_BUFFER_BYTES = 1 << 46
_REMEMBERED_SHAPES = 256
_PROFILE_SECONDS, _PROFILE_RUNS = 0.2, 200

# All programs share these: one for each call that has run at the same time.
_idle_workspaces: list[Array] = []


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


class CpuExecutable(Executable):
    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan, self.options, self.threads = plan, options, options.threads or 1
        self.target = target = host_target(options.isa)
        self._ports = [Port(node.attrs["name"], *node.type) for node in plan.inputs]
        written = {node for step in plan.steps for node in step.written}
        self._state = [position for position, node in enumerate(plan.inputs) if node in written]
        self.schedules = schedules_of(plan, target, self.threads)
        if any(len(step.buffers) + len(each.helpers) > MAX_ADDRESSES for step, each in self.schedules.items()):
            raise UnsupportedError(f"a kernel would read more than {MAX_ADDRESSES} tensors")
        jit.load(modules_of(self.schedules), target)
        self._pool = pool.native().pool
        self._constants = pack_constants(self.schedules)
        self._enter = pool.native().run
        self._bindings: dict[object, Binding] = {}
        self._workspaces = _idle_workspaces
        weakref.finalize(self, _idle_workspaces.clear)  # they may have grown for this program alone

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
            cycles: Any = schedule.cycles(seen)
            sharing = max(min(self.threads, cycles // _CYCLES_PER_THREAD), 1)
            launch: Any = schedule.launch(seen, sharing)
            if launch.units == 0:
                continue
            rounds = 1 if sharing == 1 else max(min(cycles // sharing // _CYCLES_PER_TASK, _TASKS_PER_THREAD), 1)
            tasks = min(launch.units, sharing * rounds)
            addresses = [
                (-1, self._constants.addresses[step, slot])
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

    def source(self, language: str, steps: Sequence[Step]) -> str:
        if language not in ("llvm", "asm"):
            raise ArgumentError(f"a CPU program has the sources 'llvm' and 'asm', got {language!r}")
        modules = modules_of({step: self.schedules[step] for step in steps})
        return "\n".join(each.text() if language == "llvm" else jit.assembly(each, self.target) for each in modules)

    def code(self, step: Step) -> dict[str, list[str]]:
        modules = modules_of({step: self.schedules[step]})
        return {"llvm": [each.text() for each in modules], "asm": [jit.assembly(each, self.target) for each in modules]}

    def memory(self, dims: Mapping[str, int]) -> Memory:
        sizes = {node: evaluate(node.type.nbytes, dims) for node in self.plan.lifetimes}
        offsets, arena = plan_arena(self.plan.lifetimes, sizes)
        weights = sum(block.nbytes for block in self._constants.blocks)
        return Memory(weights, arena, {node: (offsets[node], size) for node, size in sizes.items()})

    def run_plan(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        executable = copy.copy(self)
        executable.plan = plan
        return self.run(inputs, executable.bind(dims))

    def accept(self, port: Port, value: Any) -> Any:
        if type(value) is Resident:
            raise DeviceError(f"input {port.name!r} is on the GPU, but the program is on the CPU; move it with .cpu()")
        return host_input(port, value)

    def run_directly(self, *inputs: Any) -> Any:
        # A small model runs in less time than the general path takes, so arrays of a known signature skip it.
        if len(inputs) == 1 and type(x := inputs[0]) is ndarray:
            binding = self._bindings.get((x.shape, x.dtype))
            if binding is not None and len(binding.outputs) == 1 and not self._state:
                table, workspace_bytes, ((allocate, shape, dtype),), _ = binding
                result, workspace = allocate(shape, dtype), self._take_workspace(workspace_bytes)
                status = self._enter(table, workspace, x, result)
                self._workspaces.append(workspace)
                if not status:
                    return result
        return None

    def _take_workspace(self, size: int) -> Array:
        try:
            workspace = self._workspaces.pop()
            if len(workspace) >= size:
                return workspace
            del workspace  # before its successor is made
        except IndexError:
            pass
        return aligned_empty((size,), np.dtype(np.uint8))

    def _binding(self, inputs: Sequence[Array]) -> Binding:
        key = tuple([part for x in inputs for part in (x.shape, x.dtype)])
        binding = self._bindings.get(key)
        if binding is None:
            binding = self.bind(bind_dims(self._ports, self.plan.conditions, [x.shape for x in inputs]))
            if len(self._bindings) >= _REMEMBERED_SHAPES:
                self._bindings = {}
            self._bindings[key] = binding
        return binding

    def run(self, inputs: Sequence[Array], binding: Binding | None = None) -> list[Array]:
        binding = binding or self._binding(inputs)
        for position in self._state:
            if not inputs[position].flags.writeable:
                raise ArgumentError(f"input {self._ports[position].name!r} is updated in place, but is read-only")
        results = [allocate(shape, dtype) for allocate, shape, dtype in binding.outputs]
        workspace = self._take_workspace(binding.workspace_bytes)
        try:
            status = self._enter(binding.table, workspace, *inputs, *results)
            if status == NOT_CONTIGUOUS:
                copies = [np.asarray(x, order="C") for x in inputs]
                status = self._enter(binding.table, workspace, *copies, *results)
                for position in self._state:
                    inputs[position][...] = copies[position]
            if status:
                raise _index_error(binding, status - 1, workspace)
        finally:
            self._workspaces.append(workspace)
        return results

    def profile(self, inputs: Sequence[Array]) -> Profile:
        """Cycle counts from inside the native call, as medians over calls. State is updated on copies."""
        inputs = [x.copy() if position in self._state else x for position, x in enumerate(inputs)]
        binding = self._binding(inputs)
        clock, table = np.zeros(len(binding.launches) + 1, np.int64), binding.table.copy()
        table[Table.CLOCK] = clock.ctypes.data
        readings: list[Array] = []
        times: list[float] = []
        while len(times) < 3 or (times[-1] - times[0] < _PROFILE_SECONDS and len(times) < _PROFILE_RUNS):
            self.run(inputs, binding._replace(table=table))
            times.append(time.perf_counter())
            readings.append(clock.copy())
        tick = (times[-1] - times[0]) / max(readings[-1][-1] - readings[0][-1], 1)
        seconds = np.median(np.diff(readings[1:]), axis=0) * tick
        timed = (
            roofline.as_scheduled(launch_time(step, dims, each), self.schedules[step])
            for (step, dims), each in zip(binding.launches, seconds.tolist(), strict=True)
        )
        return profile_of(self.plan.steps, timed, partial(roofline.measure, self.target, self.threads))


def _index_error(binding: Binding, launch: int, workspace: Array) -> OutOfRangeError:
    words = workspace[: 8 * Workspace.BASES].view(np.int64)
    checks = [node for node in binding.launches[launch][0].nodes if node.op in ("take", "scatter", "bounded")]
    places = " or ".join(dict.fromkeys(str(node.origin) for node in checks))
    return OutOfRangeError(
        f"index {words[Workspace.INDEX]} is out of range for a size of {words[Workspace.LIMIT]} (at {places})"
    )
