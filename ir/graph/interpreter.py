"""The reference interpreter: runs a graph node by node on NumPy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import Error
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.nodes import Graph, Node, bind_dims, map_sizes
from hybrid.ir.ops.primitives import OPERATIONS

Value = TypeVar("Value")


@np.errstate(all="ignore")  # NaN and infinity are results, not warnings
def run_operation(op: str, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Array:
    try:
        return np.asarray(OPERATIONS[op].run(*operands, **attrs))
    except Error as error:
        raise type(error)(f"{op}: {error}") from None


def walk(graph: Graph, inputs: Sequence[Value], step: Callable[[Node, list[Value]], Value]) -> list[Value]:
    """Calls `step` with each node and its operands' values, and lets go of values once they are spent."""
    values = dict(zip(graph.parameters, inputs, strict=True))
    reads: Counter[Node] = Counter()
    for node in graph.nodes[len(inputs) :]:
        values[node] = step(node, [values[operand] for operand in node.inputs])
        for operand in set(node.inputs):
            reads[operand] += 1
            if reads[operand] == graph.use_counts[operand]:
                del values[operand]
    return [values[node] for node in graph.results]


def interpret(graph: Graph, inputs: Sequence[Array], dims: Mapping[str, int] | None = None) -> list[Array]:
    """The graph's outputs. Named dimensions come from the inputs' shapes unless `dims` gives them."""
    known = bind_dims(graph.inputs, graph.conditions, [x.shape for x in inputs]) if dims is None else dims

    def step(node: Node, operands: list[Array]) -> Array:
        attrs = {key: map_sizes(value, lambda size: evaluate(size, known)) for key, value in node.attrs.items()}
        return run_operation(node.op, operands, attrs)

    return walk(graph, inputs, step)
