"""Multi-head attention."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from contextlib import nullcontext

from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.errors import ArgumentError
from hybrid.nn import functional as F
from hybrid.nn import init
from hybrid.nn.dense import Linear
from hybrid.nn.functional.multi_head import attended, laid_out_as, projected, split_heads
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.ops.creation import zeros
from hybrid.tensors import Tensor


class MultiheadAttention(Module):
    """Attention in several heads, between learned projections. In its masks, True hides.

    Inputs are [length, batch, width], or [batch, length, width] with `batch_first`. It gives the output and the
    attention weights.

    >>> x = hy.ones(2, 5, 8)
    >>> output, weights = nn.MultiheadAttention(8, num_heads=2, batch_first=True)(x, x, x)
    >>> output.shape, weights.shape
    ((2, 5, 8), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ArgumentError(f"embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.batch_first, self.add_zero_attn = dropout, batch_first, add_zero_attn

        def blank(*shape: int) -> Parameter:
            return Parameter(zeros(*shape, device=device, dtype=dtype))

        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        widths = embed_dim, self.kdim, self.vdim
        self._qkv_same_embed_dim = packed = len(set(widths)) == 1
        self.register_parameter("in_proj_weight", blank(3 * embed_dim, embed_dim) if packed else None)
        for name, width in zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), widths, strict=True):
            self.register_parameter(name, None if packed else blank(embed_dim, width))
        self.register_parameter("in_proj_bias", blank(3 * embed_dim) if bias else None)
        for name in ("bias_k", "bias_v"):
            self.register_parameter(name, blank(1, 1, embed_dim) if add_bias_kv else None)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for weight in (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight):
            if weight is not None:
                init.xavier_uniform_(weight)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                init.zeros_(bias)
        for added in (self.bias_k, self.bias_v):
            if added is not None:
                init.xavier_normal_(added)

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
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        inputs = projected(F.linear, (query, key, value), self.in_proj_weight, separate, self.in_proj_bias)
        heads = [split_heads(each, self.num_heads, self.batch_first) for each in inputs]
        masking, dropout = (attn_mask, key_padding_mask, is_causal), self.dropout if self.training else 0.0
        biases = self.bias_k, self.bias_v
        mixed, weights = attended(
            F.scaled_dot_product_attention, heads, biases, self.add_zero_attn, *masking, dropout, need_weights
        )
        return laid_out_as(query, self.out_proj(mixed), weights, self.batch_first, average_attn_weights)


class SDPBackend(enum.Enum):
    """PyTorch's kernels for attention, which all give the same result."""

    MATH, FLASH_ATTENTION, EFFICIENT_ATTENTION, CUDNN_ATTENTION = range(4)


def sdpa_kernel(backends: SDPBackend | Sequence[SDPBackend], set_priority: bool = False) -> nullcontext[None]:
    """A block that changes nothing, since hybrid chooses its own kernel."""
    return nullcontext()
