"""Inference on the GPU, beside ONNX Runtime's WebGPU provider.

    python -m venv build/peer && build/peer/bin/pip install onnxruntime-webgpu
    python -m benchmarks.gpu --peer build/peer/bin/python [--half] [WORKLOAD ...]

A call takes arrays and gives arrays, so both transfers count. Each engine has its own process. Rounds are
interleaved, and each engine's best median counts. Float32 outputs must be within 1e-4 of ONNX Runtime's on
the CPU, as a share of the largest. Where there are several adapters, VK_ICD_FILENAMES gives both engines one.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.inference import TOLERANCE, Engine, duration, header, row, started
from benchmarks.workloads import GROUPS, files, prepare

WORKLOADS = ["mlp.b256", "minilm.b1s16", "minilm.b1s128", "mobilenetv2.b1"]
OURS, HALF, PEER = "hybrid:float32", "hybrid:float16", "onnxruntime"
HALF_TOLERANCE = 5e-2


def race(workload: str, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """For each engine its time, its error, and what it says about itself."""
    prepare(options.models, workload)
    with started("onnxruntime", hy.cpu.default_threads()) as oracle:
        oracle.load(options.models, workload)
        reference = oracle.output()
    model, inputs = files(options.models, workload)
    pythons = {OURS: sys.executable, HALF: options.half and sys.executable, PEER: options.peer}
    engines, results = {}, {}
    with ExitStack() as stack:
        for name, python in pythons.items():
            if python:
                command = [python, "-m", "benchmarks.gpu_engine", name, workload]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                engine = engines[name] = Engine(stack.enter_context(process))
                facts = engine.ask(model=model, inputs=inputs)
                error = np.abs(engine.output() - reference).max() / np.abs(reference).max()
                if not error < (HALF_TOLERANCE if name == HALF else TOLERANCE):
                    sys.exit(f"{workload}: {name} differs from ONNX Runtime on the CPU by {error:.0e}")
                results[name] = {**facts, "error": error, "seconds": float("inf")}
        for _ in range(options.rounds):
            for name, engine in engines.items():
                results[name]["seconds"] = min(results[name]["seconds"], engine.ask(seconds=options.seconds))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--peer", help="a Python that has onnxruntime-webgpu; without it, hybrid runs alone")
    parser.add_argument("--half", action="store_true", help='also time precision="float16"')
    parser.add_argument("--models", type=Path, default=Path(os.environ.get("HYBRID_MODELS", "build/models")))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    options = parser.parse_args()
    if unknown := set(options.workloads).difference(*GROUPS.values()):
        parser.error(f"no such workload: {', '.join(unknown)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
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
