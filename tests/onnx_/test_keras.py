"""Models with random weights, as Keras 3.16 exports them through tf2onnx 1.17. TensorFlow is too large to install."""

from pathlib import Path

import numpy as np

import hybrid as hy
from tests.onnx_.support import assert_close, compiled, onnx_runtime

DATA = Path(__file__).parents[1] / "data"


def check(name, inputs):
    graph = hy.onnx.load(DATA / name)
    ours, theirs = compiled(graph), onnx_runtime(DATA / name)
    for x in inputs:
        feed = {graph.inputs[0].name: x}
        assert_close(ours(feed), theirs(feed))


def test_a_gru_with_masking():
    """Embedding(20, 6, mask_zero=True), GRU(8, return_sequences=True), Bidirectional(GRU(4)), Dense(3, "softmax")."""
    random = np.random.default_rng(0)
    check("keras-masked-gru.onnx", [random.integers(0, 4, shape, np.int32) for shape in [(1, 1), (3, 7), (2, 90)]])


def test_dilated_layers_on_odd_and_even_sizes():
    """Three of SeparableConv2D(4, 3, dilation_rate=2, padding="same"), and a bilinear UpSampling2D."""
    random = np.random.default_rng(0)
    check("keras-dilated.onnx", [random.random((2, *size, 4), np.float32) for size in [(8, 9), (7, 6), (1, 12)]])
