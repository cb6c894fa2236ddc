"""Training steps and small eager work on the CPU, beside PyTorch eager and torch.compile.

    python -m benchmarks.training [--no-compile] [steps real small, or single rows such as gpt]

Each engine has its own process, and starts from the same weights with an empty cache of our kernels.
Rounds are interleaved, and each engine's best median counts. The first losses must follow PyTorch's.
torch.compile needs a C++ compiler. Memory is read from Linux's /proc. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.races import best_times, running
from benchmarks.tables import header, row
from benchmarks.training_models import REAL_MODELS, WORKLOADS, build, make_step
from benchmarks.training_small_work import SMALL_WORK

OURS = ("eager", "jit")
PEERS = ("torch", "torch fused Adam", "torch.compile model", "torch.compile step")
TABLES = {"steps": WORKLOADS, "real": REAL_MODELS, "small": tuple(SMALL_WORK)}
CHECKED_STEPS, TOLERANCE = 5, 1e-3
_REAL_MODELS_RATE = 1e-5  # Adam's first steps follow a gradient's sign, so a deep model soon magnifies rounding


class Result(NamedTuple):
    seconds: float
    first_seconds: float
    grown_bytes: float  # from before the first step to the peak
    error: float  # the largest relative difference from PyTorch's losses


def prepared(engine: str, workload: str, weights: str, threads: int) -> Callable[[], Any]:
    """A function that takes a step and gives the loss. All peers but plain PyTorch use its fused Adam."""
    if engine in OURS:
        import hybrid as lib
    else:
        import torch as lib

        lib.set_num_threads(threads)
    if workload in SMALL_WORK:
        return SMALL_WORK[workload](lib)
    model, x, y = build(workload, lib)
    model.load_state_dict({name: lib.tensor(value) for name, value in np.load(weights).items()})
    if engine == "torch.compile model":
        model = lib.compile(model)
    options = {"lr": _REAL_MODELS_RATE} if workload in REAL_MODELS else {}
    step = make_step(lib, model, **options, **({} if engine in (*OURS, "torch") else {"fused": True}))
    if engine in ("jit", "torch.compile step"):
        step = lib.jit(step) if engine == "jit" else lib.compile(step)
    x, y = lib.tensor(x), lib.tensor(y)
    return lambda: step(x, y)


def timed(step: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = step()
    return time.perf_counter() - start, result


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def serve(engine: str, workload: str, weights: str, threads: str) -> None:
    """Answers the first request with the first steps, and each later one with a median."""
    step = prepared(engine, workload, weights, int(threads))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from what is resident now
    before, firsts = _peak_bytes(), []
    for _ in range(CHECKED_STEPS):
        seconds, result = timed(step)
        firsts.append((seconds, float(np.linalg.norm(result.detach().numpy()))))
    input()
    print(json.dumps([firsts, _peak_bytes() - before]), flush=True)
    for line in sys.stdin:
        samples, deadline = [], time.perf_counter() + json.loads(line)["seconds"]
        while time.perf_counter() < deadline:
            samples.append(timed(step)[0])
        print(statistics.median(samples), flush=True)


def race(workload: str, engines: Sequence[str], options: argparse.Namespace) -> dict[str, Result]:
    import torch

    torch.manual_seed(0)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if workload not in SMALL_WORK:
            np.savez(folder / "weights", **{k: v.numpy() for k, v in build(workload, torch)[0].state_dict().items()})
        processes, starts, grown = {}, {}, {}
        for engine in engines:
            arguments = "--serve", engine, workload, folder / "weights.npz", options.threads
            settings = {"HYBRID_CACHE_DIR": str(folder / engine), "OMP_NUM_THREADS": str(options.threads)}
            processes[engine] = stack.enter_context(running("benchmarks.training", *arguments, **settings))
            firsts, grown[engine] = processes[engine].ask()
            starts[engine] = np.array(firsts)
        expected = starts["torch"][:, 1]
        errors = {name: (abs(each[:, 1] - expected) / (expected + 1e-30)).max() for name, each in starts.items()}
        if not all(error < TOLERANCE for error in errors.values()):
            sys.exit(f"{workload}: losses differ from PyTorch's: {errors}")
        times = best_times({name: each.seconds for name, each in processes.items()}, options.rounds, options.seconds)
    return {engine: Result(times[engine], starts[engine][0, 0], grown[engine], errors[engine]) for engine in engines}


def print_steps(workloads: Sequence[str], options: argparse.Namespace) -> None:
    comparisons = "eager vs torch", "jit vs the fastest", "First jit step", "Memory growth, eager / torch", "Error"
    header("Step, in ms", *OURS, *options.peers, *comparisons)
    leads = []
    for workload in workloads:
        results = race(workload, (*OURS, *options.peers), options)
        eager, jit, torch = results["eager"], results["jit"], results["torch"]
        leads.append(min(results[peer].seconds for peer in options.peers) / jit.seconds)
        row(
            workload,
            *(f"{each.seconds * 1e3:.4g}" for each in results.values()),
            f"{torch.seconds / eager.seconds:.2f}x",
            f"{leads[-1]:.2f}x",
            f"{jit.first_seconds:.1f} s",
            f"{eager.grown_bytes / 1e6:.0f} / {torch.grown_bytes / 1e6:.0f} MB",
            f"{max(eager.error, jit.error):.0e}",
        )
    print(f"\njit vs the fastest, in geometric mean: {statistics.geometric_mean(leads):.2f}x")


def print_small_work(workloads: Sequence[str], options: argparse.Namespace) -> None:
    header("Small work, in us", "eager", "torch", "eager vs torch", "Error")
    for workload in workloads:
        eager, torch = race(workload, ("eager", "torch"), options).values()
        times = (f"{each.seconds * 1e6:.0f}" for each in (eager, torch))
        row(workload, *times, f"{torch.seconds / eager.seconds:.2f}x", f"{eager.error:.0e}")


def main() -> None:
    import hybrid as hy

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(TABLES))
    parser.add_argument("--threads", type=int, default=hy.cpu.default_threads())
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each engine in each round; at least one step")
    parser.add_argument("--no-compile", dest="peers", action="store_const", const=PEERS[:2], default=PEERS)
    options = parser.parse_args()
    if unknown := set(options.workloads).difference(TABLES, *TABLES.values()):
        parser.error(f"no such workload: {', '.join(unknown)}")
    print(f"hybrid {hy.__version__}, {hy.cpu.default_isa()}, {options.threads} threads")
    for table, rows in TABLES.items():
        if chosen := [name for name in rows if {name, table} & set(options.workloads)]:
            (print_small_work if table == "small" else print_steps)(chosen, options)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
