"""Quantised models run on bytes, with exact sums, and agree with ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import hybrid as hy
from benchmarks.published.quantised import quantise
from hybrid.codegen.cpu.schedules.choice import schedule_for
from hybrid.codegen.cpu.targets import EXTENSIONS, VECTOR_TARGETS
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.kernel.kernels import Contraction
from hybrid.runtime import pipeline
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import jit
from tests.compiler.guarded import ISAS, run_guarded
from tests.onnx_.support import loaded, model_from

slow = pytest.mark.slow
SOME_ISAS = [ISAS[0], *(pytest.param(isa, marks=slow) for isa in ISAS[1:])]
NAMES = {np.uint8: "uint8", np.int8: "int8"}


def oracle(model, **feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feed)[0]


def codes(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def anchors(program):
    return [step.kernel.anchor for step in program.kernels if isinstance(step.kernel.anchor, Contraction)]


def integer_convolution(shape, weight, zero, options, dtype=np.uint8, weight_zero=0):
    sizes, unknown = ",".join(map(str, shape)), ",".join("?" * len(shape))
    text = f"({NAMES[dtype]}[{sizes}] x) => (int32[{unknown}] y) {{ y = ConvInteger <{options}> (x, w, zero, wz) }}"
    return model_from(text, w=weight, zero=dtype(zero), wz=weight.dtype.type(weight_zero))


PADDED = "pads=[1,1,1,1]"
LAYERS = {
    "pointwise": ((2, 44, 5, 7), (27, 44, 1, 1), "group=1"),
    "strided": ((1, 24, 9, 11), (40, 24, 3, 3), "strides=[2,2], pads=[1,0,2,1]"),
    "winograd": ((2, 32, 9, 14), (37, 32, 3, 3), "pads=[1,2,0,1]"),
    "depthwise": ((2, 32, 6, 9), (32, 1, 3, 3), f"group=32, {PADDED}"),
}
MORE_LAYERS = {
    "image": ((1, 3, 17, 19), (16, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]"),
    "odd depth": ((1, 13, 6, 6), (5, 13, 3, 2), "dilations=[2,1], pads=[2,0,2,1]"),
    "groups": ((2, 24, 7, 7), (30, 8, 3, 3), f"group=3, {PADDED}"),
    "line": ((3, 16, 30), (8, 16, 11), "pads=[5,5]"),
    "one pixel": ((1, 64, 3, 3), (64, 64, 3, 3), "group=1"),
    "deep": ((1, 1024, 7, 7), (160, 1024, 1, 1), "group=1"),
    "depthwise strided": ((1, 21, 9, 10), (21, 1, 5, 5), "group=21, strides=[2,2], pads=[2,1,2,2]"),
    "depthwise dilated": ((1, 8, 9, 9), (8, 1, 3, 3), "group=8, dilations=[2,2], pads=[2,2,2,2]"),
    "depthwise column": ((1, 16, 9, 1), (16, 1, 3, 1), "group=16, pads=[1,0,1,0]"),
    "depthwise to one pixel": ((1, 16, 3, 3), (16, 1, 3, 3), "group=16"),
    "depthwise without taps": ((1, 16, 3, 3), (16, 1, 1, 1), f"group=16, {PADDED}"),
}


def check_layer(shape, kernel, options, zero, isa, folder):
    weight = codes(kernel, np.int8)
    weight[0], weight[1] = -128, 127
    graph = loaded(integer_convolution(shape, weight, zero, options), folder)
    program = hy.compile(graph, isa=isa, threads=3)
    assert [anchor.left.dtype for anchor in anchors(program)] == [hy.uint8]
    full = codes(shape, np.uint8)
    # Four codes around 64 lie on either side of the largest sum that products of bytes can take.
    for x in (full, full | 255, full // 4, 63 + full // 86, np.where(full < 8, ~full, full // 8)):
        np.testing.assert_array_equal(run_guarded(program, x)[0], interpret(graph, [x])[0])


@pytest.mark.parametrize("isa", SOME_ISAS)
@pytest.mark.parametrize("zero", [3, 131])
@pytest.mark.parametrize("name", LAYERS)
def test_sums_are_exact_and_padding_reads_the_zero_point(name, zero, isa, tmp_path):
    check_layer(*LAYERS[name], zero, isa, tmp_path)


@slow
@pytest.mark.parametrize(("isa", "zero"), [(ISAS[0], 0), (ISAS[0], 200), (ISAS[-1], 7)])
@pytest.mark.parametrize("name", MORE_LAYERS)
def test_unusual_layers(name, zero, isa, tmp_path):
    check_layer(*MORE_LAYERS[name], zero, isa, tmp_path)


@slow
@pytest.mark.parametrize(("channels", "small"), [(112, True), (128, False)])
def test_winograd_takes_only_sums_that_it_can_hold(channels, small, tmp_path):
    weight, x = np.full((32, channels, 3, 3), -128, np.int8), np.full((1, channels, 8, 8), 255, np.uint8)
    x[..., 4:, ::2] = 0
    program = hy.compile(graph := loaded(integer_convolution(x.shape, weight, 0, PADDED), tmp_path))
    assert [anchor.small_sums for anchor in anchors(program)] == [small]
    np.testing.assert_array_equal(program(x), interpret(graph, [x])[0])


@slow
@pytest.mark.parametrize("name", ["strided", "winograd", "depthwise"])
def test_signed_codes_unsigned_weights_and_any_sizes(name, tmp_path):
    (_, channels, *_), kernel, options = LAYERS[name]
    weight = codes(kernel, np.uint8)
    model = integer_convolution(("n", channels, "h", "w"), weight, -7, options, np.int8, 100)
    program = hy.compile(graph := loaded(model, tmp_path), threads=2)
    assert {anchor.left.dtype for anchor in anchors(program)} == {hy.uint8}
    for count, height, width in ((1, 3, 3), (0, 5, 5), (3, 18, 5)):
        x = codes((count, channels, height, width), np.int8)
        np.testing.assert_array_equal(run_guarded(program, x)[0], interpret(graph, [x])[0])


def test_a_zero_point_that_comes_at_run_time(tmp_path):
    text = f"(uint8[1,8,5,5] x, uint8 zero) => (int32[1,9,5,5] y) {{ y = ConvInteger <{PADDED}> (x, w, zero) }}"
    model, x = model_from(text, w=codes((9, 8, 3, 3), np.int8)), codes((1, 8, 5, 5), np.uint8)
    program = hy.compile(loaded(model, tmp_path))
    assert [anchor.left.dtype for anchor in anchors(program)] == [hy.uint8]
    for zero in np.array([[0], [99]], np.uint8):
        np.testing.assert_array_equal(program(x, zero[0]), oracle(model, x=x, zero=zero.reshape(())))


@pytest.mark.parametrize("factor", [2.0**-9, 0.0098, pytest.param(3e-3, marks=slow), pytest.param(1e4, marks=slow)])
def test_requantising_rounds_to_even_and_saturates(factor, tmp_path):
    text = """(uint8[1,16,12,12] x) => (uint8[1,16,12,12] y) {
        y = QLinearConv (x, one, zero, w, factor, wz, one, zero, bias) }"""
    weights = {"w": codes((16, 16, 1, 1), np.int8), "wz": np.int8(0), "bias": np.arange(16, dtype=np.int32)}
    model = model_from(text, one=np.float32(1), zero=np.uint8(127), factor=np.float32(factor), **weights)
    x = codes((1, 16, 12, 12), np.uint8)
    np.testing.assert_array_equal(hy.compile(loaded(model, tmp_path))(x), oracle(model, x=x))


@pytest.mark.parametrize("low", [0.0, pytest.param(-1.3, marks=slow)])
def test_a_clamp_between_a_layer_and_its_quantiser_becomes_the_limits_of_the_codes(low, tmp_path):
    text = """(int8[9,32] x) => (int8[9,20] y) {
        a = DequantizeLinear (x, scale, zero) b = DequantizeLinear (w, scale) product = Gemm (a, b, bias)
        clamped = Clip (product, low, high) y = QuantizeLinear (clamped, scale, zero) }"""
    numbers = {"scale": np.float32(2**-7), "zero": np.int8(-5), "low": np.float32(low), "high": np.float32(0.7)}
    model = model_from(text, w=codes((32, 20), np.int8), bias=np.linspace(-1, 1, 20, dtype=np.float32), **numbers)
    graph, x = loaded(model, tmp_path), codes((9, 32), np.int8)
    assert "div" not in {node.op for node in pipeline.lowered(graph, Options()).nodes}
    np.testing.assert_array_equal(hy.compile(graph)(x), interpret(graph, [x])[0])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 48, 1))
        self.shortcut = nn.Conv2d(32, 48, 1)
        self.head = nn.Sequential(nn.Conv2d(48, 48, 3, 2, 1, groups=48), nn.ReLU6(), nn.Flatten(), nn.Linear(768, 50))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.branch(x) + self.shortcut(x))


def quantised_network(folder, *settings):
    torch.manual_seed(0)
    images = np.random.default_rng(0).standard_normal((2, 4, 3, 32, 32), dtype=np.float32)
    torch.onnx.export(Network().eval(), torch.tensor(images[0]), folder / "float.onnx", input_names=["x"], dynamo=False)
    quantise(folder / "float.onnx", folder / "bytes.onnx", images, *settings)
    return folder / "bytes.onnx", images[0]


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "settings",
    [("QDQ", "QInt8", True), ("QDQ", "QUInt8", False)],
    ids=str,
)
def test_a_network_keeps_bytes_between_its_layers(settings, tmp_path):
    path, x = quantised_network(tmp_path, *settings)
    program = hy.compile(hy.onnx.load(path))
    assert [anchor.left.dtype for anchor in anchors(program)] == [hy.uint8] * 6
    written = [each.dtype for step in program.kernels[:-1] for each in step.kernel.buffers if each.written]
    assert set(written) <= {hy.uint8, hy.int8}
    result, expected = run_guarded(program, x)[0], oracle(path, x=x)
    step = np.diff(np.unique(expected)).min()
    assert np.abs(result - expected).max() < 1.5 * step
    assert np.mean(result == expected) > 0.9
    program.save(tmp_path / "saved.hyb")
    again = hy.Program.load(tmp_path / "saved.hyb")
    assert [anchor.left.dtype for anchor in anchors(again)] == [hy.uint8] * 6
    np.testing.assert_array_equal(again(x), result)


@slow
@pytest.mark.parametrize("zero", [0, 128])
@pytest.mark.parametrize("name", LAYERS)
def test_every_target_compiles(name, zero, tmp_path):
    shape, kernel, options = LAYERS[name]
    program = hy.compile(loaded(integer_convolution(shape, codes(kernel, np.int8), zero, options), tmp_path))
    (kernel,) = (step.kernel for step in program.kernels if isinstance(step.kernel.anchor, Contraction))
    extended = [each._replace(features=(*each.features, *EXTENSIONS[each.isa])) for each in VECTOR_TARGETS[:2]]
    for target in (*VECTOR_TARGETS, *extended):
        schedule = schedule_for(kernel, target, 1)
        assembly = "".join(jit.assembly(module, target) for module in (schedule, *schedule.helpers))
        assert ("vpdpbusd" in assembly) == (target in extended and name != "depthwise")
