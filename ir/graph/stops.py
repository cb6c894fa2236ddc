"""Marks for where a model's gradient is not that of its forward computation. Only `nn.GraphModule` reads them.

`detach(x)` is `x` without a gradient. `result_of(x, *operands)` is `x` too, but to have its gradient it must be made
anew, by a `function` with `arguments`, in which each Ellipsis stands for an operand. `untrainable(x)` says that the
graph lacks the gradient that `x` would get there, because of a `cause`. Without an operand it stands for any value.
"""

from __future__ import annotations

from dataclasses import replace

from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder, clone
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.ops.primitives import OPERATIONS, Operation

OPERATIONS["detach"] = Operation("pointwise", lambda x: x, lambda x: x, version=None)
OPERATIONS["result_of"] = Operation("indexed", lambda x, *_, **__: x, lambda x, *_, **__: x, version=None)
OPERATIONS["untrainable"] = Operation("source", lambda *_, cause: TensorType(bool_, ()), NotImplemented, version=None)


_AROUND_A_VALUE = ("detach", "result_of")


def unmarked(node: Node) -> Node:
    while node.op in _AROUND_A_VALUE:
        node = node.inputs[0]
    return node


def set_marks_aside(graph: Graph) -> Graph:
    """The graph for inference, with the given one as its `marked` twin."""
    if not any(node.op in (*_AROUND_A_VALUE, "untrainable") for node in graph.all_nodes()):
        return graph
    return replace(
        _without_marks(graph), interface=graph.interface, members=graph.members, marked=replace(graph, members=())
    )


def _without_marks(graph: Graph) -> Graph:
    builder = Builder()

    def copy(node: Node, operands: tuple[Node, ...]) -> Node:
        if node.op in _AROUND_A_VALUE:
            return operands[0]
        regions = {name: _without_marks(region) for name, region, _ in node.regions}
        return builder.add(node.op, operands, {**node.attrs, **regions}, node.type)

    return clone(graph, builder, copy)
