"""Working memory for kernels that take several dispatches. It becomes temporaries of the plan."""

from __future__ import annotations

from dataclasses import replace

from hybrid.codegen.wgsl.schedules.sort import merge_buffers
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.kernels import Sort
from hybrid.ir.plan.steps import Entry, Plan, Step, mapped


def with_scratch(plan: Plan) -> Plan:
    return replace(plan, schedule=mapped(plan.schedule, lambda entry: [_extended(entry)]))


def _extended(step: Entry) -> Entry:
    if not isinstance(step, Step) or not isinstance(anchor := step.kernel.anchor, Sort):
        return step
    buffers = merge_buffers(anchor)
    nodes = [Node("scratch", (), {}, TensorType(each.dtype, (each.length,)), step.origin) for each in buffers]
    kernel = replace(step.kernel, buffers=(*step.kernel.buffers, *buffers))
    reasons = {**step.reasons, **dict.fromkeys(nodes, "it is the working memory of a sort")}
    return replace(step, kernel=kernel, buffers=(*step.buffers, *nodes), reasons=reasons)
