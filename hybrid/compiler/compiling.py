"""`compile`: from a graph, a module or a function to a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.compiler.tracing import Dynamic, trace
from hybrid.core import dispatch
from hybrid.core.capture import active_trace
from hybrid.core.devices import Device
from hybrid.core.storage import Storage
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.graph.nodes import Graph, bind_dims
from hybrid.runtime.gpu.resident import Resident
from hybrid.runtime.program import Program, TensorBridge


def _unwrap(tensor: Any) -> Any:
    if active_trace.get() is None:
        return dispatch.value_of(tensor)
    refusal = "a compiled program cannot be traced; call the model that it was made from"
    return dispatch.revealed(tensor, dispatch.value_of, refusal)


def _wrap(value: Any) -> Any:
    if type(value) is Resident:
        return dispatch.over(Storage(value, value.type), value.type)
    return dispatch.from_array(value)


Program._bridge = TensorBridge(dispatch.is_tensor, _unwrap, _wrap)


def compile(
    model: Graph | Callable[..., Any],
    *examples: Any,
    dynamic: Dynamic | None = None,
    device: str | Device = "cpu",
    isa: str | None = None,
    threads: int | None = None,
    precision: str = "float32",
) -> Program:
    """A program for inference, from a graph, or from a module or function and example inputs as for `trace`.

    `isa` defaults to the best that this CPU has, and `threads` to the cores that this process may use.
    `precision="float32"` computes in the types that the graph has. On the CPU, "bfloat16" and "int8" narrow
    the products with constant weights; on the GPU, "float16" stores weights and activations in half precision.
    `device="auto"` takes a hardware GPU if the work is large enough to gain.
    """
    if isinstance(model, Graph):
        if examples or dynamic is not None:
            raise ArgumentError("a graph already has its input types, so compile takes no examples or dynamic with it")
        graph = model
    elif examples:
        graph = trace(model, *examples, dynamic=dynamic)
    else:
        raise ArgumentError(
            "compile needs example inputs: hybrid.compile(model, x) makes a program for inference, with a copy of "
            "the weights. To speed up training, wrap the whole step instead: step = hybrid.jit(step)"
        )
    if (device := str(device)) not in ("cpu", "gpu", "auto"):
        raise ArgumentError(f"device: expected 'cpu', 'gpu' or 'auto', got {device!r}")
    if device == "gpu" and (isa, threads) != (None, None):
        raise ArgumentError("isa and threads are settings of the CPU, so they do not go with device='gpu'")
    if device == "auto":
        from hybrid.runtime.gpu.choice import gpu_gains

        dims = bind_dims(graph.inputs, {}, [np.shape(each) for each in examples]) if examples else {}
        device = "gpu" if gpu_gains(graph, dims, precision) else "cpu"
    if device == "gpu":
        from hybrid.runtime.gpu.program import GpuProgram  # loads wgpu

        return GpuProgram(graph, precision)
    from hybrid.runtime.cpu.program import CpuProgram  # loads LLVM

    return CpuProgram(graph, isa, threads, precision=precision)


Program._compile = compile
