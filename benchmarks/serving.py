"""Saved programs and the server, beside ONNX Runtime.

    python -m benchmarks.serving [throughput soak]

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
from benchmarks.plain_server import MODES
from benchmarks.races import TOLERANCE
from benchmarks.soak import soak
from benchmarks.tables import duration, header, row
from benchmarks.workloads import FOLDER, files, prepare

_CLIENTS, _SENTENCES, _SOAK_REQUESTS = 32, 64, 100_000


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
    sections = {"throughput": throughput, "soak": mixed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="*", default=list(sections))
    parser.add_argument("--models", type=Path, default=FOLDER)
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
