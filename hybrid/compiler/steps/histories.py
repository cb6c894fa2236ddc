"""Where the tape ends at a step's border. Keeping it would keep every activation of the step in memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

from hybrid.core import dispatch, tape
from hybrid.ir.base.errors import AutogradError
from hybrid.tensors import Tensor


class _Cut(tape.Record):
    """The history of a result that a step did not differentiate. Without it, `backward` would silently stop there."""

    def propagate(self, gradient: Tensor, wanted: Sequence[bool]) -> NoReturn:
        raise AutogradError("no gradient flows back into a compiled step; call backward inside it, or use detach()")


CUT = _Cut("jit", [tape.Record("weights", ())])


def cut_histories(tensors: Iterable[Tensor], since: int) -> None:
    """Ends the histories that are newer than `since`. One that `backward` has used up is simply dropped."""
    for tensor in tensors:
        record = dispatch.record_of(tensor)
        if record is not None and record.time > since and not isinstance(record, tape.Leaf):
            tensor._record, tensor._base = None if is_used_up(record) else CUT, None


def is_used_up(record: tape.Record) -> bool:
    """Whether a backward pass has been through it, so that no other can."""
    pending, seen = [record], {record}
    while pending:
        record = pending.pop()
        if record.freed:
            return True
        fresh = {parent for parent in record.parents if parent is not None} - seen
        seen |= fresh
        pending += fresh
    return False
