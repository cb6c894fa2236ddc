"""Engines in processes of their own, which answer each line of JSON with one, and are timed in interleaved rounds."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import files

TOLERANCE = 1e-4  # of a float32 output, as a share of the largest
_SETTLE_SECONDS = 0.1  # for the last engine's threads to stop spinning


class Engine:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def ask(self, **request: Any) -> Any:
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            sys.exit(f"{' '.join(self.process.args[2:])} failed on {request}")
        return json.loads(reply)

    def load(self, folder: Path, workload: str) -> Any:
        model, inputs = files(folder, workload)
        return self.ask(model=model, inputs=inputs)

    def output(self) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            self.ask(save=Path(folder, "y.npy"))
            return np.load(Path(folder, "y.npy"))

    def seconds(self, budget: float) -> float:
        return self.ask(seconds=budget)


@contextmanager
def running(module: str, *arguments: object, python: str = sys.executable, **environment: str) -> Iterator[Engine]:
    command = [python, "-m", module, *map(str, arguments)]
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **environment}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:
        yield Engine(child)


def cpu_engine(name: str, threads: int) -> AbstractContextManager[Engine]:
    """One of `benchmarks.engine`'s."""
    return running("benchmarks.engine", name, threads)


def best_times(timers: Mapping[str, Callable[[float], float]], rounds: int, budget: float) -> dict[str, float]:
    """A timer gives a median over so many seconds."""
    best = dict.fromkeys(timers, float("inf"))
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(_SETTLE_SECONDS)
            best[name] = min(best[name], timer(budget))
    return best


def error(output: np.ndarray, reference: np.ndarray) -> float:
    """The largest difference, as a share of the reference's largest element."""
    return np.abs(output - reference).max() / np.abs(reference).max()
