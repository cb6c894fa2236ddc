"""From a model's raw scores to its probabilities and labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hybrid.core.dispatch import apply, from_array
from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.onnx.known import shape_of
from hybrid.onnx.operators.registry import chosen, one_of
from hybrid.onnx.values import Strings, numbers_of
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import cat
from hybrid.tensors import Tensor

_WINITZKI = 0.147  # the constant of the approximate inverse of erf that ONNX Runtime uses
_NEARLY_ZERO = 1e-7


def _probit(p: Tensor) -> Tensor:
    x = 2 * p - 1
    log = ((1 - x) * (1 + x)).log()
    middle = 2 / (math.pi * _WINITZKI) + log / 2
    size = (2 * ((middle * middle - log / _WINITZKI).sqrt() - middle)).sqrt()
    return where(x < 0, -size, size)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    peak, counts = scores.amax(1, keepdim=True), scores.abs() > _NEARLY_ZERO
    powers = (scores - peak).exp()
    return where(counts, powers, scores * (-peak).exp()) / where(counts, powers, 0).sum(1, keepdim=True)


# In the order of TreeEnsemble's numbers for them.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: scores.softmax(1),
    "LOGISTIC": lambda scores: scores.sigmoid(),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Of the transforms, a single column takes only PROBIT."""
    function = chosen("post_transform", transform, TRANSFORMS)
    return scores if shape_of(scores)[1] == 1 and transform != "PROBIT" else function(scores)


def for_both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """Two columns from the one of the second class."""
    one_of("post_transform", transform, *TRANSFORMS)
    if transform == "PROBIT":
        raise UnsupportedError("PROBIT is not defined for two classes with one score")
    if transform == "LOGISTIC":
        return cat([-score, score], 1).sigmoid()
    return cat([1 - score if is_probability else -score, score], 1)


class Classes:
    """A classifier's labels."""

    def __init__(self, integers: Sequence[int], texts: Sequence[str]) -> None:
        if not (integers or texts):
            raise FormatError("it has no class labels")
        self.are_strings = bool(texts)
        self._labels = numbers_of(texts) if texts else np.array(integers, np.int64)

    def __len__(self) -> int:
        return len(self._labels)

    def at(self, positions: Tensor) -> Tensor | Strings:
        labels = apply("take", from_array(self._labels), converted(positions, int64), axis=0)
        return Strings(labels) if self.are_strings else labels
