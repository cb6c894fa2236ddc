"""The one way from a graph to something that runs: choose a device, lower, plan and build."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.base.backend import Backend, Executable, Options

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph
    from hybrid.ir.passes.lowering import AfterPass


def compile_graph(graph: Graph, options: Options) -> Executable:
    """The device is "cpu" or "gpu"."""
    from hybrid.ir.passes.lowering import NodeCounts  # a kept program starts without the passes

    backend = _backend(options.device)
    options = backend.settle(options)
    counts = NodeCounts(graph)
    executable = backend.build(lowered(graph, options, counts.note), options)
    executable.passes = counts.passes
    return executable


def held_graph(graph: Graph, options: Options) -> Graph:
    """The graph for a program to compile and keep: the same nodes, without the bits that its precision drops."""
    graph = replace(graph, members=()) if graph.members else graph  # some are weights that nothing reads
    return _backend(options.device).hold(graph, options)


def lowered(graph: Graph, options: Options, after_pass: AfterPass | None = None) -> Graph:
    """The graph after the shared passes and the device's own."""
    from hybrid.ir.passes.lowering import lower

    return lower(graph, after_pass, _backend(options.device).passes(options))


def with_device(options: Options, graph: Graph, dims: Mapping[str, int]) -> Options:
    """In the place of "auto", a hardware GPU if the work at these sizes is large enough to gain, and else the CPU."""
    if options.device != "auto":
        return options
    from hybrid.runtime.gpu.choice import gpu_gains

    if gpu_gains(graph, dims, options.precision):
        return Options("gpu", precision=options.precision)
    return options._replace(device="cpu")


def _backend(device: str) -> Backend:
    """Imported late, since each loads a large library."""
    if device == "cpu":
        from hybrid.runtime.cpu.backend import CPU

        return CPU
    if device == "gpu":
        from hybrid.runtime.gpu.backend import GPU

        return GPU
    raise ArgumentError(f"device: expected 'cpu', 'gpu' or 'auto', got {device!r}")
