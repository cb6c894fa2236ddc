"""The standard back-end interface. `test_node_tests` runs ONNX's tests through it."""

import numpy as np
import pytest
from onnx import helper

import hybrid as hy
from hybrid.onnx import backend
from tests.onnx_.support import assert_close, model_from

X = np.arange(6, dtype=np.float32)
RESHAPE = "(float[n] x, int64[2] shape) => (y, z) { y = Reshape(x, shape)\n z = Neg(x) }"


def test_inputs_and_outputs_go_by_position_or_name():
    prepared = hy.onnx.Backend.prepare(model_from(RESHAPE))
    assert_close(prepared.run([X, [2, 3]]), [X.reshape(2, 3), -X])
    assert_close([prepared.run({"shape": [3, 2], "x": X})["y"]], [X.reshape(3, 2)])


def test_it_compiles_again_only_for_new_shapes_and_deciding_values(monkeypatch):
    graphs = []
    monkeypatch.setattr(backend, "compile", lambda graph: graphs.append(graph) or hy.compile(graph))
    prepared = hy.onnx.Backend.prepare(model_from(RESHAPE))
    for x, shape in [(X, [2, -1]), (X + 1, [2, -1]), (X, [-1, 2]), (X[:4], [2, -1]), (X + 2, [2, -1])]:
        assert_close(prepared.run([x, shape]), [x.reshape(shape), -x])
    assert [[port.name for port in graph.inputs] for graph in graphs] == [["x"]] * 3


def test_run_node():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_close(hy.onnx.Backend.run_node(node, [X, np.float32(2)]), [np.minimum(X, 2)])
    old = helper.make_node("Softmax", ["x"], ["y"])
    assert hy.onnx.Backend.run_node(old, [np.zeros((1, 2, 2), "f")], opset_version=11)[0].sum() == 1


def test_refusals():
    Backend, model = hy.onnx.Backend, model_from(RESHAPE)
    assert Backend.supports_device("CPU") and not Backend.supports_device("CUDA")
    with pytest.raises(hy.DeviceError):
        Backend.prepare(model, "CUDA")
    with pytest.raises(hy.ArgumentError, match="ModelProto"):
        Backend.prepare("model.onnx")
    with pytest.raises(hy.UnsupportedError, match="ImageDecoder"):
        Backend.prepare(model_from("(float[2] x) => (y) { y = ImageDecoder(x) }"))
    with pytest.raises(hy.ArgumentError, match="the 2 inputs"):
        Backend.run_model(model, [X])
    with pytest.raises(hy.DTypeError, match="expected int64"):
        Backend.run_model(model, [X, [2.0, 3.0]])
    with pytest.raises(hy.ShapeError, match="'shape': expected shape"):
        Backend.run_model(model, [X, [6]])
