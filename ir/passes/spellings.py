"""Brings the norms and GELU, as exporters spell them out, to the arithmetic of our own composites.

Fusion needs no pattern for them. What the spellings add is a division for each element, which these
rules make a multiplication, in places where one more rounding cannot change a comparison or a floor.
"""

from __future__ import annotations

from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.algebra import literal


def reciprocal_of_literal(node: Node) -> float | None:
    value = literal(node)
    return (
        1 / value if value and not node.shape and node.dtype.is_floating_point and 1e-30 < abs(value) < 1e30 else None
    )


def norm_divides_once(node: Node) -> Node | None:
    """`x / sqrt(row statistic + eps)`."""
    if node.op != "div" or (root := node.inputs[1]).type.numel == node.type.numel:
        return None
    inner = root.inputs[2].inputs[0] if root.op == "where" and root.inputs[2].op == "abs" else root  # from `** 0.5`
    if inner.op != "sqrt" or inner.inputs[0].op != "add" or not reciprocal_of_literal(inner.inputs[0].inputs[1]):
        return None
    return emit("mul", node.inputs[0], emit("div", 1, root))


def gelu_multiplies(node: Node) -> Node | None:
    """`erf(x / sqrt(2))`."""
    if node.op != "erf" or (quotient := node.inputs[0]).op != "div":
        return None
    factor = reciprocal_of_literal(quotient.inputs[1])
    return emit("erf", emit("mul", quotient.inputs[0], factor)) if factor else None
