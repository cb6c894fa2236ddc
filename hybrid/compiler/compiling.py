"""`compile`: from a graph, a module or a function to a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from hybrid.compiler.program import Program, compiled
from hybrid.core.nests import mapped
from hybrid.core.torch_tensors import is_exported_program, is_torch_model
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import bind_dims
from hybrid.runtime.base.backend import Options
from hybrid.runtime.pipeline import with_device

if TYPE_CHECKING:
    from hybrid.compiler.dynamic_axes import Dynamic
    from hybrid.core.devices import Device

_PYTORCH_HINTS = ("backend", "fullgraph", "mode", "options", "disable")


@overload
def compile(model: Graph, **options: Any) -> Program: ...
@overload
def compile(model: Any, example: Any, /, *examples: Any, **options: Any) -> Program: ...
@overload
def compile(model: Any = None, **options: Any) -> Any: ...
def compile(
    model: Graph | Callable[..., Any] | None = None,
    *examples: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Dynamic | bool | None = None,
    device: str | Device = "cpu",
    isa: str | None = None,
    threads: int | None = None,
    precision: str = "float32",
    **hints: Any,
) -> Any:
    """A program for inference, from a graph, or from a module or function and example inputs as for `trace`.

    `isa` defaults to the best that this CPU has, and `threads` to the cores that this process may use.
    `precision="float32"` computes in the types that the graph has. On the CPU, "bfloat16" and "int8" narrow
    the products with constant weights; on the GPU, "float16" stores weights and activations in half precision.
    `device="auto"` takes a hardware GPU if the work is large enough to gain.

    Without examples it does what scripts expect of `torch.compile`, whose keywords it takes: the result trains and
    behaves as the module or function does, and runs under `jit` where no gradient is needed of it.

    >>> program = hy.compile(nn.Linear(4, 2), hy.ones(1, 4), dynamic=[{0: "batch"}])
    >>> program(np.ones((100, 4), np.float32)).shape
    (100, 2)
    """
    is_whole = isinstance(model, Graph) or is_exported_program(model)
    deferred = not (is_whole or examples or kwargs)
    if strangers := [name for name in hints if name not in _PYTORCH_HINTS or not deferred]:
        raise ArgumentError(f"compile takes no {strangers[0]!r} here; a model's keyword inputs go in kwargs={{...}}")
    if deferred:
        if (str(device), precision) != ("cpu", "float32"):
            raise ArgumentError("compile needs example inputs for a device or a precision")
        later = partial(_deferred, disable=hints.get("disable", False), dynamic=dynamic, isa=isa, threads=threads)
        return later if model is None else later(model)
    if isinstance(model, Graph):
        if examples or kwargs or dynamic is not None:
            raise ArgumentError("a graph already has its input types, so compile takes no examples or dynamic with it")
        graph = model
    else:
        from hybrid.compiler.tracing import trace  # with `nn`, which compiling a graph does not need

        graph = trace(model, *examples, kwargs=kwargs, dynamic=dynamic)  # type: ignore[arg-type]
    shapes: list[Any] = []
    if device == "auto" and is_torch_model(model):
        mapped((examples, kwargs), lambda each: shapes.append(tuple(each.shape)))
    elif device == "auto":
        shapes = [np.shape(each) for each in (*examples, *(kwargs or {}).values())]
    dims = bind_dims(graph.inputs[: len(shapes)], {}, shapes) if shapes else {}
    return compiled(graph, with_device(Options(str(device), isa, threads, precision), graph, dims))


def _deferred(model: Any, disable: bool, **settings: Any) -> Any:
    from hybrid.compiler.deferred import CompiledFunction, CompiledModule
    from hybrid.nn.module import Module

    if not callable(model):
        raise ArgumentError(f"expected a graph, a module or a function, got {type(model).__name__}")
    if is_torch_model(model):
        raise ArgumentError(
            "compile needs example inputs for a PyTorch model: hybrid.compile(model, x) makes a program for inference. "
            "To keep it a PyTorch module, use torch.compile(model, backend='hybrid')"
        )
    if disable or isinstance(model, CompiledModule | CompiledFunction):
        return model
    return (CompiledModule if isinstance(model, Module) else CompiledFunction)(model, settings)
