"""What this machine can run: instruction sets, how many threads, and how much memory."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from hybrid.codegen.cpu.driver.layout import MAX_THREADS
from hybrid.codegen.cpu.targets import EXTENSIONS, ISAS, VECTOR_TARGETS, Target, generic_target
from hybrid.ir.base.errors import ArgumentError, DeviceError
from hybrid.runtime.cpu.features import arm_features, x86_features

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_chosen_threads: int | None = None


@cache
def host_arch() -> str:
    """Of this process, which under emulation is not the machine's."""
    if sys.platform == "win32":
        import sysconfig

        name = sysconfig.get_platform().removeprefix("win-")
    else:
        name = os.uname().machine
    if name not in _ARCHITECTURES or sys.maxsize < 1 << 32:
        raise DeviceError(f"compiling for the CPU needs a 64-bit Python on x86-64 or AArch64, got {name}")
    return _ARCHITECTURES[name]


@cache
def host_targets() -> tuple[Target, ...]:
    """Best first."""
    arch = host_arch()
    features = x86_features() if arch == "x86_64" else arm_features()
    runnable = [each for each in VECTOR_TARGETS if each.arch == arch and all(map(features.get, each.features))]
    extended = (
        each._replace(features=(*each.features, *filter(features.get, EXTENSIONS.get(each.isa, ()))))
        for each in runnable
    )
    return (*extended, generic_target(arch))


def host_target(isa: str | None) -> Target:
    if isa is not None and isa not in ISAS:
        raise ArgumentError(f"isa: expected one of {', '.join(ISAS)}, got {isa!r}")
    for target in host_targets():
        if isa in (None, target.isa):
            return target
    raise DeviceError(f"this CPU cannot run {isa}; it has {', '.join(target.isa for target in host_targets())}")


def checked_threads(threads: int | None) -> int:
    """A user's count, or the default."""
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise ArgumentError(f"threads: expected None or a count from 1 to {MAX_THREADS}, got {threads!r}")
    return threads or default_threads()


def set_default_threads(threads: int) -> None:
    global _chosen_threads
    _chosen_threads = checked_threads(threads)


def default_threads() -> int:
    """The script's choice, else `OMP_NUM_THREADS`, else the cores that affinity and the container's quota allow."""
    if _chosen_threads:
        return _chosen_threads
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *cpu_quotas(Path("/")))


def cpu_quotas(root: Path) -> list[int]:
    """The quota, in whole cores, of each Linux control group that this process is in."""
    quotas = []
    for folder in _control_groups(root, "cpu"):
        text = " ".join(_read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if len(words := text.split()) == 2 and words[0].isdecimal():
            quotas.append(max(int(words[0]) // int(words[1]), 1))
    return quotas


@cache
def memory_bytes(root: Path = Path("/")) -> float:
    """The most that this process can have. The system may promise more, and then kill the process that uses it."""
    if sys.platform == "win32":  # which promises only what it has
        return math.inf
    names = "memory.max", "memory.limit_in_bytes"
    limits = (_read(folder / name).strip() for folder in _control_groups(root, "memory") for name in names)
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdecimal, limits))])


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
