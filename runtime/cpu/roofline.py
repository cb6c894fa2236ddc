"""Measures the CPU's limits with native loops that only multiply and add, or only read."""

from __future__ import annotations

import ctypes
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from hybrid.codegen.cpu.llvm.dot_products import parts_of
from hybrid.codegen.cpu.llvm.emitter import Function, Value, module
from hybrid.codegen.cpu.schedules.filter_gradient import FilterGradientSchedule
from hybrid.codegen.cpu.schedules.integer_winograd import IntegerWinogradSchedule
from hybrid.codegen.cpu.schedules.live_winograd import LiveWinogradSchedule
from hybrid.codegen.cpu.schedules.schedule import Schedule
from hybrid.codegen.cpu.schedules.winograd import WinogradSchedule
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.sizes import evaluate
from hybrid.runtime.base.profile import KernelTime, Roofline
from hybrid.runtime.cpu import jit, loader
from hybrid.runtime.cpu.memory import aligned_empty

_READ_STREAMS = 8
_SMALLEST_SHARE, _LARGEST_WORKING_SET = 1 << 14, 1 << 28
_ROUNDS, _ROUND_SECONDS = 3, 0.006
_DEPTHS = {"float32": 1, "bfloat16": 2, "int8": 4}  # the products that one lane adds up at a time


class _Probe(NamedTuple):
    """`void (ptr data, i64 count, i64 turns, ptr result)`: each turn reads `count` floats, or works in registers."""

    target: Target
    work: str  # "read", or the type to multiply

    @property
    def symbol(self) -> str:
        return f"roofline_{self.target.isa}_{self.work}_{self.chains}"

    @property
    def chains(self) -> int:
        """Independent sums, so that no instruction waits for the one before."""
        return _READ_STREAMS if self.work == "read" else self.target.registers - 4

    def text(self) -> str:
        f, lanes = Function(self.symbol, ["ptr", "i64", "i64", "ptr"]), self.target.lanes(float32)
        data, count, turns, result = f.parameters
        sums = [f.variable(chain, "i32" if self.work == "int8" else "float", lanes) for chain in range(self.chains)]
        factor = f.load(data, "float" if self.work == "float32" else "i32", lanes)
        for _ in f.loop(0, turns, carry=sums):
            if self.work == "read":
                for start in f.loop(0, count, lanes * self.chains, sums):
                    for chain, total in enumerate(sums):
                        total.value += f.load(f.at(f.at(data, start, "float"), chain * lanes, "float"), "float", lanes)
            else:
                for total in sums:
                    total.value = self._multiply_add(factor, total.value)
        f.store(reduce(Value.__add__, [total.value for total in sums]), result)
        return module([(f, None)], self.target.vector_bytes)

    def _multiply_add(self, factor: Value, total: Value) -> Value:
        """Operands need no picking apart here. One changes, or a product could leave the loop."""
        for part in parts_of(_DEPTHS[self.work], self.target):
            total = part.multiply_add(total.convert("bitcast", factor.element), factor, total)
        return total


def as_scheduled(launch: KernelTime, schedule: Schedule) -> KernelTime:
    """Winograd's method multiplies less and reads more weights. Counted as direct, it would pass the roofline."""
    if isinstance(schedule, IntegerWinogradSchedule):
        return launch._replace(flops=launch.flops // 4)
    if isinstance(schedule, LiveWinogradSchedule | FilterGradientSchedule):
        return launch._replace(flops=launch.flops * (schedule.side + 2) ** 2 // (9 * schedule.side**2))
    if not isinstance(schedule, WinogradSchedule):
        return launch
    weights = schedule.kernel.buffers[schedule.anchor.right.tag]
    more = evaluate(weights.length, {}) * weights.dtype.itemsize * (schedule.positions - 9) // 9
    flops = launch.flops * schedule.positions // (9 * schedule.side**2)
    return launch._replace(flops=flops, bytes=launch.bytes + more, weight_bytes=launch.weight_bytes + more)


@cache
def measure(target: Target, threads: int) -> Roofline:
    """The best of several rounds, on all threads at once."""
    read, products = _Probe(target, "read"), [_Probe(target, name) for name in _DEPTHS]
    jit.load([read, *products], target)
    largest = max(_LARGEST_WORKING_SET // threads, 1 << 22) // _SMALLEST_SHARE * _SMALLEST_SHARE
    data = aligned_empty((threads, largest // 4), np.dtype(np.float32))
    data.fill(0.5)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    result = ctypes.create_string_buffer(max(target.vector_bytes, 4))
    with ThreadPoolExecutor(threads) as workers:

        def rate(probe: _Probe, count: int = 0) -> float:
            native = signature(loader.address(probe.symbol))
            return _best_rate(workers, threads, lambda n, turns: native(data[n].ctypes.data, count, turns, result))

        peaks, bandwidths = dict.fromkeys(_DEPTHS, 0.0), []
        for size in (*(size for n in range(8) if (size := _SMALLEST_SHARE << 2 * n) < largest // 2), largest):
            bandwidths.append((size * threads, rate(read, size // 4) * size))
            for each in products:  # again and again, so that a busy moment does not lower the roof
                flops_per_turn = each.chains * target.lanes(float32) * 2 * _DEPTHS[each.work]
                peaks[each.work] = max(peaks[each.work], rate(each) * flops_per_turn)
    return Roofline(peaks, tuple(bandwidths))


def _best_rate(workers: ThreadPoolExecutor, threads: int, run: Callable[[int, int], object]) -> float:
    """Turns per second of all threads together. `run` takes a thread's number and a count of turns."""
    ready = threading.Barrier(threads)
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

    def span(thread: int, turns: int) -> tuple[float, float]:
        if cores:  # Linux can leave threads that wake each other on one core, which would halve every figure
            os.sched_setaffinity(0, cores[thread % len(cores) :: threads])
        ready.wait()
        start = time.perf_counter()
        run(thread, turns)
        return start, time.perf_counter()

    best, turns, rounds = 0.0, 1, 0
    while rounds < _ROUNDS:
        starts, ends = zip(*workers.map(span, range(threads), [turns] * threads), strict=True)
        seconds = max(ends) - min(starts)
        best = max(best, turns * threads / seconds)
        rounds += min(end - start for start, end in zip(starts, ends, strict=True)) > _ROUND_SECONDS / 2
        turns = math.ceil(best / threads * _ROUND_SECONDS)
    return best
