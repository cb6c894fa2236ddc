"""Quantised operators. Products are exact, in 32-bit integers."""

from __future__ import annotations

from typing import Any

from hybrid.core.dispatch import scalar_tensor
from hybrid.ir.base.dtypes import DType, float32, int32, uint8
from hybrid.ir.base.errors import DTypeError
from hybrid.ir.base.types import replaced
from hybrid.onnx.element_types import dtype_of
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.normalization import per_channel
from hybrid.onnx.operators.registry import operator
from hybrid.onnx.operators.spatial import conv
from hybrid.onnx.values import Narrow
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, repeated, strided, view
from hybrid.tensors import Tensor


def aligned(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each position on an axis or for each block, to broadcast."""
    if parameter._type.numel == 1:
        return view(parameter, ())
    axis = axis_of(axis, x.ndim)
    if block_size:
        return strided(repeated(parameter, axis, block_size), axis, 0, shape_of(x)[axis])
    return view(parameter, replaced((1,) * x.ndim, axis, shape_of(x)[axis])) if parameter.ndim == 1 else parameter


def _centred(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    if not x.dtype.is_integer:
        raise DTypeError(f"expected quantised integers, got {x.dtype}")
    wide = converted(x, int32)
    return wide if zero_point is None else wide - converted(aligned(zero_point, x, axis, block_size), int32)


def saturated(steps: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    level = converted(steps, float32).round()
    if zero_point is not None:
        level = level + converted(zero_point, float32)
    low, high = dtype.limits
    return converted(where(level > low, level, low).minimum(high), dtype)


@operator("QuantizeLinear", limits="to integers of 8 or 16 bits")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns only the 8-bit floats."""
    working = dtype_of(precision) if precision else scale.dtype
    steps = converted(x, working) / converted(aligned(scale, x, axis, block_size), working)
    if zero_point is None:
        return saturated(steps, None, dtype_of(output_dtype) if output_dtype else uint8)
    return saturated(steps, aligned(zero_point, x, axis, block_size), zero_point.dtype)


@operator("DequantizeLinear", any_values=True, limits="from integers, those of 2 and 4 bits in stored weights only")
def dequantize_linear(
    x: Tensor | Narrow,
    scale: Tensor,
    zero_point: Tensor | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    x = x.tensor if isinstance(x, Narrow) else x
    steps = _centred(x, zero_point.tensor if isinstance(zero_point, Narrow) else zero_point, axis, block_size)
    y = converted(steps, float32) * converted(aligned(scale, x, axis, block_size), float32)
    return converted(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().minimum(0), x.amax().maximum(0)
    scale = where(high == low, scalar_tensor(1, x.dtype), (high - low) / 255)
    zero_point = saturated(-low / scale, None, uint8)
    return saturated(x / scale, zero_point, uint8), scale, zero_point


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    rows, columns, result = (converted(each, float32) for each in (a_scale, b_scale, y_scale))
    total = converted(matmul_integer(a, b, a_zero, b_zero), float32)
    factor = aligned(rows, a, -2) * aligned(columns, b, -1) / aligned(result, total, -2)
    return saturated(total * factor, aligned(y_zero, total, -2), y_zero.dtype)


@operator("ConvInteger", options_of=conv)
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **options)


@operator("QLinearConv", options_of=conv)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    total = conv_integer(x, weight, x_zero, weight_zero, **options)
    if bias is not None:
        total = total + per_channel(bias, total)
    factor = view(x_scale, ()) * aligned(weight_scale, total, 1) / view(y_scale, ())
    return saturated(converted(total, float32) * factor, view(y_zero, ()), y_zero.dtype)
