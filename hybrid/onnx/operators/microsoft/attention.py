"""The attentions and the rotary embedding. Heads are [batch, head, position, size]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hybrid.core.dispatch import apply, checked
from hybrid.ir.base.errors import FormatError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Size, maximum
from hybrid.ir.base.types import require_at_least, require_equal
from hybrid.onnx.known import fixed_size, shape_of
from hybrid.onnx.operators.attention import both_or_neither, joined_heads, rotary_embedding, split_heads
from hybrid.onnx.operators.microsoft.quantized import matmul_integer_to_float
from hybrid.onnx.operators.registry import one_of, operator
from hybrid.onnx.operators.shapes import concat, sections
from hybrid.onnx.run_time_sizes import Counts, counts_of
from hybrid.ops import padding
from hybrid.ops.indexing import as_index, positions
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import expand, stack, strided, unbind, view
from hybrid.tensors import Tensor

_NOT_ON_THE_CPU = {"do_rotary": 0, "past_present_share_buffer": 0}


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    return q @ k.mT * (scale or fixed_size(shape_of(q)[3], "the size of a head") ** -0.5)


def _for_keys(x: Tensor, keys: Size) -> Tensor:
    """With its last axis named as the scores' is. Under two names, the attention would not be fused."""
    *outer, count = shape_of(x)
    if count in (1, keys):
        return x
    require_equal(count, keys, lambda: f"a mask or a bias for {count} keys does not fit {keys}")
    return view(x, *outer, keys)


def _visible(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """From a mask for each key or each pair, or from each row's end, which the rows' starts may follow."""
    if mask.ndim in (2, 3):
        return _for_keys(mask if mask.ndim == 3 else mask.unsqueeze(1), keys).unsqueeze(1) > 0
    if mask.ndim != 1:
        raise UnsupportedError(f"a mask of shape {list(shape_of(mask))} is not supported")
    (count,), column = shape_of(mask), apply("iota", length=keys)
    if count not in (2 * batch, 3 * batch + 2):
        require_equal(count, batch, lambda: f"a mask of {count} lengths does not fit a batch of {batch}")
    before_end = column < view(strided(mask, 0, 0, batch), batch, 1, 1, 1)
    if count != 2 * batch:
        return before_end
    return before_end & (column >= view(strided(mask, 0, batch, batch), batch, 1, 1, 1))


def _attended(
    heads: Sequence[Tensor],
    past: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the present keys and values, and the scores. A mask only lowers a score, so no row is empty."""
    q, k, v = heads
    if past:
        k, v = concat(past[0], k, axis=2), concat(past[1], v, axis=2)
    (batch, _, queries, _), keys = shape_of(q), shape_of(k)[2]
    scores = _scores(q, k, scale)
    if bias is not None:
        scores = scores + _for_keys(bias, keys)
    if mask is not None:
        scores = scores + converted(where(_visible(mask, batch, keys), 0.0, mask_filter_value), q.dtype)
    if unidirectional:
        offset = shape_of(past[0])[2] if past else 0
        if shape_of(heads[1])[2] != queries:  # a single query sees all of another sequence
            offset += keys * maximum(2 - queries, 0)
        row, column = (positions((queries, keys), axis) for axis in range(2))
        scores = where(column <= row + offset, scores, -math.inf)
    return joined_heads(scores.softmax(-1) @ v), k, v, scores


def _self_attended(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    num_heads: int,
    widths: Sequence[int],
    outputs: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    parts = sections(projected, 2, widths or [shape_of(projected)[2] // 3] * 3)
    heads = [split_heads(part, num_heads) for part in parts]
    y, k, v, _ = _attended(heads, () if past is None else unbind(past), mask, bias, **options)
    return (y,) if outputs == 1 else (y, stack([k, v]))


@operator(
    "com.microsoft.Attention", widened=True, options_of=_attended, only=_NOT_ON_THE_CPU, limits="no mask of 4 axes"
)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    outputs: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    """`rotary_embedding_dim` means nothing without `do_rotary`."""
    projected = x @ weights if bias is None else x @ weights + bias
    return _self_attended(projected, mask, past, attention_bias, num_heads, qkv_hidden_sizes, outputs, **options)


@operator("com.microsoft.QAttention", options_of=_attended, only=_NOT_ON_THE_CPU)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    outputs: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attended(projected, mask, past, None, num_heads, (), outputs, **options)


@operator(
    "com.microsoft.MultiHeadAttention",
    widened=True,
    options_of=_attended,
    limits="no `past_sequence_length` or `cache_indirection`",
)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Packed operands are [batch, position, head, operand, size]. Keys and values that are in heads get no bias."""
    parts: list[Tensor] = []
    for x in (x for x in (query, key, value) if x is not None):
        parts += [each.flatten(2) for each in unbind(x, 3)] if x.ndim == 5 else [x]
    if len(parts) != 3:
        raise FormatError(f"expected a query, a key and a value, alone or packed, got {len(parts)} of them")
    if bias is not None:
        widths = [shape_of(x)[2] if x.ndim == 3 else shape_of(x)[1] * shape_of(x)[3] for x in parts]
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, sections(bias, 0, widths), strict=True)]
    heads = [split_heads(x, num_heads) for x in parts]
    return _attended(heads, both_or_neither(past_key, past_value), mask, attention_bias, **options)


def _places(position_ids: Tensor, length: Size) -> Tensor:
    """[batch, position]. Ids without a batch axis give only the first position."""
    if position_ids.ndim == 2:
        return as_index(position_ids)
    return view(position_ids, 1, 1) + apply("iota", length=length)


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int, heads: int = 0) -> Tensor:
    turning = fixed_size(2 * shape_of(cos)[1], "the width of the rotary tables")
    rows = (apply("take", table, places, axis=0) for table in (cos, sin))
    return rotary_embedding(x, *rows, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=turning)


@operator("com.microsoft.RotaryEmbedding", widened=True, only={"is_packed_batching": 0, "scale": 1.0})
def rotary(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    width, turning = shape_of(x)[-1], 2 * shape_of(cos)[1]
    if x.ndim == 3 and not rotary_embedding_dim:
        num_heads = fixed_size(width // turning, "the number of heads")
    else:
        wanted = rotary_embedding_dim or width
        require_equal(turning, wanted, lambda: f"tables for {turning} elements cannot rotate {wanted}")
    return _rotated(x, _places(position_ids, shape_of(x)[-2]), cos, sin, interleaved, num_heads)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, room: Size) -> Tensor:
    """Each row's first `starts` positions, then the new ones, then zeros."""
    past = strided(new, 2, 0, 0) if past is None else past
    padded = padding.pad(past, [(0, 0), (0, 0), (0, room - shape_of(past)[2]), (0, 0)])
    batch, heads, count, size = shape_of(new)
    step = apply("iota", length=room) - view(starts, batch, 1, 1)
    first = view(apply("iota", length=batch * heads), batch, heads, 1) * apply("size", value=count)
    rows = apply(
        "take", view(new, batch * heads * count, size), first + where(step < count, step.maximum(0), 0), axis=0
    )
    return where(step.unsqueeze(3) < 0, padded, where(step.unsqueeze(3) < count, rows, 0))


@operator(
    "com.microsoft.GroupQueryAttention",
    widened=True,
    only={"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0, "sliding_window_cache": 0},
    limits="no inputs after `head_sink`",
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Counts,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, ...]:
    """`qk_norm_epsilon` means nothing without the norms' weights, which are refused."""
    one_of("qk_output", qk_output, 0, 1, 2)
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise ShapeError(f"{num_heads} heads cannot share {kv_num_heads} equally")
    if given := both_or_neither(key, value):
        q, k, v = split_heads(query, num_heads), *(split_heads(x, kv_num_heads) for x in given)
    else:
        q, k, v = sections(split_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, *[kv_num_heads] * 2])
    (batch, _, queries, _), (total,), group = shape_of(q), counts_of(total_length), num_heads // kv_num_heads
    held = shape_of(past[0])[2] if (past := both_or_neither(past_key, past_value)) else 0
    require_at_least(total, queries, lambda: f"a total length of {total} leaves no room for {queries} new positions")
    ends = as_index(view(last_positions, batch)) + 1
    starts = (ends - queries).maximum(0)  # a first prompt may have padding at its end
    fits = (ends > 0) & (ends <= total) & (starts <= held)
    starts = checked(starts, fits, "GroupQueryAttention: seqlens_k does not fit the cache and the total length")
    if do_rotary:
        if cos is None or sin is None:
            raise FormatError("do_rotary needs cos_cache and sin_cache")
        places = view(starts, batch, 1) + apply("iota", length=queries)
        if position_ids is not None:  # in a first prompt, only the first id counts
            first = as_index(position_ids)[:1, :1] + apply("iota", length=queries)
            places = where(apply("size", value=total) == queries, first, as_index(position_ids))
        q, k = (_rotated(x, places, cos, sin, rotary_interleaved) for x in (q, k))
    pairs = zip((past_key, past_value), (k, v), strict=True)
    present = [_appended(old, new, starts, maximum(held, total)) for old, new in pairs]

    # The queries that share a head are its rows, so the kernel reads each key once.
    rows, has_sink = group * queries, head_sink is not None or smooth_softmax == 1
    k, v = (padding.pad(strided(x, 2, 0, total), [(0, 0), (0, 0), (0, int(has_sink)), (0, 0)]) for x in present)

    def grouped(x: Tensor) -> Tensor:
        outer, *_, inner = shape_of(x)
        return view(expand(x, outer, num_heads, queries, inner), outer, kv_num_heads, rows, inner)

    def ungrouped(x: Tensor) -> Tensor:
        return view(x, batch, num_heads, queries, shape_of(x)[3])

    scores = _scores(grouped(q), k, scale)
    scores = (scores / softcap).tanh() * softcap if softcap > 0 else scores
    if attention_bias is not None:
        margins = [(0, 0)] * 3 + [(0, total + has_sink - shape_of(attention_bias)[3])]
        scores = scores + grouped(padding.pad(attention_bias, margins))
    column, end = apply("iota", length=total + has_sink), view(ends, batch, 1, 1, 1)
    if causal:
        row = view(expand(apply("iota", length=queries), group, queries), rows, 1)
        end = view(starts, batch, 1, 1, 1) + row + 1
    visible = (column < end) & (column >= end - local_window_size) if local_window_size >= 0 else column < end
    masked = where(visible, scores, -math.inf)
    if has_sink:  # one more key, whose value is 0
        masked = where(column == total, 0.0 if head_sink is None else grouped(view(head_sink, 1, -1, 1, 1)), masked)
    weights = masked.softmax(-1)
    shown = [ungrouped(strided((where(visible, scores, 0), weights)[qk_output - 1], 3, 0, total))] if qk_output else []
    return joined_heads(ungrouped(weights @ v)), *present, *shown
