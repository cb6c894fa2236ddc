"""Kernels to LLVM IR, with explicit vectors."""

from __future__ import annotations

from hybrid.codegen.cpu.attention import AttentionSchedule
from hybrid.codegen.cpu.contraction import ContractionSchedule
from hybrid.codegen.cpu.loops import LoopsSchedule
from hybrid.codegen.cpu.schedule import Schedule
from hybrid.codegen.cpu.sequential import ScanSchedule, ScatterSchedule, SortSchedule
from hybrid.codegen.cpu.targets import Target
from hybrid.codegen.cpu.transposes import TransposeSchedule, crossed_axes
from hybrid.codegen.cpu.winograd import WinogradSchedule, best_side
from hybrid.ir import kernel as k

_SCHEDULES: dict[type, type[Schedule]] = {
    k.Loops: LoopsSchedule,
    k.Contraction: ContractionSchedule,
    k.Attention: AttentionSchedule,
    k.Scan: ScanSchedule,
    k.Sort: SortSchedule,
    k.Scatter: ScatterSchedule,
}


def schedule_for(kernel: k.Kernel, target: Target, threads: int) -> Schedule:
    if side := best_side(kernel, target, threads):
        return WinogradSchedule(kernel, target, side)
    if axes := crossed_axes(kernel, target):
        return TransposeSchedule(kernel, target, *axes)
    return _SCHEDULES[type(kernel.anchor)](kernel, target)
