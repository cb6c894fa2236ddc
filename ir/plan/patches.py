"""Finds the writes that change only a small part of an input, such as a cache, so that they can be made in place."""

from __future__ import annotations

from collections.abc import Container, Sequence

from hybrid.ir.base import sizes
from hybrid.ir.graph.nodes import Node, ancestors

_LARGEST_PATCH = 4  # a part is written over a copy of its base if it is at most a quarter of that


def patches(updates: Sequence[Node]) -> set[Node]:
    """The `place` and `scatter` nodes that lead from inputs to their new values, and change only a small part."""
    found: set[Node] = set()
    for node in updates:
        chain = []
        while node.op in ("reshape", "scatter") or _is_small_patch(node):
            chain.append(node)
            node = node.inputs[0]
        if node.op == "input":
            found.update(each for each in chain if each.op != "reshape")
    return found


def _is_small_patch(node: Node) -> bool:
    if node.op != "place" or any(step != 1 for step in node.attrs["steps"]):
        return False
    pairs = list(zip(node.shape, node.inputs[1].shape, strict=True))
    fixed = [(whole, part) for whole, part in pairs if isinstance(whole, int) and isinstance(part, int)]
    whole_count, part_count = (sizes.product(pair[side] for pair in fixed) for side in (0, 1))
    unknown = any(pair not in fixed and pair[0] != pair[1] for pair in pairs)
    return unknown or sizes.nonnegative(whole_count - _LARGEST_PATCH * part_count)


def read_before_patching(patches: Container[Node], nodes: Sequence[Node]) -> set[Node]:
    """The operands of patches that come from the base itself. Once they are stored, the base can be written over."""
    return {
        operand
        for node in nodes
        if node in patches
        for operand in node.inputs[1:]
        if _base(node) in ancestors([operand], stop=lambda each: each.kind == "contraction")
    }


def _base(node: Node) -> Node:
    while node.inputs:
        node = node.inputs[0]
    return node
