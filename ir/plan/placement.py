"""Which nodes get a computation of their own. All others are computed inside their readers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from hybrid.ir.base.dtypes import uint8
from hybrid.ir.graph.nodes import Node, ancestors
from hybrid.ir.kernel.anchors import ANCHORS, needs_own_copy, whole
from hybrid.ir.kernel.indexing import Reader, is_literal
from hybrid.ir.ops.primitives import ROUTINES, SLOW_OPS
from hybrid.ir.passes.attention import score_path
from hybrid.ir.passes.narrow import decoders

_MAX_INLINED_OPS = 32
_MAX_INLINED_PARTS = 4


def _repeats(reader: Node, operand: Node) -> bool:
    """Whether computing the operand inside this reader would compute elements several times."""
    if reader.kind == "pointwise":
        return operand.type.numel != reader.type.numel
    return reader.op in ("broadcast", "window") or (
        reader.op == "take" and operand is reader.inputs[1] and reader.type.numel != operand.type.numel
    )


def _has_many_parts(node: Node) -> bool:
    return node.op == "concat" and len(node.inputs) > _MAX_INLINED_PARTS


def _quantises(node: Node) -> bool:
    """Of the values on the way to a reader, such codes take the fewest bytes."""
    return node.op == "cast" and node.dtype is uint8 and node.inputs[0].op == "minimum"


class Placement:
    """`roots` have a computation of their own. `node in placement` also holds for what is `given` in memory."""

    def __init__(self, nodes: Sequence[Node], stored: Collection[Node], max_buffers: int) -> None:
        self.given = {node for node in nodes if node.op in ("input", "constant", "result")}
        self.roots = {node for node in (*stored, *(x for x in nodes if x.kind == "control")) if node not in self.given}
        self._reads: dict[Node, frozenset[Node]] = {}
        self._costs: dict[Node, int] = {}
        self._max_reads = max_buffers - 1
        self._inside_attention: set[Node] = set()
        self._multiplied: set[Node] = set()
        computed = [node for node in nodes if node not in self.given and node.kind != "control"]
        self._decoders = decoders(computed)
        self._place_anchors(computed)
        self._place_epilogues(computed)
        self._place_shared(computed)
        for node in computed:
            if not _has_many_parts(node):  # each part is computed by itself
                self._measure(node)
        # Storing a view for one reader changes the strides of the views on top of it, so all look again.
        while [node for node in computed if self._copies_operand(node)]:
            pass

    def __contains__(self, node: object) -> bool:
        return node in self.roots or node in self.given

    def _store(self, node: Node) -> None:
        if node not in self.given:
            self.roots.add(node)

    def _under_views(self, node: Node) -> Node:
        while node.kind == "view" and node not in self.given:
            node = node.inputs[0]
        return node

    def _place_anchors(self, nodes: Sequence[Node]) -> None:
        patches = {node for node in self.roots if node.op in ("place", "scatter") and node.dtype.is_half}
        for node in reversed(nodes):
            if node.op == "attend":
                path = score_path(node.inputs[0], math.inf)  # recognising it may have added a reshape
                assert path is not None
                self._inside_attention.update(path)
                for operand in map(self._under_views, (*path[-1].inputs, node.inputs[1])):
                    scaled = operand.op == "mul" and is_literal(operand.inputs[1]) and operand not in self.given
                    cached = operand.op == "cast" and self._under_views(operand.inputs[0]) in patches
                    self._store(self._under_views(operand.inputs[0]) if scaled or cached else operand)
            elif node.op in ("matmul", "conv") and node not in self._inside_attention:
                self._store(self._under_views(node.inputs[0]))
                if node.inputs[1] not in self._decoders:
                    self._store_right(node)
            elif node.op in ROUTINES:
                for operand in node.inputs:
                    self._store(whole(operand))
            anchors = node.op in ANCHORS or node.kind == "reduce"
            if _has_many_parts(node) or _quantises(node) or (anchors and node not in self._inside_attention):
                self._store(node)

    def _store_right(self, layer: Node) -> None:
        weight = layer.inputs[1]
        self._store(self._under_views(weight))
        if layer.op == "conv":  # a live weight is read many times, so it is first put in the kernel's order
            while weight.op == "reshape" and weight not in self.given:
                weight = weight.inputs[0]
            self._store(weight)

    def _place_epilogues(self, nodes: Sequence[Node]) -> None:
        """A contraction's result goes to memory anyway, so the pointwise work after it is best done before that."""
        epilogue: dict[Node, int] = {}  # with the number of the latest contraction that it follows
        readers = Counter(each for node in nodes for each in set(node.inputs))
        for number, node in enumerate(nodes):
            continued = [each for each in node.inputs if each in epilogue]
            if node in self._inside_attention and (node.kind in ("contraction", "pointwise") or node.op == "reshape"):
                continue
            if node.kind == "contraction":
                epilogue[node] = number
            elif node.kind == "pointwise" or node.op in ("reshape", "permute"):
                if whole := [each for each in continued if not _repeats(node, each)]:
                    epilogue[node] = max(epilogue[each] for each in whole)
                    for each in whole:
                        if epilogue[each] < epilogue[node] and self._gathers_saved(each, epilogue, readers):
                            self._store(each)
            elif node.op != "concat":
                for each in map(self._under_views, continued):
                    if node.kind == "reduce":
                        each = self._shared_factor(each, epilogue, readers)
                    self._store(each)

    def _gathers_saved(self, node: Node, epilogue: Mapping[Node, int], readers: Counter[Node]) -> bool:
        """Whether it is made of several values that a contraction would keep for it, as an activation's slope is."""

        def is_saved(each: Node) -> bool:
            return each.kind != "pointwise" or each not in epilogue or readers[each] > 1

        parts = [each for each in ancestors([node], is_saved) if is_saved(each) and each.type.numel == node.type.numel]
        return len(parts) > 1 and all(epilogue.get(each) == epilogue[node] for each in parts)

    def _shared_factor(self, node: Node, epilogue: Mapping[Node, int], readers: Counter[Node]) -> Node:
        """A sum multiplies as it goes, so where others read a term's factor too, that alone is stored."""
        if node.op != "mul" or node in self:
            return node
        latest = [each for each in node.inputs if epilogue.get(each) == epilogue[node] and not _repeats(node, each)]
        if len(latest) != 1 or readers[latest[0]] == 1:
            return node
        self._multiplied.add(node)
        return self._shared_factor(self._under_views(latest[0]), epilogue, readers)

    def _place_shared(self, nodes: Sequence[Node]) -> None:
        """Stores what would otherwise be computed more than once, unless that is cheaper than loading it."""
        light = set(self._decoders)
        for node in nodes:
            cheap = node.kind in ("view", "source") or (node.kind == "pointwise" and node.op not in SLOW_OPS)
            if cheap and all(each in light or is_literal(each) or _repeats(node, each) for each in node.inputs):
                light.add(node)
        visits: Counter[Node] = Counter()
        for node in reversed(nodes):
            only_indexes = node.kind == "view" or (node.op == "place" and node.inputs[0].op == "broadcast")
            if visits[node] > 1 and not (
                only_indexes or node in light or node in self._inside_attention or node in self._multiplied
            ):
                self._store(node)
            for operand in set(node.inputs):
                visits[operand] += 2 if _repeats(node, operand) else 1 if node in self else min(visits[node], 2)

    def _copies_operand(self, node: Node) -> bool:
        """Stores a contraction's first operand if it is too irregular a view to be read in place."""
        in_place = node.op in ("matmul", "conv") and node in self and node.inputs[0] not in self
        if in_place and needs_own_copy(node, Reader(self)):
            self.roots.add(node.inputs[0])
            return True
        return False

    def _measure(self, node: Node) -> None:
        """Records the node's loads and operation count, storing operands where either grows too large."""
        operands = list(dict.fromkeys(node.inputs))
        self._copies_operand(node)
        while True:
            inlined = [each for each in operands if each not in self]
            loaded = {each for each in operands if each in self and not is_literal(each)}
            self._reads[node] = frozenset(loaded.union(*(self._reads[each] for each in inlined)))
            self._costs[node] = 1 + sum(self._costs[each] for each in inlined)
            if node in self._decoders:  # a table's branches share their tests, and one decoding serves many rows
                self._costs[node] = self.loads_of(node)[1] // 2
            crowded = len(self._reads[node]) > self._max_reads
            movable = [each for each in inlined if each not in self._inside_attention]
            if not movable or not (crowded or self._costs[node] > _MAX_INLINED_OPS):
                return
            self.roots.add(max(movable, key=lambda each: len(self._reads[each]) if crowded else self._costs[each]))

    def loads_of(self, node: Node) -> tuple[frozenset[Node], int]:
        """The stored nodes that computing `node` loads, and its operation count, now that all roots are settled."""
        loads, seen, pending = set(), {node}, list(node.inputs)
        while pending:
            each = pending.pop()
            if each in self:
                if not is_literal(each):
                    loads.add(each)
            elif each not in seen:
                seen.add(each)
                pending += each.inputs
        return frozenset(loads), len(seen)
