"""Moves permutations towards the outputs, where they meet their inverses.

Convolutions work channels-last, and tracing wraps each in two permutations. Once these have sunk
through the layers between, all that lies between two convolutions is channels-last too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hybrid.ir.base.types import inverse_order, with_rank
from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.indexing import matching_runs

_CONVOLUTION_SEARCH_DEPTH = 12


def sink_permute(node: Node) -> Node | None:
    permuted = [x for x in node.inputs if x.op == "permute"]
    if not permuted:
        return None
    if node.kind == "pointwise" or node.op in ("concat", "place"):
        return _through_all_operands(node, permuted)
    if node.inputs[0] is not permuted[0]:
        return None
    source, order = permuted[0].inputs[0], permuted[0].attrs["order"]
    if node.op == "slice" or node.kind == "reduce":
        return emit("permute", emit(node.op, source, **_permuted_attrs(node, order)), order=order)
    if node.op in ("window", "take"):  # one axis is replaced by several
        axis, added = order[node.attrs["axis"]], len(node.shape) - len(order)
        moved = emit(node.op, source, *node.inputs[1:], **_permuted_attrs(node, order))
        spans = (range(axis, axis + added + 1) if a == axis else [a + added * (a > axis)] for a in order)
        return emit("permute", moved, order=tuple(a for span in spans for a in span))
    return _through_reshape(node, source, order) if node.op == "reshape" else None


def _permuted_attrs(node: Node, order: Sequence[int]) -> dict[str, Any]:
    attrs = dict(node.attrs)
    for name in {"starts", "steps", "shape"}.intersection(attrs):
        attrs[name] = tuple(attrs[name][axis] for axis in inverse_order(order))
    if "axis" in attrs:
        attrs["axis"] = order[attrs["axis"]]
    if "axes" in attrs:
        attrs["axes"] = tuple(sorted(order[axis] for axis in attrs["axes"]))
    return attrs


def _through_all_operands(node: Node, permuted: Sequence[Node]) -> Node | None:
    pointwise = node.kind == "pointwise"
    whole = [x for x in node.inputs if x.shape == node.shape or not pointwise]
    # A broadcast has no say, permuted or not. Otherwise two operands could turn each other back and forth.
    large = [x for x in whole if (x.inputs[0] if x.op == "permute" else x).op not in ("constant", "broadcast")]
    leaders = [x for x in large if x in permuted]
    if len(leaders) < len(large):  # layouts are mixed, and only a convolution's is worth spreading
        contested = any(_follows_convolution(x) for x in large if x not in leaders)
        leaders = [] if contested else list(filter(_follows_convolution, leaders))
    if not leaders:
        return None
    order = leaders[0].attrs["order"]
    operands = (
        emit("permute", emit("reshape", x, shape=with_rank(x.shape, len(order))), order=inverse_order(order))
        for x in node.inputs
    )
    return emit("permute", emit(node.op, *operands, **_permuted_attrs(node, order)), order=order)


def _follows_convolution(node: Node) -> bool:
    for _ in range(_CONVOLUTION_SEARCH_DEPTH):
        if node.kind == "contraction" or node.op == "filter_gradient" or not node.inputs:
            break
        node = next((x for x in node.inputs if x.op != "constant" and x.dtype is node.dtype), node.inputs[0])
    return node.op == "conv"


def _through_reshape(node: Node, source: Node, order: Sequence[int]) -> Node | None:
    """Possible where each run of axes that the reshape regroups is still in one piece before the permutation."""
    spread = [axis for axis, size in enumerate(source.shape) if size != 1]
    runs = []
    for old, new in matching_runs(node.inputs[0].shape, node.shape):
        places = [spread.index(order[axis]) for axis in old if order[axis] in spread] or [-1]
        if places != list(range(places[0], places[0] + len(places))):
            return None
        runs.append((places[0], new))
    axes = [axis for _, new in sorted(runs, key=lambda run: run[0]) for axis in new]
    reshaped = emit("reshape", source, shape=tuple(node.shape[axis] for axis in axes))
    return emit("permute", reshaped, order=inverse_order(axes))
