"""A random forest and two boosted models, trained here on made-up data and converted as their users convert them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.published import Workload

FEATURES, TRAINING_ROWS = 30, 10_000


def table(rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    x, y = make_classification(rows, FEATURES, n_informative=15, n_classes=classes, flip_y=0.05, random_state=0)
    return x.astype(np.float32), y


def random_forest(x: np.ndarray, y: np.ndarray) -> Any:
    """scikit-learn's defaults: 100 trees, grown in full."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    return to_onnx(RandomForestClassifier(random_state=0).fit(x, y), x[:1], options={"zipmap": False})


def xgboost(x: np.ndarray, y: np.ndarray) -> Any:
    """300 trees of depth 6."""
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    model = XGBClassifier(n_estimators=300, learning_rate=0.1, n_jobs=1).fit(x, y)
    return convert_xgboost(model, initial_types=[("X", FloatTensorType([None, x.shape[1]]))])


def lightgbm(x: np.ndarray, y: np.ndarray) -> Any:
    """LightGBM's defaults: 100 trees of 31 leaves for each class."""
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = LGBMClassifier(verbose=-1, n_jobs=1).fit(x, y)
    converted = convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, x.shape[1]]))], zipmap=False)
    converted.graph.output[0].type.tensor_type.shape.dim[0].Clear()  # it says 1, and ONNX Runtime warns at each call
    return converted


def workload(train: Callable[..., Any], classes: int, rows: int, calls: int, folder: Path) -> Workload:
    """Each call has rows of its own, or a branch predictor would learn their paths."""
    x, y = table(TRAINING_ROWS + 20_000, classes)
    if not (path := folder / f"{train.__name__}.onnx").exists():
        path.write_bytes(train(x[:TRAINING_ROWS], y[:TRAINING_ROWS]).SerializeToString())
    return Workload(path, [{"X": x[TRAINING_ROWS + rows * call :][:rows]} for call in range(calls)])


WORKLOADS = {
    f"{train.__name__}.b{rows}": partial(workload, train, classes, rows, calls)
    for train, classes in ((random_forest, 3), (xgboost, 2), (lightgbm, 5))
    for rows, calls in ((1, 1000), (10_000, 2))
}
