"""All that sets one decoder apart from another, but for its weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Rotation(NamedTuple):
    """Rotary positions. Element `i` of a head turns with element `i + len(frequencies)`; later ones do not turn."""

    frequencies: tuple[float, ...]  # in radians for each position
    scale: float = 1.0  # of the elements that turn
    long_frequencies: tuple[float, ...] = ()  # in their place, at all positions of a sequence past `Config.long_after`


class Rotary(NamedTuple):
    """The settings that a `Rotation` comes from. Files hold these, and not the frequencies."""

    size: int  # the elements of a head that turn
    base: float
    scale: float = 1.0
    factor: float = 1.0  # slows all frequencies, or with `yarn` the low ones
    yarn: tuple[float, float, bool] | None = None  # the turns at each end of its ramp, and whether the ends are rounded
    divisors: tuple[float, ...] = ()  # one for each frequency
    long_divisors: tuple[float, ...] = ()  # in their place, for a sequence over `original`
    original: int = 0  # the context before it was stretched
    longest: int = 0  # and after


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
    long_after: int | None = None  # the most tokens of a sequence that is not long
    rotary: Rotary | None = field(default=None, compare=False)  # of the layers that see all positions, for saving
