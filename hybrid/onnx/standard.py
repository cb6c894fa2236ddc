"""What the standard defines by itself. This imports the onnx package, which is slow, only for rare operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.types import TensorType
from hybrid.onnx.element_types import CODES
from hybrid.onnx.model import Call, Function, parse_function

OLDEST_OPSET, NEWEST_OPSET = 7, 29

# Operators that we import by inlining the standard's own definition.
FUNCTIONS = frozenset(
    {
        "BlackmanWindow",
        "CausalConvWithState",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "LogCumSumExp",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "SoftmaxCrossEntropyLoss",
        "SwiGLU",
        "Unpack",
    }
)


def unchanged_by_oldest_opset(operator: str, opset: int) -> bool:
    from onnx import defs

    return (
        opset > 0
        and defs.has(operator, OLDEST_OPSET)
        and defs.get_schema(operator, OLDEST_OPSET).since_version <= opset
    )


def definition(call: Call, attributes: Mapping[str, Any], types: Sequence[TensorType | None], opset: int) -> Function:
    """The body of one of `FUNCTIONS`, which may depend on the call's attributes and types."""
    import onnx
    from onnx import defs, helper

    if not defs.has(call.operator, opset):
        raise FormatError(f"onnx {onnx.__version__} knows no such operator in opset {opset}")
    schema: Any = defs.get_schema(call.operator, opset)
    if unknown := sorted(attributes.keys() - schema.attributes.keys()):
        raise FormatError(f"it has no attribute {unknown[0]!r}")
    node = helper.make_node(call.operator, call.inputs, call.outputs)
    for name, value in attributes.items():
        node.attribute.append(helper.make_attribute(name, value, attr_type=schema.attributes[name].type.value))
    if schema.has_function:
        content = schema.get_function_with_opset_version(_version(schema.function_opset_versions, opset))
    else:
        content = schema.get_context_dependent_function_with_opset_version(
            _version(schema.context_dependent_function_opset_versions, opset),
            node.SerializeToString(),
            [_type_proto(each).SerializeToString() for each in types],
        )
    if not content:
        raise FormatError("the standard gives it no meaning for these inputs and attributes")
    function = onnx.FunctionProto.FromString(content)
    del function.output[len(call.outputs) :]  # a body may leave out the outputs that the call does not ask for
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    return parse_function(function.SerializeToString())


def _version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(type: TensorType | None) -> Any:
    from onnx import TypeProto, helper

    if type is None:
        return TypeProto()
    return helper.make_tensor_type_proto(CODES[type.dtype], [n if isinstance(n, int) else str(n) for n in type.shape])
