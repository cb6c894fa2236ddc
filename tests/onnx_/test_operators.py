"""What the node tests leave out, against ONNX Runtime: older opsets' meanings, and combinations of attributes."""

import inspect
import itertools
import random

import numpy as np
import onnx
import pytest
from onnx import defs, helper

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.onnx import standard
from hybrid.onnx.operators import OPERATORS
from tests.onnx_.support import assert_close, compiled, loaded, model_from, onnx_runtime

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


def levels(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape, dtype)


def one_node(operator, opset, x, *weights, outputs=1, **attributes):
    """A model whose one input `x` has a name for each size but 1. None among the weights is an absent input."""
    names = ["" if weight is None else f"w{number}" for number, weight in enumerate(weights)]
    results = [f"y{number}" for number in range(outputs)]
    shape = [size if size == 1 else f"n{axis}" for axis, size in enumerate(x.shape)]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], results, **attributes)],
        operator,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in zip(names, weights, strict=True) if name],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), {"x": x}


def check(model, feed, folder):
    """With fixed sizes, and with dynamic ones."""
    expected, x = onnx_runtime(model)(feed), feed["x"]
    for options in ({"shapes": {"x": x.shape}}, {}):
        assert_close(interpret(loaded(model, folder, **options), [x]), expected)


CUBE, IMAGE = normal(2, 3, 4), normal(2, 4, 6, 5)
SCALE = np.float32(0.05)
# fmt: off
NODES = {
    "Softmax over all the later axes": one_node("Softmax", 11, CUBE),
    "Softmax over one axis": one_node("Softmax", 13, CUBE, axis=1),
    "LogSoftmax over all the later axes": one_node("LogSoftmax", 7, CUBE, axis=0),
    "Hardmax over all the later axes": one_node("Hardmax", 11, CUBE),
    "Clip by attributes": one_node("Clip", 7, f32(-np.inf, -2, 0, np.inf), min=-1.0),
    "Clip by inputs": one_node("Clip", 11, CUBE, None, np.float32(0.5)),
    "Clip with crossed bounds": one_node("Clip", 13, CUBE, np.float32(1), np.float32(-1)),
    "Pad by attributes": one_node("Pad", 7, CUBE, pads=[0, 1, 2, 0, 0, -1], value=1.5),
    "Slice by attributes": one_node("Slice", 9, CUBE, starts=[1, -3], ends=[1000, -1], axes=[0, 2]),
    "Split by an attribute": one_node("Split", 11, CUBE, outputs=2, axis=-1, split=[1, 3]),
    "Split equally": one_node("Split", 13, CUBE, outputs=2, axis=2),
    "Split unequally": one_node("Split", 18, normal(7), outputs=3, num_outputs=3),
    "Squeeze by an attribute": one_node("Squeeze", 11, normal(1, 3, 1), axes=[-1]),
    "Squeeze all": one_node("Squeeze", 13, normal(1, 3, 1)),
    "Unsqueeze by an attribute": one_node("Unsqueeze", 7, CUBE, axes=[4, 0]),
    "ReduceSum by an attribute": one_node("ReduceSum", 11, CUBE, axes=[-1, 0], keepdims=0),
    "ReduceMean of integers": one_node("ReduceMean", 13, i64(-7, 2, 0)),
    "ReduceMean of large integers": one_node("ReduceMean", 13, np.full(3, 2 * 10**9, np.int32)),
    "ReduceL2 of integers": one_node("ReduceL2", 13, np.array([3, 4, 1], np.int32)),
    "TopK by an attribute": one_node("TopK", 9, CUBE, outputs=2, k=2, axis=1),
    "Div of integers": one_node("Div", 14, i64(-7, 7, -8), i64(2, -2, 2)),
    "Mod of integers": one_node("Mod", 13, i64(-7, 7, -8), i64(2, -2, 2)),
    "Pow of a negative": one_node("Pow", 15, f32(-2, -2), i64(2, 3)),
    "Pow to a large odd integer": one_node("Pow", 15, f32(-1, -1, -1, 1), i64(1, -1, 2, 1) * (2**24 + 1)),
    "Gather from the end": one_node("Gather", 13, CUBE, i64(-1, 0, -3), axis=1),
    "Gather the last": one_node("Gather", 13, CUBE, np.int64(-1), axis=2),
    "GatherElements from the end": one_node("GatherElements", 13, normal(2, 3), np.array([[-1], [0]]), axis=1),
    "GatherND from the end": one_node("GatherND", 13, CUBE, np.array([[-1, -2], [0, 1]])),
    "ScatterND from the end": one_node("ScatterND", 13, CUBE, np.array([[-1, -2]]), normal(1, 4)),
    "Scatter from the end": one_node("Scatter", 9, normal(3), i64(-1), f32(9)),
    "OneHot from the end": one_node("OneHot", 11, i64(-1, 0, 3, -4), np.int64(3), f32(0, 1)),
    "Upsample by an attribute": one_node("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    "Upsample linearly": one_node("Upsample", 9, IMAGE, f32(1, 1, 2, 3), mode="linear"),
    "Resize down, opset 10": one_node("Resize", 10, IMAGE, f32(1, 1, 0.75, 0.625)),
    "Resize up and down, opset 10": one_node("Resize", 10, IMAGE, f32(1, 1, 1.5, 0.625)),
    "Resize with empty inputs": one_node("Resize", 11, IMAGE, f32(), f32(), i64(2, 4, 7, 3), mode="cubic"),
    "Resize as TensorFlow does": one_node("Resize", 11, IMAGE, f32(), f32(1, 1, 1.5, 0.5),
                                          coordinate_transformation_mode="tf_half_pixel_for_nn"),
    "BatchNormalization per position": one_node("BatchNormalization", 7, CUBE, *np.abs(normal(4, 3, 4)), spatial=0),
    "BatchNormalization of rows": one_node("BatchNormalization", 15, normal(5, 3), *np.abs(normal(4, 3))),
    "GroupNormalization per group": one_node("GroupNormalization", 18, IMAGE, *normal(2, 2), num_groups=2),
    "GroupNormalization per channel": one_node("GroupNormalization", 21, IMAGE, *normal(2, 4), num_groups=2),
    "LayerNormalization far from 0": one_node("LayerNormalization", 17, np.arange(4.0) + 40000, np.ones(4)),
    "LRN": one_node("LRN", 7, IMAGE, size=3, alpha=0.5),
    "Gemm with a scalar": one_node("Gemm", 7, normal(3, 2), normal(4, 3), f32(2), transA=1, transB=1, beta=0.5),
    "PRelu": one_node("PRelu", 7, IMAGE, normal(4, 1, 1)),
    "Einsum with a broadcast": one_node("Einsum", 12, CUBE, normal(1, 4, 5), equation="...ij,...jk"),
    "DepthToSpace": one_node("DepthToSpace", 7, IMAGE, blocksize=2),
    "Dropout": one_node("Dropout", 7, CUBE, ratio=0.3),
    "RoiAlign without the shift": one_node("RoiAlign", 10, IMAGE, f32([0, 1, 3, 4], [-3, 2, 9, 2.2]), i64(1, 0),
                                           sampling_ratio=2, output_height=2, output_width=3),
    **{f"RoiAlign by {mode}, with samples from data": one_node(
        "RoiAlign", 16, IMAGE, f32([0, 1, 3, 4], [-3, 2, 9, 2.2], [2, 2, 2, 2], [1, 0, 4, 6]), i64(1, 0, 0, 1),
        output_height=2, output_width=3, mode=mode) for mode in ("avg", "max")},
    **{f"TfIdfVectorizer by {mode}": one_node(
        "TfIdfVectorizer", 9, np.random.default_rng(0).integers(0, 4, (3, 30)), mode=mode, min_gram_length=1,
        max_gram_length=3, max_skip_count=2, ngram_counts=[0, 2, 6], ngram_indexes=[5, 0, 1, 3, 2, 4],
        pool_int64s=[1, 3, 1, 1, 3, 0, 0, 1, 3, 0, 1, 1], weights=[1.0, 2, 3, 4, 5, 6]) for mode in ("IDF", "TFIDF")},
    "ImageScaler": one_node("ImageScaler", 8, IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    "Squeeze with no axes listed": one_node("Squeeze", 13, normal(2, 1, 3), i64()),
    "Det": one_node("Det", 11, np.stack([normal(4, 4), np.eye(4, dtype="f")[::-1], np.ones((4, 4), "f")])),
    "QuantizeLinear, opset 10": one_node("QuantizeLinear", 10, CUBE * 9, SCALE, np.int8(-3)),
    "QuantizeLinear by blocks": one_node("QuantizeLinear", 21, normal(2, 5), np.abs(normal(2, 3)) / 50,
                                         levels("i1", 2, 3), block_size=2),
    "Dequantize by rows": one_node("DequantizeLinear", 13, levels("u1", 3, 4), normal(3), levels("u1", 3), axis=0),
    "MatMulInteger by columns": one_node("MatMulInteger", 10, levels("u1", 2, 3, 8), levels("i1", 8, 5), np.uint8(7),
                                         levels("i1", 5)),
    "ConvInteger pads with the zero point": one_node("ConvInteger", 10, levels("u1", 1, 4, 5, 5),
                                                     levels("u1", 6, 2, 3, 3), np.uint8(9), np.uint8(50), group=2,
                                                     pads=[1, 0, 1, 2]),
    "QLinearConv by channels": one_node("QLinearConv", 10, levels("u1", 2, 3, 5, 5), SCALE, np.uint8(60),
                                        levels("i1", 4, 3, 2, 2), f32(0.01, 0.02, 0.03, 0.013), np.zeros(4, "i1"),
                                        np.float32(0.11), np.uint8(128), np.array([5, -900, 77, 0], np.int32)),
    "QLinearMatMul by columns": one_node("QLinearMatMul", 10, levels("u1", 3, 8), SCALE, np.uint8(60),
                                         levels("i1", 8, 2), f32(0.01, 0.023), np.zeros(2, "i1"), np.float32(0.07),
                                         np.uint8(128)),
}
# fmt: on


@pytest.mark.parametrize("name", NODES)
def test_node(name, tmp_path):
    check(*NODES[name], tmp_path)


def test_a_resize_of_fixed_sizes_leaves_no_float64_for_a_gpu(tmp_path):
    model, _ = one_node("Resize", 19, normal(1, 1, 9000), None, f32(1, 1, 1.3), mode="linear")
    assert hy.float64 not in {node.dtype for node in loaded(model, tmp_path, sizes={"n2": 9000}).nodes}


def test_the_mask_of_an_old_dropout_has_the_type_of_its_input(tmp_path):
    assert loaded(one_node("Dropout", 7, CUBE, outputs=2)[0], tmp_path).outputs[1].dtype is hy.float32


@pytest.mark.parametrize("operator", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layer(operator, direction, tmp_path):
    count, gates = 1 + (direction == "bidirectional"), {"RNN": 4, "GRU": 12, "LSTM": 16}[operator]
    weights = [normal(count, gates, 2), normal(count, gates, 4), normal(count, 2 * gates)]
    states = [normal(count, 3, 4), *([normal(count, 3, 4), normal(count, 12)] if operator == "LSTM" else [])]
    names = {"RNN": ["LeakyRelu"], "GRU": ["HardSigmoid", "Softsign"], "LSTM": ["HardSigmoid", "Tanh", "Softsign"]}
    variants = [
        {"clip": 0.7},
        {"activations": names[operator] * count, "activation_alpha": [0.3, 0.1], "activation_beta": [0.4, 0.6]},
        {"RNN": {}, "GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}[operator],
    ]
    for lengths, variant in itertools.product([None, np.array([5, 0, 2], np.int32)], variants):
        options = {"outputs": 2 + (operator == "LSTM"), "hidden_size": 4, "direction": direction, **variant}
        check(*one_node(operator, 14, normal(5, 3, 2), *weights, lengths, *states, **options), tmp_path)


def sliding_attributes(pick, rank, dilations=True):
    kernel, auto_pad = (
        [pick.randint(1, 3) for _ in range(rank)],
        pick.choice(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"]),
    )
    attributes = {"kernel_shape": kernel, "strides": [pick.randint(1, size) for size in kernel], "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        attributes["pads"] = [pick.randrange(size) for size in kernel * 2]
        attributes["dilations"] = [pick.randint(1, 1 + dilations) for _ in kernel]
    return attributes, normal(2, 4, *(pick.randint(5, 8) for _ in kernel))


def random_conv(pick):
    (attributes, x), group = sliding_attributes(pick, pick.randint(1, 3)), pick.choice([1, 2, 4])
    return one_node(
        "Conv", 11, x, normal(4, 4 // group, *attributes["kernel_shape"]), normal(4), group=group, **attributes
    )


def random_conv_transpose(pick):
    (attributes, x), group = sliding_attributes(pick, pick.randint(1, 2)), pick.choice([1, 2])
    if attributes["auto_pad"] == "NOTSET":
        attributes["output_padding"] = [pick.randrange(stride) for stride in attributes["strides"]]
    weights = normal(4, 3, *attributes["kernel_shape"]), normal(3 * group)
    return one_node("ConvTranspose", 11, x, *weights, group=group, **attributes)


def random_pool(pick):
    operator = pick.choice(["MaxPool", "AveragePool", "LpPool"])
    attributes, x = sliding_attributes(pick, pick.randint(1, 3), dilations=operator == "MaxPool")
    attributes["ceil_mode"] = pick.randint(0, int(attributes["auto_pad"] == "NOTSET"))
    extra = {"MaxPool": {"outputs": 2, "storage_order": pick.randint(0, 1)}, "LpPool": {"p": 3}}
    return one_node(operator, 19, x, **attributes, **extra.get(operator, {"count_include_pad": pick.randint(0, 1)}))


def random_slice(pick):
    bounds = [*range(-7, 8), -(2**63), 2**63 - 2, 1 - 2**31, 10**9]
    starts, ends, steps = ([pick.choice(values) for _ in range(2)] for values in (bounds, bounds, [-3, -1, 1, 1, 2]))
    return one_node("Slice", 13, normal(5, 2, 4), i64(*starts), i64(*ends), i64(-1, 0), i64(*steps))


def random_pad(pick):
    pads = i64(*(pick.randint(-1, 2) for _ in range(4)))
    return one_node(
        "Pad", 19, normal(5, 2, 6), pads, None, i64(2, 0), mode=pick.choice(["constant", "edge", "reflect", "wrap"])
    )


def random_resize(pick):
    transformations = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": pick.choice(["nearest", "nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": pick.choice(transformations),
        "nearest_mode": pick.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    scales = f32(1, 1, *(pick.choice([0.5, 0.75, 1, 1.25, 2, 4]) for _ in range(2)))
    sizes = i64(2, 3, *(pick.choice([1, 2, 4, 8, 16]) for _ in range(2)))
    return one_node("Resize", 19, normal(2, 3, 4, 7), None, *pick.choice([[scales], [None, sizes]]), **attributes)


def random_grid_sample(pick):
    modes = {
        "mode": ["nearest", "linear", "cubic"],
        "padding_mode": ["zeros", "border", "reflection"],
        "align_corners": [0, 1],
    }
    return one_node("GridSample", 20, IMAGE, normal(2, 3, 7, 2) * 2, **{k: pick.choice(v) for k, v in modes.items()})


FAMILIES = [
    random_conv,
    random_conv_transpose,
    random_pool,
    random_slice,
    random_pad,
    random_resize,
    random_grid_sample,
]


@pytest.mark.parametrize("family", FAMILIES)
def test_random_attributes(family, tmp_path):
    for seed in range(40):
        check(*family(random.Random(seed)), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_random_attributes_compiled_for_dynamic_sizes(family, tmp_path):
    for seed in range(40, 60):
        model, feed = family(random.Random(seed))
        assert_close(compiled(loaded(model, tmp_path))(feed), onnx_runtime(model)(feed))


@pytest.mark.parametrize("name", "Sinh Cosh Asinh Acosh Atanh Asin Acos Tan Softplus Log1p Expm1".split())  # noqa: SIM905
def test_functions_made_of_others_are_accurate_over_the_whole_range(name, tmp_path):
    sizes = f32(0, 1e-30, 1e-6, 0.01, 0.3, 0.999, 1, 1.001, 3, 19, 21, 89, 1e8, 1e10, 3e38, np.inf, np.nan)
    x = np.concatenate([sizes, -sizes])[np.tile(sizes < 100, 2) | (name != "Tan")]
    exact = (lambda x: np.logaddexp(x, 0)) if name == "Softplus" else getattr(np, name.lower())
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    (actual,) = compiled(loaded(one_node(name, standard.NEWEST_OPSET, x)[0], tmp_path))({"x": x})
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_model_in_half_precision(half, tmp_path):
    dtype = getattr(hy, half).numpy
    weights = {"w": normal(8, 8), "b": normal(8), "scale": normal(8)}
    text = """(T[n, 8] x) => (T[n, 8] y) {
        h = Gemm(x, w, b)
        g = Gelu(h)
        s = LayerNormalization(g, scale)
        y = Softmax(s)
    }"""
    x, rounded = normal(5, 8).astype(dtype), {name: each.astype(dtype) for name, each in weights.items()}
    wide = model_from(text.replace("T[", "float["), **{name: each.astype("f") for name, each in rounded.items()})
    actual = compiled(loaded(model_from(text.replace("T[", f"{half}["), **rounded), tmp_path))({"x": x})
    assert_close(
        actual, [onnx_runtime(wide)({"x": x.astype("f")})[0].astype(dtype)], 2e-2 if half == "bfloat16" else 3e-3
    )


@pytest.mark.parametrize(("name", "low", "high"), [("INT4", -8, 7), ("UINT4", 0, 15), ("INT2", -2, 1), ("UINT2", 0, 3)])
def test_weights_of_under_8_bits_are_dequantised(name, low, high, tmp_path):
    values = np.array([[low, high, 0], [1, high, low], [0, 1, high]])
    model = model_from("() => (float[3, 3] y) { y = DequantizeLinear(w, scale, zero) }", 25, scale=np.float32(0.5))
    for label, each in (("w", values), ("zero", np.array(1))):
        model.graph.initializer.append(
            helper.make_tensor(label, getattr(onnx.TensorProto, name), each.shape, each.ravel())
        )
    assert_close(interpret(loaded(model, tmp_path), []), [(values - 1).astype("f") / 2])
    model.graph.node[0].CopyFrom(helper.make_node("QuantizeLinear", ["scale", "scale", "zero"], ["y"]))
    with pytest.raises(hy.UnsupportedError, match="under 8 bits"):
        loaded(model, tmp_path)


def schemas_since_oldest_opset(name):
    versions = range(standard.OLDEST_OPSET, standard.NEWEST_OPSET + 1)
    return {defs.get_schema(name, v).since_version: defs.get_schema(name, v) for v in versions if defs.has(name, v)}


def test_the_newest_opset_is_the_standard_s():
    assert defs.onnx_opset_version() == standard.NEWEST_OPSET


@pytest.mark.parametrize("name", sorted(filter(defs.has, OPERATORS)))
def test_every_attribute_of_every_version_is_taken_with_the_standard_s_default(name):
    parameters, schemas = OPERATORS[name].parameters, schemas_since_oldest_opset(name)
    assert schemas
    for schema in schemas.values():
        for key, attribute in schema.attributes.items():
            if (name, key) == ("Constant", "sparse_value"):
                continue
            ours = parameters[key].default
            if attribute.default_value.type and ours not in (None, inspect.Parameter.empty):  # None: by the opset
                theirs = helper.get_attribute_value(attribute.default_value)
                spelled = theirs.decode().replace("bilinear", "linear") if isinstance(theirs, bytes) else theirs
                assert ours == pytest.approx(spelled), key


def test_every_function_of_the_standard_is_supported_but_one():
    names = {
        s.name for s in defs.get_all_schemas() if not s.domain and (s.has_function or s.has_context_dependent_function)
    }
    assert names - OPERATORS.keys() == standard.FUNCTIONS | {"SequenceMap"}
