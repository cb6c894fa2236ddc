"""What runs in each engine's own process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.engine import median_seconds
from benchmarks.published import Workload

_calls: list[Callable[[], Any]] = []


def load(engine: str, workload: Workload, threads: int) -> list[Any]:
    """Gives the first call's outputs. The "oracle" is ONNX Runtime with byte products that cannot saturate.

    It has one thread, since more would add up trees in another order, and break ties otherwise.
    """
    if engine == "hybrid":
        import hybrid as hy

        program = hy.compile(hy.onnx.load(workload.model), threads=threads)
        _calls[:] = [partial(program, *(each[port.name] for port in program.inputs)) for each in workload.calls]
    else:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = 1 if engine == "oracle" else threads
        if engine == "oracle":
            options.add_session_config_entry("session.x64quantprecision", "1")
        session = ort.InferenceSession(workload.model, options, providers=["CPUExecutionProvider"])
        _calls[:] = [partial(session.run, None, each) for each in workload.calls]
    outputs = _calls[0]()
    return list(map(workload.measure, outputs if isinstance(outputs, tuple | list) else [outputs]))


def seconds(budget: float) -> float:
    def each_once() -> None:
        for call in _calls:
            call()

    return median_seconds(each_once if len(_calls) > 1 else _calls[0], (), budget) / len(_calls)


def error(outputs: list[Any], expected: list[Any]) -> float:
    """The largest difference, as a share of that output's largest element."""
    pairs = [(np.asarray(a, float), np.asarray(b, float)) for a, b in zip(outputs, expected, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        return float("inf")
    return float(np.max([np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1) for a, b in pairs]))
