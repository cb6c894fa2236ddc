"""Which float32 buffers `precision="float16"` stores in half precision. Arithmetic stays float32."""

from __future__ import annotations

import numpy as np

from hybrid.ir.dtypes import float32
from hybrid.ir.expressions import Expr, subexpressions
from hybrid.ir.graph import Node
from hybrid.ir.kernel import Attention, Contraction, Kernel
from hybrid.ir.plan import Plan

_LARGEST_HALF = 65504


def _multiplied(kernel: Kernel) -> list[Expr]:
    match kernel.anchor:
        case Contraction(left=left, right=right):
            return [left, right]
        case Attention(query=query, key=key, value=value):
            return [query, key, value]
    return []


def half_buffers(plan: Plan) -> set[Node]:
    """The operands and results of matmul, convolution and attention, which are nearly all of a model's bytes.

    Masks, statistics and partial sums keep their range, as do the inputs, the outputs, and weights that need it.
    """
    chosen: set[Node] = set()
    for step in plan.steps:
        if operands := _multiplied(step.kernel):
            slots = [expr.tag for expr in subexpressions(operands) if expr.op == "load"]
            chosen.update(step.buffers[slot] for slot in (*slots, *(store.slot for store in step.kernel.stores)))
    return {
        node
        for node in chosen - {*plan.inputs, *plan.outputs}
        if node.dtype is float32
        and (node.op != "constant" or np.abs(node.attrs["value"]).max(initial=0) <= _LARGEST_HALF)
    }
