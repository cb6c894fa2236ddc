"""Numbers and shapes that other libraries got wrong, for any back end.

    for case in CASES:
        case.check(lambda function, *arrays: hybrid.compile(function, *arrays)(*arrays))

`check` takes a runner, which gives `function(*arrays)` as arrays.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import hybrid as hy
from hybrid.nn import functional as F

NAN = math.nan


def f32(*values):
    return np.array(values, np.float32)


def i64(*values):
    return np.array(values, np.int64)


class Case(NamedTuple):
    name: str
    function: Callable
    inputs: Callable  # gives the arrays
    expected: object  # values; an error class; or None, where surviving is enough
    message: str | None = None
    needs_nan: bool = False  # NaN or infinity must keep its meaning
    tolerance: float = 1e-6

    def check(self, run):
        if isinstance(self.expected, type):
            with pytest.raises(self.expected, match=self.message):
                run(self.function, *self.inputs())
            return
        arrays = self.inputs()
        result = np.asarray(run(self.function, *arrays))
        assert result.shape == np.shape(arrays[0] if self.expected is None else self.expected)
        if self.expected is not None:
            np.testing.assert_allclose(result, self.expected, rtol=0, atol=self.tolerance)


def masked_attention(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask)


LOWEST = np.iinfo(np.int64).min
SQUARE = np.array([[1, 2], [3, 4]], np.float32)
STANDARDIZED = np.array([-3, -1, 1, 3]) / math.sqrt(5 + 4e-5)

# fmt: off
CASES = [
    Case("relu of NaN", hy.relu, lambda: [f32(NAN, -1)], [NAN, 0], needs_nan=True),
    Case("maximum of NaN", hy.maximum, lambda: [f32(NAN, 1), f32(1, NAN)], [NAN, NAN], needs_nan=True),
    Case("clamp of NaN", lambda x: x.clamp(0, 1), lambda: [f32(NAN, 2)], [NAN, 1], needs_nan=True),
    Case("layer norm far from 0", lambda x: F.layer_norm(x, [4]), lambda: [f32(0, 1, 2, 3) + 40000], STANDARDIZED),
    Case("attention with no key", masked_attention, lambda: [SQUARE, np.array([[False, False], [True, False]])],
         [[0, 0], [1, 2]]),
    Case("attention with no key, additive", masked_attention,
         lambda: [SQUARE, f32([-math.inf, -math.inf], [0, -math.inf])], [[0, 0], [1, 2]], needs_nan=True),
    Case("tanh saturates", hy.tanh, lambda: [f32(100, -1e30)], [1, -1]),
    Case("sigmoid saturates", hy.sigmoid, lambda: [f32(-200, 200)], [0, 1]),
    Case("tanh-GELU saturates", lambda x: F.gelu(x, "tanh"), lambda: [f32(-1e4, 1e4)], [0, 1e4]),
    Case("square of a negative", lambda x: x**2, lambda: [f32(-2)], [4]),
    Case("cube of a negative", lambda x: x**3, lambda: [f32(-2)], [-8]),
    Case("tensor power of a negative", hy.pow, lambda: [f32(-2, -2), f32(2, 3)], [4, -8]),
    Case("cross-entropy is not clamped", F.cross_entropy, lambda: [f32([0, 100]), i64(0)], 100),
    Case("long sum", hy.sum, lambda: [np.ones(20_000_000, np.float32)], 20_000_000),
    Case("long sum down columns", lambda x: x.sum(0), lambda: [np.ones((20_000_000, 2), np.float32)], [2e7, 2e7]),
    Case("floor division", lambda a, b: a // b, lambda: [i64(-7), i64(2)], [-4]),
    Case("remainder", lambda a, b: a % b, lambda: [i64(-7), i64(2)], [1]),
    Case("truncating division", lambda a, b: hy.div(a, b, rounding_mode="trunc"), lambda: [i64(-7), i64(2)], [-3]),
    Case("integer division by 0", lambda a, b: a // b + a % b, lambda: [i64(1, 0), i64(0, 0)], hy.Error),
    Case("lowest integer by -1", lambda a, b: a // b + a % b, lambda: [i64(LOWEST), i64(-1)], None),
    Case("no broadcast", hy.add, lambda: [np.ones((2, 3), "f"), np.ones((3, 2), "f")], hy.ShapeError,
         r"\[2, 3\].*\[3, 2\]"),
    Case("no concatenation", lambda a, b: hy.cat([a, b]), lambda: [np.ones((2, 3), "f"), np.ones((3, 2), "f")],
         hy.ShapeError, r"\[2, 3\].*\[3, 2\]"),
    Case("index -1", lambda x, i: x[i], lambda: [f32(1, 2, 3), i64(-1)], [3]),
    Case("embedding refuses -1", F.embedding, lambda: [i64(-1), SQUARE], IndexError),
    Case("gather refuses -1", lambda x, i: x.gather(0, i), lambda: [f32(1, 2), i64(-1)], IndexError),
    Case("one_hot refuses -1", lambda i: F.one_hot(i, 3), lambda: [i64(-1)], IndexError),
    Case("token out of range", F.embedding, lambda: [i64(0, 10**9), SQUARE], IndexError),
    Case("max pool in ceil mode", lambda x: F.max_pool1d(x, 2, 2, 1, ceil_mode=True), lambda: [f32([0, 1, 2, 3, 4])],
         [[0, 2, 4]]),
    Case("a batch of no rows", lambda x, w: F.linear(x, w).softmax(-1), lambda: [np.ones((0, 2), "f"), SQUARE],
         np.ones((0, 2))),
    Case("a 0-d tensor", lambda x: (x * 2).sum().exp(), lambda: [np.array(0, "f")], 1),
]
# fmt: on
