"""What `device="auto"` chooses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from hybrid.ir.dtypes import float64
from hybrid.ir.fusion import fuse
from hybrid.ir.graph import Graph
from hybrid.ir.sizes import evaluate
from hybrid.runtime.gpu.adapters import find_adapters
from hybrid.runtime.gpu.device import chosen_adapter
from hybrid.runtime.gpu.preparation import lift_size_arithmetic, prepare

_UNKNOWN_DIM = 16
# Each cost of using the GPU, as the arithmetic that a few CPU cores do in the same time.
_CALL_FLOPS, _DISPATCH_FLOPS, _TRANSFER_FLOPS_PER_BYTE = 60e6, 2e6, 50


def gpu_gains(graph: Graph, dims: Mapping[str, int]) -> bool:
    """Whether a hardware GPU is there, can run the graph, and has enough to do at these sizes."""
    return bool(find_adapters()) and chosen_adapter().is_hardware and is_worth_a_gpu(graph, dims)


def is_worth_a_gpu(graph: Graph, dims: Mapping[str, int]) -> bool:
    prepared, _ = lift_size_arithmetic(prepare(graph))
    if any(node.dtype is float64 for node in prepared.nodes):
        return False
    plan, known = fuse(prepared), defaultdict(lambda: _UNKNOWN_DIM, dims)
    gain = sum(evaluate(step.kernel.flops, known) - _DISPATCH_FLOPS for step in plan.steps)
    moved = sum(evaluate(node.type.nbytes, known) for node in (*plan.inputs, *plan.outputs))
    return gain > _CALL_FLOPS + moved * _TRANSFER_FLOPS_PER_BYTE
