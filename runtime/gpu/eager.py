"""Eager operations: each is a graph of one node and its operands' views, compiled once and then only queued."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hybrid.codegen.wgsl.passes.preparation import PASSES
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import Size, dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder, emit, infer
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.ir.passes.lowering import lower
from hybrid.runtime.gpu.arrays import DeviceArray, upload
from hybrid.runtime.gpu.executor import Executor
from hybrid.runtime.gpu.resident import Resident, View

_Attributes = tuple[tuple[str, Any], ...]
_Operand = tuple[TensorType, tuple[tuple[str, _Attributes], ...]]  # what is in memory, and the views of it

_MAX_VIEWS = 16  # beyond these, the elements are copied, so that no signature grows without bound


def resident(array: Array) -> Resident:
    """A copy of a host array."""
    if array.size and not any(array.strides):  # one number, perhaps stretched
        number = Resident(_number(array.dtype, array.flat[0].tobytes()))
        return run("broadcast", [number], {"shape": array.shape}) if array.shape else number
    return Resident(upload(array))


@lru_cache(maxsize=1024)
def _number(dtype: Any, content: bytes) -> DeviceArray:
    """Numbers are operands, not literals, so that one that keeps changing builds no new shaders."""
    return upload(np.frombuffer(content, dtype).reshape(()))


def row_major(value: Resident) -> DeviceArray:
    return run("copy", [value], {}).array if value.views else value.array


def run(op: str, operands: Sequence[Resident], attrs: Mapping[str, Any], type: TensorType | None = None) -> Resident:
    """Queues one primitive or composite, whose result has `type` if that is known."""
    type, kind = type or infer(op, [operand.type for operand in operands], attrs), OPERATIONS[op].kind
    shape: Any = type.shape
    if kind == "view":
        (x,) = operands
        if len(x.views) == _MAX_VIEWS:
            x = Resident(row_major(x))
        if op == "reshape" and not x.views:
            return Resident(x.array._replace(shape=shape))
        return Resident(x.array, (*x.views, (op, attrs)), type)
    if op == "copy" and not operands[0].views:  # arrays never change, so sharing one is as good as copying it
        return Resident(operands[0].array)
    dims: dict[str, int] = {}
    count = math.prod(shape)
    if kind == "pointwise" and all(x.shape == () or (x.shape == shape and not x.views) for x in operands):
        length = (_variable(count, dims),)  # the commonest case has one shader for all shapes
        signature = [(TensorType(x.type.dtype, length), ()) if x.shape else _described(x, dims) for x in operands]
    else:
        signature = [_described(x, dims) for x in operands]
    executor = _executor(op, tuple(attrs.items()), tuple(signature))
    # A counter, such as each batch norm has, would otherwise be waited for at every step.
    peak = sum(x.array.peak for x in operands) if op == "add" else math.inf
    (result,) = executor.run([x.array for x in operands], dims, cannot_fail=peak < 2**31)
    return Resident(result._replace(shape=shape, peak=peak))


@lru_cache(maxsize=256)
def _symbol(number: int, factor: int) -> Size:
    return factor * dim(f"n{number}")


def _variable(value: int, dims: dict[str, int]) -> Size:
    """A dimension that stands for `value`, and keeps what allows vector loads: being a multiple of 4."""
    number, factor = len(dims), 1 if value % 4 else 4
    dims[f"n{number}"] = value // factor
    return _symbol(number, factor)


def _described(x: Resident, dims: dict[str, int]) -> _Operand:
    return TensorType(x.array.dtype, x.array.shape), tuple([_general(view, dims) for view in x.views])


def _general(view: View, dims: dict[str, int]) -> tuple[str, _Attributes]:
    """A loop over `x[i]` needs only a shader or two, since where a slice starts is left to each call."""
    op, attrs = view
    if op == "slice":
        attrs = {**attrs, "starts": tuple(_variable(start, dims) if start > 0 else 0 for start in attrs["starts"])}
    return op, tuple(attrs.items())


@lru_cache(maxsize=4096)
def _executor(op: str, attrs: _Attributes, operands: tuple[_Operand, ...]) -> Executor:
    with Builder().active() as builder:
        nodes = []
        for number, (stored, views) in enumerate(operands):
            node = builder.parameter(f"x{number}", stored)
            for view, view_attrs in views:
                node = emit(view, node, **dict(view_attrs))
            nodes.append(node)
        graph = builder.finish([emit(op, *nodes, **dict(attrs))])
    return Executor(lower(graph, own=PASSES))
