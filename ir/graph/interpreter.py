"""The reference interpreter: runs a graph node by node on NumPy."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import Error
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.base.types import Several, TensorType, check_conditions, type_of
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.ports import bind_dims, map_sizes
from hybrid.ir.ops.control import SIZE_LIMIT, binding, types_of
from hybrid.ir.ops.primitives import OPERATIONS

Value = TypeVar("Value")
Watch: TypeAlias = Callable[[Node, Any], None]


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


def interpret(
    graph: Graph, inputs: Sequence[Array], dims: Mapping[str, int] | None = None, watch: Watch | None = None
) -> list[Array]:
    """The graph's outputs. Named dimensions come from the inputs' shapes unless `dims` gives them.

    `watch` sees each node with its value, in regions too.
    """
    known = bind_dims(graph.inputs, graph.conditions, [x.shape for x in inputs]) if dims is None else dict(dims)
    return _run(graph, inputs, known, watch)


def run_node(node: Node, operands: Sequence[Any], dims: dict[str, int], watch: Watch | None = None) -> Any:
    """An array, or a list of them if the node has several results. What it defines goes into `dims`."""
    if node.op == "if":
        region = node.regions[0 if operands[0] else 1]
        start = 1 if operands[0] else len(operands) - len(region.operands)
        results = _run_region(region.graph, operands[start:][: len(region.operands)], dims, watch)
        return _bound(cast(Several, node.type).parts, results, node.attrs["dims"], dims)
    if node.op == "while":
        return _run_loop(node, operands, dims, watch)
    if node.op == "size_of":
        dims[node.defines[0]] = int(run_operation("bounded", operands, {"limit": SIZE_LIMIT}))
        return []
    if node.op == "host":
        return [node.attrs["function"](operands[0])]
    attrs = {key: map_sizes(value, lambda size: evaluate(size, dims)) for key, value in node.attrs.items()}
    return run_operation(node.op, operands, attrs)


def _run(graph: Graph, inputs: Sequence[Array], dims: dict[str, int], watch: Watch | None) -> list[Array]:
    def step(node: Node, operands: list[Any]) -> Any:
        value = run_node(node, operands, dims, watch)
        if watch:
            watch(node, value)
        check_conditions(graph.conditions_after.get(node, {}), dims)
        return value

    if watch:
        for parameter, value in zip(graph.parameters, inputs, strict=True):
            watch(parameter, value)
    return walk(graph, inputs, step)


def _run_region(graph: Graph, operands: Sequence[Array], dims: dict[str, int], watch: Watch | None) -> list[Array]:
    check_conditions(graph.conditions_after[None], dims)
    return _run(graph, _bound(types_of(graph.parameters), operands, (), dims), dims, watch)


def _bound(types: Sequence[TensorType], arrays: Sequence[Array], names: Any, dims: dict[str, int]) -> list[Array]:
    """The arrays, once their shapes are checked and have set the dimensions in `names`."""
    conditions, sizes = binding(types, list(map(type_of, arrays)), names)
    check_conditions(conditions, dims)
    dims.update({name: evaluate(size, dims) for name, size in sizes.items()})
    return list(arrays)


def _run_loop(node: Node, operands: Sequence[Array], dims: dict[str, int], watch: Watch | None) -> list[Array]:
    attrs, carried, types = node.attrs, node.attrs["carried"], cast(Several, node.type).parts
    values = _bound(types[:carried], operands[:carried], attrs["dims"], dims)
    count = math.inf if attrs["count"] is None else evaluate(attrs["count"], dims)
    rows: list[list[Array]] = []
    while len(rows) < count and (not attrs["turns"] or values[0]):
        dims[attrs["counter"]] = len(rows)
        results = _run_region(attrs["body"], [*values, *operands[carried:]], dims, watch)
        values = _bound(types[:carried], results[:carried], attrs["dims"], dims)
        rows.append(results[carried:])
    if attrs["turns"]:
        dims[attrs["turns"]] = len(rows)
    for number, (dtype, shape) in enumerate(types[carried:]):
        stacked = np.array([row[number] for row in rows], dtype.numpy)
        values.append(stacked.reshape([evaluate(size, dims) for size in shape]))
    return values
