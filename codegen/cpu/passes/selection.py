"""Top-k is traced as a slice of a sort. The CPU can find the first few without ordering the rest."""

from __future__ import annotations

from hybrid.ir.base.types import replaced
from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import X, op, rule


@rule(op.slice(op.argsort(X).such_that(lambda sort: "keep" not in sort.attrs).once().named("order")))
def sort_only_the_first(node: Node, order: Node, x: Node) -> Node | None:
    axis = order.attrs["axis"]
    keep = node.shape[axis]
    leading = set(node.attrs["starts"]) == {0} and set(node.attrs["steps"]) == {1}
    if leading and node.shape == replaced(order.shape, axis, keep):
        return emit("argsort", x, **order.attrs, keep=keep)
    return None
