"""ONNX Runtime's own operators, against ONNX Runtime. The quick tests interpret; the slow ones compile."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import hybrid as hy
from hybrid.ir.passes.lowering import lower
from hybrid.onnx.operators import OPERATORS
from tests.onnx_.support import assert_close, compiled, interpreted, loaded, onnx_runtime

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    rng.bit_generator.state = np.random.default_rng(1).bit_generator.state


B, S, P, T = 2, 5, 3, 8  # a batch, new positions, past ones, and both


class Given:
    """An input of the model, unlike a weight. Its first axes have these names, where they are no `_`."""

    def __init__(self, array, axes=""):
        self.array, self.axes = np.asarray(array), [*axes, *"_" * (np.ndim(array) - len(axes))]


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def given(axes, *rest):
    return Given(
        normal(*({"b": B, "s": S, "p": P, "t": T, "_": 4, "2": 2}[n] for n in axes), *rest), axes.replace("2", "_")
    )


def codes(*shape, dtype=np.uint8, most=None):
    info = ml_dtypes.iinfo(dtype)
    return rng.integers(-most if most else info.min, (most or info.max) + 1, shape).astype(dtype)


def scales(*shape):
    return rng.uniform(0.01, 0.03, shape).astype(np.float32)


def whole(values, axes="", dtype=np.int32):
    return Given(np.array(values, dtype), axes)


def model_of(name, operands, outputs, attributes):
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    outputs = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    domain = "" if name == "SimplifiedLayerNormalization" else "com.microsoft"
    fed = {name: x for name, x in zip(names, operands, strict=True) if isinstance(x, Given)}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.array.dtype),
            [size if axis == "_" else axis for axis, size in zip(x.axes, x.array.shape, strict=True)],
        )
        for name, x in fed.items()
    ]
    weights = [
        numpy_helper.from_array(np.asarray(x), n) for n, x in zip(names, operands, strict=True) if n and n not in fed
    ]
    results = [helper.ValueInfoProto(name=each) for each in outputs if each]
    if name == "MultiHeadAttention":  # ONNX Runtime cannot infer the type of its scores
        results = [helper.make_tensor_value_info(each.name, 1, None) for each in results]
    node = helper.make_node(name, names, outputs, domain=domain, **attributes)
    graph = helper.make_graph([node], "main", inputs, results, weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {name: x.array for name, x in fed.items()}


CASES = []


def case(name, *operands, outputs=1, share=1e-5, **attributes):
    number = sum(each.values[0] == name for each in CASES)
    CASES.append(pytest.param(name, operands, outputs, attributes, share, id=f"{name}-{number}"))


x = given("bs", 16)
case("Gelu", x)
case("BiasGelu", x, normal(16))
case("FastGelu", x)
case("FastGelu", x, normal(16))
case("QuickGelu", x)
case("QuickGelu", x, alpha=0.5)
case("Trilu", x, np.int64(1), upper=0)
case("GatherND", x, np.array([[0, 1], [1, 4]]))
case("GridSample", given("b_s", 6), given("b", 3, 3, 2), mode="bicubic", padding_mode="border")
case("ExpandDims", x, np.int32(-2))
case("Range", whole(2), whole(9))
case("TransposeMatMul", x, normal(3, 16), transB=1, alpha=0.5)
case("FusedMatMul", x, given("bs", 3), transA=1)
case("FusedMatMul", given("sb_", 6), given("2b_", 6), transB=1, transBatchA=1, transBatchB=1, alpha=2.0)
case("FusedMatMul", given("sb", 6), given("bs", 3), transA=1, transBatchA=1)
for name, settings in {
    "Relu": {},
    "Softplus": {},
    "LeakyRelu": {"activation_alpha": 0.3},
    "HardSigmoid": {"activation_alpha": 0.3, "activation_beta": 0.4},
    "Selu": {"activation_alpha": 1.2, "activation_gamma": 0.7},
    "ScaledTanh": {"activation_alpha": 1.2, "activation_beta": 0.7},
    "ParametricSoftplus": {"activation_alpha": 1.2, "activation_beta": 0.7},
}.items():
    case("FusedGemm", given("b", 6), normal(3, 6), normal(3), transB=1, beta=0.5, activation=name, **settings)
image, kernel = given("b_s", 6), normal(4, 2, 3, 3)
case("FusedConv", image, kernel, group=2, activation="Tanh", strides=[2, 1])
case("FusedConv", image, kernel, normal(4), given("b_s", 6), group=2, pads=[1] * 4, activation="Relu")
for name, values in {"Clip": [-1.0, 2.0], "LeakyRelu": [0.2], "HardSigmoid": [0.1, 0.6]}.items():
    case("FusedConv", image, kernel, normal(4), group=2, activation=name, activation_params=values)

case("SimplifiedLayerNormalization", x, normal(16), outputs=2, epsilon=0.1)
case("SimplifiedLayerNormalization", given("b_", 6), normal(4, 6), axis=1)
case("SkipLayerNormalization", x, given("s", 16), normal(16))
case("SkipLayerNormalization", x, given("bs", 16), *normal(3, 16), outputs=4, epsilon=0.1)
case("SkipSimplifiedLayerNormalization", x, given("bs", 16), normal(16), outputs=["y", "", "", "sum"])
case("SkipSimplifiedLayerNormalization", x, given("bs", 16), *normal(2, 16), outputs=4, epsilon=0.1)
ids, kinds, padded = (whole(v, "bs") for v in (codes(B, S) % 9, codes(B, S) % 2, [[1] * 5, [1, 1, 1, 0, 0]]))
case("EmbedLayerNormalization", ids, None, *normal(2, 9, 16), None, *normal(2, 16), outputs=2)
case("EmbedLayerNormalization", ids, kinds, *normal(3, 9, 16), *normal(2, 16), padded, ids, outputs=3, epsilon=0.1)
case("QEmbedLayerNormalization", ids, kinds, *codes(3, 9, 16), *codes(2, 16), padded, *scales(5), *codes(5), outputs=2)

projection, bias = normal(16, 48) / 4, normal(48)
lengths, pairs, history = whole([5, 2], "b"), whole(codes(B, S, S) % 2, "bss"), whole(codes(B, T) % 2, "bt")
case("Attention", x, projection, bias, num_heads=4)
case("Attention", x, projection, bias, lengths, None, given("b_ss"), num_heads=4, scale=0.3)
case("Attention", x, projection, bias, padded, num_heads=4, mask_filter_value=-2.0, unidirectional=1)
case("Attention", x, projection, bias, pairs, num_heads=4, qkv_hidden_sizes=[12, 12, 24], share=1e-3)
case("Attention", Given(x.array, "_s"), projection, bias, whole([5, 4, 0, 2]), num_heads=2)
case("Attention", x, projection, bias, history, given("2b_p", 4), num_heads=4, unidirectional=1, outputs=2, share=1e-3)
quantised = Given(codes(B, S, 16), "bs"), codes(16, 48, dtype=np.int8, most=60), bias, scales()
case("QAttention", *quantised, scales(), lengths, codes(), num_heads=4)
case("QAttention", *quantised, scales(48), None, codes(), codes(48, dtype=np.int8, most=5), given("2b_p", 4),
     num_heads=4, unidirectional=1, outputs=2)  # fmt: skip
cache = given("b_p", 4), given("b_p", 4)
case("MultiHeadAttention", x, given("bt", 16), given("bt", 8), normal(40), num_heads=4, outputs=4)
case("MultiHeadAttention", x, given("b_t", 4), given("b_t", 4), bias, history, num_heads=4, scale=0.2)
case("MultiHeadAttention", x, x, x, None, lengths, Given(normal(1, 1, S, S), "__ss"), num_heads=2)
case("MultiHeadAttention", x, x, x, bias, None, None, *cache, num_heads=4, unidirectional=1, outputs=3)
case("MultiHeadAttention", x, x, x, None, pairs, num_heads=4, mask_filter_value=-3.0)
case("MultiHeadAttention", Given(normal(B, 1, 16), "bq"), x, x, num_heads=4, unidirectional=1)
places = whole(codes(B, S) % 12, "bs", np.int64)
case("RotaryEmbedding", x, places, *normal(2, 12, 2))
case("RotaryEmbedding", x, whole([3], "", np.int64), *normal(2, 12, 2), num_heads=2, rotary_embedding_dim=4)
case("RotaryEmbedding", given("b_s", 8), places, *normal(2, 12, 4), interleaved=1)


def grouped(*rest, batch=B, new=S, past=P, last=None, total=None, packed=False, **attributes):
    """Four heads of 16 that share two."""
    total = past + new if total is None else total
    operands = [Given(normal(batch, new, width), "bs") for width in ([128] if packed else [64, 32, 32])]
    caches = [None if past is None else Given(normal(batch, 2, past, 16), "b_p") for _ in range(2)]
    counts = whole(last or [total - 1] * batch, "b"), whole(total)
    operands = *operands, *[None] * (2 * packed), *caches, *counts, *rest
    case("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, **{"outputs": 3, **attributes})


tables = normal(2, 12, 8)
grouped(past=0)
grouped(past=None, total=S, scale=0.1, packed=True)
grouped(*tables, batch=1, do_rotary=1, packed=True)
grouped(*tables, new=1, past=7, last=[7, 3], do_rotary=1, rotary_interleaved=1)
grouped(*tables, whole([[9], [2]], "bs", np.int64), new=1, do_rotary=1)
grouped(*tables, places, past=0, do_rotary=1)
grouped(batch=1, past=11, total=9, local_window_size=3, softcap=1.5)
grouped(None, None, None, Given(normal(1, 4, S, T), "b_st"), batch=1, softcap=1.5)
grouped(None, None, None, None, normal(4), past=0, local_window_size=2)
grouped(new=1, smooth_softmax=1)
grouped(past=0, causal=0)
grouped(batch=1, qk_output=1, outputs=4)
grouped(
    None,
    None,
    None,
    Given(normal(1, 4, S, T), "b_st"),
    batch=1,
    qk_output=1,
    outputs=4,
    softcap=1.5,
    local_window_size=2,
)
grouped(batch=1, qk_output=2, outputs=4, softcap=1.5)

for dtype in (np.uint8, np.int8):
    first, second = ((Given(codes(B, 4, S, 6, dtype=dtype), "b_s"), scales(), codes(dtype=dtype)) for _ in range(2))
    result, fine = (
        (scales(), codes(dtype=dtype, most=20 * (dtype is np.int8))),
        (np.float32(1 / 256), np.iinfo(dtype).min + np.zeros((), dtype)),
    )
    case("QLinearAdd", *first, codes(6, dtype=dtype), *second[1:], *result)
    case("QLinearMul", *first, *second, *result)
    case("QLinearLeakyRelu", *first, *result, alpha=0.2)
    case("QLinearSigmoid", *first, *fine)
    case("QLinearSoftmax", *first, *fine, opset=13 if dtype is np.uint8 else 11, axis=1)
    case("QLinearGlobalAveragePool", *first, *result, channels_last=int(dtype is np.int8))
    case(
        "QLinearAveragePool",
        *first,
        *result,
        kernel_shape=[3, 2],
        pads=[1, 0, 1, 1],
        channels_last=int(dtype is np.int8),
    )
    case("QLinearConcat", *result, *first, *second, axis=-1)
    case("QLinearWhere", Given(codes(6) > 99), *first, *second, *result)
    case("NhwcMaxPool", first[0], kernel_shape=[2, 2], strides=[2, 1])
    case(
        "QLinearConv",
        *first,
        codes(3, 6, 2, 2, dtype=np.int8, most=60),
        scales(3) / 9,
        np.int8(0),
        *result,
        channels_last=1,
    )
    case("DequantizeLinear", first[0], scales(4), codes(4, dtype=dtype), axis=1)
case("QuantizeLinear", x, scales() / 99, codes(dtype=np.uint16))
case("MatMulInteger16", Given(codes(3, 4, dtype=np.int16, most=999), "b"), codes(4, 2, dtype=np.int16, most=999))
rows, matrix, zeros = Given(codes(S, 16), "s"), codes(16, 6, dtype=np.int8, most=60), codes(6, dtype=np.int8, most=5)
case("QGemm", rows, scales(), codes(), matrix.T, scales(6), zeros, codes(6).astype(np.int32), transB=1, alpha=0.5)
case(
    "QGemm",
    Given(codes(16, S), "_s"),
    scales(),
    codes(),
    codes(16, 6),
    scales(),
    codes(),
    None,
    np.float32(0.5),
    codes(),
    transA=1,
)
case("MatMulIntegerToFloat", rows, matrix, Given(scales()), scales(6), Given(codes()), zeros, normal(6))
case("MatMulIntegerToFloat", rows, matrix, scales(6), scales())
case("DynamicQuantizeMatMul", x, matrix, scales(6), zeros, normal(6))
case("DynamicQuantizeMatMul", x, codes(16, 6), scales(), codes())
for own in ((2,), (2, 16)):
    recurrent = codes(2, 16, 16, dtype=np.int8, most=20), codes(2, 4, 16, dtype=np.int8, most=20), normal(2, 32)
    case(
        "DynamicQuantizeLSTM",
        given("sb", 16),
        *recurrent,
        lengths,
        None,
        None,
        None,
        *[scales(*own), np.zeros(own, np.int8)] * 2,
        hidden_size=4,
        direction="bidirectional",
        outputs=3,
        share=0.03,
    )


def n_bits(depth, block, bits=4, zeros=None, rest=(), columns=70, fed=False, **attributes):
    blocks = -(-depth // block)
    zeros = {None: None, "packed": codes(columns, -(-blocks * bits // 8)), "float": normal(columns, blocks) + 8}[zeros]
    packed = codes(columns, blocks, block * bits // 8)
    operands = given("bs", depth), Given(packed) if fed else packed, scales(columns, blocks), zeros, *rest
    return operands, {"K": depth, "N": columns, "bits": bits, "block_size": block, **attributes}


for operands, attributes in (
    n_bits(128, 32),
    n_bits(96, 32, zeros="packed", rest=[None, normal(70)]),
    n_bits(90, 16, zeros="float"),
    n_bits(128, 32, zeros="float", rest=[rng.permutation(128).astype(np.int32) // 32]),
    n_bits(128, 64, 8, "packed"),
    n_bits(160, 32, 2, "packed"),
    n_bits(64, 32, fed=True),
    n_bits(256, 128, accuracy_level=4, share=0.02),
):
    case("MatMulNBits", *operands, **attributes)
case("MatMulBnb4", given("bs", 128), codes(70 * 64), scales(140), K=128, N=70, block_size=64, quant_type=1)
case("MatMulBnb4", given("s", 21), codes(74), scales(10), K=21, N=7, block_size=16, quant_type=0)
tokens = whole([[0, -1, 7], [99, 100, -101]], "b", np.int64)
case("GatherBlockQuantized", codes(100, 48), tokens, scales(100, 3), block_size=32)
case("GatherBlockQuantized", codes(100, 48), tokens, scales(100, 3), codes(100, 2), block_size=32)
case("GatherBlockQuantized", codes(100, 48), tokens, scales(100, 3), codes(100, 3), block_size=16, bits=8)
case("GatherBlockQuantized", codes(100, 24), tokens, scales(100, 3), codes(100, 1), block_size=32, bits=2)
case("GatherBlockQuantized", codes(100, 50, dtype=ml_dtypes.uint4), tokens, scales(100, 4), block_size=16)
case(
    "GatherBlockQuantized",
    codes(40, 100, dtype=ml_dtypes.int4),
    tokens,
    scales(3, 100),
    codes(3, 100, dtype=ml_dtypes.int4),
    block_size=16,
    gather_axis=1,
    quantize_axis=0,
)


def check(name, operands, outputs, attributes, share, folder, run):
    model, feed = model_of(name, operands, outputs, attributes)
    for ours, theirs in zip(run(loaded(model, folder))(feed), onnx_runtime(model)(feed), strict=True):
        if name.startswith("Q") and theirs.dtype.itemsize == 1:  # a tie may round either way
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert np.abs(ours.astype(int) - theirs).max() <= 1 and (ours != theirs).mean() < 0.02
        else:
            assert_close([ours], [theirs], share)


@pytest.mark.parametrize("run", [interpreted, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "operands", "outputs", "attributes", "share"), CASES)
def test_node(name, operands, outputs, attributes, share, run, tmp_path):
    check(name, operands, outputs, attributes, share, tmp_path, run)


def test_each_operator_has_a_case():
    assert {name.rpartition(".")[2] for name in OPERATORS if name.startswith("com.microsoft.")} == {
        each.values[0] for each in CASES
    }


@pytest.mark.parametrize("name", ["Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"])
def test_attention_is_fused(name, tmp_path):
    for _, operands, outputs, attributes, _ in (each.values for each in CASES if each.values[0] == name):
        ops = [node.op for node in lower(loaded(model_of(name, operands, outputs, attributes)[0], tmp_path)).nodes]
        assert ops.count("attend") == (outputs < 4)


def test_all_that_is_refused_is_named_at_once(tmp_path):
    refused = {"do_rotary": 1, "past_present_share_buffer": 1, "colour": 2}
    model, _ = model_of(
        "Attention", [x, projection, bias, None, None, None, np.int32(0)], 1, {"num_heads": 4, **refused}
    )
    model.graph.node.append(helper.make_node("BeamSearch", ["y0"], ["z"], domain="com.microsoft"))
    with pytest.raises(hy.UnsupportedError) as caught:
        loaded(model, tmp_path)
    for part in ("do_rotary=1", "past_present_share_buffer=1", "'colour'", "input 6", "com.microsoft.BeamSearch"):
        assert part in str(caught.value)


def test_a_padded_prompt_then_a_token_and_lengths_that_do_not_fit(tmp_path):
    name, operands, outputs, attributes, _ = next(x.values for x in CASES if x.id == "GroupQueryAttention-0")
    model, feed = model_of(name, operands, outputs, attributes)
    ours, theirs, feed = compiled(loaded(model, tmp_path)), onnx_runtime(model), {**feed, "x5": np.int32([4, 2])}
    (y, *present), (expected, *_) = ours(feed), theirs(feed)
    assert_close([y[0], y[1, :3]], [expected[0], expected[1, :3]])
    feed = {name: feed[name][:, :1].copy() for name in ("x0", "x1", "x2")}
    feed |= {"x3": present[0], "x4": present[1], "x5": np.int32([5, 3]), "x6": np.array(6, np.int32)}
    assert_close(ours(feed), theirs(feed))
    for last, total in (([6, 3], 6), ([-1, 3], 6), ([8, 3], 9)):
        with pytest.raises(hy.OutOfRangeError):
            ours({**feed, "x5": np.int32(last), "x6": np.array(total, np.int32)})


def test_packed_heads_are_like_separate_ones(tmp_path):
    """ONNX Runtime has no kernel for them on the CPU."""
    packed = normal(B, S, 4, 3, 4)
    q, k, v = (Given(packed[:, :, :, n].reshape(B, S, 16), "bs") for n in range(3))
    model, feed = model_of("MultiHeadAttention", [q, k, v, bias], 1, {"num_heads": 4})
    expected = onnx_runtime(model)(feed)
    for operands in ([Given(packed, "bs"), None], [q, Given(packed[:, :, :, 1:], "bs")]):
        model, feed = model_of("MultiHeadAttention", [*operands, None, bias], 1, {"num_heads": 4})
        assert_close(interpreted(loaded(model, tmp_path))(feed), expected)


@pytest.mark.parametrize(
    "id", ["GroupQueryAttention-2", "MatMulNBits-1", "SkipLayerNormalization-0", "RotaryEmbedding-0"]
)
def test_in_half_precision(id, tmp_path):
    def halved(x):
        if isinstance(x, Given):
            return Given(halved(x.array), x.axes)
        return x.astype(np.float16) if x is not None and x.dtype == np.float32 else x

    name, operands, outputs, attributes, _ = next(each.values for each in CASES if each.id == id)
    check(name, list(map(halved, operands)), outputs, attributes, 4e-3, tmp_path, interpreted)
