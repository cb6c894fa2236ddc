"""Which values share a buffer: a new value goes where the old one was, and a copy of what is dead is not made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from hybrid.ir.base import sizes
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.expressions import Expr, subexpressions
from hybrid.ir.kernel.kernels import Buffer, Contraction, Kernel, Loops, Store, extent
from hybrid.ir.plan.checks import checks_first
from hybrid.ir.plan.steps import Entry, HostCall, Plan, ReadSize, Schedule, Step, mapped, used_within


def renamed(schedule: Sequence[Entry], names: Mapping[Node, Node]) -> Schedule:
    """With other buffers in the place of those in `names`, and without the copies that then do nothing."""

    def rename(entry: Entry) -> list[Entry]:
        match entry:
            case Step(buffers=old) if not names.keys().isdisjoint(old):
                entry = replace(entry, buffers=tuple(names.get(each, each) for each in old))
                return [] if _is_copy(entry) and len(set(entry.buffers)) == 1 else [entry]
            case ReadSize(name, buffer):
                return [ReadSize(name, names.get(buffer, buffer))]
            case HostCall(function, operand, result):
                return [HostCall(function, names.get(operand, operand), names.get(result, result))]
        return [entry]

    return mapped(schedule, rename)


def _times(schedule: Sequence[Entry]) -> defaultdict[Node, list[int]]:
    """For each buffer, the positions of the entries that use it."""
    times: defaultdict[Node, list[int]] = defaultdict(list)
    for time, entry in enumerate(schedule):
        for buffer in used_within(entry):
            times[buffer].append(time)
    return times


def without_copies(schedule: Sequence[Entry], kept: Container[Node]) -> Schedule:
    """A temporary that ends by being copied whole is made in its copy's buffer. Those in `kept` are no temporaries."""
    times = _times(schedule)
    names: dict[Node, Node] = {}
    exchanged = {entry.result for entry in schedule if isinstance(entry, HostCall)}
    for time, entry in reversed(list(enumerate(schedule))):
        if isinstance(entry, Step) and _is_copy(entry):
            source, target = entry.buffers
            is_temporary = source.op != "constant" and source not in kept and source not in exchanged
            alike = source.type.numel == target.type.numel  # or the dimensions that give room may not be set yet
            if is_temporary and alike and times[source][-1] == time == times[target][0] and target.op != "input":
                names[source] = names.get(target, target)
    return renamed(schedule, names)


def write_back(plan: Plan, updates: Mapping[int, int], share: bool = True, atomic: bool = True) -> Plan:
    """A plan without the outputs that `updates` maps to inputs.

    Each is written straight into its input where nothing still needs the old value, and otherwise copied at the end.
    Only with `share` may one kernel read and write the same buffer. If `atomic`, no input changes before the last
    check has passed.
    """
    if not updates:
        return plan
    new_values = {plan.outputs[output] for output in updates}
    checking, safe = checks_first(plan.schedule, new_values) if atomic else ([], list(plan.schedule))
    schedule = (*checking, *safe)
    times = _times(schedule)
    merged: dict[Node, Node] = {}
    copies = []
    for output, position in updates.items():
        new, old = plan.outputs[output], plan.inputs[position]
        first, last_read = times[new][0], max(times[old], default=-1)
        writer = schedule[first]
        shares = isinstance(writer, Step) and (share or _is_copy(writer)) and _reads_in_step(writer, old, new)
        if first >= len(checking) and (last_read < first or (last_read == first and shares)):
            merged[new] = old
        else:
            copies.append(copy_step(new, old, "it is state"))
    outputs = tuple(node for position, node in enumerate(plan.outputs) if position not in updates)
    return replace(plan, outputs=outputs, schedule=(*renamed(schedule, merged), *copies))


def only_patched(plan: Plan, updates: Mapping[int, int]) -> dict[int, int]:
    """The updates whose new value starts as a copy of the old one, which nothing reads after that."""
    times = _times(plan.schedule)

    def starts_as(new: Node, old: Node) -> bool:
        writer = plan.schedule[first := times[new][0]]
        return isinstance(writer, Step) and _is_copy(writer) and writer.buffers[0] is old and times[old][-1] == first

    return {new: old for new, old in updates.items() if starts_as(plan.outputs[new], plan.inputs[old])}


def overwritten(plan: Plan) -> dict[Node, Node]:
    """For a temporary, an operand whose memory it may take, because nothing after its own kernel reads that.

    The result's lines are then in the cache already, as with a residual.
    """
    spans = plan.lifetimes
    taken: dict[Node, Node] = {}
    for step in plan.schedule:
        if not isinstance(step, Step):
            continue
        operands = [x for x in dict.fromkeys(step.buffers) if x in spans and x not in step.written]
        for new in filter(spans.__contains__, step.written):
            dead = (x for x in operands if spans[x][1] == spans[new][0])
            alike = (x for x in dead if (x.dtype, x.type.numel) == (new.dtype, new.type.numel))
            if old := next((x for x in alike if _reads_in_step(step, x, new)), None):
                taken[new] = old
                operands.remove(old)
    return taken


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


def _is_copy(step: Step) -> bool:
    """Whether all that it does is to fill its second buffer with the whole of its first, in order."""
    anchor, (store, *others), buffers = step.kernel.anchor, step.kernel.stores, step.kernel.buffers
    if others or not isinstance(anchor, Loops) or len(buffers) != 2 or store.value.op != "load":
        return False
    whole = buffers[0].length == buffers[1].length == extent(*anchor.axes, *anchor.inner)
    return whole and store.slot == 1 and store.value.sizes == (store.offset,)


def copy_step(source: Node, target: Node, reason: str = "it passes into or out of a branch or a loop") -> Step:
    """A step that fills `target`."""
    length = target.type.numel
    position = sizes.var("i0", length)
    offset = sizes.of_atom(position)
    store = Store(1, offset, Expr("load", source.dtype, (), (offset,), 0))
    buffers = (Buffer(source.dtype, length, source.op == "constant", False), Buffer(source.dtype, length, False, True))
    return Step(Kernel(Loops((position,), ()), (store,), buffers), (source, target), (), {target: reason})
