"""A `Config` from the config.json of transformers 4 or 5."""

from __future__ import annotations

import math
from typing import Any

from hybrid.text.config import Config, LayerSettings, Rotary
from hybrid.text.files.families import FAMILIES
from hybrid.text.files.parameters import checked
from hybrid.text.files.rotations import chosen_context, llama3_divisors, rotation_of, yarn_scale
from hybrid.text.files.settings import MAX_HEAD_SIZE, MAX_LAYERS, Settings

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_python": "gelu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"
)
_FULL, _SLIDING = "full_attention", "sliding_attention"


def text_settings(given: Settings) -> Settings:
    """The text model's settings, under the usual keys and with its family's defaults."""
    values = dict(given.values)
    if (name := given.text("model_type")) == "gemma3":
        name, outer = "gemma3_text", ("eos_token_id", "tie_word_embeddings")
        values = given.table("text_config") | {key: values[key] for key in outer if given.get(key) is not None}
    if name not in FAMILIES:
        given.refuse("model_type", f"; the supported families are {', '.join(FAMILIES)} and gemma3")
    for key in ("quantization_config", "quantization"):
        if given.get(key):
            given.refuse(key, "; load the original weights with quantize=, or a GGUF file")
    values = {**FAMILIES[name].defaults, **values, "model_type": name}
    values |= {usual: values[key] for key, usual in FAMILIES[name].keys.items() if key in values}
    settings = Settings(values, given.source)
    for key in ("add_cross_attention", "use_bidirectional_attention", "attn_logit_softcapping", "per_layer_config"):
        settings.only(key, False, {})
    settings.only("is_causal", True)
    return settings


def folder_config(settings: Settings, context: int | None) -> Config:
    """`settings` come from `text_settings`."""
    name = settings.text("model_type")
    family, gemma, gpt2 = FAMILIES[name], name == "gemma3_text", name == "gpt2"
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_size = settings.count("head_dim", width // heads, most=MAX_HEAD_SIZE)
    trained = settings.count("max_position_embeddings")
    rotary = None if gpt2 else _rotary(settings, _FULL, head_size)
    context = chosen_context(context, trained, rotary)
    rotation = rotation_of(rotary) if rotary else None
    local = rotation_of(_rotary(settings, _SLIDING, head_size)) if gemma else rotation
    layers = []
    for number, window in enumerate(_windows(settings)):
        experts = _experts(settings, number) if name == "qwen3_moe" else 0
        inner = settings.count("moe_intermediate_size" if experts else "intermediate_size", 4 * width if gpt2 else None)
        layers.append(LayerSettings(inner, local if window else rotation, window, experts))
    if (activation := settings.text("hidden_act", "silu")) not in _ACTIVATIONS:
        settings.refuse("hidden_act", f"; the supported activations are {', '.join(_ACTIVATIONS)}")
    fixed: dict[str, Any] = {**family.fixed, "activation": _ACTIVATIONS[activation]}
    if gemma:
        fixed |= {"embedding_scale": math.sqrt(width), "logit_cap": settings.optional_number("final_logit_softcapping")}
    if any(each.experts for each in layers):
        fixed["chosen_experts"] = settings.count("num_experts_per_tok")
        fixed["normalise_choice"] = settings.flag("norm_topk_prob")
    scalar = settings.number("query_pre_attn_scalar") if gemma else head_size
    switched = [role for key, roles in family.bias_switches.items() if settings.flag(key) for role in roles]
    config = Config(
        family=name,
        vocabulary=settings.count("vocab_size"),
        context=context,
        width=width,
        heads=heads,
        key_heads=settings.count("num_key_value_heads", heads),
        head_size=head_size,
        layers=tuple(layers),
        attention_scale=1.0 if gpt2 and not settings.flag("scale_attn_weights", True) else scalar**-0.5,
        eps=settings.number("rms_norm_eps", 1e-6),
        biases=(*family.biases, *switched),
        learned_positions=trained if gpt2 else 0,
        tied=settings.flag("tie_word_embeddings"),
        long_after=rotary.original if rotary and rotary.long_divisors else None,
        rotary=rotary,
        **fixed,
    )
    return checked(config, settings.source)


def _windows(settings: Settings) -> list[int | None]:
    count, family = settings.count("num_hidden_layers", most=MAX_LAYERS), FAMILIES[settings.text("model_type")]
    switched_off = "use_sliding_window" in family.defaults and not settings.flag("use_sliding_window")
    if not family.windowed or switched_off or not (window := settings.count("sliding_window", 0, least=0)):
        return [None] * count
    if kinds := settings.items("layer_types"):
        if len(kinds) != count or any(each not in (_FULL, _SLIDING) for each in kinds):
            settings.fail("layer_types", f"{_FULL} or {_SLIDING} for each of {count} layers")
        return [window if each == _SLIDING else None for each in kinds]
    if "sliding_window_pattern" in family.defaults:
        return [window if (n + 1) % settings.count("sliding_window_pattern") else None for n in range(count)]
    first = settings.count("max_window_layers", least=0) if "max_window_layers" in family.defaults else 0
    return [window if n >= first else None for n in range(count)]


def _experts(settings: Settings, layer: int) -> int:
    dense = layer in settings.items("mlp_only_layers") or (layer + 1) % settings.count("decoder_sparse_step", 1)
    return 0 if dense else settings.count("num_experts", least=0)


def _rotary(settings: Settings, layer_type: str, head_size: int) -> Rotary:
    """Version 4 has `rope_theta` and `rope_scaling`, and version 5 has all in `rope_parameters`."""
    name, trained = settings.text("model_type"), settings.count("max_position_embeddings")
    given, scaling = settings.table("rope_parameters"), settings.table("rope_scaling")
    if name == "gemma3_text" or _FULL in given:
        if given.keys() - {_FULL, _SLIDING}:
            settings.fail("rope_parameters", f"an entry for each of {_FULL} and {_SLIDING}")
        given = Settings(given, settings.source).table(layer_type) | (scaling if layer_type == _FULL else {})
    else:
        given = scaling or given
    rope = Settings(given, f"{settings.source}'s rotary settings")
    base = settings.number("rope_theta" if layer_type == _FULL else "rope_local_base_freq", 10000)
    share = rope.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
    if share > 1 or (share < 1 and name != "phi3"):
        (rope if "partial_rotary_factor" in given else settings).refuse("partial_rotary_factor", f" for {name}")
    rope.only("mrope_section")
    plain = Rotary(int(head_size * share), rope.number("rope_theta", base))
    key = "original_max_position_embeddings"
    original = settings.count(key, rope.count(key, trained), least=2)
    kind = rope.text(kind_key := "rope_type" if "rope_type" in given else "type", "default")
    match "longrope" if name == "phi3" and kind in ("su", "yarn") else kind:
        case "default" | "dynamic":  # the latter starts to scale only past the trained context
            return plain
        case "linear":
            return plain._replace(factor=rope.number("factor"))
        case "llama3":
            factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
            return plain._replace(divisors=llama3_divisors(plain, factor, low, high, original))
        case "yarn":
            return _yarn(plain, rope, rope.number("factor", trained / original), original)
        case "longrope":
            factor = max(rope.number("factor", trained / original), 1)
            return plain._replace(
                scale=rope.number("attention_factor", math.sqrt(1 + math.log(factor, original))),
                divisors=rope.numbers("short_factor", plain.size // 2),
                long_divisors=rope.numbers("long_factor", plain.size // 2),
                original=original,
                longest=trained,
            )
    rope.refuse(kind_key, "; the supported types are default, linear, dynamic, llama3, yarn and longrope")


def _yarn(plain: Rotary, rope: Settings, factor: float, original: int) -> Rotary:
    above, below = rope.optional_number("mscale"), rope.optional_number("mscale_all_dim")
    scale = yarn_scale(factor, above) / yarn_scale(factor, below) if above and below else yarn_scale(factor)
    fast, slow = rope.optional_number("beta_fast") or 32, rope.optional_number("beta_slow") or 1
    return plain._replace(
        scale=rope.number("attention_factor", scale),
        factor=factor,
        yarn=(fast, slow, rope.flag("truncate", True)),
        original=original,
        longest=min(int(original * factor), 2**31 - 1),
    )
