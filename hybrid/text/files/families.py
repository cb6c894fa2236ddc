"""The families of models: what each fixes of a `Config`, and what its files call the settings and the weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

ATTENTION = ("query", "key", "value", "output")
FEED = ("gate", "up", "down")

# A module's name in the decoder, then in a folder and in a GGUF file. Modules that share a name are one fused tensor.
_NAMES = {
    "embedding": ("embed_tokens", "token_embd"),
    "positions": ("wpe", "position_embd"),
    "attention_norm": ("input_layernorm", "attn_norm"),
    "attention.query": ("self_attn.q_proj", "attn_q"),
    "attention.key": ("self_attn.k_proj", "attn_k"),
    "attention.value": ("self_attn.v_proj", "attn_v"),
    "attention.query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "attention.key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "attention.output": ("self_attn.o_proj", "attn_output"),
    "after_attention_norm": ("post_attention_layernorm", "post_attention_norm"),
    "feed_norm": ("post_attention_layernorm", "ffn_norm"),
    "feed.router": ("mlp.gate", "ffn_gate_inp"),
    "feed.gate": ("mlp.gate_proj", "ffn_gate"),
    "feed.up": ("mlp.up_proj", "ffn_up"),
    "feed.down": ("mlp.down_proj", "ffn_down"),
    "experts.gate": ("mlp.experts.gate_proj", "ffn_gate_exps"),
    "experts.up": ("mlp.experts.up_proj", "ffn_up_exps"),
    "experts.down": ("mlp.experts.down_proj", "ffn_down_exps"),
    "after_feed_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
    "norm": ("norm", "output_norm"),
    "head": ("lm_head", "output"),
}
QKV = ("attention.query", "attention.key", "attention.value")


class Family(NamedTuple):
    architecture: str  # GGUF's name
    defaults: Mapping[str, Any]  # what transformers takes where config.json is silent
    fixed: Mapping[str, Any] = {}  # fields of the Config
    renamed: Mapping[str, tuple[str, str]] = {}  # where it departs from _NAMES
    keys: Mapping[str, str] = {}  # config.json's keys, and the usual ones that they stand for
    biases: tuple[str, ...] = ()
    bias_switches: Mapping[str, tuple[str, ...]] = {}
    windowed: bool = True
    folder_layers: str = "layers"
    interleaved: bool = False  # in GGUF, neighbours of a head turn together, and not its halves
    transposed: bool = False  # in a folder, the layers' matrices are [inputs, outputs]
    norms_less_one: bool = False  # in a folder

    @property
    def folder_names(self) -> dict[str, str]:
        return {module: names[0] for module, names in {**_NAMES, **self.renamed}.items()}

    @property
    def gguf_names(self) -> dict[str, str]:
        return {module: names[1] for module, names in {**_NAMES, **self.renamed}.items()}


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_ATTENTION_BIAS = {"attention_bias": ATTENTION}

# By transformers' `model_type`. A GGUF file belongs to the first family with its architecture.
FAMILIES = {
    "llama": Family(
        "llama",
        {"max_position_embeddings": 2048},
        bias_switches=_ATTENTION_BIAS | {"mlp_bias": FEED},
        windowed=False,
        interleaved=True,
    ),
    "mistral": Family(
        "llama", {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}, interleaved=True
    ),
    "qwen2": Family("qwen2", _QWEN | {"max_window_layers": 28}, biases=("query", "key", "value")),
    "qwen3": Family(
        "qwen3", _QWEN | {"max_window_layers": 28, "head_dim": 128}, {"head_norms": True}, bias_switches=_ATTENTION_BIAS
    ),
    "qwen3_moe": Family(
        "qwen3moe",
        _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        {"head_norms": True},
        keys={"num_local_experts": "num_experts"},
        bias_switches=_ATTENTION_BIAS,
    ),
    "gemma3_text": Family(
        "gemma3",
        {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
        | {"max_position_embeddings": 131072, "sliding_window": 4096, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": True}
        | {"hidden_activation": "gelu_pytorch_tanh"},
        {"head_norms": True, "after_norms": True, "activation": "gelu_tanh"},
        {"feed_norm": ("pre_feedforward_layernorm", "ffn_norm")},
        keys={"hidden_activation": "hidden_act"},
        bias_switches=_ATTENTION_BIAS,
        norms_less_one=True,
    ),
    "phi3": Family(
        "phi3",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        renamed=dict.fromkeys(QKV, ("self_attn.qkv_proj", "attn_qkv"))
        | dict.fromkeys(("feed.gate", "feed.up"), ("mlp.gate_up_proj", "ffn_up")),
    ),
    "gpt2": Family(
        "gpt2",
        {"vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
        | {"max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "hidden_act": "gelu_new"}
        | {"tie_word_embeddings": True},
        {"norm": "layer", "gated": False, "activation": "gelu_tanh"},
        dict.fromkeys(QKV, ("attn.c_attn", "attn_qkv"))
        | {"embedding": ("wte", "token_embd"), "norm": ("ln_f", "output_norm")}
        | {"attention_norm": ("ln_1", "attn_norm"), "attention.output": ("attn.c_proj", "attn_output")}
        | {
            "feed_norm": ("ln_2", "ffn_norm"),
            "feed.up": ("mlp.c_fc", "ffn_up"),
            "feed.down": ("mlp.c_proj", "ffn_down"),
        },
        keys={"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
        | {"n_positions": "max_position_embeddings", "n_inner": "intermediate_size"}
        | {"layer_norm_epsilon": "rms_norm_eps", "activation_function": "hidden_act"},
        biases=(*ATTENTION, "up", "down"),
        windowed=False,
        folder_layers="h",
        transposed=True,
    ),
}
