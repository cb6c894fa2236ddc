"""The program that runs on the CPU."""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from hybrid.codegen.cpu.passes.precision import PRECISIONS
from hybrid.codegen.cpu.runner import NOT_CONTIGUOUS, Table, Workspace
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, OutOfRangeError
from hybrid.ir.base.types import Condition
from hybrid.ir.graph.nodes import Graph, bind_dims
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from hybrid.ir.plan.steps import Plan, Step
from hybrid.ir.plan.updates import write_back
from hybrid.runtime.base.profile import Profile, launch_time, profile_of
from hybrid.runtime.cpu import jit, pool, roofline
from hybrid.runtime.cpu.executable import Binding, Executable, modules_of
from hybrid.runtime.cpu.host import MAX_THREADS, default_threads, host_target
from hybrid.runtime.cpu.memory import aligned_empty
from hybrid.runtime.program import Program

_REMEMBERED_SHAPES = 256
_PROFILE_SECONDS, _PROFILE_RUNS = 0.2, 200

# All programs share these: one for each call that has run at the same time.
_idle_workspaces: list[Array] = []


class Planned(NamedTuple):
    """What does not depend on the target, and a trusted file may bring along."""

    conditions: Mapping[Condition, str]
    plan: Plan


def planned_for(graph: Graph, precision: str) -> Planned:
    lowered = lower(graph, precision=precision)
    return Planned(lowered.conditions, fuse(lowered))


class CpuProgram(Program):
    device = "cpu"

    def __init__(
        self,
        graph: Graph,
        isa: str | None = None,
        threads: int | None = None,
        updates: Mapping[int, int] | None = None,
        precision: str = "float32",
        planned: Planned | None = None,
    ) -> None:
        super().__init__(graph, updates)
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
            raise ArgumentError(f"threads: expected None or a count from 1 to {MAX_THREADS}, got {threads!r}")
        if precision not in PRECISIONS:
            raise ArgumentError(f"precision: expected one of {', '.join(PRECISIONS)} on the CPU, got {precision!r}")
        self.precision = precision
        self._target = host_target(isa)
        self.isa, self.threads = self._target.isa, threads or default_threads()
        self._conditions, plan = planned or planned_for(graph, precision)
        self._plan = write_back(plan, self._updates)
        self._executable = Executable(self._plan, self._target, self.threads)
        self._enter = pool.native().run
        self._bindings: dict[object, Binding] = {}
        self._workspaces = _idle_workspaces
        weakref.finalize(self, _idle_workspaces.clear)  # they may have grown for this program alone

    def _source(self, language: str, steps: Sequence[Step]) -> str:
        if language not in ("llvm", "asm"):
            raise ArgumentError(f"a CPU program has the sources 'llvm' and 'asm', got {language!r}")
        modules = modules_of({step: self._executable.schedules[step] for step in steps})
        return "\n".join(each.text() if language == "llvm" else jit.assembly(each, self._target) for each in modules)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        # A small model runs in less time than the general path takes, so arrays of a known signature skip it.
        if len(inputs) == 1 and not named and type(x := inputs[0]) is ndarray:
            binding = self._bindings.get((x.shape, x.dtype))
            if binding is not None and len(binding.outputs) == 1 and not self._updates:
                table, workspace_bytes, ((allocate, shape, dtype),), _ = binding
                result, workspace = allocate(shape, dtype), self._take_workspace(workspace_bytes)
                status = self._enter(table, workspace, x, result)
                self._workspaces.append(workspace)
                if not status:
                    return result
        return super().__call__(*inputs, **named)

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
            binding = self._executable.bind(bind_dims(self.inputs, self._conditions, [x.shape for x in inputs]))
            if len(self._bindings) >= _REMEMBERED_SHAPES:
                self._bindings = {}
            self._bindings[key] = binding
        return binding

    def _run(self, inputs: Sequence[Array], binding: Binding | None = None) -> list[Array]:
        binding = binding or self._binding(inputs)
        for position in self._updates.values():
            if not inputs[position].flags.writeable:
                raise ArgumentError(f"input {self.inputs[position].name!r} is updated in place, but is read-only")
        results = [allocate(shape, dtype) for allocate, shape, dtype in binding.outputs]
        workspace = self._take_workspace(binding.workspace_bytes)
        try:
            status = self._enter(binding.table, workspace, *inputs, *results)
            if status == NOT_CONTIGUOUS:
                copies = [np.asarray(x, order="C") for x in inputs]
                status = self._enter(binding.table, workspace, *copies, *results)
                for position in self._updates.values():
                    inputs[position][...] = copies[position]
            if status:
                raise _index_error(binding, status - 1, workspace)
        finally:
            self._workspaces.append(workspace)
        return results

    def _profile(self, inputs: Sequence[Array]) -> Profile:
        """Cycle counts from inside the native call, as medians over calls. State is updated on copies."""
        inputs = [x.copy() if position in self._updates.values() else x for position, x in enumerate(inputs)]
        binding = self._binding(inputs)
        clock, table = np.zeros(len(binding.launches) + 1, np.int64), binding.table.copy()
        table[Table.CLOCK] = clock.ctypes.data
        readings: list[Array] = []
        times: list[float] = []
        while len(times) < 3 or (times[-1] - times[0] < _PROFILE_SECONDS and len(times) < _PROFILE_RUNS):
            self._run(inputs, binding._replace(table=table))
            times.append(time.perf_counter())
            readings.append(clock.copy())
        tick = (times[-1] - times[0]) / max(readings[-1][-1] - readings[0][-1], 1)
        seconds = np.median(np.diff(readings[1:]), axis=0) * tick
        timed = (
            roofline.as_scheduled(launch_time(step, dims, each), self._executable.schedules[step])
            for (step, dims), each in zip(binding.launches, seconds.tolist(), strict=True)
        )
        return profile_of(self.kernels, timed, partial(roofline.measure, self._target, self.threads))


def _index_error(binding: Binding, launch: int, workspace: Array) -> OutOfRangeError:
    words = workspace[: 8 * Workspace.BASES].view(np.int64)
    checks = [node for node in binding.launches[launch][0].nodes if node.op in ("take", "scatter", "bounded")]
    places = " or ".join(dict.fromkeys(str(node.origin) for node in checks))
    return OutOfRangeError(
        f"index {words[Workspace.INDEX]} is out of range for a size of {words[Workspace.LIMIT]} (at {places})"
    )
