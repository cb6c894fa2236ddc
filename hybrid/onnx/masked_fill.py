"""PyTorch exports `x[mask] = number` through NonZero, whose shape depends on the data. Where does it in one pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.ir.base.dtypes import bool_
from hybrid.onnx.element_types import CODES
from hybrid.onnx.model import Call
from hybrid.onnx.weights import TensorProto


def without_masked_fills(calls: Sequence[Call], weights: Mapping[str, TensorProto]) -> list[Call]:
    """The nodes that only the replaced scatters read stay behind, unused."""
    makers = {name: call for call in calls for name in call.outputs}
    return [new for call in calls for new in _as_selection(call, makers, weights) or [call]]


def _under(name: str, makers: Mapping[str, Call], *operators: str) -> str | None:
    """The first operand of the innermost of a chain of nodes that gives `name`."""
    for operator in operators:
        maker = makers.get(name)
        if maker is None or maker.operator != operator or not maker.inputs or maker.attributes.get("perm") == [0, 1]:
            return None
        name = maker.inputs[0]
    return name


def _is_number(name: str, makers: Mapping[str, Call], weights: Mapping[str, TensorProto]) -> bool:
    name = _under(name, makers, "Cast") or name
    stored = makers[name].attributes.get("value") if name in makers and makers[name].operator == "Constant" else None
    stored = weights.get(name, stored)
    return isinstance(stored, TensorProto) and stored.value.size == 1


def _as_selection(call: Call, makers: Mapping[str, Call], weights: Mapping[str, TensorProto]) -> list[Call]:
    plain = call.attributes.get("reduction", "none") == "none"
    if call.operator != "ScatterND" or not plain or (len(call.inputs), len(call.outputs)) != (3, 1):
        return []
    (x, indices, updates), (result,) = call.inputs, call.outputs
    mask = _under(indices, makers, "Transpose", "NonZero")
    number = _under(updates, makers, "Reshape", "Expand") or _under(updates, makers, "Expand")
    if not mask or not number or not _is_number(number, makers, weights):
        return []
    calls: list[Call] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{result}/selection{len(calls)}"
        calls.append(call._replace(operator=operator, inputs=list(inputs), outputs=[output], attributes=attributes))
        return output

    # Where would stretch a mask that is smaller than the leading axes. These reshapes refuse one.
    mask = add("Cast", mask, to=CODES[bool_])
    leading = add("Slice", add("Shape", x), add("Constant", value_ints=[0]), add("Shape", add("Shape", mask)))
    mask = add("Reshape", add("And", add("Reshape", mask, leading, allowzero=1), mask), leading, allowzero=1)
    # So it broadcasts once all axes are reversed.
    condition = add("Transpose", mask)
    selected = add("Where", condition, add("Reshape", number, add("Constant", value_ints=[])), add("Transpose", x))
    return [*calls, call._replace(operator="Transpose", inputs=[selected], attributes={})]
