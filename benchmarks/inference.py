"""Inference on the CPU, beside ONNX Runtime and OpenVINO.

python -m benchmarks.inference [SECTION | WORKLOAD ...]

The sections are small, matmul, rows, models, others, bfloat16, int8, avx2, targets, startup and compiling.

Each engine has its own process. Rounds are interleaved, and each engine's best median counts. Outputs
must be within 1e-4 of ONNX Runtime's, as a share of the largest. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import hybrid as hy
from benchmarks.races import TOLERANCE, best_times, cpu_engine, error
from benchmarks.startup import PEER, WAYS, starts
from benchmarks.tables import duration, header, row
from benchmarks.workloads import FOLDER, GROUPS, files, prepare

TRANSFORMERS = [each for each in GROUPS["models"] if each.startswith(("minilm", "dinov2", "distilgpt2"))]


def race(names: Sequence[str], workload: str, options: argparse.Namespace) -> tuple[list[float], list[float]]:
    """Each engine's time, and its largest difference from ONNX Runtime in float32 as a share of the largest output."""
    prepare(options.models, workload)
    with ExitStack() as stack:
        engines = {name: stack.enter_context(cpu_engine(name, options.threads)) for name in {*names, "onnxruntime"}}
        for engine in engines.values():
            engine.load(options.models, workload)
        reference = engines["onnxruntime"].output()
        errors = {name: error(engines[name].output(), reference) for name in names}
        if not all(each < TOLERANCE or name.endswith(("bfloat16", "int8")) for name, each in errors.items()):
            sys.exit(f"{workload}: outputs differ from ONNX Runtime's: {errors}")
        times = best_times({name: engines[name].seconds for name in names}, options.rounds, options.seconds)
    return list(times.values()), list(errors.values())


def limit(workload: str, options: argparse.Namespace) -> float:
    with cpu_engine("hybrid", options.threads) as engine:
        engine.load(options.models, workload)
        return engine.ask(limit=True)


def compare(workloads: Sequence[str], options: argparse.Namespace) -> None:
    peers = ("ONNX Runtime", "OpenVINO", "vs ONNX Runtime", "vs the faster")
    header("Workload", "hybrid", *peers, "Of the limit", "Error")
    ratios, measured = [], {}
    for workload in workloads:
        times, errors = race(["hybrid", "onnxruntime", "openvino"], workload, options)
        measured[workload] = times
        ratios.append([times[1] / times[0], min(times[1:]) / times[0]])
        figures = *(f"{ratio:.2f}x" for ratio in ratios[-1]), f"{limit(workload, options) / times[0]:.0%}"
        row(workload.replace(".", " "), *map(duration, times), *figures, f"{errors[0]:.0e}")
    if len(workloads) > 3:
        means = (f"{geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
        row("geometric mean", "", "", "", *means, "", "")
    if options.chart and workloads == GROUPS["models"]:
        from benchmarks.chart import draw

        draw(measured, f"Inference in float32 on {options.threads} threads, {hy.cpu.default_isa()}", options.chart)


def duel(ours: str, peer: str, workloads: Sequence[str], options: argparse.Namespace) -> None:
    if not (workloads := [each for each in workloads if options.only in each]):
        return
    header("Workload", ours.replace(":", " "), peer.replace(":", " "), "Ratio", "Error", "The peer's")
    ratios = []
    for workload in workloads:
        times, errors = race([ours, peer], workload, options)
        ratios.append(times[1] / times[0])
        row(workload.replace(".", " "), *map(duration, times), f"{ratios[-1]:.2f}x", *(f"{e:.1e}" for e in errors))
    row("geometric mean", "", "", f"{geometric_mean(ratios):.2f}x", "", "")


def bfloat16(options: argparse.Namespace) -> None:
    duel("hybrid:bfloat16", "openvino:bfloat16", GROUPS["models"], options)


def int8(options: argparse.Namespace) -> None:
    duel("hybrid:int8", "onnxruntime:int8", TRANSFORMERS, options)
    duel("hybrid:int8", "hybrid", [each for each in GROUPS["models"] if each not in TRANSFORMERS], options)


def avx2(options: argparse.Namespace) -> None:
    """Every engine sees a CPU with AVX2 and no VNNI. This needs Linux and a C compiler."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("avx2_only.c"), Path(folder, "avx2_only.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        with mock.patch.dict(os.environ, LD_PRELOAD=str(library)):
            compare([each for each in GROUPS["models"] if options.only in each], options)
            duel("hybrid:int8", "onnxruntime:int8", TRANSFORMERS, options)


def targets(options: argparse.Namespace) -> None:
    isas = hy.cpu.supported_isas()
    header("Target", "mlp b256")
    for isa, seconds in zip(isas, race([f"hybrid:float32:{isa}" for isa in isas], "mlp.b256", options)[0], strict=True):
        row(isa, duration(seconds))


def startup(options: argparse.Namespace) -> None:
    """Times with a warm cache are shares of ONNX Runtime's. Peak memory is that of the first start from .onnx."""
    header("Workload", *WAYS, ".onnx, empty cache", "Peak memory", "ONNX Runtime's")
    for workload in (x for x in GROUPS["models"] if x.endswith(("b1", "b1s128", "b1s64")) and options.only in x):
        cold, best = starts(workload, options)
        peer = best.pop(PEER)
        if not all(error(x.result, peer.result) < TOLERANCE for x in best.values()):
            sys.exit(f"{workload}: an output differs from ONNX Runtime's")
        shares = (f"{each.seconds / peer.seconds:.2f}x" for each in best.values())
        megabytes = (f"{each.peak_bytes / 1e6:.0f} MB" for each in (cold, peer))
        row(workload.replace(".", " "), f"{peer.seconds:.2f} s", *shares, f"{cold.seconds:.2f} s", *megabytes)


_TIMED_COMPILE = """
import sys, time, hybrid
graph, start = hybrid.onnx.load(sys.argv[1]), time.perf_counter()
hybrid.compile(graph)
print(time.perf_counter() - start)
"""


def compiling(options: argparse.Namespace) -> None:
    """The first `compile` of a process, loading LLVM included, best of three."""
    prepare(options.models, "mlp.b1")
    command, times = [sys.executable, "-c", _TIMED_COMPILE, files(options.models, "mlp.b1")[0]], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            times.append(float(subprocess.check_output(command, env={**os.environ, "HYBRID_CACHE_DIR": cache})))
    print(f"\nThe mlp compiles in {min(times):.2f} s with an empty cache.")


def main() -> None:
    sections = {each.__name__: each for each in (bfloat16, int8, avx2, targets, startup, compiling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", default=[*GROUPS, *sections])
    parser.add_argument(
        "--only", default="", help="in bfloat16, int8, avx2 and startup: the workloads whose names hold this"
    )
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--threads", type=int, default=hy.cpu.default_threads())
    parser.add_argument("--chart", type=Path, help="an image file for the models' results")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    options = parser.parse_intermixed_args()
    single = [each for each in options.what if each not in GROUPS and each not in sections]
    if unknown := set(single).difference(*GROUPS.values()):
        parser.error(f"no such workload: {', '.join(unknown)}")
    print(f"hybrid {hy.__version__}, {hy.cpu.default_isa()}, {options.threads} threads")
    for each in options.what:
        if each in GROUPS:
            compare(GROUPS[each], options)
        elif each in sections:
            sections[each](options)
    if single:
        compare(single, options)


if __name__ == "__main__":
    main()
