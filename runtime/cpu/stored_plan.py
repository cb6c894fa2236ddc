"""A plan as bytes, so that a trusted file starts without rewriting and fusing its graph again.

This is no format: it is a pickle that only the release which wrote it reads, and like the machine code
beside it, only from a trusted file.
"""

from __future__ import annotations

import bisect
import copyreg
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.graph.nodes import Graph, ancestors
from hybrid.ir.plan.steps import Plan


def _as_it_is(body: Graph) -> tuple[Any, ...]:
    """The plan points at the nodes of a loop's body, which a graph's own way of pickling would replace."""
    return Graph, (body.parameters, body.results, body.output_names, body.nodes, body.conditions)


class _Writer(pickle.Pickler):
    """Arrays stay outside: most are views of the stored weights, and the others become tensors of their own."""

    def __init__(self, stream: io.BytesIO, weights: Mapping[str, Array], prefix: str) -> None:
        super().__init__(stream, protocol=5)
        self.dispatch_table = {**copyreg.dispatch_table, Graph: _as_it_is}
        self.spans = sorted((*byte_bounds(array), name) for name, array in weights.items() if array.size)
        self.prefix = prefix
        self.derived: dict[int, tuple[str, Array]] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return None
        low, high = byte_bounds(value)
        for start, end, name in self.spans[: bisect.bisect(self.spans, low, key=lambda span: span[0])][-1:]:
            if value.size and high <= end:
                return name, value.dtype.name, value.shape, value.ctypes.data - start, value.strides
        name, _ = self.derived.setdefault(id(value), (f"{self.prefix}.{len(self.derived)}", value))
        return name, value.dtype.name, value.shape, 0, None


class _Reader(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tensors: Mapping[str, Array]) -> None:
        super().__init__(stream)
        self.tensors = tensors

    def persistent_load(self, reference: Any) -> Array:
        name, dtype, shape, offset, strides = reference
        return np.ndarray(shape, as_dtype(dtype).numpy, self.tensors[name].reshape(-1).view(np.uint8), offset, strides)


def write_plan(plan: Plan, weights: Mapping[str, Array], name: str) -> dict[str, Array]:
    """The tensor `name`, and others whose names start with it."""
    stream = io.BytesIO()
    writer = _Writer(stream, weights, name)
    nodes = ancestors(node for step in plan.steps for node in (*step.nodes, *step.buffers))
    writer.dump((nodes, plan))  # operands first, or a deep graph would overflow the stack
    derived = {key: np.asarray(array, order="C") for key, array in writer.derived.values()}
    return {name: np.frombuffer(stream.getvalue(), np.uint8), **derived}


def read_plan(tensors: Mapping[str, Array], name: str) -> Plan:
    plan: Plan = _Reader(io.BytesIO(tensors[name].data), tensors).load()[1]
    return plan
