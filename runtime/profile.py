"""Where a call's time goes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hybrid.ir.plan import Step
from hybrid.ir.sizes import evaluate


class KernelTime(NamedTuple):
    kernel: Step
    seconds: float
    flops: int
    bytes: int  # of all the buffers that it uses


class Profile(NamedTuple):
    kernels: tuple[KernelTime, ...]

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.kernels)

    def __repr__(self) -> str:
        lines = [f"{'us':>10} {'share':>6} {'GFLOP/s':>8} {'GB/s':>7}  kernel"]
        for kernel, seconds, flops, size in self.kernels:
            rates = f"{flops / seconds / 1e9:8.1f} {size / seconds / 1e9:7.1f}" if seconds else " " * 16
            lines.append(f"{seconds * 1e6:10.1f} {seconds / (self.seconds or 1):6.1%} {rates}  {kernel}")
        return "\n".join([*lines, f"{self.seconds * 1e6:10.1f} in all"])


def profile_of(timed: Iterable[tuple[Step, Mapping[str, int], float]]) -> Profile:
    """Adds up launches, each with its dimensions and seconds, by step."""
    totals: dict[Step, KernelTime] = {}
    for step, dims, seconds in timed:
        size = sum(evaluate(buffer.length, dims) * buffer.dtype.itemsize for buffer in step.kernel.buffers)
        before = totals.get(step, KernelTime(step, 0.0, 0, 0))
        flops = before.flops + evaluate(step.kernel.flops, dims)
        totals[step] = KernelTime(step, before.seconds + seconds, flops, before.bytes + size)
    return Profile(tuple(totals.values()))
