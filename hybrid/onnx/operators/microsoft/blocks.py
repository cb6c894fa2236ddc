"""Weights of a few bits, with a scale for each block. They stay packed: the kernels that read them decode them."""

from __future__ import annotations

import math

import numpy as np

from hybrid.core.dispatch import apply, from_array, from_node, scalar_tensor, value_of
from hybrid.ir.base.dtypes import float32, int64, uint8
from hybrid.ir.base.encodings import Bits
from hybrid.ir.base.errors import DTypeError, FormatError
from hybrid.ir.base.sizes import ceildiv
from hybrid.ir.base.types import TensorType, replaced, require_equal
from hybrid.ir.graph.builder import constant
from hybrid.ir.graph.weights import Stored
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.quantized import aligned, dequantize_linear
from hybrid.onnx.operators.registry import chosen, one_of, operator
from hybrid.onnx.values import Narrow
from hybrid.ops.indexing import as_index
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, strided, view
from hybrid.tensors import Tensor

_INT8_ACTIVATIONS = 4  # the accuracy level that allows them

# What the codes of bitsandbytes stand for: a float of 4 bits, and quantiles of the normal distribution.
_FP4 = [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip


def _unpacked(packed: Tensor, bits: int, high_first: bool = False) -> Tensor:
    """The codes in each byte, side by side along the last axis."""
    one_of("bits", bits, 2, 4, 8)
    if packed.dtype is not uint8:
        raise DTypeError(f"expected packed bytes, got {packed.dtype}")
    if bits == 8:
        return packed
    shape, node = (*shape_of(packed)[:-1], shape_of(packed)[-1] * 8 // bits), value_of(packed)
    while node.op == "reshape":
        node = node.inputs[0]
    if node.op == "constant":
        content = node.weight.read().reshape(-1)
        content = content << 4 | content >> 4 if high_first else content
        return from_node(constant(Stored(content, Bits(bits), TensorType(uint8, shape))))
    shifts = from_array(np.arange(0, 8, bits, dtype=np.uint8)[:: -1 if high_first else 1].copy())
    return view(apply("shr", packed.unsqueeze(-1), shifts) & (1 << bits) - 1, shape)


def _check_block(size: int) -> None:
    if size < 1:
        raise FormatError(f"block_size: expected a count above 0, got {size}")


@operator("com.microsoft.MatMulNBits", widened=True, only={"weight_prepacked": 0})
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Tensor:
    """`groups` names the block of each step along the depth. A matrix without elements stands for zeros."""
    _check_block(block_size)
    one_of("accuracy_level", accuracy_level, 0, 1, 2, 3, 4)
    if packed._type.numel == 0:
        y = x.new_zeros((*shape_of(x)[:-1], N))
        return y if bias is None else y + bias
    blocks = ceildiv(K, block_size)
    codes = _unpacked(view(packed, N, blocks * block_size * bits // 8), bits)
    if zeros is not None and zeros.dtype is uint8:
        zeros = strided(_unpacked(view(zeros, N, -1), bits), 1, 0, blocks)

    def for_each_code(values: Tensor) -> Tensor:
        values = view(converted(values, float32), N, blocks)
        if groups is None:
            return values.unsqueeze(2)
        return apply("take", values, as_index(strided(groups, 0, 0, K)), axis=1)

    codes = view(codes, N, blocks, block_size) if groups is None else strided(codes, 1, 0, K)
    steps = converted(codes, float32) - (1 << bits - 1 if zeros is None else for_each_code(zeros))
    matrix = strided((steps * for_each_code(scales)).flatten(1), 1, 0, K).mT
    y = apply("coarse_matmul", x, matrix) if accuracy_level == _INT8_ACTIVATIONS and x.ndim > 1 else x @ matrix
    return y if bias is None else y + bias


@operator("com.microsoft.MatMulBnb4", widened=True, only={"transB": 1})
def matmul_bnb4(
    x: Tensor,
    packed: Tensor,
    peaks: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
) -> Tensor:
    """Blocks run on from row to row. `training_mode` only keeps ONNX Runtime from folding the weights."""
    _check_block(block_size)
    table = from_array(np.array(chosen("quant_type", quant_type, {0: _FP4, 1: _NF4}), np.float32))
    codes = view(strided(_unpacked(packed.flatten(), 4, high_first=True), 0, 0, N * K), N, K)
    levels = apply("take", table, converted(codes, int64), axis=0)
    step = math.gcd(K, block_size)
    scales = aligned(peaks.flatten(), view(levels, -1, step), 0, block_size // step) if N * K > 1 else peaks
    matrix = view(view(levels, N, K // step, step) * (view(scales, N, -1, 1) if scales.ndim else scales), N, K)
    return x @ matrix.mT


@operator("com.microsoft.GatherBlockQuantized", any_values=True, limits="from integers")
def gather_block_quantized(
    table: Tensor | Narrow,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | Narrow | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    _check_block(block_size)
    if isinstance(table, Narrow):
        codes = table.tensor
    else:
        codes = _unpacked(table, bits)
        if isinstance(zeros, Tensor):
            zeros = strided(_unpacked(zeros, bits), codes.ndim - 1, 0, shape_of(scales)[-1])
        elif zeros is None:
            zeros = scalar_tensor(1 << bits - 1, uint8)
    along, axis = axis_of(quantize_axis, codes.ndim), axis_of(gather_axis, codes.ndim)
    shape = shape_of(codes)
    for own, wanted in zip(shape_of(scales), replaced(shape, along, ceildiv(shape[along], block_size)), strict=True):
        require_equal(own, wanted, lambda: f"scales of shape {list(shape_of(scales))} do not fit {list(shape)}")
    index, count = as_index(indices), shape[axis]
    index = where(index < 0, index + count, index)
    valid = (index >= 0) & (index < count)
    values = dequantize_linear(codes, scales, zeros, axis=along, block_size=block_size)
    picked = apply("take", values, where(valid, index, 0), axis=axis)
    return where(view(valid, shape_of(valid) + (1,) * (codes.ndim - 1 - axis)), picked, 0)
