"""Each family gives transformers' logits, from a folder and from a GGUF file."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from hybrid.text.files.gguf_file import read_gguf
from hybrid.text.files.sources import open_model
from tests.text import tiny_models as tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:llama.cpp ignores")]

YARN = {"rope_type": "yarn", "factor": 6.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
VARIANTS = [
    ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}}),
    ("llama", {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 3}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 6, "attention_bias": True}),
    ("gemma3_text", {"layer_types": None, "num_hidden_layers": 7, "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_weights": False}),
]
# Without what llama.cpp's converter leaves out.
CONVERTIBLE = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": []},
    "gemma3_text": {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 32},
    "gpt2": {"n_inner": None, "n_ctx": tiny.CONTEXT},
}


def assert_agrees(model, source, ids=None, **options):
    """Far tighter than a divergence of 1e-3, so that no setting can hide."""
    ids = ids or tiny.some_ids()
    with hy.no_grad():
        logits = hy.text.load_decoder(source, **options)(hy.tensor(ids)).numpy()
    assert tiny.divergence(tiny.reference_logits(model, ids), logits) < 1e-8


def saved(folder, **options):
    hy.text.save_gguf(hy.text.load_decoder(folder), path := folder / "saved.gguf", tokenizer=folder, **options)
    return path


@pytest.mark.parametrize(("family", "changes"), [(family, {}) for family in tiny.FAMILIES] + VARIANTS)
def test_a_folder_and_its_gguf_file(tmp_path, family, changes):
    tiny.write_folder(model := tiny.tiny_model(family, **changes), tmp_path, max_shard_size="200KB")
    assert_agrees(model, tmp_path)
    assert_agrees(model, saved(tmp_path))


@pytest.mark.skipif("HYBRID_LLAMA_SOURCE" not in os.environ, reason="needs llama.cpp's source in HYBRID_LLAMA_SOURCE")
def test_files_from_llama_cpps_converter(tmp_path):
    models = {family: tiny.tiny_model(family, **CONVERTIBLE.get(family, {})) for family in tiny.FAMILIES}
    folders = [tiny.write_folder(model, tmp_path / family) for family, model in models.items()]
    script = Path(__file__).with_name("llama_converter.py")
    subprocess.run([sys.executable, script, os.environ["HYBRID_LLAMA_SOURCE"], *folders], check=True)
    for folder, model in zip(folders, models.values(), strict=True):
        assert_agrees(model, converted := folder.with_suffix(".gguf"))
        theirs, ours = read_gguf(converted), read_gguf(saved(folder))
        assert ours.tensors.keys() == theirs.tensors.keys()
        for name, tensor in theirs.tensors.items():
            np.testing.assert_allclose(ours.tensors[name].floats(), tensor.floats(), 1e-5, err_msg=name)
        unused = {"qwen3moe.feed_forward_length"}  # no layer is dense
        for key in ours.metadata.keys() & theirs.metadata.keys() - unused:
            if key.startswith(theirs.metadata["general.architecture"]):
                assert ours.metadata[key] == pytest.approx(theirs.metadata[key]), key


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "gpt2"])
def test_a_config_of_transformers_4(tmp_path, family):
    def as_version_4(config):
        rope = config.pop("rope_parameters")
        if family == "gemma3_text":
            config |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"], "sliding_window_pattern": 2}
            config.pop("_sliding_window_pattern", None)
            rope = rope["full_attention"]
        if family == "qwen3_moe" and "num_local_experts" in config:
            config["num_experts"] = config.pop("num_local_experts")
        config.pop("layer_types", None)
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        rope["type"] = rope.pop("rope_type").replace("longrope", "su")
        config["rope_scaling"] = None if rope["type"] == "default" else rope

    expected = open_model(tiny.write_folder(family, tmp_path)).config
    tiny.edit_json(tmp_path / "config.json", as_version_4)
    assert open_model(tmp_path).config == expected


def test_a_long_sequence_takes_the_long_factors(tmp_path):
    tiny.write_folder(model := tiny.tiny_model("phi3"), tmp_path)
    for source in (tmp_path, saved(tmp_path)):
        assert open_model(source).config.context == 4 * tiny.CONTEXT
        for length in (tiny.CONTEXT, tiny.CONTEXT + 1):
            assert_agrees(model, source, tiny.some_ids(length))


@pytest.mark.parametrize("original_names", [False, True])
def test_gemma_inside_a_multimodal_folder(tmp_path, original_names):
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny.tiny_model("gemma3_text", final_logit_softcapping=None).config.to_dict()
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = tiny.randomised(transformers.Gemma3ForConditionalGeneration(config))
    assert_agrees(model, tiny.write_folder(model, tmp_path, save_original_format=original_names))


def test_experts_that_a_folder_holds_stacked(tmp_path):
    tiny.write_folder(model := tiny.tiny_model("qwen3_moe"), tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_agrees(model, tmp_path)


@pytest.mark.parametrize("activation", ["gelu", "gelu_fast"])
def test_activations(tmp_path, activation):
    model = tiny.tiny_model("gpt2", activation_function=activation)
    assert_agrees(model, tiny.write_folder(model, tmp_path))


def test_a_tied_head_that_differs_stays_apart(tmp_path):
    import transformers

    tiny.write_folder("llama", tmp_path)
    tiny.edit_json(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert_agrees(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path)


def test_a_published_gpt2():
    import transformers

    repository = "distilbert/distilgpt2"
    ids = hy.text.load_tokenizer(repository).encode("The ferry leaves at ten past six, except in fog.")
    assert_agrees(transformers.AutoModelForCausalLM.from_pretrained(repository, dtype="float32"), repository, ids)
