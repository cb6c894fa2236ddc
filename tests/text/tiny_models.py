"""A tiny random model of each family, with awkward settings, and transformers' logits for it.

All have VOCABULARY tokens, a byte-level tokenizer with a ChatML template, and rows that are whole blocks of 32.
"""

import json

import numpy as np

from hybrid.text.files import families
from hybrid.text.files.folder_config import folder_config, text_settings
from hybrid.text.files.parameters import by_stored_name
from hybrid.text.files.settings import Settings

VOCABULARY, CONTEXT = 293, 160
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' + message.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
_SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
_STRETCHED = {"factor": 5.0, "original_max_position_embeddings": 32, "rope_theta": 300.0}
SETTINGS = {
    "llama": _SIZES
    | {"head_dim": 32, "num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
    | {"rope_parameters": _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 3.0}},
    "mistral": _SIZES
    | {"head_dim": 48, "sliding_window": 7, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "qwen2": _SIZES
    | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "tie_word_embeddings": True}
    | {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}},
    "qwen3": _SIZES | {"head_dim": 64, "num_attention_heads": 5, "num_key_value_heads": 5, "attention_bias": True},
    "qwen3_moe": _SIZES
    | {"head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 64}
    | {"num_experts": 5, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "gemma3_text": _SIZES
    | {"head_dim": 32, "num_hidden_layers": 3, "sliding_window": 5, "query_pre_attn_scalar": 20}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "final_logit_softcapping": 4.0}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        }
    },
    "phi3": _SIZES
    | {"sliding_window": 11, "max_position_embeddings": 4 * CONTEXT, "original_max_position_embeddings": CONTEXT}
    | {
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75}
        | {"short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5], "long_factor": [2.0, 3.0, 5.0, 8.0, 13.0, 21.0]}
    },
    "gpt2": {"n_embd": 96, "n_head": 3, "n_layer": 2, "n_inner": 160, "n_positions": CONTEXT}
    | {"layer_norm_epsilon": 0.01},
}
FAMILIES = list(SETTINGS)


def tiny_model(family, **changes):
    """transformers' model, in float32. `changes` are to its configuration."""
    import transformers

    settings = json.loads(json.dumps(_COMMON | SETTINGS[family] | changes))  # transformers writes to its arguments
    config = transformers.AutoConfig.for_model(family, **settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def randomised(model):
    """With weights so large that every setting sways the logits."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = parameter.data + 0.2 * noise if is_gain else 1.2 * parameter.shape[-1] ** -0.5 * noise
    return model.eval()


def write_folder(model, folder, **options):
    """`model` is transformers', or a family's name. `options` are those of `save_pretrained`."""
    (tiny_model(model) if isinstance(model, str) else model).save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


def write_llama(folder, **changes):
    """For tests that need no reference: transformers takes seconds to import."""
    from safetensors.numpy import save_file

    settings = _COMMON | SETTINGS["llama"] | {"model_type": "llama"} | changes
    config, rng = folder_config(text_settings(Settings(settings, "tiny")), None), np.random.default_rng(0)
    tensors = {
        "model." * (name != "lm_head.weight") + name: 0.1 * rng.standard_normal(each.shape, np.float32)
        for name, (each,) in by_stored_name(config, families.FAMILIES["llama"].folder_names, "layers").items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps(_COMMON))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [tuple(pair) for pair in ("he", "in", "er", "on", "re", "at", "en", "nd")]
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    assert len(tokens) == VOCABULARY
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIAL[1], "eos_token": SPECIAL[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))


def edit_json(path, change):
    """`change` alters the parsed object in place."""
    value = json.loads(path.read_text("utf-8"))
    change(value)
    path.write_text(json.dumps(value))


def some_ids(count=40, seed=0):
    """The default is past every window."""
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


def reference_logits(model, ids):
    """[position, vocabulary]."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def divergence(expected, got):
    """The mean KL divergence between rows of logits."""
    p, q = (np.asarray(each, np.float64) for each in (expected, got))
    assert p.shape == q.shape
    p, q = (each - np.logaddexp.reduce(each, -1, keepdims=True) for each in (p, q))
    return float((np.exp(p) * (p - q)).sum(-1).mean())
