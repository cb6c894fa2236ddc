"""Multi-head attention and the transformer encoder."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from hybrid.core import dispatch
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType, bool_
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.types import listed
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.containers import ModuleList
from hybrid.nn.dense import Linear
from hybrid.nn.functional.dense import attention_weights
from hybrid.nn.module import Module, Parameter
from hybrid.nn.norms import LayerNorm
from hybrid.nn.stateless import Dropout
from hybrid.ops.creation import zeros
from hybrid.ops.shapes import require_shape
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


class MultiheadAttention(Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ArgumentError(f"embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.batch_first = dropout, batch_first

        def blank(*shape: int) -> Parameter:
            return Parameter(zeros(*shape, device=device, dtype=dtype))

        widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        packed = len(set(widths)) == 1
        self.register_parameter("in_proj_weight", blank(3 * embed_dim, embed_dim) if packed else None)
        for name, width in zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), widths, strict=True):
            self.register_parameter(name, None if packed else blank(embed_dim, width))
        self.register_parameter("in_proj_bias", blank(3 * embed_dim) if bias else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for weight in (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight):
            if weight is not None:
                init.xavier_uniform_(weight)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                init.zeros_(bias)

    def __projected(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        packed = self.in_proj_weight
        if packed is not None and query is key is value:
            return F.linear(query, packed, self.in_proj_bias).chunk(3, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(map(F.linear, (query, key, value), weights, biases))

    def __heads(self, x: Tensor) -> Tensor:
        """[batch, heads, length, head_dim]"""
        x = x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def __mask(self, query: Tensor, key: Tensor, attn_mask: Tensor | None, padding: Tensor | None) -> Tensor | None:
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

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The mixed values and, if they are needed, the attention weights."""
        if not query.ndim == key.ndim == value.ndim or query.ndim not in (2, 3):
            raise ShapeError(f"expected 2 or 3 axes in each, got {listed([query.shape, key.shape, value.shape])}")
        q, k, v = map(self.__heads, self.__projected(query, key, value))
        if is_causal and attn_mask is not None:
            attn_mask = _checked_as_causal(attn_mask, q)
        mask, weights = self.__mask(q, k, attn_mask, key_padding_mask), None
        dropout = self.dropout if self.training else 0.0
        if need_weights:
            weights = F.dropout(attention_weights(q, k, mask, is_causal, 1 / math.sqrt(self.head_dim)), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        output = self.out_proj(mixed.transpose(1, 2).flatten(2))
        if query.ndim == 2:
            return output.squeeze(0), None if weights is None else weights.squeeze(0)
        return output if self.batch_first else output.transpose(0, 1), weights


class TransformerEncoderLayer(Module):
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise ArgumentError(f"activation: expected 'relu', 'gelu' or a function, got {activation!r}")
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common)
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, **common), Dropout(dropout)
        self.linear2, self.norm_first = Linear(dim_feedforward, d_model, **common), norm_first
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **common) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation if callable(activation) else getattr(F, activation)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        masking = src_mask, src_key_padding_mask
        if self.norm_first:
            x = src + self._sa_block(self.norm1(src), *masking, is_causal=is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(src + self._sa_block(src, *masking, is_causal=is_causal))
        return self.norm2(x + self._ff_block(x))

    def _sa_block(
        self, x: Tensor, attn_mask: Tensor | None, key_padding_mask: Tensor | None, is_causal: bool = False
    ) -> Any:
        masking = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask, "is_causal": is_causal}
        return self.dropout1(self.self_attn(x, x, x, need_weights=False, **masking)[0])

    def _ff_block(self, x: Tensor) -> Any:
        return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))


class TransformerEncoder(Module):
    """A stack of copies of one layer."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)
