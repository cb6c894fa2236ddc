"""A model from a GGUF file, by llama.cpp's conventions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError
from hybrid.ir.ops.gguf_types import FLOATS
from hybrid.text.config import Config, LayerSettings, Rotary
from hybrid.text.files import views
from hybrid.text.files.families import ATTENTION, FAMILIES, FEED, QKV, Family
from hybrid.text.files.gguf_file import GgufFile
from hybrid.text.files.parameters import by_stored_name, checked, matched
from hybrid.text.files.rotations import chosen_context, rotation_of, yarn_scale
from hybrid.text.files.settings import MAX_HEAD_SIZE, MAX_LAYERS, Settings
from hybrid.text.files.stored import StoredTensor

DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROTATED = (".query.weight", ".query.bias", ".key.weight", ".key.bias")

_ARCHITECTURES = {family.architecture: name for name, family in reversed(FAMILIES.items())}
# Keys that would change the results, each with the values that would not.
_NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "expert_weights_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def open_gguf(file: GgufFile, source: str, context: int | None) -> tuple[Config, dict[str, StoredTensor]]:
    config = gguf_config(file, source, context)
    family = FAMILIES[config.family]
    tensors = {
        name: each for name, each in file.tensors.items() if name not in (DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
    }
    weights = matched(tensors, by_stored_name(config, _names(family, tensors), "blk"), source)
    if family.interleaved:
        order = halves_order(config)
        weights |= {name: views.reordered(each, order) for name, each in weights.items() if name.endswith(ROTATED)}
    return config, weights


def halves_order(config: Config) -> Array:
    """Where each element of a head lies in a file that has those which turn together side by side."""
    rotation = config.layers[0].rotation
    size = 2 * len(rotation.frequencies) if rotation else 0
    return np.concatenate([np.arange(0, size, 2), np.arange(1, size, 2), np.arange(size, config.head_size)])


def usual_attention_scale(architecture: str, layers: int, width: int, heads: int, head_size: int) -> float:
    """Files do not state it. llama.cpp knows the one Gemma that differs by its number of layers."""
    return 1 / math.sqrt(max(width // heads, 1) if (architecture, layers) == ("gemma3", 62) else head_size)


def gguf_config(file: GgufFile, source: str, context: int | None) -> Config:
    general, tensors = Settings(file.metadata, source, "general."), file.tensors
    if not tensors:
        raise FormatError(f"{source} has no weights; a file with only a vocabulary is for load_tokenizer")
    if (architecture := general.text("architecture")) not in _ARCHITECTURES:
        general.refuse("architecture", f"; the supported families are {', '.join(sorted(_ARCHITECTURES))}")
    general.only("type", "model")
    name, gemma, gpt2 = _ARCHITECTURES[architecture], architecture == "gemma3", architecture == "gpt2"
    family, settings = FAMILIES[name], Settings(file.metadata, source, f"{architecture}.")
    for key, harmless in _NOT_IMPLEMENTED.items():
        settings.only(key, *harmless)
    if "token_embd.weight" not in tensors:
        raise FormatError(f"{source} lacks the tensor token_embd.weight")
    if not (vocabulary := tensors["token_embd.weight"].shape[0]):
        raise FormatError(f"{source} has an embedding without rows")
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size = settings.count("attention.key_length", width // heads, most=MAX_HEAD_SIZE)
    settings.only("attention.value_length", head_size)
    trained = settings.count("context_length")
    rotary = None if gpt2 else _rotary(settings, tensors, head_size)
    context = chosen_context(context, trained, rotary)
    rotation = local = rotation_of(rotary) if rotary else None
    fixed: dict[str, Any] = dict(family.fixed)
    if gemma and rotary:
        local = rotation_of(Rotary(rotary.size, settings.number("rope.freq_base_swa", 10000)))
        fixed["embedding_scale"] = math.sqrt(width)
    layers = []
    for number, window in enumerate(_windows(settings, 6 if gemma else 0)):
        inner, experts = _feed(settings, number, f"blk.{number}.ffn_up.weight" in tensors)
        layers.append(LayerSettings(inner, local if window else rotation, window, experts))
    if any(each.experts for each in layers):
        fixed["chosen_experts"] = settings.count("expert_used_count")
        fixed["normalise_choice"] = settings.flag("expert_weights_norm", True)
    names, biased = _names(family, tensors), {name.split(".")[-2] for name in tensors if name.endswith(".bias")}
    modules = {role: f"attention.{role}" for role in ATTENTION} | {role: f"feed.{role}" for role in FEED}
    scale = usual_attention_scale(architecture, len(layers), width, heads, head_size)
    config = Config(
        family=name,
        vocabulary=vocabulary,
        context=context,
        width=width,
        heads=heads,
        key_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        layers=tuple(layers),
        attention_scale=settings.optional_number("attention.scale") or scale,
        eps=settings.number("attention.layer_norm_epsilon" if gpt2 else "attention.layer_norm_rms_epsilon"),
        biases=tuple(role for role, module in modules.items() if role in family.biases or names[module] in biased),
        learned_positions=trained if gpt2 else 0,
        tied="output.weight" not in tensors,
        logit_cap=settings.optional_number("final_logit_softcapping"),
        long_after=rotary.original if rotary and rotary.long_divisors else None,
        rotary=rotary,
        **fixed,
    )
    return checked(config, source)


def _names(family: Family, tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Any family may have its queries, keys and values in one tensor or in three."""
    fused = "blk.0.attn_qkv.weight" in tensors
    names = ["attn_qkv"] * 3 if fused else ["attn_q", "attn_k", "attn_v"]
    return family.gguf_names | dict(zip(QKV, names, strict=True))


def _windows(settings: Settings, usual_period: int) -> list[int | None]:
    count, key = settings.count("block_count", most=MAX_LAYERS), "attention.sliding_window_pattern"
    window = settings.count("attention.sliding_window", 0, least=0) or None
    if isinstance(sliding := settings.get(key), list):
        if len(sliding) != count:
            settings.fail(key, f"a flag for each of {count} layers")
        return [window if each else None for each in sliding]
    period = settings.count(key, usual_period, least=0)
    return [window if not period or (number + 1) % period else None for number in range(count)]


def _feed(settings: Settings, layer: int, dense: bool) -> tuple[int, int]:
    """A layer's inner width and its number of experts."""
    experts = 0 if dense else settings.count("expert_count", 0, least=0)
    key = "feed_forward_length"
    if experts and settings.get(f"expert_{key}"):
        key = f"expert_{key}"
    if isinstance(settings.get(key), list):
        return int(settings.numbers(key, settings.count("block_count"))[layer]), experts
    return settings.count(key), experts


def _rotary(settings: Settings, tensors: Mapping[str, StoredTensor], head_size: int) -> Rotary:
    size = settings.count("rope.dimension_count", head_size, most=MAX_HEAD_SIZE)

    def divisors(name: str) -> tuple[float, ...]:
        if name not in tensors or tensors[name].shape != (size // 2,) or tensors[name].kind not in FLOATS:
            raise FormatError(f"{settings.source} should have {name} as {size // 2} floats")
        return tuple(tensors[name].floats().tolist())

    if (kind := settings.text("rope.scaling.type", "linear")) not in ("none", "linear", "yarn", "longrope"):
        settings.refuse("rope.scaling.type")
    factor = settings.optional_number("rope.scaling.factor") or settings.optional_number("rope.scale_linear") or 1
    trained = settings.count("context_length")
    rotary = Rotary(
        size,
        settings.number("rope.freq_base", 10000),
        settings.number("rope.scaling.attn_factor", 1),
        1 if kind == "none" else factor,
        divisors=divisors(DIVISORS) if DIVISORS in tensors else (),
        original=settings.count("rope.scaling.original_context_length", 0, least=0) or trained,
    )
    if kind == "longrope" or SHORT_DIVISORS in tensors or LONG_DIVISORS in tensors:
        return rotary._replace(
            divisors=divisors(SHORT_DIVISORS), long_divisors=divisors(LONG_DIVISORS), longest=trained
        )
    if kind != "yarn":
        return rotary
    fast, slow = settings.number("rope.scaling.yarn_beta_fast", 32), settings.number("rope.scaling.yarn_beta_slow", 1)
    return rotary._replace(
        scale=rotary.scale * settings.number("rope.scaling.yarn_attn_factor", yarn_scale(factor)),
        yarn=(fast, slow, settings.flag("rope.scaling.yarn_truncate", True)),
        longest=min(int(rotary.original * factor), 2**31 - 1),
    )
