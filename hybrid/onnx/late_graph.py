"""A graph that is imported when something first looks inside it. Compiling it through the cache does not."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any

from hybrid.ir.graph.nodes import Graph


class _LateGraph(Graph):
    """It turns into a plain `Graph` then, so nothing else has to know of it."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return Graph
        fields = object.__getattribute__(self, "__dict__")
        with fields.get("_lock") or threading.Lock():
            if "_read" in fields:
                fields.update(vars(Context().run(fields["_read"])))  # the caller may be inside a trace
                object.__setattr__(self, "__class__", Graph)
                del fields["_read"], fields["_lock"]
        return getattr(self, name)


def late_graph(read: Callable[[], Graph]) -> Graph:
    graph = object.__new__(_LateGraph)
    object.__getattribute__(graph, "__dict__").update(_read=read, _lock=threading.Lock())
    return graph
