"""What `device="auto"` chooses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from hybrid.codegen.wgsl.language.scalars import fits, is_checked
from hybrid.codegen.wgsl.passes.preparation import PASSES
from hybrid.codegen.wgsl.passes.size_arithmetic import lift_size_arithmetic
from hybrid.ir.base.dtypes import float64
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from hybrid.runtime.gpu.adapters import find_adapters
from hybrid.runtime.gpu.device import chosen_adapter

_UNKNOWN_DIM = 16
# Each cost of using the GPU, as the arithmetic that a few CPU cores do in the same time.
_CALL_FLOPS, _DISPATCH_FLOPS, _TRANSFER_FLOPS_PER_BYTE = 60e6, 2e6, 50


def gpu_gains(graph: Graph, dims: Mapping[str, int], precision: str) -> bool:
    """Whether a hardware GPU is there, can run the graph, and has enough to do at these sizes."""
    if precision != "float32":  # it would work on some machines only
        raise ArgumentError(
            f"device='auto' needs precision='float32', since the others suit one device; got {precision!r}"
        )
    if not find_adapters() or not chosen_adapter().is_hardware:
        return False
    prepared, _ = lift_size_arithmetic(lower(graph, own=PASSES))
    if not all(map(_can_be_held, prepared.all_nodes())):
        return False
    plan, known = fuse(prepared), defaultdict(lambda: _UNKNOWN_DIM, dims)
    gain = sum(evaluate(step.kernel.flops, known) - _DISPATCH_FLOPS for step in plan.steps)
    moved = sum(evaluate(node.type.nbytes, known) for node in (*plan.inputs, *plan.outputs))
    return gain > _CALL_FLOPS + moved * _TRANSFER_FLOPS_PER_BYTE


def _can_be_held(node: Node) -> bool:
    if node.op == "constant" and is_checked(node.dtype):
        value = node.weight.read()
        return all(fits(int(each)) for each in (value.min(initial=0), value.max(initial=0)))
    return node.dtype is not float64
