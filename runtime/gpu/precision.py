"""Which float32 buffers `precision="float16"` stores in half precision. Arithmetic stays float32."""

from __future__ import annotations

from collections.abc import Container

from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.errors import DeviceError
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.expressions import Expr, subexpressions
from hybrid.ir.kernel.kernels import Attention, Contraction, Kernel
from hybrid.ir.plan.steps import HostCall, Plan, Step, buffers_of, entries

_SMALLEST_HALF, _LARGEST_HALF = 2**-14, 65504


class HalfOverflow(DeviceError):
    """A call made a value that its buffer, which would otherwise be float32, holds as an infinity."""


def _multiplied(kernel: Kernel) -> list[Expr]:
    match kernel.anchor:
        case Contraction(left=left, right=right):
            decoded = any(expr.op == "load" and expr.dtype is not right.dtype for expr in subexpressions([right]))
            return [left] if decoded else [left, right]  # the scales of narrow weights are few, and may be tiny
        case Attention(query=query, key=key, value=value):
            return [query, key, value]
    return []


def half_buffers(plan: Plan) -> set[Node]:
    """The operands and results of matmul, convolution and attention, which are nearly all of a model's bytes.

    Masks, statistics and partial sums keep their range, as does all that the host sees, and weights that need it.
    """
    operands = (
        step.buffers[expr.tag]
        for step in plan.steps
        for expr in subexpressions(_multiplied(step.kernel))
        if expr.op == "load"
    )
    on_host = (node for entry in entries(plan.schedule) if isinstance(entry, HostCall) for node in buffers_of(entry))
    ports = {*plan.inputs, *plan.outputs, *on_host}
    chosen = {node for node in operands if node.dtype is float32 and node not in ports and _keeps_its_values(node)}
    in_range: dict[Node, bool] = {}  # several kernels may each write a part
    for step in plan.steps:
        for slot, _, value in step.kernel.stores:
            fits = bool(_multiplied(step.kernel)) and all(
                _stays_in_range(expr, step, chosen) for expr in subexpressions([value])
            )
            in_range[step.buffers[slot]] = fits and in_range.get(step.buffers[slot], True)
    return chosen | {node for node, fits in in_range.items() if fits and node.dtype is float32 and node not in ports}


def _keeps_its_values(node: Node) -> bool:
    return node.op != "constant" or _SMALLEST_HALF <= node.weight.peak() <= _LARGEST_HALF


def _stays_in_range(expr: Expr, step: Step, halves: Container[Node]) -> bool:
    """True of a bias, a scale, a clamp and a residual. An exponential, a square or a mask may need float32."""

    def is_constant(value: Expr) -> bool:
        return value.op == "const" or (value.op == "load" and step.buffers[value.tag].op == "constant")

    match expr.op:
        case "const":
            return bool(abs(expr.tag) <= _LARGEST_HALF)
        case "load":
            node = step.buffers[expr.tag]
            return node.weight.peak() <= _LARGEST_HALF if is_constant(expr) else node in halves
        case "mul":
            return any(map(is_constant, expr.args))
    return expr.op in ("product", "add", "sub", "maximum", "minimum")
