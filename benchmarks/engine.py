"""One engine in a process of its own, driven over standard input by `benchmarks.inference`.

Each request is a line of JSON, and gets one in reply.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Inputs = dict[str, np.ndarray]
Call = tuple[Callable[..., Any], tuple[Any, ...]]  # each engine's fastest public way to call, with no wrapper


def hybrid(model: str, inputs: Inputs, threads: int, precision: str = "float32", isa: str | None = None) -> Call:
    import hybrid as hy

    program = hy.compile(hy.onnx.load(model), threads=threads, isa=isa, precision=precision)
    return program, tuple(inputs[port.name] for port in program.inputs)


def onnxruntime(model: str, inputs: Inputs, threads: int, precision: str = "float32") -> Call:
    import onnxruntime as ort

    if precision == "int8":
        model = _dynamically_quantised(Path(model))
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run, ([session.get_outputs()[0].name], inputs)


def _dynamically_quantised(model: Path) -> str:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    quantised = model.with_suffix(".int8.onnx")
    if not quantised.exists():
        graph = onnx.load(model)
        del graph.graph.value_info[:]  # the quantiser transposes weights, and then trips over their declared shapes
        quantize_dynamic(graph, quantised, op_types_to_quantize=["MatMul", "Gemm"])
    return str(quantised)


def openvino(model: str, inputs: Inputs, threads: int, precision: str = "float32") -> Call:
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})  # it is faster on fixed shapes
    hint = {"float32": "f32", "bfloat16": "bf16"}[precision]
    options = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    return core.compile_model(graph, "CPU", options).create_infer_request().infer, (inputs, True, True)


ENGINES = {"hybrid": hybrid, "onnxruntime": onnxruntime, "openvino": openvino}


def median_seconds(function: Callable[..., Any], arguments: tuple[Any, ...], budget: float) -> float:
    """Short calls are timed in batches of about a millisecond, so that the clock's cost does not count."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        return (time.perf_counter() - start) / calls

    timed(1)
    calls, samples, deadline = max(int(1e-3 / timed(1)), 1), [], time.perf_counter() + budget
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(timed(calls))
    return statistics.median(samples)


def least_seconds(program: Any, arguments: tuple[Any, ...]) -> float:
    """What a call of hybrid would take with every kernel on this machine's roofline."""
    return sum(row["roofline"] * row["seconds"] for row in program.profile(*arguments).rows())


def main(engine: str, threads: int) -> None:
    name, *options = engine.split(":")
    for line in sys.stdin:
        request = json.loads(line)
        if "model" in request:
            function, arguments = ENGINES[name](request["model"], dict(np.load(request["inputs"])), threads, *options)
            result, reply = function(*arguments), None
        elif "save" in request:
            reply = np.save(request["save"], result if isinstance(result, np.ndarray) else result[0])
        elif "limit" in request:
            reply = least_seconds(function, arguments)
        else:
            reply = median_seconds(function, arguments, request["seconds"])
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
