"""Properties of the benchmark's models: narrow precisions, memory, and many cores."""

import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import hybrid as hy
from benchmarks.workloads import files, prepare
from hybrid.ir.kernel.kernels import Contraction
from tests.compiler.guarded import assert_close, workspace_bytes
from tests.compiler.many_cores import timed_in_shares

pytestmark = pytest.mark.slow

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The committee postponed its vote until the spring.",
    "Water boils at a lower temperature on a mountain.",
    "Why does my laptop get so hot when it is idle?",
    "Add the eggs one at a time, and whisk until the batter is smooth.",
    "Goal!",
    "Interest rates fell for the third month in a row, which surprised most of the analysts who follow the bank.",
]


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_minilm_keeps_the_direction_of_its_embeddings(precision):
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(SENTENCES)
    ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
    graph = hy.onnx.load(hf_hub_download(MINILM, "onnx/model.onnx"))
    exact, narrow = (
        (hy.compile(graph, precision=each)(ids, mask, 0 * ids) * mask[..., None]).sum(1)
        for each in ("float32", precision)
    )
    cosines = (exact * narrow).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(narrow, axis=1)
    assert 0.99 < cosines.min() < 1 - 1e-7


def test_a_model_that_comes_quantised_multiplies_bytes():
    program = hy.compile(hy.onnx.load(hf_hub_download(MINILM, "onnx/model_quantized.onnx")))
    anchors = [step.kernel.anchor for step in program.kernels]
    assert [each.left.dtype for each in anchors if isinstance(each, Contraction)] == [hy.uint8] * 36


@pytest.mark.parametrize(
    "workload", ["resnet50.b1", "mobilenetv2.b1", "minilm.b1s128", "dinov2.b1", "distilgpt2.b1s64"]
)
def test_work_divides_among_many_cores_and_memory_follows_the_batch(workload, tmp_path):
    folder = Path(os.environ.get("HYBRID_MODELS") or tmp_path)
    prepare(folder, workload)
    model, inputs = files(folder, workload)
    program = hy.compile(graph := hy.onnx.load(model), threads=1)
    arrays = [np.load(inputs)[port.name] for port in program.inputs]
    shapes = [x.shape for x in arrays]
    one, ten = (workspace_bytes(program, *[(n, *shape[1:]) for shape in shapes]) for n in (1, 10))
    assert ten <= 10 * one

    _, alone = timed_in_shares(program, arrays)
    for threads, least in [(16, 6), (64, 10)]:
        result, together = timed_in_shares(hy.compile(graph, threads=threads), arrays)
        assert_close(result, program(*arrays), 1e-4)
        print(f"{workload} on {threads} threads: {alone / together:.1f} times as fast")
        assert alone / together > least
