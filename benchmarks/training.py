"""One training step on the CPU, beside PyTorch eager and torch.compile.

    python -m benchmarks.training [mlp cnn gpt]

Each engine has its own process, and starts from the same weights with an empty cache of our kernels.
Rounds are interleaved, and each engine's best median counts. The first losses must follow PyTorch's.
torch.compile needs a C++ compiler. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.training_models import WORKLOADS, build, make_step

OURS = ("eager", "jit")
PEERS = ("torch", "torch fused Adam", "torch.compile model", "torch.compile step")
CHECKED_STEPS, TOLERANCE = 5, 1e-3
_SETTLE_SECONDS = 0.1  # for the last engine's threads to stop spinning


def prepared(engine: str, workload: str, weights: str, threads: int) -> Callable[[], float]:
    """A function that takes a step and gives the loss. All peers but plain PyTorch use its fused Adam."""
    if engine in OURS:
        import hybrid as lib
    else:
        import torch as lib

        lib.set_num_threads(threads)
    model, x, y = build(workload, lib)
    model.load_state_dict({name: lib.tensor(value) for name, value in np.load(weights).items()})
    if engine == "torch.compile model":
        model = lib.compile(model)
    step = make_step(lib, model, **({} if engine in (*OURS, "torch") else {"fused": True}))
    if engine in ("jit", "torch.compile step"):
        step = lib.jit(step) if engine == "jit" else lib.compile(step)
    x, y = lib.tensor(x), lib.tensor(y)
    return lambda: step(x, y).item()


def timed(step: Callable[[], float]) -> tuple[float, float]:
    start = time.perf_counter()
    loss = step()
    return time.perf_counter() - start, loss


def serve(engine: str, workload: str, weights: str, threads: str) -> None:
    """Reports the first steps, and then a median for each time budget on standard input."""
    step = prepared(engine, workload, weights, int(threads))
    print(json.dumps([timed(step) for _ in range(CHECKED_STEPS)]), flush=True)
    for budget in sys.stdin:
        samples, deadline = [], time.perf_counter() + float(budget)
        while len(samples) < 5 or time.perf_counter() < deadline:
            samples.append(timed(step)[0])
        print(statistics.median(samples), flush=True)


def reply(process: subprocess.Popen[str]) -> Any:
    if not (line := process.stdout.readline()):
        sys.exit(f"{process.args[-4]} failed on {process.args[-3]}")
    return json.loads(line)


def race(workload: str, options: argparse.Namespace) -> tuple[dict[str, float], dict[str, float], float]:
    """Each engine's step and first step, and our largest relative difference from PyTorch's losses."""
    import torch

    torch.manual_seed(0)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        np.savez(folder / "weights.npz", **{k: v.numpy() for k, v in build(workload, torch)[0].state_dict().items()})
        processes, starts = {}, {}
        for engine in (*OURS, *options.peers):
            arguments = ["--serve", engine, workload, str(folder / "weights.npz"), str(options.threads)]
            settings = {"HYBRID_CACHE_DIR": str(folder / engine), "OMP_NUM_THREADS": str(options.threads)}
            processes[engine] = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "benchmarks.training", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | settings,
                )
            )
            starts[engine] = np.array(reply(processes[engine]))
        errors = {engine: np.abs(each[:, 1] / starts["torch"][:, 1] - 1).max() for engine, each in starts.items()}
        if not all(error < TOLERANCE for error in errors.values()):
            sys.exit(f"{workload}: losses differ from PyTorch's: {errors}")
        times = dict.fromkeys(processes, float("inf"))
        for _ in range(options.rounds):
            for engine, process in processes.items():
                time.sleep(_SETTLE_SECONDS)
                print(options.seconds, file=process.stdin, flush=True)
                times[engine] = min(times[engine], reply(process))
    return times, {engine: each[0, 0] for engine, each in starts.items()}, max(errors[engine] for engine in OURS)


def main() -> None:
    import hybrid as hy

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--threads", type=int, default=hy.cpu.default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    parser.add_argument("--no-compile", dest="peers", action="store_const", const=PEERS[:2], default=PEERS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    print(f"hybrid {hy.__version__}, {hy.cpu.default_isa()}, {options.threads} threads; times in ms\n")
    titles = ["Workload", *OURS, *options.peers, "eager vs torch", "jit vs the fastest", "First jit step", "Error"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for workload in options.workloads:
        times, firsts, error = race(workload, options)
        ratios = times["torch"] / times["eager"], min(times[peer] for peer in options.peers) / times["jit"]
        cells = [workload, *(f"{each * 1e3:.3g}" for each in times.values()), *(f"{each:.2f}x" for each in ratios)]
        print(f"| {' | '.join(cells)} | {firsts['jit']:.1f} s | {error:.0e} |", flush=True)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
