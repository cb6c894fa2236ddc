"""Weight matrices as int8 codes with a scale for each column.

x86 processors without VNNI multiply bytes quickly only if four products at a time add up within 16 bits. For those,
`small_quads` chooses scales at which they always do, which costs the weights about half a bit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid.ir.base.dtypes import Array, float32, int8
from hybrid.ir.base.pages import paged_empty
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder, clone, constant
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.weights import SMALL, Derived, Stored, Weight, derived
from hybrid.ir.passes.narrow import normalised

_MIN_DEPTH = 32  # below it, quantising costs more than it saves
_MAX_DEPTH = 2**31 // (255 * 128)  # above it, a sum may overflow
_QUAD_LIMIT = 2**15 // 255
_CHUNK = 1 << 18  # elements that are quantised at a time


class Columns(NamedTuple):
    codes: Weight
    scales: Array


def as_int8(integers: Weight) -> Weight | None:
    """The same values in int8, if they fit."""
    match integers := normalised(integers):
        case Derived(op="cast", operands=[source]) if source.type.dtype is int8:
            integers = source
        case Derived(op="sub", operands=[source, zero]) if source.shape == integers.shape and not zero.read().any():
            return as_int8(source)
    if integers.type.dtype is int8:
        return integers
    elements = integers.read()
    fits = elements.min(initial=0) >= -128 and elements.max(initial=0) <= 127
    return Derived("shrink", [integers], {"dtype": int8}, TensorType(int8, integers.shape)) if fits else None


@np.errstate(all="ignore")
def scaled_integers(matrix: Weight) -> Columns | None:
    """Its own integers, of any type, and a scale for each column, if it was quantised that way."""
    shape, scales, matrix = matrix.shape, np.ones(matrix.shape[-1], np.float32), normalised(matrix)
    while isinstance(matrix, Derived) and matrix.op == "mul":
        factor, matrix = sorted(matrix.operands, key=lambda each: each.size)
        if math.prod(factor.shape[:-1]) != 1:
            return None
        scales = scales * factor.read().reshape(-1)
    match matrix:
        case Derived(op="cast", operands=[source]) if source.type.dtype.is_integer and source.shape == shape:
            return Columns(source, scales) if np.isfinite(scales).all() else None
    return None


def _held_columns(matrix: Weight) -> Columns | None:
    found = scaled_integers(matrix)
    return Columns(codes, found.scales) if found and (codes := as_int8(found.codes)) else None


def _quad_peaks(matrix: Array, dtype: type) -> Iterator[Array]:
    """For some rows at a time and each column, the most that a quad's positive or negative weights add up to.

    Of eight rows, 0, 1, 4 and 5 are one quad, and the others another.
    """
    count = max(_CHUNK // matrix.shape[1] // 8, 8) * 8
    for start in range(0, len(matrix) // 8 * 8, count):
        rows: Array = matrix[: len(matrix) // 8 * 8][start : start + count].astype(dtype, order="C")
        parts = (np.maximum(each, 0).reshape(-1, 2, 2, 2, rows.shape[1]) for each in (rows, -rows))
        yield np.maximum(
            *(((x[:, 0, :, 0] + x[:, 0, :, 1]) + (x[:, 1, :, 0] + x[:, 1, :, 1])).max((0, 1)) for x in parts)
        )


def has_small_quads(codes: Array) -> bool:
    return all(peaks.max() <= _QUAD_LIMIT for peaks in _quad_peaks(codes, np.int16))


@np.errstate(over="ignore")
def _rounded_columns(weight: Weight, small_quads: bool) -> Columns | None:
    matrix = weight.read()
    peaks = np.maximum(matrix.max(0), -matrix.min(0))
    for each in _quad_peaks(matrix, np.float32) if small_quads else ():
        peaks = np.maximum(
            peaks, each * np.float32(127 / (_QUAD_LIMIT - 2))
        )  # each of four may be rounded up by a half
    if not np.isfinite(peaks).all():
        return None
    scales, int8_type = np.maximum(peaks / 127, np.finfo(np.float32).tiny), np.dtype(np.int8)
    by_columns = matrix.strides[0] < matrix.strides[1]  # the codes lie as the matrix does, so nothing is transposed
    source, factors = (x.T if by_columns else x for x in (matrix, np.broadcast_to(scales, matrix.shape)))
    codes, count = paged_empty(source.shape, int8_type), max(_CHUNK // source.shape[1], 1)
    for start in range(0, len(source), count):
        lines = slice(start, start + count)
        codes[lines] = np.rint(source[lines] / factors[lines])
    return Columns(Stored(codes.T if by_columns else codes), scales)


def _suits(matrix: Weight) -> bool:
    return len(matrix.shape) == 2 and _MIN_DEPTH <= matrix.shape[0] <= _MAX_DEPTH and matrix.shape[0] % 4 == 0


def int8_columns(matrix: Weight, small_quads: bool = False) -> Columns | None:
    """None if the matrix is better left as it is."""
    return _held_columns(matrix) or _rounded_columns(matrix, small_quads) if _suits(matrix) and matrix.size else None


def with_int8_weights(graph: Graph, small_quads: bool) -> Graph:
    """A traced graph with the matrices rounded that only int8 products will read. It holds just their codes."""
    builder, depths = Builder(), _depth_axes(graph)

    def copy(node: Node, operands: tuple[Node, ...]) -> Node:
        depth = depths.get(node) if node.op == "constant" else None
        if depth is not None and (weight := _rounded(node, depth, small_quads)):
            return constant(weight)
        return builder.add(node.op, operands, node.attrs, node.type)

    return clone(graph, builder, copy)


def _rounded(node: Node, depth: int, small_quads: bool) -> Weight | None:
    order = (depth, 1 - depth)
    matrix = derived("permute", node.weight, order=order)
    wide = node.dtype is float32 and matrix.size > SMALL and not matrix.is_narrow
    if not (wide and _suits(matrix) and (found := _rounded_columns(matrix, small_quads))):
        return None
    codes, scales = found.codes.read().transpose(order), found.scales[None].transpose(order)
    return derived("mul", derived("cast", codes, dtype=float32), scales)


def _depth_axes(graph: Graph) -> dict[Node, int | None]:
    """For a matrix that is read only as the weights of products, the axis that they all sum over."""
    live = set(graph.parameters)
    for node in graph.nodes:
        if not live.isdisjoint(node.inputs):
            live.add(node)
    axes: dict[Node, int | None] = dict.fromkeys(graph.results)
    for node in reversed(graph.nodes):
        own = axes.get(node)
        for position, x in enumerate(node.inputs):
            axis = None
            if node.op == "matmul" and position == 1 and node in live and len(x.shape) == 2:
                axis = 0
            elif own is not None and node.op == "permute":
                axis = node.attrs["order"][own]
            elif own is not None and node.op == "slice" and node.shape[own] == x.shape[own] and not node.dims:
                axis = own
            axes[x] = axis if axes.get(x, axis) == axis else None
    return axes
