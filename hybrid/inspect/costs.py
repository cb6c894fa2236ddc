"""What a traced graph asks for, before any rewrite."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from hybrid.ir.base.sizes import evaluate, product
from hybrid.ir.graph.composites import body_of
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.weights import Weight


def flops(graph: Graph, dims: Mapping[str, int]) -> Counter[Node]:
    """Two for each multiply-add of a matrix product or a convolution, as papers count them.

    The costlier side of a branch counts. A size from data is 1, and a loop that its data ends runs once.
    """
    known, work = defaultdict(lambda: 1, dims), Counter[Node]()
    for node in graph.nodes:
        if node.op in ("matmul", "conv"):
            depth = node.inputs[0].shape[-1] if node.op == "matmul" else product(node.inputs[1].shape[:-1])
            work[node] = 2 * evaluate(node.type.numel * depth, known)
        elif node.kind == "composite":
            work[node] = flops(body_of(node.op, [operand.type for operand in node.inputs], node.attrs), known).total()
        elif node.regions:
            iterations = evaluate(node.attrs["count"], known) if node.op == "while" and not node.attrs["turns"] else 1
            inside = max((flops(region.graph, known) for region in node.regions), key=Counter.total)
            work.update({each: iterations * count for each, count in inside.items()})
    return +work


def weights(graph: Graph) -> list[Weight]:
    """The constants that are more than a single number."""
    return list(dict.fromkeys(node.weight for node in graph.all_nodes() if node.op == "constant" and node.shape))
