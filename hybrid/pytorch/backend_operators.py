"""The fused operators that PyTorch's layers pick when no gradient is needed. An exported program never has them."""

from __future__ import annotations

import math
from typing import Any

from hybrid.ir.base.errors import UnsupportedError
from hybrid.nn import functional as F
from hybrid.ops.creation import zeros
from hybrid.pytorch.operators import OPERATORS
from hybrid.tensors import Tensor

_PADDING_MASK, _LSTM = 1, 2


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average: bool,
    mask_type: int | None,
) -> list[Tensor]:
    """As in PyTorch's kernel, a mask hides a key wherever it is not zero."""
    q, k, v = (
        F.linear(*parts).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for parts in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (1 / math.sqrt(width // heads))
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return [output, (weights.mean(1) if average else weights) if need_weights else zeros(0)]


def _encoder_layer(x: Tensor, width: int, *given: Any) -> Tensor:
    attention, (gelu, norm_first, eps), norms, feed = given[:5], given[5:8], given[8:12], given[12:16]
    mask, mask_type = given[16:]

    def attended(x: Tensor) -> Tensor:
        arguments: list[Any] = [width, *attention, mask, False, False, mask_type]
        return _multi_head_attention(x, x, x, *arguments)[0]

    def fed(x: Tensor) -> Tensor:
        hidden = F.linear(x, feed[0], feed[1])
        return F.linear(F.gelu(hidden) if gelu else hidden.relu(), feed[2], feed[3])

    for block, (weight, bias) in ((attended, norms[:2]), (fed, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, width, weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), width, weight, bias, eps)
    return x


def _lstm_layer(x: Tensor, *given: Any) -> list[Tensor | None]:
    weights, starts = given[:4], given[4:6]
    reverse, batch_sizes, mode, _, layers, has_biases, both_ways, batch_first, _ = given[6:]
    if batch_sizes or (mode, layers, both_ways, batch_first) != (_LSTM, 1, False, False):
        raise UnsupportedError("only one layer and direction of an LSTM is supported")
    output, *ends = OPERATORS["lstm.input"](
        x.flip(0) if reverse else x, starts, weights[: 4 if has_biases else 2], has_biases, 1, 0.0, False, False, False
    )
    return [output.flip(0) if reverse else output, *ends, None]


FUSED: dict[str, Any] = {
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "mkldnn_rnn_layer": _lstm_layer,
}
