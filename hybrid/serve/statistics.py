"""One model's counts and times, as Triton's statistics extension reports them."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from typing import Any

_PHASES = ("compute_input", "compute_infer", "compute_output")


def _durations(*names: str) -> dict[str, dict[str, int]]:
    return {name: {"count": 0, "ns": 0} for name in names}


def _add(duration: dict[str, int], count: int, seconds: float) -> None:
    duration["count"] += count
    duration["ns"] += int(seconds * 1e9)


class Statistics:
    """A run is one call of the program, so all of its time counts as `compute_infer`."""

    def __init__(self, max_batch: int) -> None:
        self._max_batch, self._lock = max_batch, threading.Lock()
        self._totals = {"last_inference": 0, "inference_count": 0, "execution_count": 0}
        self._requests = _durations("success", "fail", "queue", *_PHASES, "cache_hit", "cache_miss")
        self._batches: defaultdict[int, dict[str, dict[str, int]]] = defaultdict(lambda: _durations(*_PHASES))

    def note_request(self, succeeded: bool, seconds: float) -> None:
        _add(self._requests["success" if succeeded else "fail"], 1, seconds)
        self._totals["last_inference"] = time.time_ns() // 1_000_000

    def note_run(self, requests: int, rows: int, waited: float, seconds: float) -> None:
        """`waited` is the time that the requests spent in the queue, added up."""
        with self._lock:
            self._totals["inference_count"] += rows
            self._totals["execution_count"] += 1
            _add(self._requests["queue"], requests, waited)
            for phase in _PHASES:
                own = seconds if phase == "compute_infer" else 0
                _add(self._requests[phase], requests, own * requests)
                if rows <= self._max_batch:  # or clients could make the table grow without end
                    _add(self._batches[rows][phase], 1, own)

    def report(self) -> dict[str, Any]:
        with self._lock:
            batches = [{"batch_size": rows, **phases} for rows, phases in sorted(self._batches.items())]
            return {**self._totals, "inference_stats": self._requests, "batch_stats": batches}
