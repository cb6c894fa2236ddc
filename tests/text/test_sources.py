"""Finding and opening models, their lazy rows, and what is refused."""

import json
import shutil
from functools import cache
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hybrid as hy
from hybrid.ir.base.errors import ArgumentError, Error, FormatError, UnsupportedError
from hybrid.text.files.gguf_file import GgufFile, read_gguf
from hybrid.text.files.gguf_writer import write_gguf
from hybrid.text.files.sources import locate, open_model
from hybrid.text.files.stored import StoredTensor
from hybrid.text.files.tensor_data import row_bytes
from tests.text import tiny_models as tiny

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp ignores")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A family's folder, with its GGUF file inside."""

    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        tiny.write_llama(folder) if family == "llama" else tiny.write_folder(family, folder)
        hy.text.save_gguf(hy.text.load_decoder(folder), folder / "model.gguf", tokenizer=folder)
        return folder

    return write


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original("llama"), tmp_path / "llama")


def edit_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_gguf(path, metadata=(), tensors=()):
    """None removes an entry."""
    changed = [
        {key: value for key, value in (old | dict(new)).items() if value is not None}
        for old, new in zip(read_gguf(path), (metadata, tensors), strict=True)
    ]
    with (edited := path.with_name("edited.gguf")).open("wb") as stream:
        write_gguf(stream, GgufFile(*changed))
    return edited


def zeros(kind, *shape):
    return StoredTensor(kind, shape, lambda start, stop: np.zeros((stop - start, row_bytes(kind, shape[-1])), np.uint8))


@pytest.mark.parametrize("source", ["llama/model.gguf", "phi3/model.gguf", "gpt2/", "qwen3_moe/"])
@pytest.mark.slow
def test_any_range_of_rows_is_that_of_the_whole(original, source):
    family, name = source.split("/")
    for tensor in open_model(original(family) / name).weights.values():
        whole, count = tensor.rows(0, tensor.row_count), tensor.row_count
        parts = [tensor.rows(start, min(start + 37, count)) for start in range(0, count, 37)]
        assert all(each.flags.c_contiguous and each.dtype == np.uint8 for each in parts)
        np.testing.assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "f16", "BF16"])
def test_quantize(original, kind):
    exact, rounded = (open_model(original("qwen3_moe"), quantize=each).weights for each in (None, kind))
    for name, tensor in rounded.items():
        assert tensor.kind == ("F32" if "norm" in name or "router" in name else kind.upper())
    name, kind = "layers.0.feed.down.weight", gguf.GGMLQuantizationType[kind.upper()]
    expected = gguf.dequantize(gguf.quantize(exact[name].floats(), kind), kind)
    np.testing.assert_array_equal(rounded[name].floats(), expected)


@pytest.mark.slow
def test_a_folder_keeps_its_precision_and_rows_that_are_no_whole_blocks(tmp_path):
    model = tiny.tiny_model("gpt2", n_inner=40).bfloat16()
    tiny.write_folder(model, tmp_path)
    assert {each.kind for each in open_model(tmp_path).weights.values() if len(each.shape) > 1} == {"BF16"}
    weights = open_model(tmp_path, quantize="Q8_0").weights
    assert weights["layers.0.feed.up.weight"].kind == "Q8_0"
    expected = model.transformer.h[0].mlp.c_proj.weight.T.detach().float()
    np.testing.assert_array_equal(weights["layers.0.feed.down.weight"].floats(), expected)


def test_options(folder):
    for source in (folder, folder / "model.gguf"):
        assert [open_model(source, context=each).config.context for each in (None, 9)] == [tiny.CONTEXT, 9]
        with pytest.raises(ArgumentError, match="past the 160 positions"):
            open_model(source, context=161)
    for options in ({"context": 0}, {"context": True}, {"context": "9"}, {"quantize": "Q4_K_M"}, {"quantize": 8}):
        with pytest.raises(ArgumentError, match=next(iter(options))):
            open_model(folder, **options)


def test_end_tokens(folder):
    edit_json(folder / "generation_config.json", {"eos_token_id": [0, 7]})
    assert open_model(folder).stop_ids == {0, 7}
    (folder / "generation_config.json").unlink()
    assert open_model(folder).stop_ids == {2}


def test_a_config_as_editors_save_it(folder):
    expected, path = open_model(folder).config, folder / "config.json"
    text = path.read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert open_model(folder).config == expected
    for content in (text[:-9], "[]", "[" * 100000):
        path.write_text(content)
        with pytest.raises(FormatError, match=r"config\.json .* JSON"):
            open_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba", "auto_map": {"AutoModel": "code.Model"}}, "model_type='mamba' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "novel"}}, "novel"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor is missing"),
        ({"hidden_size": "96"}, "hidden_size is '96'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"num_key_value_heads": 2}, "3 heads cannot share 2"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"num_hidden_layers": 1}, "no place for: layers.1"),
        ({"mlp_bias": False}, "no place for: .*bias"),
        ({"intermediate_size": 128}, r"gate_proj.weight as \(160, 96\), but .* \(128, 96\)"),
    ],
)
def test_a_config_that_is_refused(folder, changes, message):
    edit_json(folder / "config.json", changes)
    with pytest.raises(Error, match=message):
        open_model(folder)


def test_a_tied_head_that_is_stored_too(folder):
    tensors = load_file(path := folder / "model.safetensors")
    edit_json(folder / "config.json", {"tie_word_embeddings": True})
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, path)
    assert open_model(folder).config.tied


def test_weights_that_are_refused(folder):
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].astype(np.int8)}, path)
    with pytest.raises(UnsupportedError, match=r"lm_head\.weight as int8"):
        open_model(folder)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FormatError, match=r"model\.safetensors is damaged"):
        open_model(folder)
    path.rename(folder / "pytorch_model.bin")
    with pytest.raises(FormatError, match="pickled"):
        open_model(folder)
    for name, message in ("gone.safetensors", "lacks gone"), ("../other.safetensors", "in the same folder"):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
        with pytest.raises(FormatError, match=message):
            open_model(folder)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture='mamba' is not supported"),
        ({"general.type": "adapter"}, {}, "adapter"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.value_length": 16}, {}, "value_length"),
        ({"llama.rope.scaling.type": "novel"}, {}, "novel"),
        ({}, {"output.weight": zeros("MXFP4", tiny.VOCABULARY, 96)}, "output.weight as MXFP4"),
        ({}, {"blk.1.attn_k.bias": None}, "lacks the tensor blk.1.attn_k.bias"),
        ({}, {"blk.0.attn_sinks.weight": zeros("F32", 3)}, "no place for: blk.0.attn_sinks"),
        ({}, {"output_norm.weight": zeros("F32", 95)}, r"as \(95,\)"),
        ({}, {"rope_freqs.weight": zeros("F32", 16)}, "16 positive numbers"),
    ],
)
def test_a_gguf_file_that_is_refused(folder, metadata, tensors, message):
    with pytest.raises(Error, match=message):
        open_model(edit_gguf(folder / "model.gguf", metadata, tensors))


def test_locate_on_disk(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate("llama") == Path("llama") and locate(folder / "model.gguf") == folder / "model.gguf"
    for name in ("b-00002-of-00002.gguf", "b-00001-of-00002.gguf", "mmproj-b.gguf", "._b.gguf"):
        (tmp_path / name).touch()
    assert locate(tmp_path).name.startswith("b-0000")
    (tmp_path / "c.gguf").touch()
    with pytest.raises(ArgumentError, match=r"several GGUF files.*b-00001-of-00002\.gguf, c\.gguf"):
        locate(tmp_path)
    with pytest.raises(ArgumentError, match="give its folder"):
        locate(folder / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    for typo in ("lama", "llama/typo", "models/a.gguf", "./a/b", "a/b/c", Path("a/b")):
        with pytest.raises(FileNotFoundError, match="No such file or folder"):
            locate(typo)


@pytest.fixture
def fetched(tmp_path, folder, monkeypatch):
    """The folder stands for a repository. Gives a function from a source to the names that it downloads."""
    (copy := tmp_path / "downloads").mkdir()

    def snapshot_download(repository, allow_patterns):
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, copy)
        return copy

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name: shutil.copy(folder / name, copy))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository: [each.name for each in folder.iterdir()])

    def fetch(source, **options):
        assert locate(source, **options).exists()
        return {each.name for each in copy.iterdir() if each.suffix != ".json"}

    return fetch


def test_only_the_needed_files_are_downloaded(folder, fetched):
    for name in ("code.py", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / name).touch()
    assert fetched("owner/name", weights=False) == set()
    assert fetched("owner/name") == {"model.safetensors"}


def test_a_repository_of_gguf_files(folder, fetched):
    (folder / "model.safetensors").unlink()
    assert fetched("owner/name") == {"model.gguf"}
    for name in (shards := {"b-00001-of-00002.gguf", "b-00002-of-00002.gguf"}):
        (folder / name).touch()
    with pytest.raises(ArgumentError, match="several GGUF files"):
        fetched("owner/name")
    assert fetched("owner/name/b-00001-of-00002.gguf") == {"model.gguf", *shards}
