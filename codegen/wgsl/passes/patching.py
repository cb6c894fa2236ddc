"""State that a call only patches, such as a cache, is written where it lies.

A GPU learns of a fault only when the call is over. So each patch may first note what it overwrites, and the host can
then put that back.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hybrid.ir.base.dtypes import int64
from hybrid.ir.kernel import expressions as ex
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Loops, Scatter
from hybrid.ir.plan.buffers import only_patched, write_back
from hybrid.ir.plan.checks import step_beside
from hybrid.ir.plan.steps import Plan, Step


def patch_in_place(plan: Plan, updates: Mapping[int, int], undoes: bool) -> Plan:
    """Among the plan's outputs, such a state is then its input.

    With `undoes`, two more follow for each of `patched_inputs`: the offsets that the patch wrote to, which are
    negative for a bad index, and what was there.
    """
    if not updates or not all(isinstance(entry, Step) for entry in plan.schedule):  # the host could stop it halfway
        return plan
    patched = only_patched(plan, updates)
    outputs = [plan.inputs[patched[n]] if n in patched else node for n, node in enumerate(plan.outputs)]
    schedule = []
    for step in write_back(plan, patched, share=False, atomic=False).steps:
        if undoes and step.written[0] in plan.inputs:
            schedule.append(_noting(step))
            outputs += schedule[-1].written
        schedule.append(step)
    return replace(plan, outputs=tuple(outputs), schedule=tuple(schedule))


def patched_inputs(plan: Plan) -> list[int]:
    """The position of the input that each patch writes to, in their order."""
    return [plan.inputs.index(node) for step in plan.steps for node in step.written if node in plan.inputs]


def _noting(patch: Step) -> Step:
    anchor, ((slot, offset, _),) = patch.kernel.anchor, patch.kernel.stores
    assert isinstance(anchor, Loops | Scatter)
    loops, guard = (
        ((*anchor.ordered, *anchor.axes), anchor.valid.guard) if isinstance(anchor, Scatter) else (anchor.axes, ())
    )
    noted = [
        Expr("where", int64, [ex.inside(guard), ex.index(offset), ex.const(-1, int64)]),
        Expr("load", patch.kernel.buffers[slot].dtype, (), (offset, *guard), slot),
    ]
    return step_beside(patch, loops, noted, "noted", "a call that fails puts back what it overwrote")
