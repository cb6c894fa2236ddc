"""Linear models and support vector machines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid.core.dispatch import apply, from_array
from hybrid.ir.base.dtypes import Array, float32
from hybrid.ir.base.errors import FormatError
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.ml.scores import Classes, for_both_classes, transformed
from hybrid.onnx.operators.ml.tables import array_of, filled, ml_operator, precision_of, rows_of, table_of
from hybrid.onnx.operators.registry import one_of
from hybrid.onnx.values import Strings
from hybrid.ops.control import loop
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import cat, expand
from hybrid.tensors import Tensor

_SUREST = 1e-7  # how near to 0 and 1 the probability within a pair of classes may come
_MAX_ROUNDS, _TOLERANCE = 100, 0.005  # as in LIBSVM


def _affine(x: Tensor, coefficients: Sequence[float], intercepts: Any, outputs: int) -> Tensor:
    weights = table_of(coefficients, "coefficients", outputs, -1)
    x = rows_of(x, precision_of(x), weights.shape[1])
    return (x @ from_array(weights.T.astype(x.dtype.numpy)) + from_array(array_of(intercepts, x.dtype))).float()


@ml_operator("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    scores = _affine(x, coefficients, intercepts if len(intercepts) == targets else 0, targets)
    return transformed(scores, post_transform)


@ml_operator("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor | Strings, Tensor]:
    """`multi_class` says only how the model was trained."""
    classes = Classes(classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(classes)
    scores = _affine(x, coefficients, intercepts or 0, count)
    if count == 1 and len(classes) == 2:
        return classes.at(scores[:, 0] > 0), for_both_classes(scores, post_transform, True)
    if count == 1:
        digits = Classes([0, 1], ["0", "1"] if classes.are_strings else [])
        return digits.at(scores[:, 0] > 0), transformed(scores, post_transform)
    if count > len(classes):
        raise FormatError(f"it has {count} intercepts, but {len(classes)} classes")
    return classes.at(scores.argmax(1)), transformed(scores, post_transform)


def _similarities(x: Tensor, vectors: Array, kind: str, parameters: Sequence[float]) -> Tensor:
    """The kernel function of each row with each support vector."""
    one_of("kernel_type", kind, "LINEAR", "POLY", "RBF", "SIGMOID")
    numbers: list[float] = table_of(parameters or [0, 0, 0], "kernel_params", 3).tolist()
    gamma, offset, degree = numbers
    x, columns = rows_of(x, float32, vectors.shape[1]), from_array(np.ascontiguousarray(vectors.T))
    if kind == "RBF":  # expanding the square into a product would cancel badly for data far from 0
        return (-gamma * (x[:, :, None] - columns).square().sum(1)).exp()
    if kind == "LINEAR":
        return x @ columns
    inner = x @ columns * gamma + offset
    return inner.tanh() if kind == "SIGMOID" else inner**degree


@ml_operator("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    """ONNX Runtime applies no `post_transform` here."""
    if n_supports > 0:
        x = _similarities(x, table_of(support_vectors, "support_vectors", n_supports, -1), kernel_type, kernel_params)
    scores = _affine(x, coefficients, rho[0], 1)
    return where(scores > 0, 1.0, -1.0) if one_class else scores


@ml_operator("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Tensor | Strings, Tensor]:
    classes = Classes(classlabels_ints, classlabels_strings)
    count, total = len(classes), sum(vectors_per_class)
    if not total:
        scores = _affine(x, coefficients, rho[0], count)
        best, peak = scores.argmax(1), scores.amax(1)
        if count == 2 and not prob_a:
            best = where(peak >= 0.5 if min(coefficients) >= 0 else peak > 0, 1, best)
        return classes.at(best), transformed(scores, post_transform)
    vectors, pairs = table_of(support_vectors, "support_vectors", total, -1), count * (count - 1) // 2
    duals = table_of(coefficients, "coefficients", count - 1, total)
    if len(vectors_per_class) != count or min(vectors_per_class) < 0:
        raise FormatError(f"vectors_per_class: expected a count for each of {count} classes")
    weights, ballots = filled((total, pairs), 0, float32), filled((pairs, count), 0, float32)
    owners, (first, second) = np.repeat(np.arange(count), vectors_per_class), np.triu_indices(count, 1)
    for pair, (i, j) in enumerate(zip(first, second, strict=True)):
        weights[:, pair] = np.where(owners == i, duals[j - 1], np.where(owners == j, duals[i], 0))
        ballots[pair, [i, j]] = 1, -1
    scores = _similarities(x, vectors, kernel_type, kernel_params) @ from_array(weights)
    scores = scores + from_array(table_of(rho[:pairs], "rho", pairs))
    votes = (scores > 0).float() @ from_array(ballots) + from_array(np.arange(count, dtype=np.float32))
    labels = classes.at(votes.argmax(1))
    if prob_a:
        slopes, shifts = (from_array(table_of(each[:pairs], "prob_a and prob_b", pairs)) for each in (prob_a, prob_b))
        wins = (-(scores * slopes + shifts)).sigmoid().clamp(_SUREST, 1 - _SUREST)
        return labels, transformed(_coupled(wins, count), post_transform)
    if count == 2:
        return labels, for_both_classes(scores, post_transform, post_transform != "NONE")
    return labels, transformed(scores, post_transform)


def _coupled(wins: Tensor, count: int) -> Tensor:
    """Each class's probability from those within pairs, by the second method of Wu, Lin and Weng (2004).

    A row stops where LIBSVM would, since the tolerance is far above rounding.
    """
    rows, pairs = shape_of(wins)[0], count * (count - 1) // 2
    places, upper = np.full((count, count), 2 * pairs), np.triu_indices(count, 1)
    places[upper], places[upper[::-1]] = np.arange(pairs), pairs + np.arange(pairs)
    r = apply("take", cat([wins, 1 - wins, wins[:, :1] * 0], 1), from_array(places), axis=1)
    eye, diagonal = from_array(np.eye(count, dtype=np.float32)), r.square().sum(1)
    q = eye * diagonal[:, :, None] - r * r.transpose(1, 2)

    def improved(turn: Any, p: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        def one_class(i: Any, p: Tensor, qp: Tensor, pqp: Tensor) -> tuple[bool, list[Tensor], list[Tensor]]:
            own, mine = diagonal[:, i, None], qp[:, i, None]
            step = (pqp - mine) / own
            pqp = (pqp + step * (step * own + 2 * mine)) / (1 + step) / (1 + step)
            return True, [(p + step * eye[i]) / (1 + step), (qp + step * q[:, i]) / (1 + step), pqp], []

        qp = (q * p[:, None]).sum(2)
        pqp = (p * qp).sum(1, keepdim=True)
        unsettled = (qp - pqp).abs().amax(1, keepdim=True) >= _TOLERANCE / count
        return unsettled.any(), [where(unsettled, loop(one_class, [p, qp, pqp], count)[0][0], p)], []

    return loop(improved, [expand(from_array(np.full(1, 1 / count, np.float32)), rows, count)], _MAX_ROUNDS)[0][0]
