"""A loop along a sequence, as recurrent layers need."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from hybrid.core import dispatch
from hybrid.core.capture import active_trace
from hybrid.ir.base.sizes import dim, leaves
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder
from hybrid.ir.graph.nodes import Node, ancestors
from hybrid.ops import shapes

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def recur(step: Callable[[Tensor, Tensor], Tensor], state: Tensor, items: Tensor) -> Tensor:
    """Runs `state = step(state, item)` along the first axis of `items`, and stacks the states.

    A trace for inference holds the step once, so the length may be dynamic; everywhere else the loop unrolls.
    """
    trace = active_trace.get()
    if trace is None or not trace.inference:
        states = []
        for item in shapes.unbind(items):
            state = step(state, item)
            states.append(state)
        return shapes.stack(states) if states else shapes.expand(state, 0, *state._type.shape).clone()
    item_type = TensorType(items.dtype, items._type.shape[1:])
    stand_ins = [
        Node("input", (), {"name": name}, each) for name, each in (("state", state._type), ("item", item_type))
    ]
    known = trace.builder.size
    result = dispatch.value_of(step(*map(dispatch.from_node, stand_ins)))
    # What does not depend on the state or the item stays outside the loop, and is passed in.
    with Builder().active() as inner:
        copies = {node: inner.parameter(node.attrs["name"], node.type) for node in stand_ins}
        varying = set(stand_ins)
        captured: list[Tensor] = []

        def inside(node: Node) -> Node:
            if node not in copies:
                copies[node] = inner.parameter(f"captured{len(captured)}", node.type)
                captured.append(dispatch.from_node(node))
            return copies[node]

        for node in ancestors([result], stop=lambda node: trace.builder.position(node) < known):
            if not varying.isdisjoint(node.inputs):
                varying.add(node)
                inner.origin = node.origin
                copies[node] = inner.add(node.op, tuple(map(inside, node.inputs)), node.attrs)
        body = inner.finish([inside(result)])
    names = sorted({atom.args[0] for node in trace.builder.parameters for size in node.shape for atom in leaves(size)})
    return dispatch.apply("recur", state, items, *captured, body=body, dims=tuple((name, dim(name)) for name in names))
