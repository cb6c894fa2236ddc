"""NumPy calls that are looked up once, for operations and small graphs that run again and again at fixed sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any, TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import Error
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.composites import body_of
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.ops import numpy_ops
from hybrid.ir.ops.primitives import OPERATIONS

Call: TypeAlias = Callable[..., Any]

# NaN and infinity are results, not warnings. Entering a copy of this takes a tenth as long as `np.errstate`.
QUIET = Context()
QUIET.run(np.seterr, all="ignore")
_CHECK_INDICES = ("bounded", "take", "scatter")
_FOLDED_ELEMENTS = 1 << 12  # a smaller value that depends on no input is computed once


def call_for(op: str, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> Call:
    """The operation as a function of its operands' arrays. It may give a NumPy scalar for an array without axes."""
    operation = OPERATIONS[op]
    if op == "argmax" and not types[0].dtype.is_half and types[0].shape[attrs["axis"]]:
        return methodcaller("argmin" if attrs["smallest"] else "argmax", attrs["axis"], keepdims=True)
    if operation.kind == "composite":
        recipe = Recipe(body_of(op, types, attrs))
        return _naming_errors(op, lambda *operands: recipe.steps(*operands)[0])
    if op == "slice":
        return itemgetter(numpy_ops.region(**attrs))
    if op in ("reshape", "permute"):
        return methodcaller("reshape", attrs["shape"]) if op == "reshape" else methodcaller("transpose", attrs["order"])
    if op == "matmul" and not attrs and not types[0].dtype.is_half and len(types[0].shape) == 2:
        return np.matmul
    if op == "div" and types[0].dtype.is_floating_point:
        return np.divide
    if op == "copy":
        return methodcaller("copy")
    if op in ("sum", "max", "min"):
        return numpy_ops.reduction(op, types[0].dtype, types[0].shape, **attrs)
    call = partial(operation.run, **attrs) if attrs else operation.run
    return _naming_errors(op, call) if op in _CHECK_INDICES else call


def _naming_errors(op: str, call: Call) -> Call:
    def named(*operands: Array) -> Any:
        try:
            return call(*operands)
        except Error as error:
            raise type(error)(f"{op}: {error}") from None

    return named


class Recipe:
    """A graph of fixed sizes without control flow, as a Python function of one NumPy call to a line.

    Its results have the same bits as the interpreter's. `steps` is for a caller that has silenced NumPy.
    """

    steps: Call

    def __init__(self, graph: Graph) -> None:
        names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
        scope: dict[str, Any] = {"asarray": np.asarray}
        last_readers = {each: node for node in graph.nodes for each in node.inputs if each not in graph.results}
        lines = [f"def steps({', '.join(names[node] for node in graph.parameters)}):"]
        for node in graph.nodes[len(graph.parameters) :]:
            name, operands = names[node], [names[each] for each in node.inputs]
            if node.op == "constant":
                scope[name] = node.weight.read()
                continue
            call = call_for(node.op, [each.type for each in node.inputs], node.attrs)
            is_cheap = node.type.numel < _FOLDED_ELEMENTS or node.op in ("reshape", "permute")  # type: ignore[operator]
            if is_cheap and all(each in scope for each in operands):
                scope[name] = np.asarray(QUIET.copy().run(call, *map(scope.get, operands)))
                continue
            scope[f"make_{name}"], value = call, f"make_{name}({', '.join(operands)})"
            lines.append(f"{name} = {value}" if node.shape else f"{name} = asarray({value})")
            spent = {names[each] for each in node.inputs if last_readers.get(each) is node}
            lines += [f"del {each}" for each in spent.difference(scope)]
        results = (f"{names[node]}.copy()" if names[node] in scope else names[node] for node in graph.results)
        exec("\n ".join([*lines, f"return [{', '.join(results)}]"]), scope)
        self.steps = scope.pop("steps")

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return QUIET.copy().run(self.steps, *inputs)  # type: ignore[no-any-return]
