"""Working memory for kernels that take several dispatches. It becomes temporaries of the plan."""

from __future__ import annotations

from dataclasses import replace

from hybrid.codegen.wgsl.schedules.sort import merge_buffers
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.kernels import Sort
from hybrid.ir.plan.steps import Loop, Plan, Step


def with_scratch(plan: Plan) -> Plan:
    return replace(plan, schedule=tuple(map(_extended, plan.schedule)))


def _extended(step: Step | Loop) -> Step | Loop:
    if isinstance(step, Loop):
        return replace(step, steps=tuple(map(_extended, step.steps)))
    if not isinstance(anchor := step.kernel.anchor, Sort):
        return step
    buffers = merge_buffers(anchor)
    nodes = [Node("scratch", (), {}, TensorType(each.dtype, (each.length,)), step.origin) for each in buffers]
    kernel = replace(step.kernel, buffers=(*step.kernel.buffers, *buffers))
    reasons = {**step.reasons, **dict.fromkeys(nodes, "it is the working memory of a sort")}
    return replace(step, kernel=kernel, buffers=(*step.buffers, *nodes), reasons=reasons)
