"""One GPU engine in a process of its own, for `benchmarks.gpu`. The peer's environment needs only NumPy beside it."""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

from benchmarks.engine import Call, Inputs, median_seconds


def hybrid(model: str, inputs: Inputs, precision: str) -> tuple[Call, dict[str, Any]]:
    import hybrid as hy

    program = hy.compile(hy.onnx.load(model), device="gpu", precision=precision)
    arguments = tuple(inputs[port.name] for port in program.inputs)
    program(*arguments)
    facts = {"dispatches": hy.gpu.stats().dispatches}
    return (program, arguments), facts | {"bytes": sum(each.bytes for each in program.profile(*arguments).kernels)}


def onnxruntime(model: str, inputs: Inputs) -> tuple[Call, dict[str, Any]]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 3
    for port in ort.InferenceSession(model, options, providers=["CPUExecutionProvider"]).get_inputs():
        for name, size in zip(port.shape, inputs[port.name].shape, strict=True):
            if isinstance(name, str):  # fixed sizes let it fold the arithmetic on shapes
                options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(model, options, providers=["WebGpuExecutionProvider"])
    if session.get_providers()[0] != "WebGpuExecutionProvider":
        sys.exit("ONNX Runtime fell back to the CPU: it has no WebGPU provider, or refuses this driver")
    return (session.run, ([session.get_outputs()[0].name], inputs)), {"version": ort.__version__}


def main(engine: str) -> None:
    name, *options = engine.split(":")
    for line in sys.stdin:
        request = json.loads(line)
        if "model" in request:
            load = {"hybrid": hybrid, "onnxruntime": onnxruntime}[name]
            (function, arguments), reply = load(request["model"], dict(np.load(request["inputs"])), *options)
        elif "save" in request:
            result = function(*arguments)
            reply = np.save(request["save"], result if isinstance(result, np.ndarray) else result[0])
        else:
            reply = median_seconds(function, arguments, request["seconds"])
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
