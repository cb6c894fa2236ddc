"""Outputs that go into an input's own memory, as the weights of a training step do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hybrid.ir.base import sizes
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.expressions import Expr, subexpressions
from hybrid.ir.kernel.kernels import Buffer, Contraction, Kernel, Loops, Store
from hybrid.ir.plan.checks import checks_first
from hybrid.ir.plan.steps import Loop, Plan, Step, flattened


def write_back(plan: Plan, updates: Mapping[int, int]) -> Plan:
    """A plan without the outputs that `updates` maps to inputs.

    Each is written straight into its input where nothing still needs the old value, and otherwise copied at the end.
    No input changes before the last check has passed.
    """
    if not updates:
        return plan
    checking, safe = checks_first(plan.schedule, {plan.outputs[output] for output in updates})
    plan = replace(plan, schedule=(*checking, *safe))
    users: dict[Node, dict[Step, None]] = {}
    for step in plan.steps:
        for buffer in step.buffers:
            users.setdefault(buffer, {})[step] = None
    times = {step: time for time, entry in enumerate(plan.schedule) for step in flattened((entry,))}
    looped = {step for entry in plan.schedule if isinstance(entry, Loop) for step in flattened((entry,))}
    merged: dict[Node, Node] = {}
    copies = []
    for output, position in updates.items():
        new, old = plan.outputs[output], plan.inputs[position]
        writer, *later = users[new]
        last_read = max((times[step] for step in users.get(old, ())), default=-1)
        in_time = last_read < times[writer] or (last_read == times[writer] and _reads_in_step(writer, old, new))
        in_time &= times[writer] >= len(checking)
        if in_time and looped.isdisjoint(users[new]) and (last_read < times[writer] or not _rewritten(new, later)):
            merged[new] = old
        else:
            copies.append(_copy(new, old))
    schedule = (
        replace(entry, buffers=tuple(merged.get(each, each) for each in entry.buffers))
        if isinstance(entry, Step)
        else entry
        for entry in plan.schedule
    )
    outputs = tuple(node for position, node in enumerate(plan.outputs) if position not in updates)
    return replace(plan, outputs=outputs, schedule=(*schedule, *copies))


def _rewritten(buffer: Node, steps: list[Step]) -> bool:
    return any(step.buffers[store.slot] is buffer for step in steps for store in step.kernel.stores)


def _reads_in_step(step: Step, old: Node, new: Node) -> bool:
    """Whether the kernel reads each old element only at the point that writes the new one."""
    kernel = step.kernel
    offsets = {store.offset for store in kernel.stores if step.buffers[store.slot] is new}
    loads = [expr for expr in kernel.expressions if expr.op == "load" and step.buffers[expr.tag] is old]
    if isinstance(anchor := kernel.anchor, Contraction):  # only its epilogue runs once at each point
        pointwise = set(loads).isdisjoint(subexpressions([anchor.left, anchor.right]))
    else:
        pointwise = isinstance(anchor, Loops)
    return pointwise and len(offsets) == 1 and all(load.offset in offsets for load in loads)


def _copy(source: Node, target: Node) -> Step:
    length = source.type.numel
    position = sizes.var("i0", length)
    offset = sizes.of_atom(position)
    store = Store(1, offset, Expr("load", source.dtype, (), (offset,), 0))
    buffers = (Buffer(source.dtype, length, False, False), Buffer(source.dtype, length, False, True))
    return Step(Kernel(Loops((position,), ()), (store,), buffers), (source, target), (), {target: "it is state"})
