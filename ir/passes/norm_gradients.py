"""A batch norm's gradient in fewer passes over its activations."""

from __future__ import annotations

from hybrid.ir.base.types import with_rank
from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import ANY, op, rule

_SCALED, _OUT, _COUNT = ANY.named("scaled"), ANY.named("out"), ANY.named("count")


@rule(_SCALED - op.sum(_SCALED).named("first") / _COUNT - _OUT * (op.sum(_SCALED * _OUT).named("second") / _COUNT))
def scale_after_centring(node: Node, scaled: Node, out: Node, count: Node, first: Node, second: Node) -> Node | None:
    """A weight that is constant along the sums moves out of them. They then are the gradients of bias and weight."""
    if scaled.op != "mul" or first.attrs != second.attrs or not node.dtype.is_floating_point:
        return None
    gradient, weight = scaled.inputs
    along = [with_rank(weight.shape, len(node.shape))[axis] for axis in first.attrs["axes"]]
    if not gradient.shape == out.shape == node.shape or any(size != 1 for size in along):
        return None
    means = [emit("div", emit("sum", each, **first.attrs), count) for each in (gradient, emit("mul", gradient, out))]
    return emit("mul", emit("sub", emit("sub", gradient, means[0]), emit("mul", out, means[1])), weight)
