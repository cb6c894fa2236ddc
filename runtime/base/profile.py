"""Where a call's time goes, and how close each kernel comes to what the machine can do."""

from __future__ import annotations

import json
import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from hybrid.ir.base.sizes import evaluate, leaves
from hybrid.ir.base.text import Table, quantity
from hybrid.ir.kernel.kernels import Attention, Contraction, Kernel, extent
from hybrid.ir.plan.steps import Step
from hybrid.runtime.base.files import replacing


class Roofline(NamedTuple):
    """A device's measured limits."""

    peaks: Mapping[str, float]  # operations per second, by the type of a product's operands
    bandwidths: tuple[tuple[int, float], ...]  # working sets in bytes, smallest first, and the bytes read per second

    def precision(self, kernel: Kernel) -> str:
        """Which of `peaks` holds for the kernel. Types that were not measured count as float32."""
        match kernel.anchor:
            case Contraction(right=right) if right.dtype.name in self.peaks:
                return right.dtype.name
            case Attention(narrow=True):
                return max("float32", "bfloat16", key=self.peaks.__getitem__)
        return "float32"

    def bandwidth(self, working_set: float) -> float:
        """Of the nearest smaller working set, so that it errs on the fast side."""
        return next((rate for size, rate in reversed(self.bandwidths) if size <= working_set), self.bandwidths[0][1])


class KernelTime(NamedTuple):
    """One kernel's part of a call, summed over its launches."""

    kernel: Step
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0  # that it reads and writes, each counted once
    weight_bytes: int = 0  # the constants among them
    launches: int = 0


@dataclass(frozen=True, repr=False)
class Profile:
    """The time and the work of each kernel in one call. It prints as a table.

    `kernels` has an entry for each of `program.kernels`. One that had nothing to do has no launches.
    """

    kernels: tuple[KernelTime, ...]
    _measure_roofline: Callable[[], Roofline]

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(each.seconds for each in self.kernels)

    @cached_property
    def roofline(self) -> Roofline:
        """The device's peak rates of arithmetic and of reading, measured on first use."""
        return self._measure_roofline()

    def rows(self) -> list[dict[str, Any]]:
        """Each kernel's figures as plain data.

        `flops` are those that it executes. Its limits are `peak`, the FLOP/s of its `precision`, and `bandwidth`, the
        bytes per second that the caches allow it. `bound` says which limit takes longer, and `roofline` is that least
        possible time as a share of its time.
        """
        roofline, total = self.roofline, self.seconds
        # All the other weights pass through the caches before a kernel meets its own again.
        for_weights = roofline.bandwidth(sum(each.weight_bytes / max(each.launches, 1) for each in self.kernels))
        rows = []
        for number, (step, seconds, flops, size, weight_bytes, launches) in enumerate(self.kernels):
            precision, bandwidth = roofline.precision(step.kernel), roofline.bandwidth(size / max(launches, 1))
            if weight_bytes:
                bandwidth = min(bandwidth, for_weights * (size / weight_bytes))
            computing, moving = flops / roofline.peaks[precision], size / bandwidth
            per_second = 1 / seconds if seconds > 0 else 0.0
            rows.append(
                {
                    "kernel": number,
                    "name": step.name,
                    "module": step.origin.module,
                    "source": step.origin.without_folders().source,
                    "launches": launches,
                    "seconds": seconds,
                    "share": seconds / (total or 1),
                    "flops": flops,
                    "bytes": size,
                    "flops_per_second": flops * per_second,
                    "bytes_per_second": size * per_second,
                    "precision": precision,
                    "peak": roofline.peaks[precision],
                    "bandwidth": bandwidth,
                    "roofline": max(computing, moving) * per_second,
                    "bound": "compute" if computing > moving else "memory",
                }
            )
        return rows

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the kernels end to end in Chrome's trace format, which Perfetto opens."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": 1, "args": {"name": "call"}}
        ]
        start = 0
        for row in self.rows():
            length = round(row["seconds"] * 1e9)  # in whole nanoseconds, or rounding would make neighbours overlap
            span = {"ph": "X", "name": row["name"], "pid": 1, "tid": 1, "ts": start / 1000, "dur": length / 1000}
            events += [{**span, "args": row}] if row["launches"] else []
            start += length
        with replacing(path) as stream:
            stream.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode())

    def _table(self) -> tuple[Table, str]:
        rows = self.rows()
        cells = (
            (
                row["kernel"],
                row["launches"],
                f"{row['seconds'] * 1e6:.1f}",
                f"{row['share']:.1%}",
                f"{row['flops_per_second'] / 1e9:.1f}",
                f"{row['bytes_per_second'] / 1e9:.1f}",
                f"{row['roofline']:.0%}",
                row["bound"],
                row["name"],
                row["module"] or row["source"],
            )
            for row in rows
        )
        peaks = {row["precision"]: f"{quantity(row['peak'], 'FLOP/s')} in {row['precision']}, " for row in rows}
        footer = (
            f"{quantity(self.seconds, 's')} in all, at {sum(row['roofline'] * row['share'] for row in rows):.0%} of "
            f"the roofline: {''.join(peaks.values())}{quantity(self.roofline.bandwidth(math.inf), 'B/s')} from memory"
        )
        return Table(
            (">#", ">launches", ">us", ">share", ">GFLOP/s", ">GB/s", ">roofline", "bound", "kernel", "where"), cells
        ), footer

    def __repr__(self) -> str:
        return "\n".join(map(str, self._table()))

    def _repr_html_(self) -> str:
        table, footer = self._table()
        return table.html(footer)


def launch_time(step: Step, dims: Mapping[str, int], seconds: float, stored: Kernel | None = None) -> KernelTime:
    """`stored` is the step's kernel with the types that its buffers have on the device, where those differ."""
    kernel = stored or step.kernel
    points: Counter[int] = Counter()  # a lookup in a large table touches few of its rows
    for slot, offset in kernel.accesses:
        points[slot] += evaluate(extent(*(atom for atom in leaves(offset) if atom.kind == "var")), dims)
    sizes = [min(points[n], evaluate(each.length, dims)) * each.dtype.itemsize for n, each in enumerate(kernel.buffers)]
    weights = sum(size for size, buffer in zip(sizes, kernel.buffers, strict=True) if buffer.constant)
    return KernelTime(step, seconds, evaluate(kernel.flops, dims), sum(sizes), weights, 1)


def profile_of(steps: Iterable[Step], launches: Iterable[KernelTime], roofline: Callable[[], Roofline]) -> Profile:
    """Adds up the launches by step."""
    totals = {step: KernelTime(step) for step in steps}
    for launch in launches:
        add_launch(totals, launch)
    return Profile(tuple(totals.values()), roofline)


def add_launch(totals: dict[Step, KernelTime], launch: KernelTime) -> None:
    step, *figures = launch
    _, *before = totals.get(step, KernelTime(step))
    totals[step] = KernelTime._make([step, *map(operator.add, before, figures)])
