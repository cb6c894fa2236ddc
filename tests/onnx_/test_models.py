"""Whole models, compiled once each, against ONNX Runtime at several sizes."""

import math
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import hybrid as hy
from hybrid.ir.passes.lowering import lower
from tests.onnx_.support import assert_close, compiled, loaded, onnx_runtime, random_feed, written

pytestmark = pytest.mark.slow

SHARE = 1e-4
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
MINILM = "Xenova/all-MiniLM-L6-v2"


def check(path, feeds, share=SHARE):
    graph = hy.onnx.load(path)
    ours, theirs = compiled(graph), onnx_runtime(path)
    for arrays in feeds:
        feed = {port.name: array for port, array in zip(graph.inputs, arrays, strict=True)}
        assert_close(ours(feed), theirs(feed), share)
    return graph


def images():
    return [[np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)] for batch in (1, 3)]


def texts(count):
    """Tokens, a mask that pads the last row, and token types; the first `count` of these."""
    for batch, length in [(1, 1), (1, 16), (3, 77), (2, 130)]:
        tokens = np.random.default_rng(0).integers(1000, 20000, (batch, length))
        mask = np.ones_like(tokens)
        mask[-1, length // 2 + 1 :] = 0
        yield [tokens, mask, tokens % 2][:count]


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "dinov2", "minilm", "distilgpt2"])
def test_benchmark_model(name, models):
    path = models / f"{name}.onnx"
    if not path.exists():
        from benchmarks import export_models

        export_models.main(models, [name])
    check(path, {"minilm": texts(3), "distilgpt2": texts(1)}.get(name) or images())


def with_random_weights(model):
    """The light networks fill each weight with one value. Ours keep activations of a usual size."""
    rng, graph = np.random.default_rng(0), model.graph
    shapes = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    fills = {node.output[0]: shapes[node.input[0]] for node in graph.node if node.op_type == "ConstantOfShape"}
    layers = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    factors = {node.input[place] for node in layers if node.op_type == "BatchNormalization" for place in (1, 4)}
    for name, shape in fills.items():
        values = rng.random(shape, np.float32) - 0.5
        if len(shape) > 1:
            values *= math.sqrt(24 / (shape[-1] if math.prod(shape[:-2]) == 1 else math.prod(shape[1:])))
        graph.initializer.append(numpy_helper.from_array(values + (name in factors), name))
    del graph.node[:]
    graph.node.extend(layers)
    if layers[-1].op_type == "Softmax":  # which could hide a difference by saturating
        graph.output.add(name=layers[-1].input[0])
    model.ir_version = 4  # from which a weight need not be listed as an input
    return model


NETWORKS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"


@pytest.mark.parametrize("name", NETWORKS.split())
def test_light_network(name, tmp_path):
    graph = loaded(with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx")), tmp_path)
    feed = random_feed(graph.inputs)
    expected = onnx_runtime(tmp_path / "model.onnx")(feed)
    (tmp_path / "model.onnx").unlink()
    assert np.isfinite(expected[-1]).all() and expected[-1].std() > 0
    assert_close(compiled(graph)(feed), expected, SHARE)


OLD, NEW = {"dynamo": False, "opset": 14}, {"dynamo": True, "opset": 20}
# PyTorch's newer exporter fails on T5 and Swin, and fixes the tagger's length.
EXPORTS = [
    *((name, OLD) for name in ("t5 encoder", "swin", "tagger", "roberta", "whisper-tiny encoder, pretrained")),
    *((name, how) for name in ("llama", "convnext", "whisper encoder", "wav2vec2", "segmenter") for how in (OLD, NEW)),
    ("llama with a cache", OLD),
    ("llama with a cache", NEW),
]


@pytest.mark.parametrize(("name", "how"), EXPORTS, ids=[f"{name}, opset {how['opset']}" for name, how in EXPORTS])
def test_other_architecture(name, how, tmp_path):
    from tests.onnx_.architectures import DESIGNS, export

    design = DESIGNS[name]
    export(design, tmp_path / "model.onnx", **how)
    feeds = [design.inputs(**sizes) for sizes in design.sizes]
    graph = check(tmp_path / "model.onnx", feeds)
    ops = [node.op for node in lower(graph).nodes]
    assert ops.count("attend") == [node.op for node in graph.nodes].count("softmax")
    hy.onnx.save(graph, tmp_path / "again.onnx")
    onnx.checker.check_model(tmp_path / "again.onnx", full_check=True)
    original, again = (onnx_runtime(tmp_path / file) for file in ("model.onnx", "again.onnx"))
    for arrays in feeds:
        feed = {f"input{number}": array for number, array in enumerate(arrays)}
        assert_close(again(feed), original(feed), SHARE)


def test_llama_in_the_operators_of_opset_23(tmp_path):
    """Attention, RMSNormalization and RotaryEmbedding. ONNX Runtime refuses this file's mask for several rows."""
    from tests.onnx_.architectures import DESIGNS, export

    export(DESIGNS["llama"], tmp_path / "model.onnx", dynamo=True, opset=23)
    assert "Attention" in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    check(tmp_path / "model.onnx", [DESIGNS["llama"].inputs(1, length) for length in (5, 40)])


def test_minilm_in_float16(tmp_path):
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = convert_float_to_float16(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")), keep_io_types=True)
    check(written(model, tmp_path), texts(3), share=1e-2)


def test_minilm_quantised():
    """One rounding that falls the other way changes all that follows, so compare directions, as users would."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    graph = hy.onnx.load(path)
    ours, theirs = compiled(graph), onnx_runtime(path)
    for arrays in texts(3):
        feed = {port.name: array for port, array in zip(graph.inputs, arrays, strict=True)}
        a, b = (run(feed)[0].ravel() for run in (ours, theirs))
        assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.99


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_network_quantised_by_onnx_runtime(form, tmp_path):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter([{"x": x}])

        def get_next(self):
            return next(self.feeds, None)

    hy.manual_seed(0)
    x = np.random.default_rng(0).standard_normal((8, 3, 12, 12), np.float32)
    layers = hy.nn.Sequential(
        hy.nn.Conv2d(3, 8, 3, padding=1), hy.nn.ReLU(), hy.nn.Conv2d(8, 4, 3, 2), hy.nn.Flatten(), hy.nn.Linear(100, 6)
    )
    hy.onnx.save(hy.trace(layers, x, dynamic=[{0: "batch"}], input_names=["x"]), tmp_path / "float.onnx")
    options = {"quant_format": quantization.QuantFormat[form], "per_channel": True}
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", Samples(), op_types_to_quantize=["Conv", "MatMul"], **options
    )
    operators = {node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node}
    assert {"QuantizeLinear", "Conv" if form == "QDQ" else "QLinearConv"} <= operators
    check(tmp_path / "int8.onnx", [[x], [x[:1]]], share=1 / 100)  # one step of 255 over both signs


def test_the_sentence_similarity_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/sentence_similarity.py"))["main"]()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 6
    assert "Profile the program" in lines[1]
    assert float(lines[1].split()[0]) > 0.3 > float(lines[-1].split()[0])
