"""The domain ai.onnx.ml against ONNX Runtime, on made-up nodes."""

import itertools
import json
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import hybrid as hy
from hybrid.core.dispatch import apply
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.passes.rows import Batch, independent_batch
from hybrid.runtime.base.backend import Options
from hybrid.runtime.pipeline import lowered
from hybrid.serve import create_app
from tests.compiler.guarded import run_guarded
from tests.onnx_ import test_drop_in as drop_in
from tests.onnx_.support import assert_close, onnx_runtime
from tests.shipping.test_server import INFER, ask

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
EDGES = [-np.inf, -1.5, -1e-45, -0.0, 0.0, 1e-45, 0.5, 1.0, 2.0, np.inf, np.nan]
slow = pytest.mark.slow


def node_model(operator, x, outputs=1, version=3, **attributes):
    node = helper.make_node(operator, ["x"], ["y", "z"][:outputs], domain="ai.onnx.ml", **attributes)
    declared = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]])
    graph = helper.make_graph([node], "main", [declared], [onnx.ValueInfoProto(name=name) for name in node.output])
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def assert_same(actual, expected, share=1e-5):
    for ours, theirs in zip(actual if isinstance(actual, tuple | list) else [actual], expected, strict=True):
        if theirs.dtype == object:
            assert (ours.dtype, ours.tolist()) == (theirs.dtype, theirs.tolist())
        else:
            assert_close([ours], [theirs], share)


def check(model, x, compiled=True, share=1e-5):
    graph, expected = hy.onnx.load(model), onnx_runtime(model)({"x": x})
    assert_same(hy.compile(graph)(x) if compiled else interpret(graph, [x]), expected, share)


def random_trees(seed, trees, prefix, targets_of, modes=MODES, low=-1):
    """The attributes of trees over 3 features. `targets_of(tree, rng)` gives those of one leaf."""
    rng, nodes, votes = np.random.default_rng(seed), [], []

    def grow(tree, ids, depth):
        own = next(ids)
        nodes.append(entry := [tree, own, "LEAF", 0, 0.0, 0, 0, 0])
        if depth and rng.random() < 0.8:
            entry[2:6] = str(rng.choice(modes)), int(rng.integers(3)), float(rng.choice(EDGES)), int(rng.integers(2))
            entry[6:] = grow(tree, ids, depth - 1), grow(tree, ids, depth - 1)
        else:
            votes.extend((tree, own, int(each), float(rng.uniform(low, 1))) for each in targets_of(tree, rng))
        return own

    for tree in range(trees):
        grow(tree, itertools.count(), 5)
    names = [
        "treeids",
        "nodeids",
        "modes",
        "featureids",
        "values",
        "missing_value_tracks_true",
        "truenodeids",
        "falsenodeids",
    ]
    listed = {f"nodes_{name}": list(column) for name, column in zip(names, zip(*nodes, strict=True), strict=True)}
    columns = zip(("treeids", "nodeids", "ids", "weights"), zip(*votes, strict=True), strict=True)
    return listed | {f"{prefix}_{name}": list(column) for name, column in columns}


def edge_rows(count, dtype=np.float32):
    return np.random.default_rng(1).choice(np.float32(EDGES), (count, 3)).astype(dtype)


def regressor(x, trees=11, targets=3, targets_of=lambda tree, rng: range(3), **attributes):
    listed = random_trees(0, trees, "target", targets_of)
    return node_model("TreeEnsembleRegressor", x, n_targets=targets, **listed, **attributes)


def test_the_walk_and_the_gathers_agree():
    graph, x = hy.onnx.load(regressor(edge_rows(1))), edge_rows(200)
    assert_close(interpret(lowered(graph, Options("cpu", threads=1)), [x]), interpret(graph, [x]))
    assert isinstance(independent_batch(graph), Batch)


@slow
@pytest.mark.parametrize("isa", hy.cpu.supported_isas())
@pytest.mark.parametrize(("dtype", "targets"), [(np.float32, 1), (np.float64, 37), (np.int64, 16)])
def test_trees_on_every_target(isa, dtype, targets):
    x = np.nan_to_num(edge_rows(45), posinf=9, neginf=-9).astype(dtype) if dtype is np.int64 else edge_rows(45, dtype)
    reference = x.astype(np.float32) if dtype is np.int64 else x
    models = [regressor(each, 19, targets, lambda tree, rng: range(targets)) for each in (x, reference)]
    program = hy.compile(hy.onnx.load(models[0]), isa=isa)
    assert_same(run_guarded(program, x), onnx_runtime(models[1])({"x": reference}))


@slow
def test_trees_on_the_gpu_and_saved_as_onnx(tmp_path):
    if not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    x = edge_rows(300)
    listed = random_trees(2, 12, "class", lambda tree, rng: [tree % 3])
    model = node_model("TreeEnsembleClassifier", x, 2, classlabels_strings=list("abc"), **listed)
    assert_same(hy.compile(hy.onnx.load(model), device="gpu")(x), onnx_runtime(model)({"x": x}))
    hy.onnx.save(hy.onnx.load(model := regressor(x)), tmp_path / "plain.onnx")
    assert_same(onnx_runtime(tmp_path / "plain.onnx")({"x": x}), onnx_runtime(model)({"x": x}))


SPARSE = {"one each": lambda tree, rng: [tree % 3], "any": lambda tree, rng: [rng.integers(4)]}


@pytest.mark.parametrize("leaves", SPARSE)
@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_with_targets_that_no_leaf_scores(function, leaves):
    x, options = edge_rows(40), {"aggregate_function": function, "base_values": [1.0, 2.0, 3.0, 4.0]}
    check(regressor(x, 4, 4, SPARSE[leaves], **options), x, compiled=function == "MIN")


@pytest.mark.parametrize("leaves", SPARSE)
@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_a_class_without_a_score_cannot_win(transform, leaves):
    x, listed = edge_rows(40), random_trees(1, 3, "class", SPARSE[leaves])
    labels = {"classlabels_int64s": [7, 5, 3, 1], "post_transform": transform}
    check(node_model("TreeEnsembleClassifier", x, 2, **listed, **labels), x, compiled=False)


@pytest.mark.parametrize("ids", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("base", [None, [0.1], [0.1, 0.2]], ids=str)
def test_two_classes(ids, base):
    for low, transform in itertools.product((-1, 0), TRANSFORMS[:3]):
        x, listed = edge_rows(40), random_trees(3, 1, "class", lambda tree, rng: ids, low=low)
        options = {"classlabels_int64s": [5, 7], "post_transform": transform, "base_values": base}
        check(node_model("TreeEnsembleClassifier", x, 2, **listed, **options), x, compiled=False)


def ensemble(x, **changes):
    attributes = {
        "n_targets": 2,
        "tree_roots": [0, 2],
        "nodes_modes": numpy_helper.from_array(np.uint8([6, 0, 6])),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": numpy_helper.from_array(np.array([0, 0.5, 0], x.dtype)),
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 0],
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": numpy_helper.from_array(np.array([0.1, 0.2, 0.3, 0.4, 0.5], x.dtype)),
        "membership_values": numpy_helper.from_array(np.array([2, -7, 0, np.nan, 1, np.nan], x.dtype)),
    }
    return node_model("TreeEnsemble", x, version=5, **(attributes | changes))


@pytest.mark.parametrize(("function", "transform"), [(1, 0), (0, 1), (2, 2), (3, 3), (1, 4)])
def test_tree_ensemble_with_sets(function, transform):
    x = np.random.default_rng(0).choice([-7, 0, 1, 2, 3, np.nan], (200, 3)).astype("d" if function == 3 else "f")
    swapped = {1: 2, 2: 1}.get(transform, transform)  # ONNX Runtime's numbers for these two are not the standard's
    ours, theirs = (ensemble(x, aggregate_function=function, post_transform=each) for each in (transform, swapped))
    assert_same(interpret(hy.onnx.load(ours), [x]), onnx_runtime(theirs)({"x": x}), 1e-3)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"nodes_truenodeids": [0, 0, 3]}, hy.UnsupportedError, "cycle"),
        ({"nodes_truenodeids": [9, 0, 3]}, hy.FormatError, "does not exist"),
        ({"nodes_falsenodeids": [2, 1, 5]}, hy.FormatError, "does not exist"),
        ({"nodes_featureids": [0, 1, 3]}, hy.OutOfRangeError, "features 0 to 3, of 3"),
        ({"nodes_featureids": [0, 1]}, hy.FormatError, "expected 3 values, got 2"),
        ({"leaf_targetids": [0, 1, 0, 1, 2]}, hy.FormatError, "not among the 2"),
        ({"n_targets": 1 << 40}, hy.UnsupportedError, "limit"),
    ],
)
def test_a_damaged_ensemble_is_refused(changes, error, words):
    with pytest.raises(error, match=words):
        hy.onnx.load(ensemble(edge_rows(1), **changes))


@pytest.mark.parametrize("node", [[2, 0, -1, -1], [0, 0, 1, 1], [0, 0, -3, -3], [0, 0, 0, 0]], ids=str)
def test_a_graph_with_unsound_tables_gets_an_error_and_no_unchecked_walk(node):
    tables = [hy.tensor(each) for each in (np.int32([node]), np.int32([[0]]), np.float32([[1], [2]]))]
    keys = np.zeros((3, 2), np.int32)
    with pytest.raises(hy.OutOfRangeError):
        hy.compile(lambda x: apply("forest", x, *tables, depth=2, fold="sum"), keys)(keys)


FLOATS = np.float32([[0.5, -2, 0], [0, 0, 0], [-1, -3, -0.5], [4, 1, 2]])
HOLES = np.float32([[np.nan, 1, 0], [2, np.nan, -0.0]])
INTEGERS = np.int64([[3, -1, 7], [0, 3, 1 << 62]])
WEIGHTS = {"coefficients": [0.5, -1.0, 0.2, 1.0, 0.3, -0.7], "intercepts": [0.1, -0.2]}
ONE_SCORE = {"coefficients": [0.1, -0.1, 0.2], "intercepts": [0.1], "classlabels_ints": [4, 9]}
VECTORS = {"support_vectors": [1.0, 0.0, 0.5, -1.0, 2.0, 0.0], "coefficients": [0.7, -0.9], "rho": [0.05]}
KERNEL = {**VECTORS, "kernel_params": [0.3, 0.5, 3.0]}
TWO = {"vectors_per_class": [1, 1], "classlabels_ints": [4, 9], **KERNEL}
NODES = [
    ("Scaler", INTEGERS, {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 0.0]}),
    *(("Normalizer", FLOATS, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Binarizer", FLOATS, {"threshold": 0.5}),
    ("Imputer", HOLES, {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
    ("Imputer", INTEGERS, {"imputed_value_int64s": [5], "replaced_value_int64": 3}),
    ("OneHotEncoder", FLOATS, {"cats_int64s": [4, 0, -2]}),
    ("OneHotEncoder", INTEGERS, {"cats_int64s": [3, 0, 3, 7]}),
    ("LabelEncoder", INTEGERS, {"keys_int64s": [7, 3, 0, 1 << 62], "values_floats": [1.0, 2.0, 3.0, 4.0]}),
    ("LabelEncoder", HOLES, {"keys_floats": [np.nan, 0.0, 2.0], "values_int64s": [1, 2, 3], "version": 4}),
    ("FeatureVectorizer", INTEGERS, {"inputdimensions": [5]}),
    ("FeatureVectorizer", FLOATS, {"inputdimensions": [2]}),
    *(("LinearRegressor", FLOATS / 9, {**WEIGHTS, "targets": 2, "post_transform": each}) for each in TRANSFORMS),
    ("LinearClassifier", FLOATS, {**WEIGHTS, "classlabels_ints": [4, 9], "post_transform": "SOFTMAX"}),
    *(("LinearClassifier", FLOATS, {**ONE_SCORE, "post_transform": each}) for each in TRANSFORMS[:3]),
    *(("SVMRegressor", FLOATS, {**KERNEL, "n_supports": 2, "kernel_type": k}) for k in ("POLY", "RBF", "SIGMOID")),
    ("SVMRegressor", FLOATS, {**KERNEL, "n_supports": 2, "one_class": 1}),
    *(("SVMClassifier", FLOATS, {**TWO, "post_transform": each}) for each in TRANSFORMS[:3]),
    ("SVMClassifier", FLOATS, {**TWO, "kernel_type": "RBF", "prob_a": [-2.0], "prob_b": [0.1]}),
    ("SVMClassifier", FLOATS, {**TWO, "coefficients": WEIGHTS["coefficients"], "vectors_per_class": None}),
]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(("operator", "x", "attributes"), NODES, ids=[each[0] for each in NODES])
def test_node(operator, x, attributes, compiled):
    check(node_model(operator, x, 1 + operator.endswith("Classifier"), **attributes), x, compiled, 1e-4)


WORDS = np.array([["b", "new"], ["ä", "b"]], object)


@pytest.mark.parametrize(
    ("operator", "x", "attributes"),
    [
        ("OneHotEncoder", WORDS, {"cats_strings": ["ä", "b"]}),
        ("LabelEncoder", WORDS, {"keys_strings": ["ä", "b"], "values_strings": ["b", "c"], "default_string": "?"}),
        ("CategoryMapper", WORDS, {"cats_strings": ["b", "ä", "b"], "cats_int64s": [1, 2, 3]}),
        ("CategoryMapper", INTEGERS, {"cats_strings": ["b", "ä"], "cats_int64s": [3, 0]}),
    ],
)
def test_strings(operator, x, attributes):
    check(node_model(operator, x, **attributes), x)


def test_a_value_in_no_category_is_an_error_if_the_node_says_so():
    program = hy.compile(hy.onnx.load(node_model("OneHotEncoder", WORDS, cats_strings=["ä", "b"], zeros=0)))
    assert program([["b", "ä"]]).tolist() == [[[0, 1], [1, 0]]]
    with pytest.raises(hy.OutOfRangeError):
        program(WORDS)
    with pytest.raises(hy.DTypeError, match="expected strings, got int"):
        program([[0, 1]])


def test_maps():
    text = """(map(string, float) m) => (seq(map(string, float)) p) {
        x = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(m)
        p = ai.onnx.ml.ZipMap<classlabels_strings=["z", "y"]>(x) }"""
    session = drop_in.check(drop_in.ml_model(text), {"m": {"b": 2.0, "other": 1.0}}, {"m": {"a": 1.0}})
    with pytest.raises(hy.onnxruntime.InvalidArgument, match="dictionary"):
        session.run(None, {"m": FLOATS})


def test_strings_and_metadata_survive_saving_and_pickling(tmp_path):
    model = node_model("LabelEncoder", WORDS, keys_strings=["ä", "b"], values_strings=["A", "B"])
    helper.set_model_props(model, {"author": "Zoë"})
    program = hy.compile(hy.onnx.load(model.SerializeToString()))
    program.save(tmp_path / "words.hyb")
    loaded = (hy.Program.load(tmp_path / "words.hyb", trust=trust) for trust in (False, True))
    for each in (*loaded, pickle.loads(pickle.dumps(program))):
        assert (repr(each.inputs), each.metadata) == ("(x: string[n, 2],)", {"author": "Zoë"})
        assert each(WORDS).tolist() == [["B", "_Unused"], ["A", "B"]]
    assert hy.inspect.compare(program, WORDS).first is None
    with pytest.raises(hy.UnsupportedError, match="strings"):
        hy.onnx.save(hy.onnx.load(model), tmp_path / "words.onnx")


def test_the_server_takes_and_gives_strings():
    model = node_model("LabelEncoder", WORDS, keys_strings=["ä", "b]"], values_strings=["A", "Ü"], default_string="")
    app = create_app({"m": hy.compile(hy.onnx.load(model))})
    assert ask(app, "/v2/models/m").json()["inputs"] == [{"name": "x", "datatype": "BYTES", "shape": [-1, 2]}]

    def post(entry, raw=b"", **request):
        text = json.dumps(
            {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1, 2], **entry}], **request}
        ).encode()
        return ask(app, INFER, text + raw, {"inference-header-content-length": len(text)})

    assert post({"data": [["b]", "new"]]}).data() == ["Ü", ""]
    assert post({"data": ["b]", "ä"] * 30_000, "shape": [30_000, 2]}).data() == ["Ü", "A"] * 30_000
    raw, sized = b"\2\0\0\0\xc3\xa4\2\0\0\0b]", {"parameters": {"binary_data_size": 12}}
    assert post(sized, raw, parameters={"binary_data_output": True}).body.endswith(b"\1\0\0\0A\2\0\0\0\xc3\x9c")
    assert [post({"data": [1, 2]}).status, post(sized, b"\xff" + raw[1:]).status] == [400, 400]
