"""All that sets one decoder apart from another, but for its weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Rotation(NamedTuple):
    """Rotary positions. Element `i` of a head turns with element `i + len(frequencies)`; later ones stay as they are."""

    frequencies: tuple[float, ...]  # in radians for each position
    scale: float = 1.0  # of the elements that turn


class LayerSettings(NamedTuple):
    """What may differ from layer to layer."""

    inner: int  # the width inside the feed-forward part, or inside each expert
    rotation: Rotation | None = None
    window: int | None = None  # the positions that a query sees, its own included
    experts: int = 0


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape and settings of a `Decoder`."""

    family: str
    vocabulary: int
    context: int  # the most positions of a sequence
    width: int
    heads: int
    key_heads: int
    head_size: int
    layers: tuple[LayerSettings, ...]
    attention_scale: float
    eps: float
    norm: Literal["rms", "layer"] = "rms"
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gated: bool = True
    biases: tuple[str, ...] = ()  # out of query, key, value, output, gate, up and down
    learned_positions: int = 0  # the rows of a table of positions
    embedding_scale: float = 1.0
    head_norms: bool = False  # on each head of the queries and keys
    after_norms: bool = False  # on the results of attention and feed-forward, before they join the residual
    tied: bool = False  # the embedding also gives the logits
    chosen_experts: int = 0
    normalise_choice: bool = False  # the chosen experts' weights add up to 1
    logit_cap: float | None = None
