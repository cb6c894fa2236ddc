"""Inference on the GPU, beside ONNX Runtime's WebGPU provider.

    python -m venv build/peer && build/peer/bin/pip install onnxruntime-webgpu
    python -m benchmarks.gpu --peer build/peer/bin/python [--half] [WORKLOAD ...]

A call takes arrays and gives arrays, so both transfers count. Each engine has its own process. Rounds are
interleaved, and each engine's best median counts. Float32 outputs must be within 1e-4 of ONNX Runtime's on
the CPU, as a share of the largest. Where there are several adapters, VK_ICD_FILENAMES gives both engines one.
"""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import hybrid as hy
from benchmarks.races import TOLERANCE, best_times, cpu_engine, error, running
from benchmarks.tables import duration, header, row
from benchmarks.workloads import FOLDER, GROUPS, prepare

WORKLOADS = ["mlp.b256", "minilm.b1s16", "minilm.b1s128", "mobilenetv2.b1"]
OURS, HALF, PEER = "hybrid:float32", "hybrid:float16", "onnxruntime"
HALF_TOLERANCE = 5e-2


def race(workload: str, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """For each engine its time, its error, and what it says about itself."""
    prepare(options.models, workload)
    with cpu_engine("onnxruntime", hy.cpu.default_threads()) as oracle:
        oracle.load(options.models, workload)
        reference = oracle.output()
    pythons = {OURS: sys.executable, HALF: options.half and sys.executable, PEER: options.peer}
    engines, results = {}, {}
    with ExitStack() as stack:
        for name, python in pythons.items():
            if python:
                engine = engines[name] = stack.enter_context(running("benchmarks.gpu_engine", name, python=python))
                results[name] = engine.load(options.models, workload) | {"error": error(engine.output(), reference)}
                if not results[name]["error"] < (HALF_TOLERANCE if name == HALF else TOLERANCE):
                    sys.exit(f"{workload}: {name} differs from ONNX Runtime on the CPU by {results[name]['error']:.0e}")
        times = best_times({name: each.seconds for name, each in engines.items()}, options.rounds, options.seconds)
    return {name: facts | {"seconds": times[name]} for name, facts in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--peer", help="a Python that has onnxruntime-webgpu; without it, hybrid runs alone")
    parser.add_argument("--half", action="store_true", help='also time precision="float16"')
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    options = parser.parse_args()
    if unknown := set(options.workloads).difference(*GROUPS.values()):
        parser.error(f"no such workload: {', '.join(unknown)}")
    adapter = hy.gpu.adapter()
    print(f"hybrid {hy.__version__} on {adapter.name} ({adapter.backend}, {adapter.driver})")
    if not adapter.is_hardware:
        print("This is a software driver: its times are a CPU's, not a GPU's.")
    titles = ["ONNX Runtime", "Ratio"] * bool(options.peer) + ["float16", "MB moved", "Error"] * options.half
    header("Workload", "Dispatches", "MB moved", "Error", "hybrid", *titles)
    ratios = []
    for workload in options.workloads:
        results = race(workload, options)
        ours = results[OURS]
        cells = [ours["dispatches"], f"{ours['bytes'] / 1e6:.1f}", f"{ours['error']:.0e}", duration(ours["seconds"])]
        if peer := results.get(PEER):
            ratios.append(peer["seconds"] / ours["seconds"])
            cells += [duration(peer["seconds"]), f"{ratios[-1]:.2f}x"]
        if half := results.get(HALF):
            cells += [duration(half["seconds"]), f"{half['bytes'] / 1e6:.1f}", f"{half['error']:.0e}"]
        row(workload.replace(".", " "), *cells)
    if ratios:
        print(f"\nGeometric mean against ONNX Runtime {peer['version']}: {geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
