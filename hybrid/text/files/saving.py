"""Saves a decoder as a GGUF file, by llama.cpp's conventions."""

from __future__ import annotations

import math
import warnings
from dataclasses import fields, replace
from functools import partial
from typing import Any

import gguf
import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, ShapeError, UnsupportedError
from hybrid.runtime.base.files import PathLike, as_path, replacing
from hybrid.text.config import Config, Rotary, Rotation
from hybrid.text.decoder import Decoder
from hybrid.text.files import views
from hybrid.text.files.families import FAMILIES
from hybrid.text.files.gguf_file import GgufFile, read_gguf
from hybrid.text.files.gguf_model import (
    DIVISORS,
    LONG_DIVISORS,
    ROTATED,
    SHORT_DIVISORS,
    gguf_config,
    halves_order,
    usual_attention_scale,
)
from hybrid.text.files.gguf_writer import write_gguf
from hybrid.text.files.parameters import by_stored_name, parameters
from hybrid.text.files.rotations import yarn_scale
from hybrid.text.files.sources import locate
from hybrid.text.files.stored import StoredTensor
from hybrid.text.tokens.gguf_metadata import gguf_metadata


def save_gguf(decoder: Decoder, path: PathLike, *, tokenizer: PathLike, quantize: str | None = None) -> None:
    """Writes a whole file or none. `tokenizer` is a GGUF file, a folder or a repository, such as the decoder's source.

    The matrices are float32 unless `quantize` names another type.
    """
    if not isinstance(decoder, Decoder):
        raise ArgumentError(f"save_gguf: expected a decoder from load_decoder, got {type(decoder).__name__}")
    path, config, kind = as_path(path), decoder.config, views.writable_kind("F32" if quantize is None else quantize)
    if config.family not in FAMILIES:
        raise UnsupportedError(f"cannot save the family {config.family!r}; expected one of {', '.join(FAMILIES)}")
    family = FAMILIES[config.family]
    scale = usual_attention_scale(family.architecture, len(config.layers), config.width, config.heads, config.head_size)
    weights = _weights(decoder, config.attention_scale / scale)
    settings, tensors = _settings(config)
    for name, group in by_stored_name(config, family.gguf_names, "blk").items():
        tensors[name] = views.joined([views.quantised(each.name, weights[each.name], kind) for each in group])
    metadata = {
        "general.architecture": family.architecture,
        "general.file_type": gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    } | {f"{family.architecture}.{key}": value for key, value in settings.items() if value is not None}
    _check_reads_back(GgufFile(metadata, tensors), replace(config, attention_scale=scale))
    metadata |= _tokenizer_metadata(tokenizer, config.vocabulary)
    if ignored := _ignored_by_llama_cpp(config):
        warnings.warn(f"llama.cpp ignores {' and '.join(ignored)} in {path}, so its results will differ", stacklevel=2)
    with replacing(path) as stream:
        write_gguf(stream, GgufFile(metadata, tensors))


def _weights(decoder: Decoder, query_scale: float) -> dict[str, StoredTensor]:
    """llama.cpp has no setting for the scale of attention, so an unusual one goes into the queries."""
    config, state = decoder.config, decoder.state_dict()
    shapes = {each.name: each.shape for each in parameters(config)}
    if odd := sorted(state.keys() ^ shapes.keys()):
        raise ArgumentError(f"the decoder lacks or has added {', '.join(odd[:4])}; merge any adapters before saving")
    weights = {}
    for name, shape in shapes.items():
        if tuple(state[name].shape) != shape:
            raise ShapeError(f"{name} is {tuple(state[name].shape)}, but the decoder's config calls for {shape}")
        tensor = _stored(state[name].detach().cpu().float().numpy())
        if (".query_norm." if config.head_norms else ".query.") in name and not math.isclose(query_scale, 1):
            tensor = views.mapped(tensor, partial(np.multiply, query_scale))
        if FAMILIES[config.family].interleaved and name.endswith(ROTATED):
            tensor = views.reordered(tensor, np.argsort(halves_order(config)))
        weights[name] = tensor
    return weights


def _stored(values: Array) -> StoredTensor:
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1]).view(np.uint8)
    return StoredTensor("F32", values.shape, lambda start, stop: rows[start:stop])


def _settings(config: Config) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The keys after the architecture's name, and the tensors that are settings. None is for a key to leave out."""
    layers, gemma = config.layers, config.family == "gemma3_text"
    inner = [each.inner for each in layers if not each.experts] or [layers[0].inner]
    settings: dict[str, Any] = {
        "vocab_size": config.vocabulary,
        "context_length": config.learned_positions or config.context,
        "embedding_length": config.width,
        "block_count": len(layers),
        "feed_forward_length": inner[0] if len(set(inner)) == 1 else [each.inner for each in layers],
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.key_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        f"attention.layer_norm_{'rms_' if config.norm == 'rms' else ''}epsilon": float(config.eps),
        "final_logit_softcapping": float(config.logit_cap) if config.logit_cap else None,
    }
    if sparse := next((each for each in layers if each.experts), None):
        settings |= {"expert_count": sparse.experts, "expert_feed_forward_length": sparse.inner}
        settings |= {"expert_used_count": config.chosen_experts, "expert_weights_norm": config.normalise_choice}
    if local := next((each for each in layers if each.window), None):
        settings["attention.sliding_window"] = local.window
        sliding = [bool(each.window) for each in layers]
        if sliding != [not gemma or number % 6 < 5 for number in range(len(layers))]:
            settings["attention.sliding_window_pattern"] = sliding
        if gemma and local.rotation:
            settings["rope.freq_base_swa"] = _plain_rotary(local.rotation).base
    if (rotation := next((each for each in layers if not each.window), layers[0]).rotation) is None:
        return settings, {}
    rotary = config.rotary or _plain_rotary(rotation)
    tables = {
        SHORT_DIVISORS if rotary.long_divisors else DIVISORS: rotary.divisors,
        LONG_DIVISORS: rotary.long_divisors,
    }
    tensors = {name: _stored(np.array(values)) for name, values in tables.items() if values}
    return settings | _rotary_settings(rotary), tensors


def _plain_rotary(rotation: Rotation) -> Rotary:
    frequencies = rotation.frequencies
    base = frequencies[1] ** -len(frequencies) if len(frequencies) > 1 else 10000.0
    return Rotary(2 * len(frequencies), base, rotation.scale)


def _rotary_settings(rotary: Rotary) -> dict[str, Any]:
    scaling: dict[str, Any] = {"type": "linear", "factor": float(rotary.factor)} if rotary.factor != 1 else {}
    scale = rotary.scale
    if rotary.yarn:
        fast, slow, rounded = rotary.yarn
        scaling |= {"type": "yarn", "original_context_length": rotary.original, "yarn_truncate": rounded}
        scaling |= {"yarn_beta_fast": float(fast), "yarn_beta_slow": float(slow)}
        scale /= yarn_scale(rotary.factor)
    if rotary.long_divisors:
        scaling |= {"type": "longrope", "original_context_length": rotary.original}
    if scale != 1:
        scaling["attn_factor"] = float(scale)
    settings = {"rope.dimension_count": rotary.size, "rope.freq_base": float(rotary.base)}
    settings |= {"context_length": rotary.longest} if rotary.long_divisors else {}
    return settings | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _check_reads_back(file: GgufFile, config: Config) -> None:
    """The file's architecture fixes much that a Config leaves open."""
    read = replace(gguf_config(file, "the file to be saved", config.context), family=config.family)
    for field in fields(Config):
        if field.compare and not _same(getattr(read, field.name), value := getattr(config, field.name)):
            raise UnsupportedError(
                f"a GGUF file of {config.family} cannot hold this decoder's {field.name}: {value!r:.80}"
            )


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) or (type(one) is type(other) is float and math.isclose(one, other, rel_tol=1e-6))


def _ignored_by_llama_cpp(config: Config) -> list[str]:
    gemma, yarn = config.family == "gemma3_text", config.rotary and config.rotary.yarn
    settings = {
        "the sliding window": not gemma and any(0 < (each.window or 0) < config.context for each in config.layers),
        "the cap on the logits": not gemma and config.logit_cap,
        "the experts' unnormalised weights": config.chosen_experts and not config.normalise_choice,
        "YaRN's own ramp": yarn and yarn != (32, 1, True),
    }
    return [name for name, present in settings.items() if present]


def _tokenizer_metadata(source: PathLike, vocabulary: int) -> dict[str, Any]:
    """llama.cpp wants a token for each row of the embedding, and no more."""
    path = locate(source, weights=False)
    given = gguf_metadata(path) if path.is_dir() else read_gguf(path).metadata
    metadata = {key: value for key, value in given.items() if key.startswith("tokenizer.")}
    if not isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        raise ArgumentError(f"{path} has no tokenizer")
    types = metadata.setdefault("tokenizer.ggml.token_type", [gguf.TokenType.NORMAL.value] * len(tokens))
    if gguf.TokenType.NORMAL in types[vocabulary:]:  # added ones, such as Gemma's for an image, may be left over
        raise ArgumentError(f"the tokenizer of {path} has {len(tokens):,} tokens, and the decoder only {vocabulary:,}")
    metadata["tokenizer.ggml.tokens"] = tokens[:vocabulary] + [f"[PAD{n}]" for n in range(len(tokens), vocabulary)]
    for key, filler in ("tokenizer.ggml.token_type", gguf.TokenType.UNUSED.value), ("tokenizer.ggml.scores", -1e4):
        if key in metadata:
            metadata[key] = metadata[key][:vocabulary] + [filler] * (vocabulary - len(tokens))
    return metadata
