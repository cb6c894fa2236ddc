"""A program leaves its inputs alone. A function may rework one for itself, but not fill it for its caller."""

from __future__ import annotations

from collections.abc import Sequence

from hybrid.ir.base.errors import TraceError
from hybrid.ir.graph.nodes import Node, ancestors
from hybrid.ir.graph.stops import unmarked


def refuse_lost_writes(parameters: Sequence[Node], ends: Sequence[Node], results: Sequence[Node]) -> None:
    results = list(map(unmarked, results))
    for start, end in zip(parameters, map(unmarked, ends), strict=True):
        if end is not start and end not in results:
            gathers = any(each in parameters and each is not start for each in ancestors([end]))
            if gathers or end not in ancestors(results):
                raise TraceError(
                    f"the function writes to its input {start.attrs['name']!r}, which the caller of a program would "
                    "not see; return that input too, keep it in a module's buffer, or write to a clone"
                )
