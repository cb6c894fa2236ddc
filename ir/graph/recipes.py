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


def call_for(op: str, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> Call:
    """The operation as a function of its operands' arrays. It may give a NumPy scalar for an array without axes."""
    operation = OPERATIONS[op]
    if op == "argmax" and not types[0].dtype.is_half and types[0].shape[attrs["axis"]]:
        return methodcaller("argmin" if attrs["smallest"] else "argmax", attrs["axis"], keepdims=True)
    if operation.kind == "composite":
        recipe = Recipe(body_of(op, types, attrs))
        return _naming_errors(op, lambda *operands: recipe.steps(operands)[0])
    if op == "slice":
        return itemgetter(numpy_ops.region(**attrs))
    if op in ("reshape", "permute"):
        return methodcaller("reshape", attrs["shape"]) if op == "reshape" else methodcaller("transpose", attrs["order"])
    if op == "matmul" and not attrs and not types[0].dtype.is_half and len(types[0].shape) == 2:
        return np.matmul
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
    """A graph of fixed sizes without control flow. Its results have the same bits as the interpreter's."""

    def __init__(self, graph: Graph) -> None:
        constants = [node for node in graph.nodes if node.op == "constant"]
        computed = [node for node in graph.nodes if node.op not in ("input", "constant")]
        slots = {node: slot for slot, node in enumerate((*graph.parameters, *constants, *computed))}
        last_readers = {operand: node for node in computed for operand in node.inputs if operand not in graph.results}
        self._constants = [node.weight.read() for node in constants]
        self._results = [slots[node] for node in graph.results]
        self._steps = [
            (
                call_for(node.op, [each.type for each in node.inputs], node.attrs),
                [slots[each] for each in node.inputs],
                [slots[each] for each in node.inputs if last_readers.get(each) is node],
                not node.shape,
            )
            for node in computed
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return QUIET.copy().run(self.steps, inputs)

    def steps(self, inputs: Sequence[Array]) -> list[Array]:
        """`run`, for a caller that has silenced NumPy."""
        values: list[Any] = [*inputs, *self._constants]
        value_at = values.__getitem__
        for call, operands, spent, is_scalar in self._steps:
            result = call(*map(value_at, operands))
            values.append(np.asarray(result) if is_scalar else result)
            for slot in spent:
                values[slot] = None
        return list(map(value_at, self._results))
