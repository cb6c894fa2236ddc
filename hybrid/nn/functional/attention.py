"""Scaled dot-product attention."""

from __future__ import annotations

import math

from hybrid.autograd.long_attention import is_long, long_attention
from hybrid.core import dispatch, fused, layout
from hybrid.core.storage import Order
from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.types import broadcast_shapes, listed, require_equal
from hybrid.nn.functional.dropouts import dropout
from hybrid.nn.functional.half import narrowed
from hybrid.ops.promotion import widened
from hybrid.tensors import Tensor


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """The weights that the `attention` composite applies, for callers that need to see or drop them."""
    return _attention_weights(query, key, mask, causal, fused.setting(scale, query))


@fused.fused(lambda position, rank: range(rank - (position < 2)), fused.many_passes)
def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: Tensor) -> Tensor:
    scores, masks = widened(query) @ widened(key).mT * scale, [] if mask is None else [widened(mask)]
    return narrowed(dispatch.apply_body("attention_weights", scores, *masks, causal=bool(causal)), query, key)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, for tensors of [..., length, width].

    `scale` defaults to `width ** -0.5`. A boolean mask keeps where it is true, and any other is added.
    `is_causal` hides later keys. A query with no key left gives zeros.

    >>> x = hy.ones(1, 2, 5, 8)
    >>> F.scaled_dot_product_attention(x, x, x, is_causal=True).shape
    (1, 2, 5, 8)
    """
    shapes = [each._type.shape for each in (query, key, value)]
    if min(map(len, shapes)) < 2 + enable_gqa:
        raise ShapeError(f"attention: expected at least {2 + enable_gqa} axes, got {listed(shapes)}")
    if enable_gqa:
        if query.shape[-3] % key.shape[-3] or query.shape[-3] % value.shape[-3]:
            raise ArgumentError(f"attention: the key and value heads must divide the query's, got {listed(shapes)}")
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    if attn_mask is not None:
        if attn_mask.dtype.is_integer:
            raise DTypeError(f"attention: expected a bool or floating-point mask, got {attn_mask.dtype}")
        attn_mask = attn_mask if attn_mask.dtype is bool_ else attn_mask.to(query.dtype)
        scores = (shapes[0][-2], shapes[1][-2])
        for size, expected in zip(broadcast_shapes([scores, attn_mask._type.shape])[-2:], scores, strict=True):
            require_equal(size, expected, lambda: f"attention: the mask does not fit scores of {list(scores)}")
    scale = float(scale) if dispatch.is_tensor(scale) else scale
    if dropout_p:
        weights = attention_weights(query, key, attn_mask, is_causal, _usual_scale(query) if scale is None else scale)
        return dropout(weights, dropout_p) @ value
    if is_long(query, key, value, attn_mask):
        setting = fused.setting(_usual_scale(query) if scale is None else scale, query)
        mixed = long_attention(query, key, value, attn_mask, setting, bool(is_causal))
        return dispatch.laid_out(mixed, _attention_order(query, key, value))
    factor = None if scale is None else fused.setting(scale, query)
    return _attention(query, key, value, attn_mask, factor, bool(is_causal))


def _usual_scale(query: Tensor) -> float:
    return 1 / math.sqrt(query.shape[-1] or 1)


def _attention_order(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Order:
    """PyTorch's kernel for [batch, heads, positions, depth] lays its result out as the query."""
    whole = query.ndim == 4 and query._type.shape[-1] == value._type.shape[-1] and layout.is_turned(query)
    return (
        layout.preserved(query) if whole and all(layout.strides_of(x)[-1] == 1 for x in (query, key, value)) else None
    )


@fused.fused(lambda position, rank: range(rank - (position < 3)), fused.many_passes, _attention_order)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: Tensor | None, causal: bool
) -> Tensor:
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    if scale is None:
        return dispatch.apply("attention", *operands, scale=_usual_scale(query), causal=causal)
    wide = list(map(widened, operands))
    return dispatch.apply("attention", wide[0] * scale, *wide[1:], scale=1.0, causal=causal).to(query.dtype)
