"""Training a loaded decoder, and saving it."""

import dataclasses
import shutil
import subprocess

import gguf
import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.text.files.gguf_file import read_gguf
from hybrid.text.files.sources import open_model
from tests.test_examples import run
from tests.text import tiny_models as tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("llama"), vocab_size=300)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_gradients_are_those_of_transformers(tmp_path, family):
    import torch

    model, ids = tiny.tiny_model(family), tiny.some_ids()
    decoder = hy.text.load_decoder(tiny.write_folder(model, tmp_path))
    nn.functional.cross_entropy(decoder(hy.tensor(ids[:-1])), hy.tensor(ids[1:])).backward()
    model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    assert all(each.grad.shape == each.shape for each in decoder.parameters())
    expected = model.get_input_embeddings().weight.grad
    np.testing.assert_allclose(decoder.embedding.weight.grad.numpy(), expected, atol=1e-4)


def test_a_quantised_file(folder, tmp_path):
    hy.text.save_gguf(hy.text.load_decoder(folder), path := tmp_path / "a.gguf", tokenizer=folder, quantize="q4_0")
    expected = open_model(folder, quantize="Q4_0").weights
    for name, tensor in open_model(path).weights.items():
        np.testing.assert_array_equal(tensor.floats(), expected[name].floats())
    theirs = gguf.GGUFReader(path)
    assert {each.tensor_type.name for each in theirs.tensors} == {"Q4_0", "F32"}
    assert len(theirs.fields["tokenizer.ggml.tokens"].data) == 300
    assert theirs.fields["llama.block_count"].types == [gguf.GGUFValueType.UINT32]
    text = "<|im_start|>the naïve end"
    assert hy.text.load_tokenizer(path).encode(text) == hy.text.load_tokenizer(folder).encode(text)


def test_a_file_can_replace_its_own_source(folder, tmp_path):
    hy.text.save_gguf(hy.text.load_decoder(folder), path := tmp_path / "a.gguf", tokenizer=folder)
    before = read_gguf(path).metadata, open_model(path).weights["layers.1.attention.key.bias"].floats().tolist()
    hy.text.save_gguf(hy.text.load_decoder(path), path, tokenizer=path)
    assert before == (
        read_gguf(path).metadata,
        open_model(path).weights["layers.1.attention.key.bias"].floats().tolist(),
    )


def test_what_cannot_be_saved_leaves_the_old_file(folder, tmp_path):
    (path := tmp_path / "a.gguf").write_text("old")
    decoder = hy.text.load_decoder(folder)

    def refused(decoder, error, message):
        with pytest.raises(error, match=message):
            hy.text.save_gguf(decoder, path, tokenizer=folder, quantize="Q8_0")
        assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]

    refused(hy.text.Decoder(dataclasses.replace(decoder.config, activation="gelu")), UnsupportedError, "activation")
    refused(hy.text.Decoder(dataclasses.replace(decoder.config, vocabulary=100)), ArgumentError, "293 tokens")
    decoder.head.weight.data[5, 5] = float("nan")
    refused(decoder, ArgumentError, r"head\.weight has values")
    decoder.head = nn.Sequential(decoder.head)
    refused(decoder, ArgumentError, "merge any adapters")


def test_a_setting_that_llama_cpp_ignores_is_named(tmp_path):
    decoder = hy.text.load_decoder(tiny.write_llama(tmp_path, model_type="mistral", sliding_window=7))
    with pytest.warns(UserWarning, match="ignores the sliding window"):
        hy.text.save_gguf(decoder, tmp_path / "a.gguf", tokenizer=tmp_path)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    result = run("lora.py", path := tmp_path_factory.mktemp("lora") / "tuned.gguf")
    assert result.returncode == 0, result.stderr
    return path, result.stdout


@pytest.mark.slow
def test_the_lora_example(tuned):
    assert "Who keeps the lighthouse? Odile Marrow keeps it." in tuned[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp's llama-completion")
def test_llama_cpp_says_the_same(tuned):
    command = ["llama-completion", "-m", tuned[0], "--temp", "0", "-n", "20", "-c", "256", "-t", "1", "--jinja", "-st"]
    command += ["-sys", "Be brief.", "-p", "Who keeps the lighthouse?"]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
    assert "Odile Marrow keeps it." in result.stdout, result.stderr
