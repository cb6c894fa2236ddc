"""Brings a plan's index checks forward, so that a call which fails one has not yet written to its inputs."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import Atom
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.expressions import Expr, Substitution, subexpressions
from hybrid.ir.kernel.kernels import Buffer, Kernel, Loops, Sort, Store, extent
from hybrid.ir.plan.steps import Entry, Step, used_within


def checks_first(schedule: Sequence[Entry], updated: Container[Node]) -> tuple[list[Entry], list[Entry]]:
    """The schedule in two parts, of which the second cannot fail if the first did not.

    The first has all that comes before any of `updated` is written, then the later checks and what they need.
    Where it can, a check gets a small kernel of its own, so that the work around it stays in the second part.
    """
    start = next((time for time, entry in enumerate(schedule) if any(n in updated for n in _written(entry))), 0)
    entries: list[tuple[Entry, bool]] = []  # each with whether it must go first
    known: set[object] = set()
    for time, entry in enumerate(schedule):
        if not isinstance(entry, Step) or not all(_is_separable(check, entry) for check in _checks(entry)):
            entries.append((entry, True))
            continue
        for alone in (_alone(check, entry) for check in _checks(entry)):
            if (key := (alone.kernel.digest, alone.kernel.dims, alone.buffers[:-1])) not in known and time >= start:
                entries.append((alone, True))
            known.add(key)
        entries.append((entry, time < start))
    first: list[Entry] = []
    second: list[Entry] = []
    needed: set[Node] = set()
    for entry, is_first in reversed(entries):
        if is_first or not needed.isdisjoint(_written(entry)):
            needed.update(used_within(entry))
            first.append(entry)
        else:
            second.append(entry)
    return first[::-1], second[::-1]


def _written(entry: Entry) -> list[Node]:
    """Of an entry that is no step, all that it might write."""
    return entry.written if isinstance(entry, Step) else used_within(entry)


def _checks(step: Step) -> list[Expr]:
    return [expr for expr in step.kernel.expressions if expr.op == "bounded"]


def _is_separable(check: Expr, step: Step) -> bool:
    """Whether the index needs nothing of its kernel's own work. A sort may skip points, where loads would stray."""
    own_work = any(expr.op in ("product", "reduce") for expr in subexpressions([check]))
    return not own_work and not isinstance(step.kernel.anchor, Sort)


def _alone(check: Expr, step: Step) -> Step:
    """A step that only makes the check. Its loops are numbered afresh, so that equal checks look equal."""
    loops = {old: sizes.var(f"i{number}", extent(old)) for number, old in enumerate(sorted(check.variables))}
    value = Substitution({old: sizes.of_atom(new) for old, new in loops.items()})(check)
    alone = step_beside(step, tuple(loops.values()), [value], "checked", "indices are checked before any state changes")
    return replace(alone, nodes=tuple(node for node in step.nodes if node.op in ("take", "scatter", "bounded")))


def step_beside(step: Step, loops: tuple[Atom, ...], values: Sequence[Expr], name: str, reason: str) -> Step:
    """A step that stores each of `values`, which load from the buffers of `step`, in a new temporary."""
    slots = list(dict.fromkeys(expr.tag for expr in subexpressions(values) if expr.op == "load"))
    renumbered = Substitution({}, {old: new for new, old in enumerate(slots)})
    point = sizes.flatten(list(map(sizes.of_atom, loops)), list(map(extent, loops)))
    stores = tuple(Store(slot, point, renumbered(value)) for slot, value in enumerate(values, len(slots)))
    buffers = [step.kernel.buffers[slot]._replace(written=False) for slot in slots]
    buffers += [Buffer(value.dtype, extent(*loops), False, True) for value in values]
    temporaries = [Node(name, (), {}, TensorType(value.dtype, (extent(*loops),)), step.origin) for value in values]
    return Step(
        Kernel(Loops(loops, ()), stores, tuple(buffers)),
        (*(step.buffers[slot] for slot in slots), *temporaries),
        (),
        dict.fromkeys(temporaries, reason),
    )
