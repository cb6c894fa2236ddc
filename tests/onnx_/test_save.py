"""Saved graphs pass ONNX's checker, and mean the same in ONNX Runtime and when loaded again."""

import math
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.core.dispatch import apply
from hybrid.ir.base.dtypes import DTYPES
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.ops.primitives import OPERATIONS, PRIMITIVES
from hybrid.nn import functional as F
from hybrid.onnx import saving
from hybrid.onnx.writing.translations import TRANSLATIONS
from hybrid.ops import padding, spatial
from hybrid.ops.control import scan
from tests.onnx_.support import assert_close, loaded, model_from, onnx_runtime, random_feed
from tests.op_table import OPS


def saved(graph, folder):
    path = folder / "saved.onnx"
    hy.onnx.save(graph, path)
    onnx.checker.check_model(path, full_check=True)
    return path


def by_name(graph, arrays):
    return {port.name: array for port, array in zip(graph.inputs, arrays, strict=True)}


def test_every_primitive_has_a_translation():
    assert PRIMITIVES.keys() - TRANSLATIONS.keys() == {name for name, each in PRIMITIVES.items() if not each.version}
    assert TRANSLATIONS.keys() <= OPERATIONS.keys()


def check_operation(op, dtype, samples, folder):
    for sample in samples:
        arrays = op.arrays(sample, dtype)
        graph = hy.trace(op.on(hy), *arrays)
        path, expected = saved(graph, folder), op.eager(arrays)
        op.check(interpret(hy.onnx.load(path), arrays), expected, dtype)
        if not (dtype == "float64" and op.name in ("erf", "atan", "gelu")):  # ONNX Runtime has no such kernels
            op.check(onnx_runtime(path)(by_name(graph, arrays)), expected, dtype)


COMPILED = [op for op in OPS if op.compiles]


@pytest.mark.parametrize("op", COMPILED, ids=lambda op: op.name)
def test_operation(op, tmp_path):
    check_operation(op, op.dtypes[0], op.samples[:1], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("op", COMPILED, ids=lambda op: op.name)
def test_operation_on_every_sample(op, tmp_path):
    for dtype in op.dtypes:
        check_operation(op, dtype, op.samples_for(dtype), tmp_path)


def edge_values(dtype):
    if dtype.is_floating_point:
        return [math.nan, math.inf, -math.inf, 0, 1, -1, 2.5, -7, 3]
    if dtype is hy.bool:
        return [0, 1, 1, 0, 0, 1, 0, 1, 1]
    low, high = dtype.limits
    return [low, high, high - 1, 0, 1, 2, 7, *((-1, -7) if low else (64, 5))]


def every_primitive(x):
    """Each primitive that the type allows, on all pairs of the elements of a vector."""
    column, index, kind = x.unsqueeze(1), hy.tensor([[2, 0], [2, 8]]), x.dtype.kind
    pairs = apply("maximum", column, x)
    unary, binary, folds, combines = (
        ["copy"],
        ["maximum", "minimum", "eq", "lt", "le"],
        ["max", "min"],
        ["set", "maximum"],
    )
    results = {}
    if kind != "bool":
        unary, binary = [*unary, "neg", "abs"], [*binary, "add", "sub", "mul", "div", "fmod", "pow"]
        small = apply("cast", hy.arange(18).view(1, 9, 2) % 3, dtype=x.dtype) + x[3]
        results |= {op: apply(op, small, axes=(1,)) for op in ("sum", "prod")}
        results |= {"matmul": small @ small.mT, "cumsum": apply("cumsum", small, axis=1)}
        results["conv"] = spatial.convolve(small.mT, small[0, :6].view(2, 2, 3), [2], [(1, 0)], [2], 1)
        combines += ["add", "mul"]
    if kind == "float":
        unary += ["exp", "log", "tanh", "sqrt", "sin", "cos", "floor", "round"]
    else:
        unary, binary = [*unary, "not"], [*binary, "and", "or", "xor", *(["shl", "shr"] if kind != "bool" else [])]
    results |= {op: apply(op, x) for op in unary} | {op: apply(op, column, x) for op in binary}
    results |= {op: apply(op, pairs, axes=(1,)) for op in folds}
    results |= {how: apply("scatter", x, index, x[4:8].view(2, 2), axis=0, combine=how) for how in combines}
    results |= {
        "where": hy.where(column < x, column, x),
        "broadcast": x.expand(2, 9),
        "slice": pairs.T[7::-2, 1::3],
        "window": apply("window", x, axis=0, length=2, stride=3, dilation=2),
        "place": apply("place", x, x[:3], starts=(7,), steps=(-3,)),
        "pad": padding.pad(x, [(1, 2)], 1),
        "concat": hy.cat([x, x[2:]]),
        "take": x[index],
        "ascending": x.argsort(),
        "descending": x.argsort(descending=True),
        "loop": scan(lambda *pair: ([apply("minimum", *pair)],) * 2, [x], [pairs])[1][0],
    }
    return results


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_primitive_in_every_type(dtype, tmp_path):
    x = np.array(edge_values(dtype), dtype.numpy)
    carrier = hy.float32 if dtype is hy.bfloat16 else dtype  # ONNX Runtime's Python interface lacks bfloat16
    names = list(every_primitive(hy.tensor(x)))

    def function(x):
        return [y.to(carrier) if y.dtype is dtype else y for y in every_primitive(x.to(dtype)).values()]

    x = x.astype(carrier.numpy)
    graph = hy.trace(function, x, output_names=names)
    path = saved(graph, tmp_path)
    for results in (onnx_runtime(path)({"x": x}), interpret(hy.onnx.load(path), [x])):
        for name, actual, expected in zip(names, results, interpret(graph, [x]), strict=True):
            assert actual.dtype == expected.dtype, name
            if dtype.is_floating_point:
                np.testing.assert_allclose(actual, expected, rtol=1e-2 if dtype.is_half else 1e-6, err_msg=name)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=name)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3, stride=2, groups=4), nn.GELU(), nn.AvgPool2d(2),
        )  # fmt: skip
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3))).softmax(-1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, 2, bidirectional=True), nn.GRU(8, 5)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return self.gru(y)[0], h, c


def size_arithmetic(x):
    rows, columns = x.shape
    rolled = hy.cat([x[:, columns // 2 :], x[:, : columns // 2]], 1).flip(0)
    written = x.clone()
    written[1::2, -3:] = 7
    ramp = hy.arange(columns) * ((columns - 9) // 4) + rows % 3
    return rolled / x.numel(), written, x.reshape(-1)[::3], x[-2::-3], ramp, x.topk(2).values, x.tril().cumsum(0)


def resampling(x):
    weight = hy.linspace(-1, 1, 36).view(2, 2, 3, 3)
    pooled = F.max_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
    return *pooled, F.conv_transpose2d(x, weight, stride=2), F.group_norm(x, 2), F.pad(x, (1, 2, 0, 1), mode="reflect")


def causal_attention(x, mask):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True), F.scaled_dot_product_attention(x, x, x, mask)


def control_flow(x):
    def halved(y, count):
        return hy.cond(y.shape[0] > 3, lambda: y[1:] / 2, lambda: y / 3), count + 1

    y, count = hy.while_loop(lambda y, _: y.abs().sum() > 2, halved, (x, 0))
    return y, count, x[x > 0], *hy.unique(x.sign(), return_inverse=True, return_counts=True, dim=0)


IMAGE = [{0: "a", 2: "b", 3: "c"}]
DYNAMIC = {
    "convolutional": (Convolutional, [hy.zeros(2, 3, 16, 16)], IMAGE),
    "recurrent": (Recurrent, [hy.zeros(5, 2, 3)], [{0: "b", 1: "a"}]),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16), [hy.zeros(5, 2, 8)], [{0: "b", 1: "a"}]),
    "control flow": (lambda: control_flow, [hy.zeros(4, 6)], [{0: "a", 1: "b"}]),
    "size arithmetic": (lambda: size_arithmetic, [hy.zeros(4, 6)], [{0: "a", 1: "b"}]),
    "resampling": (lambda: resampling, [hy.zeros(2, 2, 6, 6)], IMAGE),
    "attention": (
        lambda: causal_attention,
        [hy.zeros(2, 5, 4), hy.zeros(5, 5) > 0],
        [{0: "a", 1: "b"}, {0: "b", 1: "b"}],
    ),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_one_file_serves_every_size(name, tmp_path):
    make, examples, dynamic = DYNAMIC[name]
    hy.manual_seed(0)
    graph = hy.trace(make(), *examples, dynamic=dynamic)
    path = saved(graph, tmp_path)
    theirs, reloaded = onnx_runtime(path), hy.onnx.load(path)
    assert reloaded.inputs == graph.inputs
    for dims in ({"a": 1, "b": 9, "c": 14}, {"a": 3, "b": 20, "c": 11}):
        feed = random_feed(graph.inputs, **dims)
        expected = interpret(graph, list(feed.values()))
        assert_close(theirs(feed), expected)
        assert_close(interpret(reloaded, list(feed.values())), expected)


def test_a_convolutional_network_is_written_in_the_usual_operators(tmp_path):
    model = onnx.load(saved(hy.trace(Convolutional(), hy.zeros(2, 3, 16, 16)), tmp_path))
    counts = Counter(node.op_type for node in model.graph.node)
    assert [counts[op] for op in ("Conv", "MaxPool", "AveragePool", "Relu", "Gelu", "Softmax")] == [2, 2, 1, 1, 1, 1]
    assert (counts["Transpose"], counts["Gather"], counts["Pad"]) == (1, 0, 0)  # the head's weight is transposed
    assert any(node.name.startswith("/features/0/Conv") for node in model.graph.node)


@pytest.mark.parametrize("function", [F.relu6, lambda x: x.clamp(-1, 2), lambda x: x.clamp(2, -1)])
def test_a_clamp_is_one_clip(function, tmp_path):
    x = np.array([np.nan, -np.inf, -1, 0, 3, 7, np.inf], np.float32)
    path = saved(hy.trace(function, x), tmp_path)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Clip", "Identity"]
    (name,) = (port.name for port in onnx.load(path).graph.input)
    assert_close(onnx_runtime(path)({name: x}), [function(hy.tensor(x)).numpy()])


def test_reading_the_bits_of_a_float_raises_the_opset(tmp_path):
    x = np.array([1, -2], np.float32)
    path = saved(hy.trace(lambda x: apply("bitcast", x, dtype=hy.int32), x), tmp_path)
    assert onnx.load(path).opset_import[0].version == 26
    assert_close(onnx_runtime(path)({"x": x}), [x.view(np.int32)])


def test_attention_that_a_rewrite_made_is_saved(tmp_path):
    scores, values = np.array([[1, 2], [-np.inf, -np.inf]], np.float32), np.eye(2, dtype=np.float32)
    graph = hy.trace(lambda scores, values: apply("attend", scores, values, zero_nan_rows=True), scores, values)
    results = onnx_runtime(saved(graph, tmp_path))({"scores": scores, "values": values})
    assert_close(results, [np.array([[1 / (1 + math.e), 1 / (1 + 1 / math.e)], [0, 0]], np.float32)])


def test_outputs_may_be_inputs_constants_and_repeats(tmp_path):
    x = np.ones(2, np.float32)
    graph = hy.trace(lambda v0: (v0, hy.tensor(3), v0 + 1, v0 + 1), x, output_names=["v1", "v2", "v3", "a b"])
    assert_close(onnx_runtime(saved(graph, tmp_path))({"v0": x}), [x, np.array(3), x + 1, x + 1])


def test_large_weights_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 10_000)
    graph = hy.trace(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 32)), hy.zeros(2, 64))
    path, feed = saved(graph, tmp_path), random_feed(graph.inputs)
    assert path.stat().st_size < 2_000 < (tmp_path / "saved.onnx.data").stat().st_size
    expected = interpret(graph, list(feed.values()))
    assert_close(onnx_runtime(path)(feed), expected)
    assert_close(interpret(hy.onnx.load(path), list(feed.values())), expected)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    path = saved(hy.trace(nn.Linear(2, 2), hy.zeros(2)), tmp_path)
    before = path.read_bytes()
    monkeypatch.setattr(saving.numpy_helper, "from_array", full_disk)
    with pytest.raises(OSError, match="no space"):
        hy.onnx.save(hy.trace(nn.Linear(3, 3), hy.zeros(3)), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_bad_arguments(tmp_path):
    with pytest.raises(hy.ArgumentError, match=r"expected a graph, as hybrid.trace makes"):
        hy.onnx.save(nn.ReLU(), tmp_path / "model.onnx")
    with pytest.raises(hy.ArgumentError, match="cannot both be called 'x'"):
        hy.onnx.save(hy.trace(lambda x: -x, hy.zeros(1), output_names=["x"]), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_takes_keywords_from_a_last_dictionary_and_arrays_as_inputs(tmp_path):
    def shifted(x, mask=None, shift=0, times=1):
        return (x + shift) * times

    path, x = tmp_path / "model.onnx", np.float32([1, 2])
    hy.onnx.export(shifted, (hy.ones(2), {"times": 3, "shift": x}), path, input_names=["x", "shift"])
    assert_close(onnx_runtime(path)({"x": x, "shift": x + 1}), [np.float32([9, 15])])


RUNTIME_ERRORS = (onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, hy.ShapeError, hy.OutOfRangeError)


def readers(path):
    """ONNX Runtime with its rewrites, which must not drop a check, and the file loaded again."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session, graph = onnxruntime.InferenceSession(str(path), options), hy.onnx.load(path)
    return (lambda x: session.run(None, {"x": x})[0]), lambda x: interpret(graph, [x])[0]


def test_sizes_that_need_the_other_branch_are_an_error_in_the_file_too(tmp_path):
    text = """(float[n] x) => (float[m] y) {
        size = Size(x)  three = Constant<value_int = 3>()  long = Greater(size, three)
        y = If(long) <then_branch = a () => (float[m] r) { r = Concat<axis = 0>(x, x) },
                      else_branch = b () => (r) { r = ReduceSum<keepdims = 0>(x) }>
    }"""
    for run in readers(saved(loaded(model_from(text), tmp_path), tmp_path)):
        assert run(np.arange(4, dtype="f")).tolist() == [0, 1, 2, 3] * 2
        for size in (0, 3):
            with pytest.raises(RUNTIME_ERRORS):
                run(np.ones(size, "f"))


@pytest.mark.parametrize(
    ("function", "too_low"),
    [
        (lambda table, x: F.embedding(x, table), -1),
        (lambda table, x: table[x], -4),
        (lambda table, x: apply("scatter", table, x, table[:1], axis=0, combine="add"), -1),
    ],
)
def test_an_index_that_is_too_low_is_an_error_in_the_file_too(function, too_low, tmp_path):
    table, x = hy.arange(6.0).reshape(3, 2), np.array([2])
    for run in readers(saved(hy.trace(lambda x: function(table, x), x), tmp_path)):
        assert run(x).tolist() == function(table, hy.tensor(x)).tolist()
        with pytest.raises(RUNTIME_ERRORS):
            run(np.array([too_low]))


def test_pooling_keeps_a_nan_wherever_it_lies(tmp_path):
    x = np.where(np.eye(4), np.nan, 1).astype("f").reshape(1, 4, 2, 2)
    for run in readers(saved(hy.trace(lambda x: F.max_pool2d(x, 2), x), tmp_path)):
        assert np.isnan(run(x)).all()
