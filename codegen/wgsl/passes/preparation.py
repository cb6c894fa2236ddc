"""Graph rules that only the GPU needs. They run after those that both back ends share."""

from __future__ import annotations

from functools import partial

import numpy as np

from hybrid.codegen.wgsl.language.scalars import identity
from hybrid.codegen.wgsl.passes.projections import merge_projections
from hybrid.ir.base.dtypes import uint32
from hybrid.ir.base.sizes import ceildiv, product
from hybrid.ir.graph.builder import constant, emit, rewrite
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.kernel.anchors import is_depthwise
from hybrid.ir.ops.primitives import REDUCTIONS
from hybrid.ir.passes.expansion import long_axes, reduced_in_parts, reduced_twice
from hybrid.ir.passes.lowering import Pass
from hybrid.ir.passes.narrow import decode_in_kernels
from hybrid.ir.passes.patterns import ANY, CONSTANT, X, op, rule

# A reduction with fewer results than this leaves a GPU idle. Neighbouring columns share a workgroup, so need more.
_ENOUGH_ROWS, _ENOUGH_COLUMNS = 256, 4096
_LONG_ROW, _LONG_COLUMN = 1 << 15, 1 << 12
_TOO_LONG = 1 << 20  # for one workgroup, however many results there are


def _merge_align_and_split(graph: Graph) -> Graph:
    return rewrite(merge_projections(graph), [align_weight_rows, reduce_in_parts, scatter_positions_at_once])


PASSES: dict[str, Pass] = {"gpu": _merge_align_and_split, "decode": partial(decode_in_kernels, word=uint32)}


@rule(op("matmul", "conv")(X, CONSTANT.named("weights")).such_that(lambda layer: not is_depthwise(layer)))
def align_weight_rows(node: Node, x: Node, weights: Node) -> Node | None:
    """Pads the rows of constant weights to whole vectors, so that they load four columns at a time."""
    value, rank = weights.weight, len(weights.shape)
    if value.shape[-1] % 4 == 0 or value.shape[-1] == 1:
        return None
    padded = constant(np.pad(value.read(), [(0, 0)] * (rank - 1) + [(0, -value.shape[-1] % 4)]))
    view = emit("slice", padded, starts=(0,) * rank, steps=(1,) * rank, shape=weights.shape)
    return emit(node.op, x, view, **node.attrs)


_ZEROS = op.broadcast(0)


@rule(op.scatter(_ZEROS | op.copy(_ZEROS), ANY, op.iota).such_that(lambda node: node.attrs["combine"] == "set"))
def scatter_positions_at_once(node: Node) -> Node:
    """Of the positions that are written over one zero, as by `nonzero`, the last is the largest, in any order."""
    return emit("scatter", *node.inputs, axis=node.attrs["axis"], combine="maximum")


@rule(op(*REDUCTIONS)(X))
def reduce_in_parts(node: Node, x: Node) -> Node | None:
    """Workgroups cannot wait for each other, so a long reduction first reduces its parts, in a pass of their own."""
    if (parts := _part_count(node)) < 2:
        return None
    first, *rest = long_axes(node)
    length = x.shape[first]
    if rest and not (isinstance(length, int) and length > 2 * parts):
        return reduced_twice(node, x, first, rest)
    if isinstance(length, int):
        parts = next((n for n in range(parts, 2 * parts) if length % (4 * n) == 0), parts)
    return reduced_in_parts(node, parts, 4 * ceildiv(length, 4 * parts), identity(REDUCTIONS[node.op], x.dtype))


def _part_count(node: Node) -> int:
    shape, axes, results = node.inputs[0].shape, long_axes(node), node.type.numel
    length = product(shape[axis] for axis in axes)
    if not axes or results == 0:
        return 1
    by_columns = product(shape[axes[-1] + 1 :]) != 1
    enough, long = (_ENOUGH_COLUMNS, _LONG_COLUMN) if by_columns else (_ENOUGH_ROWS, _LONG_ROW)
    wanted = -(-enough // results) if isinstance(results, int) else 1
    if not isinstance(length, int):
        return wanted
    return max(min(wanted, length * 16 // long) if length >= long else 1, 64 * (length >= _TOO_LONG))
