"""The benchmark's models, within the baseline limits, against ONNX Runtime on the CPU."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import hybrid as hy
from tests.gpu.support import assert_close, counting

pytestmark = pytest.mark.slow


def model_file(name):
    path = Path(os.environ.get("HYBRID_MODELS", "build/models")) / f"{name}.onnx"
    if not path.exists():
        pytest.skip(f"{path} is missing; benchmarks/export_models.py writes it")
    return path


def load(workload):
    path = model_file(workload.partition(".")[0])
    inputs = dict(np.load(path.parent / f"{workload}.npz"))
    expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
    return hy.onnx.load(path), inputs, expected


@pytest.mark.parametrize(
    "workload", ["policy.b1", "mlp.b256", "mobilenetv2.b1", "resnet50.b1", "dinov2.b1", "distilgpt2.b1s64"]
)
def test_float32(workload):
    graph, inputs, expected = load(workload)
    assert_close(hy.compile(graph, device="gpu")(**inputs), expected, 1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_minilm_takes_at_most_ten_dispatches_for_each_of_its_six_layers(precision, tolerance):
    graph, inputs, expected = load("minilm.b1s16")
    program = hy.compile(graph, device="gpu", precision=precision)
    with counting() as grown:
        assert_close(program(**inputs), expected, tolerance)
    assert grown["dispatches"] <= 60
    assert (grown["submissions"], grown["readbacks"]) == (1, 1)
