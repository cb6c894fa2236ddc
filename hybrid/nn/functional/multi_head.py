"""Multi-head attention, between its projections.

The layer hands in the public `linear` and `scaled_dot_product_attention`, which follow autocast and users' patches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hybrid.core import dispatch
from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.errors import DTypeError, ShapeError, UnsupportedError
from hybrid.ir.base.types import listed
from hybrid.nn.functional.attention import attention_weights, scaled_dot_product_attention
from hybrid.nn.functional.dense import linear
from hybrid.nn.functional.dropouts import dropout
from hybrid.nn.functional.windows import pad
from hybrid.ops.shapes import cat, require_shape
from hybrid.tensors import Tensor

_HIDING = -1000  # an added mask value from which a key has no weight


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """In these layers, unlike in `scaled_dot_product_attention`, True hides."""
    if mask.dtype.is_integer:
        raise DTypeError(f"expected a bool or floating-point mask, got {mask.dtype}")
    return like.new_zeros(()).masked_fill(mask, -math.inf) if mask.dtype is bool_ else mask.to(like.dtype)


def _checked_as_causal(mask: Tensor, like: Tensor) -> Tensor:
    """With any other mask, PyTorch's `is_causal` drops either the mask or itself, depending on other arguments."""
    future = like.new_ones(mask.shape[-2:], dtype=bool_).triu(1)
    shown = future & (_additive(mask, like) > _HIDING)
    return dispatch.checked(mask, ~shown, "is_causal says that attn_mask hides all later keys, but it does not")


def projected(
    linear: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    packed: Tensor | None,
    separate: Sequence[Tensor | None],
    bias: Tensor | None,
) -> tuple[Tensor, ...]:
    """The query, key and value, through one `packed` weight or else three `separate` ones."""
    query, key, value = inputs
    if not query.ndim == key.ndim == value.ndim or query.ndim not in (2, 3):
        raise ShapeError(f"expected 2 or 3 axes in each, got {listed([query.shape, key.shape, value.shape])}")
    if packed is not None and query is key is value:
        return linear(query, packed, bias).chunk(3, -1)
    weights = [each for each in separate if each is not None] if packed is None else packed.chunk(3)
    return tuple(map(linear, inputs, weights, (None,) * 3 if bias is None else bias.chunk(3)))


def split_heads(x: Tensor, heads: int, batch_first: bool) -> Tensor:
    """[batch, heads, length, head_dim]"""
    x = x.unsqueeze(0) if x.ndim == 2 else x if batch_first else x.transpose(0, 1)
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def _mask(query: Tensor, key: Tensor, attn_mask: Tensor | None, padding: Tensor | None) -> Tensor | None:
    (batch, heads, rows, _), columns = query.shape, key.shape[2]
    mask = None
    if attn_mask is not None:
        leading = (batch, heads) if attn_mask.ndim == 3 else ()
        expected = (batch * heads, rows, columns) if leading else (rows, columns)
        require_shape("attn_mask", attn_mask, expected)
        mask = _additive(attn_mask, query).view(*leading, rows, columns)
    if padding is not None:
        padding = padding.unsqueeze(0) if padding.ndim == 1 else padding
        require_shape("key_padding_mask", padding, (batch, columns))
        hidden = _additive(padding, query).view(batch, 1, 1, columns)
        mask = hidden if mask is None else mask + hidden
    return mask


def attended(
    attend: Callable[..., Tensor],
    heads: Sequence[Tensor],
    biases: tuple[Tensor | None, Tensor | None],
    add_zero: bool,
    attn_mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    dropout_p: float,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """The mixed values as [batch, length, width], and each head's weights. `biases` are one more key and value."""
    q, k, v = heads
    if is_causal and attn_mask is not None:
        attn_mask = _checked_as_causal(attn_mask, q)
    mask, weights = _mask(q, k, attn_mask, padding), None
    if biases[0] is not None and biases[1] is not None:
        k, v = (
            cat([x, split_heads(bias.reshape(1, 1, -1), x.shape[1], True).expand(x.shape[0], -1, -1, -1)], 2)
            for x, bias in ((k, biases[0]), (v, biases[1]))
        )
    if add_zero:
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    if added := (biases[0] is not None) + add_zero:
        if is_causal:
            raise UnsupportedError("is_causal cannot go with added keys; pass the causal mask as attn_mask alone")
        mask = None if mask is None else pad(mask, (0, added))
    if need_weights:
        weights = dropout(attention_weights(q, k, mask, is_causal, 1 / math.sqrt(q.shape[3])), dropout_p)
    mixed = attend(q, k, v, mask, dropout_p, is_causal) if weights is None else weights @ v
    return mixed.transpose(1, 2).flatten(2), weights


def laid_out_as(
    query: Tensor, output: Tensor, weights: Tensor | None, batch_first: bool, average: bool
) -> tuple[Tensor, Tensor | None]:
    weights = weights.mean(1) if average and weights is not None else weights
    if query.ndim == 2:
        return output.squeeze(0), None if weights is None else weights.squeeze(0)
    return output if batch_first else output.transpose(0, 1), weights


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    *,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` as a function of [length, batch, width]."""
    require_shape("query", query, (*query.shape[:-1], embed_dim_to_check))
    packed = None if use_separate_proj_weight else in_proj_weight
    inputs = projected(linear, (query, key, value), packed, (q_proj_weight, k_proj_weight, v_proj_weight), in_proj_bias)
    heads = [split_heads(each, num_heads, False) for each in inputs]
    masking, rate = (attn_mask, key_padding_mask, is_causal), dropout_p if training else 0.0
    mixed, weights = attended(
        scaled_dot_product_attention, heads, (bias_k, bias_v), add_zero_attn, *masking, rate, need_weights
    )
    return laid_out_as(query, linear(mixed, out_proj_weight, out_proj_bias), weights, False, average_attn_weights)
