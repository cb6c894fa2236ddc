"""What ONNX Runtime's quantisers write for activations of 8 bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hybrid.ir.base.dtypes import float32
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators import pointwise, quantized, recurrent, reductions, spatial
from hybrid.onnx.operators.quantized import aligned, dequantize_linear, matmul_integer, saturated
from hybrid.onnx.operators.registry import OPERATORS, operator
from hybrid.onnx.operators.shapes import concat
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import movedim, view
from hybrid.tensors import Tensor

OPERATORS.update({f"com.microsoft.{name}": OPERATORS[name] for name in ("QuantizeLinear", "DequantizeLinear")})
operator("com.microsoft.MatMulInteger16")(lambda a, b: matmul_integer(a, b))


def _requantized(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return saturated(y / view(scale, ()), None if zero is None else view(zero, ()), like.dtype)


def _unary(name: str, function: Callable[..., Tensor]) -> None:
    def build(
        x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None, **options: Any
    ) -> Tensor:
        return _requantized(function(dequantize_linear(x, scale, zero), **options), y_scale, y_zero, x)

    operator(f"com.microsoft.QLinear{name}", options_of=function)(build)


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(f"com.microsoft.QLinear{name}")
    def build(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        y = function(dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
        return _requantized(y, y_scale, y_zero, a)


def _in_layout(channels_last: int, function: Callable[..., Tensor], x: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Calls a function that wants the channels first."""
    y = function(movedim(x, -1, 1) if channels_last else x, *rest, **options)
    return movedim(y, 1, -1) if channels_last else y


def _global_average(x: Tensor, *, channels_last: int = 0) -> Tensor:
    return _in_layout(channels_last, spatial.global_average_pool, x)


_binary("Add", lambda a, b: a + b)
_binary("Mul", lambda a, b: a * b)
_unary("LeakyRelu", pointwise.leaky_relu)
_unary("Sigmoid", lambda x: x.sigmoid())
_unary("GlobalAveragePool", _global_average)


@operator("com.microsoft.QLinearAveragePool", options_of=spatial.average_pool)
def average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **options: Any,
) -> Tensor:
    y = _in_layout(channels_last, spatial.average_pool, dequantize_linear(x, scale, zero), **options)
    return _requantized(y, y_scale, y_zero, x)


@operator("com.microsoft.NhwcMaxPool", options_of=spatial.max_pool)
def max_pool(x: Tensor, **options: Any) -> Tensor:
    return _in_layout(True, lambda first: spatial.max_pool(first, **options)[0], x)


@operator("com.microsoft.QLinearConv", options_of=spatial.conv)
def conv(*operands: Tensor, channels_last: int = 0, **options: Any) -> Tensor:
    return _in_layout(channels_last, quantized.quantized_conv, *operands, **options)


@operator("com.microsoft.QLinearSoftmax")
def softmax(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor, *, axis: int = -1, opset: int
) -> Tensor:
    """Here `opset` is an attribute. ONNX Runtime multiplies by a whole number of levels."""
    y = reductions.softmax(dequantize_linear(x, scale, zero), axis=axis, opset=opset)
    return saturated(y * (1 / view(y_scale, ())).floor(), view(y_zero, ()), x.dtype)


@operator("com.microsoft.QLinearConcat")
def concatenated(y_scale: Tensor, y_zero: Tensor, *operands: Tensor, axis: int) -> Tensor:
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    return concat(*(_requantized(dequantize_linear(*each), y_scale, y_zero, y_zero) for each in triples), axis=axis)


@operator("com.microsoft.QLinearWhere")
def where_(condition: Tensor, *operands: Tensor) -> Tensor:
    scale, zero = operands[6:]
    y = where(condition, dequantize_linear(*operands[:3]), dequantize_linear(*operands[3:6]))
    return _requantized(y, scale, zero, zero)


@operator("com.microsoft.QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = matmul_integer(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    factor = view(a_scale, ()) * alpha * aligned(b_scale, total, -1)
    total = converted(total if c is None else total + c, float32)
    if y_scale is None or y_zero is None:
        return total * factor
    return saturated(total * (factor / view(y_scale, ())), view(y_zero, ()), y_zero.dtype)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The optimiser may have swapped the scales, so each one broadcasts as it is."""
    factors = [converted(view(x, ()) if x._type.numel == 1 else x, float32) for x in (a_scale, b_scale)]
    y = converted(matmul_integer(a, b, a_zero, b_zero), float32) * (factors[0] * factors[1])
    return converted(y if bias is None else y + converted(bias, float32), b_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantized.dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.DynamicQuantizeLSTM", options_of=recurrent.layer, limits="activations stay in float32")
def dynamic_quantize_lstm(
    x: Tensor, weight: Tensor, recurrence: Tensor, *operands: Tensor, input_forget: int = 0, **options: Any
) -> tuple[Tensor, ...]:
    """The operands are LSTM's other five, and then a scale and a zero point for each of the two matrices."""

    def matrices(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return dequantize_linear(codes, *(view(each, shape_of(codes)[0], 1, -1) for each in (scale, zero))).mT

    weight, recurrence = matrices(weight, *operands[5:7]), matrices(recurrence, *operands[7:])
    return recurrent.lstm(x, weight, recurrence, *operands[:5], input_forget=input_forget, **options)
