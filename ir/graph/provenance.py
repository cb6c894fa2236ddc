"""Which operations of the traced graph each node of a rewritten graph stands for.

Rules know nothing of this. `rewrite` notes what it made for each old node, and when the sweep is over,
the work of each node that did not survive goes to the node that took its place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from hybrid.ir.graph.nodes import Graph, Lineage, Node

REORDERINGS = ("reshape", "permute")


def _detached(node: Node) -> Node:
    """The node without its operands, which would keep a sweep's graph and weights alive."""
    return Node(node.op, (), node.attrs, node.type)


class Ledger:
    """The record of one sweep. Its cost is linear in the number of nodes."""

    def __init__(self) -> None:
        self._sources: dict[Node, tuple[Node, ...]] = {}
        self._replaces: defaultdict[Node, list[Node]] = defaultdict(list)
        self._bases: dict[Node, Node] = {}
        self._values: dict[Node, tuple[Node, tuple[Node, ...]]] = {}

    def _under_views(self, node: Node) -> Node:
        """The work behind a chain of views. Remembered, since each link of a long chain may ask."""
        base = node
        while base.kind == "view" and base.inputs[0].inputs:
            base = self._bases.get(base, base.inputs[0])
        if base is not node:
            self._bases[node] = base
        return base

    def note(self, old: Node, made: Sequence[Node], copy: Node) -> None:
        """`copy` takes the place of `old`. `made` are the new nodes: its plain copy, if new, then what rules added."""
        plain = made[0] if made else _detached(old)  # nothing is made where an equal node was there
        self._sources[plain] = old.sources
        if copy is not plain:
            # Views and constants only serve the others. A permutation that sinks must not take work along.
            workers = [node for node in made[1:] if node.kind != "view" and node.op != "constant"]
            heir = copy if old.kind == "view" else self._under_views(copy)
            for node in workers or [node for node in made[1:] if node is heir]:
                self._sources[node] = old.sources
            for node in (*workers, heir):
                self._replaces[node].append(plain)
        traced, views = (old.lineage.equals, old.lineage.after) if old.lineage else (old, ())
        if traced is not None and old.op not in (*REORDERINGS, "constant"):
            while copy.op in REORDERINGS:
                views, copy = (_detached(copy), *views), copy.inputs[0]
            self._values.setdefault(copy, (traced, views))

    def settle(self, graph: Graph) -> None:
        """Gives each node its lineage, before anyone else sees the graph."""
        nodes = graph.nodes[len(graph.parameters) :]
        named = {source for node in nodes for source in self._sources.get(node, ())}
        visited = set(graph.nodes)
        for node in nodes:
            sources = self._sources.get(node, ())
            if node in self._replaces:
                absorbed = dict.fromkeys(self._absorbed(node, visited))
                lost = [each for each in absorbed if each not in named and each.kind != "view" and each.inputs]
                sources = (*reversed(lost), *sources)
            object.__setattr__(node, "lineage", Lineage(sources, *self._values.get(node, (None, ()))))

    def _absorbed(self, heir: Node, visited: set[Node]) -> Iterator[Node]:
        """The sources of the dead nodes that lead to `heir`, latest first."""
        pending = list(self._replaces[heir])
        while pending:
            if (node := pending.pop()) not in visited:
                visited.add(node)
                yield from reversed(self._sources.get(node, ()))
                pending += [*node.inputs, *self._replaces.get(node, ())]
