"""A plan for several instruction sets, among which a library picks when it is opened."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hybrid.codegen.cpu.driver.image import Image
from hybrid.codegen.cpu.driver.translation import translate
from hybrid.codegen.cpu.library.systems import SYSTEMS, System
from hybrid.codegen.cpu.schedules.schedule import Schedule
from hybrid.codegen.cpu.schedules.winograd import WinogradSchedule, best_side
from hybrid.codegen.cpu.targets import EXTENSIONS, VECTOR_TARGETS, Target, generic_target
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.cpu.constants import Wanted
from hybrid.runtime.cpu.executable import modules_of, schedules_of, wanted_by


class Kernel(NamedTuple):
    """A module that defines the function `symbol`, which the library calls `name`."""

    symbol: str
    name: str
    text: str
    target: Target


class Scheduled(NamedTuple):
    target: Target
    image: Image
    kernels: list[Kernel]
    wanted: list[Wanted]


def system_name(target: str | None) -> str:
    """This machine's, unless one is given."""
    if target is None:
        name = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
        target = f"{name}-{platform.machine().lower().replace('amd64', 'x86_64')}"
    if not isinstance(target, str) or target not in SYSTEMS:
        raise ArgumentError(f"target: expected one of {', '.join(SYSTEMS)}, got {target!r}")
    return target


def basic_targets(system: System, isa: str | Sequence[str] | None) -> list[Target]:
    """Best first. By default, each vector instruction set that the system's CPUs may have."""
    vector = [each for each in VECTOR_TARGETS if each.arch == system.arch]
    vector = [each._replace(features=(*each.features, *system.certain)) for each in vector]
    if isa is None:
        return vector
    known = {each.isa: each for each in (*vector, generic_target(system.arch))}
    names = isa.split(",") if isinstance(isa, str) else isa
    if not (isinstance(names, list | tuple) and names and all(name in list(known) for name in names)):
        raise ArgumentError(f"isa: expected some of {', '.join(known)} for {system.arch}, got {isa!r}")
    return [target for name, target in known.items() if name in names]


def variants_of(plan: Plan, targets: Sequence[Target], threads: int) -> list[Scheduled]:
    """Best first. An extension makes a variant only if it changes a kernel, and that shares the other kernels."""
    variants: list[Scheduled] = []
    for basic in reversed(targets):
        kernels: dict[str, Kernel] = {}
        # CPUs gained the extensions in this order, so each has all those before its latest.
        gained = [each for each in reversed(EXTENSIONS.get(basic.isa, ())) if each not in basic.features]
        for count in range(len(gained) + 1):
            target = basic._replace(features=(*basic.features, *gained[:count]))
            schedules = schedules_of(plan, target, threads)
            if basic.isa == "sse" and (avx2 := next((each for each in targets if each.isa == "avx2"), None)):
                schedules = _transforming_as(avx2, schedules, threads)
            texts = {module.text(): module.symbol for module in modules_of(schedules)}
            if count and texts.keys() == {kernel.text for kernel in variants[-1].kernels}:
                continue
            for text, symbol in texts.items():
                kernels.setdefault(text, Kernel(symbol, f"{symbol}.{count}", text, target))
            image = translate(plan, schedules)
            variants.append(Scheduled(target, image, [kernels[x] for x in texts], wanted_by(image, plan, schedules)))
    return variants[::-1]


def _transforming_as(other: Target, schedules: Mapping[Step, Schedule], threads: int) -> dict[Step, Schedule]:
    """With the Winograd transforms that another target picks, whose weights then serve both."""
    changed: dict[Schedule, Schedule] = {}
    for each in dict.fromkeys(schedules.values()):
        if type(each) is WinogradSchedule and (side := best_side(each.kernel, other, threads)):
            changed[each] = WinogradSchedule(each.kernel, each.target, side, threads)
    return {step: changed.get(schedule, schedule) for step, schedule in schedules.items()}
