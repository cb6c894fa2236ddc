"""Layer norms, joined with the sum or the embeddings before them."""

from __future__ import annotations

from hybrid.core.dispatch import apply, scalar_tensor
from hybrid.ir.base.dtypes import float32, int32
from hybrid.ir.base.errors import FormatError
from hybrid.onnx.element_types import dtype_of
from hybrid.onnx.half_precision import unrounded
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.normalization import layer_normalization, rms_normalization
from hybrid.onnx.operators.quantized import dequantize_linear
from hybrid.onnx.operators.reductions import mean
from hybrid.onnx.operators.registry import operator
from hybrid.ops.indexing import as_index
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, expand, strided
from hybrid.tensors import Tensor


def _inverse_root(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return (mean(unrounded(x).square(), tuple(range(axis_of(axis, x.ndim), x.ndim))) + epsilon).rsqrt()


@operator("SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, converted(_inverse_root(x, axis, epsilon), dtype_of(stash_type))


def _sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return unrounded(x) + unrounded(skip) if bias is None else unrounded(x) + unrounded(bias) + unrounded(skip)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _sum(x, skip, bias)
    y, *statistics = layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=3)
    return converted(y, x.dtype), *statistics, converted(total, x.dtype)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """Nothing is centred, so the mean that it reports is 0."""
    total = _sum(x, skip, bias)
    y, inverse_root = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return y, expand(scalar_tensor(0, float32), shape_of(inverse_root)), inverse_root, converted(total, x.dtype)


def _rows(table: Tensor, ids: Tensor) -> Tensor:
    """Unlike Gather, it takes a negative id for an error."""
    return unrounded(apply("take", table, as_index(ids), axis=0))


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mask_index_type` only tells shape inference whether the second output is there."""
    (batch, length), dtype = shape_of(ids), words.dtype
    placed = unrounded(strided(positions, 0, 0, length)) if position_ids is None else _rows(positions, position_ids)
    total = _rows(words, ids) + placed
    if (segment_ids is None) != (segments is None):
        raise FormatError("expected both segment_ids and segment_embedding, or neither")
    if segments is not None and segment_ids is not None:
        total = total + _rows(segments, segment_ids)
    lengths = expand(scalar_tensor(0, int32), batch) if mask is None else converted((mask == 1).sum(1), int32)
    (y,) = layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=1)
    return converted(y, dtype), lengths, converted(total, dtype)


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Tensor, segment_ids: Tensor | None, *operands: Tensor, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """The operands are five tables, the mask, the tables' scales, and their zero points."""
    tables = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    words, positions, segments, gamma, beta = (x if x is None else dequantize_linear(x, *rest) for x, *rest in tables)
    return embed_layer_norm(ids, segment_ids, words, positions, segments, gamma, beta, operands[5], epsilon=epsilon)[:2]
