"""Half precision, and the operators and attributes whose exact values matter, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from tests.onnx_.support import assert_close, compiled, loaded, model_from, onnx_runtime

HALVES = np.array([800, 1.001, 3, -300], np.float16)


def both(text, x, folder, **weights):
    model = model_from(text, **weights)
    return interpret(loaded(model, folder), [x]), onnx_runtime(model)({"x": x})


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_spelled_out_layer_norm_does_not_overflow(tmp_path, device):
    if device == "gpu" and not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    text = """(float16[n, 16] x) => (float16[n, 16] y) {
        mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, eps)  deviation = Sqrt(safe)
        y = Div(centred, deviation)
    }"""
    model, x = model_from(text, 13, two=np.float16(2), eps=np.float16(1e-5)), np.eye(1, 16, dtype=np.float16) * 800
    y = hy.compile(loaded(model, tmp_path), device=device)(x)
    assert y[0, 0] == np.float16(3.873)
    assert_close([y], onnx_runtime(model)({"x": x}), 1e-3)


@pytest.mark.parametrize(
    "between",
    [
        "b = Identity(a)",
        "b = Transpose(a)",
        "s = Shape(a) b = Reshape(a, s)",
        "b = Relu(a)",
        "b = Cast<to = 10>(a)",
        "b = Max(a, x)",
        "c = Equal(x, x) b = Where(c, a, x)",
        "wide = Cast<to = 1>(a) b = Cast<to = 10>(wide)",
        "b = ReduceSum(a)",
        "b = MatMul(x, x)",
        "b = Softplus(a)",
    ],
)
def test_values_between_operators_are_not_rounded(between, tmp_path):
    text = f"(float16[4] x) => (float16[4] y, float16[4] a) {{ a = Mul(x, x) {between} y = Div(b, x) }}"
    ours, theirs = both(text, HALVES, tmp_path)
    assert np.isfinite(ours[0][0]) and np.isinf(ours[1][0])
    assert_close(ours, theirs, 1e-3)


def test_a_rounding_that_the_model_asks_for_or_looks_at_is_made(tmp_path):
    text = """(float[2] x) => (float[2] back, bool[2] overflows, float16[2] rest) {
        half = Cast<to = 10>(x)  back = Cast<to = 1>(half)
        square = Mul(half, half)  overflows = IsInf(square)
        tenth = Cast<to = 10>(exact)  rest = Sub(tenth, near)
    }"""
    model = model_from(text, exact=np.full(2, 0.1, "f"), near=np.full(2, 0.1, np.float16))
    feed = {"x": np.array([1.0001, 800], "f")}
    theirs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for results in (compiled(loaded(model, tmp_path))(feed), theirs):
        assert [each.tolist() for each in results] == [[1, 800], [False, True], [0, 0]]


def test_half_weights_stay_half(tmp_path):
    text = "(int64[n] x) => (float16[n, 64] y) { rows = Gather(table, x) y = Add(rows, rows) }"
    graph = loaded(model_from(text, table=np.ones((1000, 64), np.float16)), tmp_path)
    assert hy.inspect.summary(hy.compile(graph)).weight_bytes < 1.01 * 2 * 64_000


@pytest.mark.parametrize(
    ("kind", "attributes", "x", "expected"),
    [
        ("int8", "bias = 1.5, lambd = 1.5", [3, -3, 1, 2, -128], [1, -1, 0, 0, -126]),
        ("uint8", "bias = -1.5, lambd = 1.5", [3, 0, 1, 2], [4, 0, 0, 3]),
        ("int32", "bias = 0.5, lambd = -1.5", [-1, 0, 1, 5], [0, 0, 1, 4]),
        ("int16", "bias = 4.5, lambd = 0.5", [1, -1, 0], [-3, 3, 0]),
        ("float16", "bias = 1.5", [3, -3, 0.5], [1.5, -1.5, 0]),
    ],
)
def test_shrink(kind, attributes, x, expected, tmp_path):
    text = f"({kind}[n] x) => ({kind}[n] y) {{ y = Shrink<{attributes}>(x) }}"
    assert [y.tolist() for (y,) in both(text, np.array(x, kind), tmp_path)] == [expected] * 2


@pytest.mark.parametrize(("kind", "dtype", "centre"), [("float16", "e", 800), ("float", "f", 80_000)])
def test_normalising_around_a_large_mean(kind, dtype, centre, tmp_path):
    text = f"({kind}[1, 1, 1, 4] x) => ({kind}[1, 1, 1, 4] y) {{ y = MeanVarianceNormalization(x) }}"
    assert_close(*both(text, np.array([[[[0, 1, 3, -1]]]], dtype) + centre, tmp_path), 1e-3)


def test_an_attribute_keeps_the_sign_of_zero(tmp_path):
    text = """(float[1] x) => (float[1] a, float[1] b, float c, float[2] d) {
        a = LeakyRelu<alpha = 0.0>(x)  b = LeakyRelu<alpha = -0.0>(x)
        c = Constant<value_float = -0.0>()  d = Constant<value_floats = [0.0, -0.0]>()
    }"""
    results = compiled(loaded(model_from(text), tmp_path))({"x": np.array([-1], "f")})
    assert [np.signbit(each).tolist() for each in results] == [[True], [False], True, [False, True]]
    padding = model_from("(float[1] x) => (float[2] y) { y = Pad<pads = [1, 0], value = -0.0>(x) }", 10)
    assert np.signbit(compiled(loaded(padding, tmp_path))({"x": np.ones(1, "f")})[0]).tolist() == [True, False]


def test_an_attribute_of_a_type_that_is_not_read_is_not_taken_as_absent(tmp_path):
    model = model_from("(float[1] x) => (float[1] y) { s = Shape(x) y = ConstantOfShape(s) }")
    model.graph.node[1].attribute.add(name="value", type="TENSORS")
    with pytest.raises(hy.FormatError, match="value: the operator takes no attribute of this type"):
        loaded(model, tmp_path)


@pytest.mark.parametrize(("rows", "columns"), [(3, 4), (4, 1)])
def test_a_scatter_through_a_smaller_mask_is_not_taken_for_a_masked_fill(rows, columns, tmp_path):
    text = f"""(float[{rows}, {columns}] x, bool[1, 4] mask) => (float[{rows}, {columns}] y) {{
        found = NonZero(mask)  at = Transpose(found)  count = Shape<end = 1>(at)
        nines = Expand(nine, count)  y = ScatterND(x, at, nines)
    }}"""
    with pytest.raises(hy.ShapeError, match="cannot reshape"):
        loaded(model_from(text, nine=np.float32(9)), tmp_path)
