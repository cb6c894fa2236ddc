"""One decoder for every family. It is an ordinary module, so it trains, traces and compiles like any other."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TypeAlias

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from hybrid.tensors import Tensor
from hybrid.text.config import Config, LayerSettings, Rotation

# Of a layer's number and its queries, keys and values, each [..., position, head, element].
Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor], Tensor]
_Rotate: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Experts(nn.Module):
    """A linear layer for each expert. It takes `x` as [token, 1 or choice, input], and `chosen` as [token, choice]."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(hy.randn(count, outputs, inputs) * inputs**-0.5)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Every expert sees every token, which keeps all sizes independent of the data."""
        count = self.weight.shape[0]
        picks = (chosen.unsqueeze(-1) == hy.arange(count, device=x.device)).to(x.dtype)
        every = hy.einsum("tci,eoi->tceo", x, self.weight)
        return (every * picks.unsqueeze(-1)).sum(2)


class Parts:
    """Makes the modules that hold weights. A device's subclass finds each one's stored weights by its name."""

    def linear(self, name: str, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return nn.Linear(inputs, outputs, bias=bias)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> nn.Module:
        return Experts(count, inputs, outputs)

    def embedding(self, name: str, count: int, width: int) -> nn.Module:
        return nn.Embedding(count, width)

    def tied_head(self, embedding: nn.Module, x: Tensor) -> Tensor:
        return F.linear(x, embedding.weight)

    def norm(self, name: str, size: int, config: Config) -> nn.Module:
        return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(size, eps=config.eps)


class Attention(nn.Module):
    def __init__(self, config: Config, name: str, parts: Parts) -> None:
        super().__init__()
        self.head_size = size = config.head_size

        def linear(role: str, inputs: int, outputs: int) -> nn.Module:
            return parts.linear(f"{name}.{role}", inputs, outputs, role in config.biases)

        self.query = linear("query", config.width, config.heads * size)
        self.key = linear("key", config.width, config.key_heads * size)
        self.value = linear("value", config.width, config.key_heads * size)
        self.query_norm = parts.norm(f"{name}.query_norm", size, config) if config.head_norms else nn.Identity()
        self.key_norm = parts.norm(f"{name}.key_norm", size, config) if config.head_norms else nn.Identity()
        self.output = linear("output", config.heads * size, config.width)

    def forward(self, x: Tensor, rotate: _Rotate, attend: Callable[..., Tensor], wanted: Tensor | None) -> Tensor:
        query, key, value = (each(x).unflatten(-1, (-1, self.head_size)) for each in (self.query, self.key, self.value))
        mixed = attend(rotate(self.query_norm(query)), rotate(self.key_norm(key)), value).flatten(-2)
        result: Tensor = self.output(_rows(mixed, wanted))
        return result


class FeedForward(nn.Module):
    def __init__(self, config: Config, inner: int, name: str, parts: Parts) -> None:
        super().__init__()
        self.activation, width = config.activation, config.width
        self.gate = parts.linear(f"{name}.gate", width, inner, "gate" in config.biases) if config.gated else None
        self.up = parts.linear(f"{name}.up", width, inner, "up" in config.biases)
        self.down = parts.linear(f"{name}.down", inner, width, "down" in config.biases)

    def forward(self, x: Tensor) -> Tensor:
        activate = _ACTIVATIONS[self.activation]
        result: Tensor = self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))
        return result


class Mixture(nn.Module):
    """A feed-forward part in which a router picks a few experts for each token."""

    def __init__(self, config: Config, settings: LayerSettings, name: str, parts: Parts) -> None:
        super().__init__()
        self.config, count = config, settings.experts
        self.router = parts.linear(f"{name}.router", config.width, count, False)
        self.gate = parts.experts(f"{name}.gate", count, config.width, settings.inner)
        self.up = parts.experts(f"{name}.up", count, config.width, settings.inner)
        self.down = parts.experts(f"{name}.down", count, settings.inner, config.width)

    def forward(self, x: Tensor) -> Tensor:
        config, tokens = self.config, x.reshape(-1, self.config.width)
        shares, chosen = self.router(tokens).softmax(-1).topk(config.chosen_experts, -1)
        if config.normalise_choice:
            shares = shares / shares.sum(-1, keepdim=True)
        each = tokens.unsqueeze(1)
        inner = _ACTIVATIONS[config.activation](self.gate(each, chosen)) * self.up(each, chosen)
        result: Tensor = (self.down(inner, chosen) * shares.unsqueeze(-1)).sum(1).reshape(x.shape)
        return result


class Layer(nn.Module):
    def __init__(self, config: Config, settings: LayerSettings, name: str, parts: Parts) -> None:
        super().__init__()

        def norm(role: str, present: bool = True) -> nn.Module:
            return parts.norm(f"{name}.{role}", config.width, config) if present else nn.Identity()

        self.attention_norm = norm("attention_norm")
        self.attention = Attention(config, f"{name}.attention", parts)
        self.after_attention_norm = norm("after_attention_norm", config.after_norms)
        self.feed_norm = norm("feed_norm")
        self.feed = (
            Mixture(config, settings, f"{name}.feed", parts)
            if settings.experts
            else FeedForward(config, settings.inner, f"{name}.feed", parts)
        )
        self.after_feed_norm = norm("after_feed_norm", config.after_norms)

    def forward(self, x: Tensor, rotate: _Rotate, attend: Callable[..., Tensor], wanted: Tensor | None) -> Tensor:
        x = _rows(x, wanted) + self.after_attention_norm(self.attention(self.attention_norm(x), rotate, attend, wanted))
        result: Tensor = x + self.after_feed_norm(self.feed(self.feed_norm(x)))
        return result


class Decoder(nn.Module):
    """A language model: from token ids, [..., position], to the next token's logits, [..., position, vocabulary]."""

    def __init__(self, config: Config, parts: Parts | None = None) -> None:
        super().__init__()
        self.config, self._parts = config, (parts := parts or Parts())
        self.embedding = parts.embedding("embedding", config.vocabulary, config.width)
        count = config.learned_positions
        self.positions = parts.embedding("positions", count, config.width) if count else None
        self.layers = nn.ModuleList(Layer(config, each, f"layers.{n}", parts) for n, each in enumerate(config.layers))
        self.norm = parts.norm("norm", config.width, config)
        self.head = None if config.tied else parts.linear("head", config.width, config.vocabulary, False)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: Attend | None = None,
        wanted: Tensor | None = None,
        is_long: Tensor | None = None,
    ) -> Tensor:
        """With a cache, `attend` stands in for attention, and `is_long` says which tokens are of long sequences.

        Only the places in `wanted`, if given, get logits.
        """
        config = self.config
        at = hy.arange(ids.shape[-1], device=ids.device) if positions is None else positions
        x: Tensor = self.embedding(ids) * config.embedding_scale
        if self.positions is not None:
            x = x + self.positions(at)
        if is_long is None and config.long_after is not None:
            is_long = at.max() >= config.long_after
        rotator = cache(partial(_rotator, at, is_long))
        for number, (layer, settings) in enumerate(zip(self.layers, config.layers, strict=True)):
            mix = partial(attend or self._attend_causally, number)
            x = layer(x, rotator(settings.rotation), mix, wanted if number == len(config.layers) - 1 else None)
        x = self.norm(x)
        logits = self._parts.tied_head(self.embedding, x) if self.head is None else self.head(x)
        return logits if config.logit_cap is None else (logits / config.logit_cap).tanh() * config.logit_cap

    def _attend_causally(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        config, mask = self.config, None
        if window := config.layers[layer].window:
            at = hy.arange(query.shape[-3], device=query.device)
            mask = (at <= at.unsqueeze(1)) & (at > at.unsqueeze(1) - window)
        key, value = (each.repeat_interleave(config.heads // config.key_heads, -2) for each in (key, value))
        query, key, value = (each.transpose(-2, -3) for each in (query, key, value))
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=config.attention_scale
        ).transpose(-2, -3)


def _rows(x: Tensor, wanted: Tensor | None) -> Tensor:
    return x if wanted is None else x.index_select(-2, wanted)


def _rotator(positions: Tensor, is_long: Tensor | None, rotation: Rotation | None) -> _Rotate:
    if rotation is None:
        return lambda x: x
    half, frequencies = len(rotation.frequencies), hy.tensor(rotation.frequencies, device=positions.device)
    if rotation.long_frequencies and is_long is not None:
        slower = hy.tensor(rotation.long_frequencies, device=positions.device)
        frequencies = hy.where(is_long[..., None, None], slower, frequencies)
    angles = positions.to(hy.float32)[..., None, None] * frequencies
    cos, sin = angles.cos() * rotation.scale, angles.sin() * rotation.scale

    def rotate(x: Tensor) -> Tensor:
        low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return hy.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)

    return rotate
