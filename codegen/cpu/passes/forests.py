"""A forest whose tables are constant and sound is walked by one kernel, with no check at each step."""

from __future__ import annotations

import numpy as np

from hybrid.ir.base.dtypes import float32, float64
from hybrid.ir.graph.builder import constant, emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.ops import forests
from hybrid.ir.passes.patterns import CONSTANT, X, op, rule

_MAX_NODES = 1 << 28  # so that a place fits in 31 bits


@rule(op.forest(X, CONSTANT.named("table"), CONSTANT.named("starts"), CONSTANT.named("values")))
def walk_forest(node: Node, x: Node, table: Node, starts: Node, values: Node) -> Node | None:
    """Any other forest becomes its body, whose gathers check their indices."""
    nodes, roots, columns = table.weight.read(), starts.weight.read(), x.shape[1]
    if not (isinstance(columns, int) and values.dtype in (float32, float64) and values.weight.size > 1):
        return None
    if not (roots.size and 0 < len(nodes) < _MAX_NODES - roots.size):
        return None
    targets = np.concatenate([nodes[:, 2:].ravel(), roots.ravel()])
    if not (0 <= nodes[:, 0].min() <= nodes[:, 0].max() < columns):
        return None
    if targets.max() >= len(nodes) or ~targets.min() >= values.weight.shape[0]:
        return None
    depth = forests.depth_of(nodes[:, 2:], roots)
    if depth is None or depth > node.attrs["depth"]:
        return None
    words, (groups, trees) = constant(np.concatenate(forests.for_walking(nodes, roots))), roots.shape
    steps = min(depth, (len(nodes) // roots.size).bit_length() + 2)
    return emit("walk", x, words, values, groups=groups, trees=trees, fold=node.attrs["fold"], steps=steps)
