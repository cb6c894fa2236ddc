"""The rows and columns of constants that no output can depend on, such as the first column in `table[ids, 1:]`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import product
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.weights import Weight

# For each axis that is read only in part, which of its positions are.
_Read: TypeAlias = Mapping[int, Array]

_MAX_AXIS = 1 << 28  # a longer one is a view of something small, and not worth a mask


def blanked_values(graph: Graph) -> dict[Node, Weight]:
    """The constants that are read in part, with zeros in the rest."""
    reads: dict[Node, _Read] = {node: {} for node in graph.results}
    values: dict[Node, Weight] = {}
    for node in reversed(graph.nodes[len(graph.parameters) :]):
        read = {axis: mask for axis, mask in reads.pop(node, {}).items() if not mask.all()}
        if node.op == "constant" and read:
            value = node.weight.read().copy()
            for axis, mask in read.items():
                np.moveaxis(value, axis, 0)[~mask] = 0
            values[node] = node.weight.with_elements(value)
        for position, operand in enumerate(node.inputs):
            own = _passed_on(node, position, read)
            others = reads.get(operand, own)
            reads[operand] = {axis: own[axis] | others[axis] for axis in own.keys() & others.keys()}
    return values


def _passed_on(node: Node, position: int, read: _Read) -> _Read:
    """What a node reads of one operand. Indices count as read whole, since each is checked."""
    x, attrs = node.inputs[position], node.attrs
    added = len(node.shape) - len(x.shape)
    if node.op == "slice":
        return _sliced(node, read)
    if node.op == "take" and position == 0:
        axis, index = attrs["axis"], node.inputs[1]
        kept = {n if n < axis else n - added: mask for n, mask in read.items() if not axis <= n <= axis + added}
        while index.op in ("reshape", "permute", "broadcast"):
            index = index.inputs[0]
        if index.op == "constant" and isinstance(size := x.shape[axis], int) and size <= _MAX_AXIS:
            kept[axis] = np.isin(np.arange(size), index.weight.read())
        return kept
    if node.op == "place" and position == 0:
        return _not_replaced(node, read)
    if not read:
        return {}
    if node.op == "permute":
        return {attrs["order"][axis]: mask for axis, mask in read.items()}
    if node.op == "reshape":
        axes = {(product(x.shape[:axis]), size): axis for axis, size in enumerate(x.shape)}
        places = {(product(node.shape[:axis]), len(mask)): mask for axis, mask in read.items()}
        return {axes[place]: mask for place, mask in places.items() if place in axes}
    if node.op == "concat" and all(isinstance(part.shape[attrs["axis"]], int) for part in node.inputs):
        start, along = sum(part.shape[attrs["axis"]] for part in node.inputs[:position]), attrs["axis"]
        return {axis: mask[start:][: x.shape[axis]] if axis == along else mask for axis, mask in read.items()}
    if node.op == "matmul":
        depth = len(node.shape) - 1 - position
        read = {axis: mask for axis, mask in read.items() if axis != depth}
    elif node.op == "bounded" or not (node.kind in ("pointwise", "reduce") or node.op == "broadcast"):
        return {}
    return {axis - added: mask for axis, mask in read.items() if axis >= added and x.shape[axis - added] == len(mask)}


def _sliced(node: Node, read: _Read) -> _Read:
    masks = {}
    for axis, (size, start, count) in enumerate(
        zip(node.inputs[0].shape, node.attrs["starts"], node.shape, strict=True)
    ):
        if isinstance(size, int) and isinstance(start, int) and isinstance(count, int) and size <= _MAX_AXIS:
            masks[axis] = np.zeros(size, bool)
            masks[axis][start :: node.attrs["steps"][axis]][:count] = read.get(axis, True)
    return masks


def _not_replaced(node: Node, read: _Read) -> _Read:
    """Where whole rows or columns are written over, the old ones are not read."""
    (base, part), attrs = node.inputs, node.attrs
    axes = [axis for axis, size in enumerate(base.shape) if size != part.shape[axis]]
    if len(axes) == 1:
        (axis,) = axes
        size, start, count = base.shape[axis], attrs["starts"][axis], part.shape[axis]
        if isinstance(size, int) and isinstance(start, int) and isinstance(count, int) and size <= _MAX_AXIS:
            mask = read[axis].copy() if axis in read else np.ones(size, bool)
            mask[start :: attrs["steps"][axis]][:count] = False
            return {**read, axis: mask}
    return read
