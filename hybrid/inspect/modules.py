"""A module, layer by layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

from hybrid.compiler.tracing import trace
from hybrid.core import dispatch
from hybrid.core.capture import Trace, active_trace
from hybrid.core.regions import RegionTrace
from hybrid.inspect import costs
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.text import Table, Text, quantity
from hybrid.nn.module import Module


def layers(module: Module, *examples: Any) -> Text:
    """A table of each layer's class, output, calls, parameters and FLOPs, the layers inside it included.

    The module is traced on the examples, and not run.

    >>> hy.inspect.layers(nn.Sequential(nn.Linear(3, 5), nn.ReLU()), hy.ones(2, 3))
    layer  class       output         calls  parameters  model FLOPs
    0      Linear      float32[2, 5]      1          20           60
    1      ReLU        float32[2, 5]      1           0            0
    (all)  Sequential  float32[2, 5]      1          20           60
    """
    if not isinstance(module, Module):
        raise ArgumentError(f"expected a module, got {type(module).__name__}")
    runs: defaultdict[object, defaultdict[int, list[str]]] = defaultdict(lambda: defaultdict(list))

    def note(layer: Module, _: Any, output: Any) -> None:
        runs[_outermost(active_trace.get())][id(layer)].append(_types(output))

    with ExitStack() as hooks:
        for _, layer in module.named_modules():
            hook = layer.register_forward_hook(note)
            hooks.callback(hook.remove)
        graph = trace(module, *examples)
    outputs = next(iter(runs.values()))  # tracing runs a model twice
    work: Counter[str] = Counter()
    for node, flops in costs.flops(graph, {}).items():
        parts = node.origin.module.split(".")
        work.update({".".join(parts[:depth]): flops for depth in range(len(parts) + 1)})
    rows = [
        (
            path or "(all)",
            type(layer).__name__,
            "; ".join(dict.fromkeys(outputs[id(layer)])),
            len(outputs[id(layer)]),
            f"{sum(parameter.numel() for parameter in layer.parameters()):,}",
            quantity(work[path]),
        )
        for path, layer in module.named_modules()
    ]
    return Text(Table(("layer", "class", "output", ">calls", ">parameters", ">model FLOPs"), [*rows[1:], rows[0]]))


def _outermost(trace: Trace | None) -> Trace | None:
    while isinstance(trace, RegionTrace):
        trace = trace.outer
    return trace


def _types(output: Any) -> str:
    if isinstance(output, tuple | list):
        return f"({', '.join(map(_types, output))})"
    return str(output._type) if dispatch.is_tensor(output) else type(output).__name__
