"""The CPU's part of the compile pipeline."""

from __future__ import annotations

from hybrid.codegen.cpu.passes.precision import PRECISIONS
from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.base.backend import Backend, Options
from hybrid.runtime.cpu.executable import CpuExecutable
from hybrid.runtime.cpu.host import checked_threads, host_target
from hybrid.runtime.cpu.planning import cpu_passes, held, plan_of


def _settle(options: Options) -> Options:
    _, isa, threads, precision = options
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision: expected one of {', '.join(PRECISIONS)} on the CPU, got {precision!r}")
    return options._replace(isa=host_target(isa).isa, threads=checked_threads(threads))


CPU = Backend(_settle, cpu_passes, lambda lowered, options: CpuExecutable(plan_of(lowered, options), options), held)
