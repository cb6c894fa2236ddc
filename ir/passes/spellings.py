"""Brings the norms and GELU, as exporters spell them out, to the arithmetic of our own composites.

Fusion needs no pattern for them. What the spellings add is a division for each element, which these
rules make a multiplication, in places where one more rounding cannot change a comparison or a floor.
"""

from __future__ import annotations

from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import ANY, LITERAL, X, literal, op, rule


def reciprocal_of_literal(node: Node) -> float | None:
    value = literal(node)
    return (
        1 / value if value and not node.shape and node.dtype.is_floating_point and 1e-30 < abs(value) < 1e30 else None
    )


_ROOT = op.sqrt(ANY + LITERAL.such_that(reciprocal_of_literal))  # of a row's statistic and an epsilon
_HALF_POWER = op.where(ANY, ANY, op.abs(_ROOT))  # as `multiply_out_power` leaves it


@rule(X / (_ROOT | _HALF_POWER).named("root"))
def norm_divides_once(node: Node, x: Node, root: Node) -> Node | None:
    return None if root.type.numel == node.type.numel else emit("mul", x, emit("div", 1, root))


@rule(op.erf(X / LITERAL.named("divisor")))
def gelu_multiplies(node: Node, x: Node, divisor: Node) -> Node | None:
    factor = reciprocal_of_literal(divisor)
    return emit("erf", emit("mul", x, factor)) if factor else None
