"""Top-k is traced as a slice of a sort. The CPU can find the first few without ordering the rest."""

from __future__ import annotations

from hybrid.ir.base.types import replaced
from hybrid.ir.graph.builder import emit, used_once
from hybrid.ir.graph.nodes import Node

_MAX_KEPT = 128  # each kept position may be moved for each element


def sort_only_the_first(node: Node) -> Node | None:
    if node.op != "slice" or (order := node.inputs[0]).op != "argsort" or "keep" in order.attrs or not used_once(order):
        return None
    axis = order.attrs["axis"]
    keep = node.shape[axis]
    leading = set(node.attrs["starts"]) == {0} and set(node.attrs["steps"]) == {1}
    if leading and node.shape == replaced(order.shape, axis, keep) and isinstance(keep, int) and keep <= _MAX_KEPT:
        return emit("argsort", order.inputs[0], **order.attrs, keep=keep)
    return None
