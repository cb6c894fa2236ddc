"""A plan with its machine code, its bytecode and its packed weights.

A kept program needs none of the compiler to run, so the methods import that themselves.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.codegen.cpu.driver.image import Image
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, DeviceError
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.ports import Port
from hybrid.runtime.base.backend import Executable, Memory, Options
from hybrid.runtime.base.inputs import host_input
from hybrid.runtime.cpu import jit
from hybrid.runtime.cpu.host import host_target
from hybrid.runtime.cpu.runner import Call, Linked, Runner
from hybrid.runtime.gpu.resident import Resident

if TYPE_CHECKING:
    from hybrid.codegen.cpu.schedules.schedule import Module, Schedule
    from hybrid.ir.graph.nodes import Graph
    from hybrid.ir.plan.steps import Plan, Step
    from hybrid.runtime.base.profile import Profile
    from hybrid.runtime.cpu.constants import Wanted

_PROFILE_SECONDS, _PROFILE_RUNS = 0.2, 200


def schedules_of(plan: Plan, target: Target, threads: int = 1) -> dict[Step, Schedule]:
    """Equal kernels share a schedule."""
    from hybrid.codegen.cpu.schedules.choice import schedule_for

    distinct = {step.kernel.digest: step.kernel for step in plan.steps}
    made = {digest: schedule_for(kernel, target, threads) for digest, kernel in distinct.items()}
    return {step: made[step.kernel.digest] for step in plan.steps}


def modules_of(schedules: Mapping[Step, Schedule]) -> list[Module]:
    return list({each.symbol: each for main in schedules.values() for each in (main, *main.helpers)}.values())


def wanted_by(image: Image, plan: Plan, schedules: Mapping[Step, Schedule]) -> list[Wanted]:
    """The weight for each of the image's constants, and the order in which its kernel reads it."""
    places = ((plan.steps[number], slot) for _, number, slot in image.constants)
    return [(step.buffers[slot].weight, schedules[step].arrangement(slot)) for step, slot in places]


class CpuExecutable(Executable):
    def __init__(self, plan: Plan, options: Options) -> None:
        from hybrid.codegen.cpu.driver.translation import translate
        from hybrid.ir.plan.steps import HostCall, entries
        from hybrid.runtime.cpu.constants import pack

        self.plan, self.options = plan, options
        self.threads = self.scheduled_threads = options.threads or 1
        self.target = target = host_target(options.isa)
        self.schedules = schedules_of(plan, target, self.threads)
        jit.load(modules_of(self.schedules), target)
        image = translate(plan, self.schedules)
        ports = [Port(node.attrs["name"], *node.type) for node in plan.inputs]
        hosts = [entry.function for entry in entries(plan.schedule) if isinstance(entry, HostCall)]
        constants = pack(wanted_by(image, plan, self.schedules), self.threads)
        self.runner = Runner(Linked(image, ports, self.threads, *constants, hosts))

    def link(self, plan: Plan) -> Linked:
        """The plan has this executable's entries."""
        from hybrid.codegen.cpu.driver.translation import translate

        return self.runner.linked._replace(image=translate(plan, self.schedules))

    def source(self, language: str, steps: Sequence[Step]) -> str:
        if language not in ("llvm", "asm"):
            raise ArgumentError(f"a CPU program has the sources 'llvm' and 'asm', got {language!r}")
        modules = modules_of({step: self.schedules[step] for step in steps})
        return "\n".join(each.text() if language == "llvm" else jit.assembly(each, self.target) for each in modules)

    def code(self, step: Step) -> dict[str, list[str]]:
        modules = modules_of({step: self.schedules[step]})
        return {"llvm": [each.text() for each in modules], "asm": [jit.assembly(each, self.target) for each in modules]}

    def memory(self, dims: Mapping[str, int]) -> Memory:
        """Temporaries that get their memory only when they are written count as empty."""
        from hybrid.codegen.cpu.driver.translation import arena_of

        offsets: dict[Any, Any]
        arena: Any
        offsets, arena = arena_of(self.plan, dims)
        places = dict.fromkeys(self.plan.lifetimes, (arena, 0))
        places |= {node: (offset, evaluate(node.type.nbytes, dims)) for node, offset in offsets.items()}
        return Memory(sum(block.nbytes for block in self.runner.linked.blocks), arena, places)

    def run_plan(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        return Runner(self.link(plan)).run(inputs)

    def accept(self, port: Port, value: Any) -> Any:
        if type(value) is Resident:
            raise DeviceError(f"input {port.name!r} is on the GPU, but the program is on the CPU; move it with .cpu()")
        return host_input(port, value)

    @property
    def run_directly(self) -> Callable[..., Any]:
        return self.runner.attempt  # with no method in between, which a small model would notice

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.runner.run(inputs)

    def profile(self, inputs: Sequence[Array]) -> Profile:
        """Cycle counts from inside the native call, as medians over calls. Each starts from a copy of the state."""
        from hybrid.runtime.base.profile import KernelTime, launch_time, profile_of
        from hybrid.runtime.cpu import roofline

        steps, state = self.plan.steps, set(self.runner.image.state)
        launches: list[KernelTime] = []

        def fresh() -> list[Array]:
            return [x.copy() if position in state else x for position, x in enumerate(inputs)]

        def watch(number: int, call: Call) -> None:
            step = steps[number]
            launches.append(roofline.as_scheduled(launch_time(step, self.runner.dims(call), 0), self.schedules[step]))

        Runner(self.runner.linked, watch=watch).run(fresh())
        clock = np.zeros(len(steps) + 1, np.int64)
        timed = Runner(self.runner.linked, clock)
        readings: list[Array] = []
        times: list[float] = []
        while len(times) < 3 or (times[-1] - times[0] < _PROFILE_SECONDS and len(times) < _PROFILE_RUNS):
            timed.run(fresh())
            times.append(time.perf_counter())
            readings.append(clock.copy())
        tick = (times[-1] - times[0]) / max(readings[-1][0] - readings[0][0], 1)
        seconds = np.median(np.diff(readings, axis=0), axis=0)[1:] * tick
        launches += map(KernelTime, steps, seconds.tolist())
        return profile_of(steps, launches, partial(roofline.measure, self.target, self.threads))


class LinkedExecutable(CpuExecutable):
    """One whose code is there already. Its plan is made again only when something asks for it.

    The plan and the code follow `scheduled_threads`, though the code runs with any count.
    """

    def __init__(self, graph: Callable[[], Graph], options: Options, scheduled_threads: int, linked: Linked) -> None:
        self.options, self.threads, self.target = options, options.threads or 1, host_target(options.isa)
        self._graph, self.scheduled_threads, self.runner = graph, scheduled_threads, Runner(linked)

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        from hybrid.runtime.cpu.planning import planned

        return planned(self._graph(), self.options._replace(threads=self.scheduled_threads))

    @cached_property
    def schedules(self) -> dict[Step, Schedule]:  # type: ignore[override]
        return schedules_of(self.plan, self.target, self.scheduled_threads)
