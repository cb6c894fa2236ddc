"""`compile`: from a graph, a module or a function to a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.compiler.dynamic_axes import Dynamic
from hybrid.compiler.program import Program, compiled
from hybrid.core.devices import Device
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.graph.nodes import Graph, bind_dims
from hybrid.runtime.base.backend import Options
from hybrid.runtime.pipeline import with_device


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
        from hybrid.compiler.tracing import trace  # with `nn`, which compiling a graph does not need

        graph = trace(model, *examples, dynamic=dynamic)
    else:
        raise ArgumentError(
            "compile needs example inputs: hybrid.compile(model, x) makes a program for inference, with a copy of "
            "the weights. To speed up training, wrap the whole step instead: step = hybrid.jit(step)"
        )
    shapes = [np.shape(each) for each in examples] if device == "auto" else []
    dims = bind_dims(graph.inputs[: len(shapes)], {}, shapes)
    return compiled(graph, with_device(Options(str(device), isa, threads, precision), graph, dims))
