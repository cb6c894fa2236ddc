"""`compile`: from a graph, a module or a function to a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hybrid.core import dispatch
from hybrid.core.capture import active_trace, user_line
from hybrid.ir.errors import ArgumentError, TraceError
from hybrid.ir.graph import Graph
from hybrid.runtime.program import Program, TensorBridge
from hybrid.tracing import Dynamic, trace


def _unwrap(tensor: Any) -> Any:
    if active_trace.get() is not None:
        raise TraceError(f"{user_line()}: a compiled program cannot be traced; call the model that it was made from")
    return dispatch.value_of(tensor)


Program._bridge = TensorBridge(dispatch.is_tensor, _unwrap, dispatch.from_array)


def compile(
    model: Graph | Callable[..., Any],
    *examples: Any,
    dynamic: Dynamic | None = None,
    device: str = "cpu",
    isa: str | None = None,
    threads: int | None = None,
    precision: str = "float32",
) -> Program:
    """A program for inference, from a graph, or from a module or function and example inputs as for `trace`.

    `isa` defaults to the best that this CPU has, and `threads` to the cores that this process may use.
    `precision="float32"` computes in the types that the graph has.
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
    if device != "cpu":
        raise ArgumentError(f"device: expected 'cpu', got {device!r}")
    if precision != "float32":
        raise ArgumentError(f"precision: expected 'float32' on the CPU, got {precision!r}")
    from hybrid.runtime.cpu.program import CpuProgram  # loads LLVM

    return CpuProgram(graph, isa, threads)
