"""Today's nodes for the operations that only older files hold."""

from __future__ import annotations

from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder, emit, inline
from hybrid.ir.graph.nodes import Graph, Node, Origin
from hybrid.ir.ops.control import binding, types_of

# The version and the attributes of each, as `Operation` has them.
RETIRED = {"recur": (1, {"body": "body"})}


def recur(state: Node, items: Node, *captured: Node, body: Graph, counter: str, origin: Origin) -> Node:
    """The states after `state = body(state, item, *captured)` for each item along the first axis, stacked."""
    if len(body.results) != 1:
        raise FormatError(f"expected one output of a loop's body, got {len(body.results)}")
    count, shape = items.shape[0], items.shape[1:]
    operands = (state, items, *captured)
    binding(types_of(body.parameters), [state.type, TensorType(items.dtype, shape), *types_of(captured)])
    with Builder().active() as builder:
        builder.origin = origin
        old, sequence, *outer = (builder.parameter(f"value{n}", each.type) for n, each in enumerate(operands))
        starts, steps = (dim(counter), *(0,) * len(shape)), (1,) * len(items.shape)
        item = emit("reshape", emit("slice", sequence, starts=starts, steps=steps, shape=(1, *shape)), shape=shape)
        (new,) = inline(body, [old, item, *outer])
        region = builder.finish([new, emit("reshape", new, shape=state.shape)])
    loop = emit("while", *operands, body=region, carried=1, count=count, counter=counter, turns=None, dims=())
    return emit("result", loop, index=1)
