"""From files to text, with the CPU's runner: `load`, `hybrid serve` and Ray."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import openai
import pytest

import hybrid as hy
from benchmarks import load
from hybrid.cli import main
from hybrid.model_files import by_name
from tests.shipping.test_cluster import isolated, on_linux
from tests.text.tiny_models import divergence, reference_logits, some_ids, tiny_model, write_llama

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("models") / "tiny-0.1B").mkdir()
    return write_llama(folder)


@pytest.mark.slow
def test_a_folder_without_a_tokenizer_gives_logits(tmp_path):
    (reference := tiny_model("llama")).save_pretrained(tmp_path)
    model, ids = hy.text.load(tmp_path, context=50), some_ids()
    sequence = model.sequence()
    rows = np.vstack([sequence.feed(ids[:-1], all_logits=True), sequence.feed(ids[-1:])])
    assert model.context == 50 and divergence(reference_logits(reference, ids), rows) < 1e-3
    with pytest.raises(hy.FormatError, match="without a tokenizer"):
        model.generate("a")


@pytest.mark.slow
def test_a_damaged_tokenizer_is_an_error_at_load(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    os.truncate(tmp_path / "copy" / "tokenizer.json", 100)
    with pytest.raises(hy.FormatError, match="tokenizer"):
        hy.text.load(tmp_path / "copy")


@pytest.mark.slow
def test_the_command_serves_a_folder_beside_a_program(folder, tmp_path):
    hy.compile(lambda x: x * 2, np.ones(2, np.float32)).save(tmp_path / "twice.hyb")
    expected = hy.text.load(folder, quantize="Q8_0", context=40).chat(HELLO)
    options = "--port", 0, "--json", "--context", 40, "--quantize", "Q8_0"
    with (
        load.server("hybrid", "serve", folder, tmp_path / "twice.hyb", *options) as port,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client,
    ):
        chunks = list(client.chat.completions.create(model="tiny-0.1B", messages=HELLO, temperature=0, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected != ""


@on_linux
@pytest.mark.slow
def test_ray_serves_a_text_model(folder):
    job = isolated(sys.executable, "-m", "tests.text.replica", folder)
    assert (job.returncode, "streamed" in job.stdout) == (0, True), job.stderr[-3000:]


def test_the_names_of_served_models():
    paths = ["a/m.Q4_K_M.gguf", "a/big-00001-of-00003.gguf", "/models/Qwen2.5-0.5B", "owner/Qwen2.5-0.5B", "x.onnx"]
    names = ["m.Q4_K_M", "big", "Qwen2.5-0.5B", "owner/Qwen2.5-0.5B", "x"]
    assert list(by_name((None, Path(path)) for path in paths)) == names


@pytest.mark.parametrize("line", ["x.hyb --context 5", "x.onnx --quantize Q8_0", "x.gguf --precision int8"])
def test_an_option_that_applies_to_no_model_is_refused(line, capsys):
    assert main(["serve", *line.split()]) == 1
    assert f"{line.split()[1]} applies only to" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"device": "tpu"}, {"device": "gpu", "threads": 2}])
def test_a_wrong_device_is_refused_before_the_file_is_read(options):
    with pytest.raises(hy.ArgumentError, match="device"):
        hy.text.load("absent.gguf", **options)
