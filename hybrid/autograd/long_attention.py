"""The gradient of attention over long sequences. It computes the weights again, for a block of queries at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid.autograd.api import grad
from hybrid.autograd.function import Function
from hybrid.autograd.sums import unbroadcast, zeros
from hybrid.core import dispatch, fused, tape
from hybrid.core.capture import active_trace
from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.sizes import ceildiv
from hybrid.ops.control import loop
from hybrid.ops.pointwise import where

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_BLOCK = 48  # queries
_LEAST_SCORES = 1 << 19  # of one head; fewer are quicker kept than computed again


def is_long(query: Tensor, key: Tensor, *others: Tensor | None) -> bool:
    """Whether the tape would keep too many weights."""
    if not tape.grad_mode.get() or ((trace := active_trace.get()) and trace.inference):
        return False
    rows, columns = query.shape[-2], key.shape[-2]
    recorded = any(each is not None and dispatch.record_of(each) for each in (query, key, *others))
    return bool(recorded and rows > 2 * _BLOCK and rows * columns >= _LEAST_SCORES)


def long_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: Tensor, causal: bool
) -> Tensor:
    """Attention that keeps only its operands and its result for the gradient."""
    if mask is not None and mask.ndim < 2:
        mask = mask.view(1, -1)
    wide = [each.float() if each is not None and each.dtype.is_half else each for each in (query, key, value, mask)]
    mixed: Tensor = LongAttention.apply(*wide, scale, causal)
    return mixed.to(query.dtype)


def _varying(position: int, rank: int) -> Sequence[int]:
    return range(rank - (position != 3))


@fused.fused(_varying, fused.many_passes)
def _mixed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: Tensor, causal: bool) -> Tensor:
    masks = [] if mask is None else [mask]
    return dispatch.apply("attention", query * scale, key, value, *masks, scale=1.0, causal=causal)


def _weights(scores: Tensor, mask: Tensor | None, rows: Tensor, causal: bool) -> Tensor:
    """Of the queries at `rows`."""
    if causal:
        shown = dispatch.apply("iota", length=scores._type.shape[-1]) <= rows.unsqueeze(1)
        if mask is None:
            scores = where(shown, scores, -math.inf)
        else:
            mask = mask & shown if mask.dtype is bool_ else where(shown, mask, -math.inf)
    return dispatch.apply_body("attention_weights", scores, *([] if mask is None else [mask]), causal=False)


@fused.fused(_varying, fused.many_passes, loops=True)
def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: Tensor,
    mixed: Tensor,
    seed: Tensor,
    causal: bool,
    mask_learns: bool,
) -> tuple[Tensor, ...]:
    length = query._type.shape[-2]
    by_row = mask is not None and mask._type.shape[-2] != 1
    means = (seed * mixed).sum(-1, keepdim=True)  # of each query's gradients of the weights, under those weights

    def turn(number: Any, of_key: Tensor, of_value: Tensor) -> tuple[bool, Sequence[Tensor], Sequence[Tensor]]:
        # The last block repeats the last query, with no gradient.
        positions = dispatch.apply("iota", length=_BLOCK) + number * _BLOCK
        rows = positions.clamp(max=query.shape[-2] - 1)
        queries = query.index_select(-2, rows) * scale
        seeds, mean = (where((positions == rows).unsqueeze(1), x.index_select(-2, rows), 0) for x in (seed, means))
        part = mask.index_select(-2, rows) if mask is not None and by_row else mask
        weights = _weights(queries @ key.mT, part, rows, causal)
        of_scores = (seeds @ value.mT - mean) * weights
        of_key = of_key + unbroadcast(of_scores.mT @ queries, key._type)
        of_value = of_value + unbroadcast(weights.mT @ seeds, value._type)
        of_part = [unbroadcast(of_scores, part._type)] if part is not None and mask_learns else []
        return True, (of_key, of_value), [unbroadcast(of_scores @ key * scale, queries._type), *of_part]

    def joined(blocks: Tensor) -> Tensor:
        return blocks.movedim(0, -3).flatten(-3, -2).narrow(-2, 0, length)

    sums, (of_query, *of_mask) = loop(turn, [zeros(key._type), zeros(value._type)], ceildiv(length, _BLOCK))
    of_mask = [joined(each) if by_row else each.sum(0) for each in of_mask]
    return joined(of_query), *sums, *of_mask


class LongAttention(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.causal = arguments
        ctx.save_for_backward(*operands, mixed := _mixed(*arguments))
        return mixed.clone()  # the caller may change it in place

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, mask, scale, mixed), wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
        if not tape.grad_mode.get():
            gradients = _attention_backward(query, key, value, mask, scale, mixed, seed, ctx.causal, wanted[3])
            return (*gradients, None, None, None)[:6]
        # The gradient is to be differentiated in turn, so the weights go onto the tape after all.
        query, key, value, mask = (x.clone() if dispatch.is_tensor(x) else x for x in (query, key, value, mask))
        inputs = [each for each, needed in zip((query, key, value, mask), wanted, strict=True) if needed]
        found = iter(grad(_mixed(query, key, value, mask, scale, ctx.causal), inputs, seed, create_graph=True))
        return *(next(found) if needed else None for needed in wanted), None, None
