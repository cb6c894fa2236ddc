"""Saved programs and the server, beside ONNX Runtime.

    python -m benchmarks.serving [startup throughput soak]

Rounds are interleaved, and each contender's best counts. Every output must be within 1e-4 of ONNX
Runtime's, as a share of the largest. The clients share the machine with the server. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

import hybrid as hy
from benchmarks import load
from benchmarks.inference import TOLERANCE, duration, header, row
from benchmarks.plain_server import MODES
from benchmarks.soak import soak
from benchmarks.workloads import files, prepare

_CLIENTS, _SENTENCES, _SOAK_REQUESTS = 32, 64, 100_000
_FIRST_RESULT = """
import sys, time, numpy as np
model, inputs, threads = sys.argv[1], dict(np.load(sys.argv[2])), int(sys.argv[3])
{}
print(time.time())
np.save(sys.argv[4], result)
"""
_HYBRID = "import hybrid as hy; result = hy.Program.load(model, threads=threads, trust={})(**inputs)"
_PEER = """
import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = threads
result = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
"""


class Rate(NamedTuple):
    per_second: float
    p50: float
    p99: float


def check(actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape or not np.abs(actual - expected).max() < TOLERANCE * np.abs(expected).max():
        sys.exit("an output differs from ONNX Runtime's")


def saved(workload: str, options: argparse.Namespace) -> Path:
    prepare(options.models, workload)
    model, _ = files(options.models, workload)
    path = options.scratch / f"{model.stem}.hyb"
    if not path.exists():
        subprocess.run(
            [sys.executable, "-m", "hybrid", "compile", model, "-o", path], check=True, stdout=subprocess.PIPE
        )
    return path


def startup(options: argparse.Namespace) -> None:
    """From process start to first result. The kernel cache is empty; Python's bytecode is there, as after pip."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(options.scratch / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def first_result(code: str, model: Path, inputs: Path) -> tuple[float, np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            arguments = [model, inputs, str(options.threads), result := Path(folder, "result.npy")]
            command, start = [sys.executable, "-c", _FIRST_RESULT.format(code), *arguments], time.time()
            end = subprocess.check_output(command, env={**environment, "HYBRID_CACHE_DIR": folder})
            return float(end) - start, np.load(result)

    header("First result", "Trusted .hyb", "ONNX Runtime", "Speed-up", "Untrusted .hyb")
    for workload in ("resnet50.b1", "minilm.b1s16"):
        path, (model, inputs) = saved(workload, options), files(options.models, workload)
        ours, theirs = [], []
        for _ in range(options.rounds + 1):  # the first writes the bytecode
            theirs.append(first_result(_PEER, model, inputs))
            ours.append(first_result(_HYBRID.format(True), path, inputs))
        untrusted = first_result(_HYBRID.format(False), path, inputs)
        for _, result in (*ours, untrusted):
            check(result, theirs[0][1])
        best, peer = (min(seconds for seconds, _ in runs) for runs in (ours, theirs))
        row(
            workload.replace(".", " "), f"{best:.2f} s", f"{peer:.2f} s", f"{peer / best:.2f}x", f"{untrusted[0]:.2f} s"
        )


def measure(port: int, clients: int, requests: list[bytes], expected: list[np.ndarray], seconds: float) -> Rate:
    replies, start = [], time.perf_counter()
    stream = itertools.takewhile(lambda _: time.perf_counter() < start + seconds, itertools.cycle(enumerate(requests)))
    load.drive(port, clients, stream, lambda *pair: replies.append(pair))
    elapsed = time.perf_counter() - start
    for number, reply in replies:
        check(reply.array(), expected[number])
    return Rate(len(replies) / elapsed, *np.percentile([reply.seconds for _, reply in replies], (50, 99)))


def throughput(options: argparse.Namespace) -> None:
    """Single MiniLM sentences of 16 tokens. The peer is the best of its three ways to use the threads."""
    path, (model, inputs) = saved("minilm.b1s16", options), files(options.models, "minilm.b1s16")
    rng, example = np.random.default_rng(0), dict(np.load(inputs))
    sentences = [{**example, "input_ids": rng.integers(1000, 30000, (1, 16))} for _ in range(_SENTENCES)]
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    expected = [session.run(None, each)[0] for each in sentences]
    del session
    commands = {"hybrid": ("hybrid", "serve", path, "--port", 0, "--threads", options.threads, "--json")}
    commands |= {mode: ("benchmarks.plain_server", model, options.threads, mode) for mode in MODES}
    header("Clients", "Tensors", "Server", "Requests/s", "p50", "p99", "Speed-up")
    with ExitStack() as stack:
        ports = {name: stack.enter_context(load.server(*command)) for name, command in commands.items()}
        for clients, binary in ((_CLIENTS, True), (_CLIENTS, False), (1, True)):
            requests = [load.inference("minilm", each, binary) for each in sentences]
            best = dict.fromkeys(ports, Rate(0, 0, 0))
            for _, (name, port) in itertools.product(range(options.rounds), ports.items()):
                seconds = options.seconds / (1 if clients > 1 else 4)
                best[name] = max(best[name], measure(port, clients, requests, expected, seconds))
            peer = max(MODES, key=best.get)
            for name, label in (("hybrid", "hybrid"), (peer, f"ONNX Runtime ({peer})")):
                rate, ratio = best[name], f"{best[name].per_second / best[peer].per_second:.2f}x"
                cells = f"{rate.per_second:.0f}", duration(rate.p50), duration(rate.p99), ratio * (name == "hybrid")
                row(clients, "binary" if binary else "JSON", label, *cells)


def mixed(options: argparse.Namespace) -> None:
    outcome = soak(_SOAK_REQUESTS)
    header("Requests", "By status", "Wrong", "Time", "Requests in a run", "Server's MB after each tenth")
    statuses = ", ".join(f"{status}: {count:,}" for status, count in sorted(outcome.statuses.items()))
    cells = (
        f"{outcome.seconds:.0f} s",
        f"{outcome.requests_per_run:.1f}",
        " ".join(f"{x:.0f}" for x in outcome.megabytes),
    )
    row(f"{outcome.statuses.total():,}", statuses, len(outcome.wrong), *cells)
    if outcome.wrong:
        sys.exit(outcome.wrong[0])


def main() -> None:
    sections = {"startup": startup, "throughput": throughput, "soak": mixed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", default=list(sections))
    parser.add_argument("--models", type=Path, default=Path(os.environ.get("HYBRID_MODELS", "build/models")))
    parser.add_argument("--threads", type=int, default=hy.cpu.default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each server in each round")
    options = parser.parse_args()
    if unknown := set(options.what).difference(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(f"hybrid {hy.__version__}, {hy.cpu.default_isa()}, {options.threads} threads")
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for each in options.what:
            sections[each](options)


if __name__ == "__main__":
    main()
