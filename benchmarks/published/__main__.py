"""python -m benchmarks.published [WORKLOAD ...]

Each module of this package lists `WORKLOADS`: functions that write a model into a folder, and give its `Workload`.
Each engine has its own process and default settings. Rounds are interleaved, and each engine's best median counts.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import hybrid as hy
from benchmarks import published
from benchmarks.published import Workload, _engines
from benchmarks.races import best_times
from benchmarks.tables import duration, header, row
from benchmarks.workloads import FOLDER


def _timed(engine: ProcessPoolExecutor, budget: float) -> float:
    return engine.submit(_engines.seconds, budget).result()


def race(workload: Workload, options: argparse.Namespace) -> tuple[float, float, float]:
    """The mean time of a call for hybrid and for ONNX Runtime, and hybrid's error."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as peer:
        expected = peer.submit(_engines.load, "oracle", workload, options.threads).result()
        peer.submit(_engines.load, "onnxruntime", workload, options.threads).result()
        error = _engines.error(ours.submit(_engines.load, "hybrid", workload, options.threads).result(), expected)
        if not error < workload.tolerance:
            sys.exit(f"{workload.model.name}: the outputs differ from ONNX Runtime's by {error:.1e}")
        timers = {"ours": partial(_timed, ours), "peer": partial(_timed, peer)}
        times = best_times(timers, options.rounds, options.seconds)
    return times["ours"], times["peer"], error


def main() -> None:
    workloads: dict[str, Callable[[Path], Workload]] = {}
    for module in pkgutil.iter_modules(published.__path__):
        if not module.name.startswith("_"):
            workloads |= importlib.import_module(f"{published.__name__}.{module.name}").WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", help=f"the starts of any of {', '.join(workloads)}")
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--threads", type=int, default=hy.cpu.default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    options = parser.parse_args()
    if not (chosen := [name for name in workloads if name.startswith(tuple(options.what or [""]))]):
        parser.error(f"no such workload: {', '.join(options.what)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    options.models.mkdir(parents=True, exist_ok=True)
    print(f"hybrid {hy.__version__}, {hy.cpu.default_isa()}, {options.threads} threads")
    header("Workload", "hybrid", "ONNX Runtime", "Ratio", "Error")
    ratios = []
    for name in chosen:
        ours, peer, error = race(workloads[name](options.models), options)
        ratios.append(peer / ours)
        row(name, duration(ours), duration(peer), f"{ratios[-1]:.2f}x", f"{error:.0e}")
    row("geometric mean", "", "", f"{geometric_mean(ratios):.2f}x", "")


if __name__ == "__main__":
    main()
