"""What skl2onnx and onnxmltools write, through the drop-in and beside ONNX Runtime."""

import json

import numpy as np
import onnxruntime
import pytest

import hybrid as hy
from benchmarks.published import trees
from hybrid.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
onnxruntime.set_default_logger_severity(4)


def check(model, feed, tolerance=2e-5):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # with more, it sums trees in another order, and breaks ties otherwise
    ours = hy.onnxruntime.InferenceSession(model.SerializeToString())
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert [x.type for x in ours.get_outputs()] == [x.type for x in theirs.get_outputs()]
    for a, b in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
        if isinstance(b, list):
            assert [list(row) for row in a] == [list(row) for row in b]
            a, b = (np.array([list(row.values()) for row in each]) for each in (a, b))
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.nanmax(np.abs(b)))
        else:
            np.testing.assert_array_equal(a, b)


def data(classes, holes=False):
    x, y = trees.table(400, classes)
    if holes:
        x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    return x[:150], y[:150], x[150:]


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("train", [trees.random_forest, trees.xgboost, trees.lightgbm])
def test_forests_and_boosted_models_with_missing_values(train, classes):
    x, y, new = data(classes, holes=True)
    check(train(x, y), {"X": new})


def estimators():
    from sklearn import ensemble, impute, linear_model, neural_network, preprocessing, svm
    from sklearn.pipeline import make_pipeline

    return {
        "boosting": (ensemble.GradientBoostingClassifier(n_estimators=9), 2),
        "boosted regression": (ensemble.GradientBoostingRegressor(n_estimators=9), 0),
        "extra trees": (ensemble.ExtraTreesClassifier(10), 3),
        "logistic": (make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()), 3),
        "ridge": (make_pipeline(impute.SimpleImputer(), preprocessing.Normalizer(), linear_model.Ridge()), 0),
        "linear SVC": (svm.LinearSVC(), 2),
        "SVC": (svm.SVC(kernel="poly"), 4),
        "SVC with probabilities": (svm.SVC(probability=True), 4),
        "SVR": (svm.SVR(), 0),
        "one class": (svm.OneClassSVM(), 0),
        "perceptron": (neural_network.MLPClassifier([8], max_iter=20), 3),
    }


@pytest.mark.parametrize("number", range(11))
def test_scikit_learn_with_string_labels(number):
    from skl2onnx import to_onnx

    estimator, classes = list(estimators().values())[number]
    x, y, new = data(classes or 4)
    np.random.seed(0)
    check(to_onnx(estimator.fit(x, np.array(["z", "b", "é", "a"])[y] if classes else y), x[:1]), {"X": new}, 1e-4)


def test_categories_in_lightgbm():
    from lightgbm import LGBMRegressor
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    rng = np.random.default_rng(0)
    x = rng.integers(0, 40, (3000, 2)).astype(np.float32)
    model = LGBMRegressor(n_estimators=5, verbose=-1).fit(x, np.sin(x).sum(1), categorical_feature=[0, 1])
    x[::7, 0], x[::11, 1] = np.nan, 77
    check(convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, 2]))]), {"X": x})


def test_dictionaries():
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(DictVectorizer(), Ridge()).fit([{"a": 1, "b": 2}, {"c": 3}, {"a": 5}], [1, 2, 3])
    declared = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    check(convert_sklearn(model, initial_types=[("X", declared)]), {"X": {"c": 2.0, "a": 0.5, "new": 9.0}})


def test_columns_of_strings_through_the_command_line(tmp_path, capsys):
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

    x = np.random.default_rng(0).choice(["red", "green", "blue"], (60, 2))
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), [0]), (ordinal, [1]))
    pipeline = make_pipeline(columns, RandomForestClassifier(9, random_state=0))
    pipeline.fit(x, np.where(x[:, 0] == x[:, 1], "same", "other"))
    model = convert_sklearn(pipeline, initial_types=[("X", StringTensorType([None, 2]))])
    x[0] = "pink"
    check(model, {"X": x})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "x.npy", x)
    for command in (["compile", "m.onnx"], ["bench", "m.hyb", "--seconds=0.01"], ["inspect", "m.hyb", "x.npy"]):
        assert not main([str(tmp_path / each) if each.startswith(("m.", "x.")) else each for each in command])
    capsys.readouterr()
    assert not main(["run", str(tmp_path / "m.hyb"), str(tmp_path / "x.npy"), "--json"])
    labels, _ = json.loads(capsys.readouterr().out)["outputs"]
    assert (labels["dtype"], labels["data"]) == ("string", pipeline.predict(x).tolist())
    assert hy.Program.load(tmp_path / "m.hyb").labels == {"output_probability": ("other", "same")}
