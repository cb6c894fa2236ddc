"""What a traced graph asks for, before any rewrite."""

from __future__ import annotations

from hybrid.ir.base.sizes import Size, product
from hybrid.ir.graph.composites import body_of
from hybrid.ir.graph.nodes import Graph, Node


def flops(node: Node) -> Size:
    """Two for each multiply-add of a matrix product or a convolution, as papers count them."""
    if node.op == "matmul":
        return 2 * node.type.numel * node.inputs[0].shape[-1]
    if node.op == "conv":
        return 2 * node.type.numel * product(node.inputs[1].shape[:-1])
    if node.op == "recur":
        return node.shape[0] * total_flops(node.attrs["body"])
    if node.kind == "composite":
        return total_flops(body_of(node.op, [operand.type for operand in node.inputs], node.attrs))
    return 0


def total_flops(graph: Graph) -> Size:
    return sum(map(flops, graph.nodes), start=0)


def weights(graph: Graph) -> list[Node]:
    """The constants that are more than a single number."""
    return [node for node in graph.nodes if node.op == "constant" and node.shape]
