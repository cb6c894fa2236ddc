"""The scalar operations against NumPy's, on ordinary values and at their edges."""

import ml_dtypes
import numpy as np
import pytest

import hybrid as hy
from hybrid.core.dispatch import apply
from hybrid.ir.graph.interpreter import run_operation
from tests.gpu.support import floats

EDGES = np.array([0, -0.0, 1, -1, 0.5, -2, 3, 2.5, 1e-20, 30, -1e30, np.inf, -np.inf, np.nan], np.float32)


def on_gpu(op, *arrays, **attrs):
    return apply(op, *(hy.tensor(array, device="gpu") for array in arrays), **attrs).cpu().numpy()


def all_pairs(values):
    return [each.ravel() for each in np.meshgrid(values, values)]


@pytest.mark.parametrize(
    ("op", "reach", "rtol", "atol"),
    [
        ("exp", 10, 3e-6, 0), ("log", 1e30, 1e-6, 0), ("tanh", 20, 2e-6, 0), ("erf", 6, 1e-6, 0),
        ("sqrt", 1e30, 5e-7, 0), ("sin", 3e38, 0, 3e-7), ("cos", 1e6, 0, 3e-7), ("atan", 1e6, 1e-6, 0),
    ],
)  # fmt: skip
def test_the_stated_errors(op, reach, rtol, atol):
    sizes = np.concatenate([np.geomspace(1e-10, reach, 20_000), np.linspace(0.01, 4, 20_000)]).astype(np.float32)
    x = sizes if op in ("log", "sqrt") else np.concatenate([sizes, -sizes])
    np.testing.assert_allclose(on_gpu(op, x), run_operation(op, [x.astype(np.float64)], {}), rtol, atol)


def test_the_stated_error_of_pow():
    base, exponent = all_pairs(np.geomspace(1e-3, 1e3, 300, dtype=np.float32))
    exponent = np.log(exponent) * 1.8
    np.testing.assert_allclose(on_gpu("pow", base, exponent), base.astype(np.float64) ** exponent, 2e-5)


@pytest.mark.parametrize("op", ["exp", "log", "tanh", "erf", "atan", "sqrt", "floor", "round"])
def test_edges_of_one_operand(op):
    np.testing.assert_allclose(on_gpu(op, EDGES), run_operation(op, [EDGES], {}), 1e-5)


@pytest.mark.parametrize("op", ["div", "pow", "fmod", "maximum", "minimum", "eq", "lt", "le"])
def test_edges_of_two_operands(op):
    pairs = all_pairs(EDGES)
    np.testing.assert_allclose(on_gpu(op, *pairs), run_operation(op, pairs, {}), 2e-5, 1e-37)


def test_float_remainder_is_exact():
    a, b = floats(1000) * 1e6, floats(1000, seed=1)
    np.testing.assert_array_equal(on_gpu("fmod", a, b), np.fmod(a, b))


def test_quotients_and_whole_roots_are_those_of_the_cpu():
    """A GPU multiplies by a rounded reciprocal, after which floor(6 / 3) could be 1."""
    quotient, divisor = all_pairs(np.arange(1, 200, dtype=np.float32))
    scale = np.geomspace(1e-15, 1e15, 100_000, dtype=np.float32)
    a = np.concatenate([quotient * divisor, quotient, floats(100_000) * scale])
    b = np.concatenate([divisor, divisor, floats(100_000, seed=1) / scale])
    np.testing.assert_array_equal(on_gpu("div", a, b), a / b)
    np.testing.assert_array_equal(on_gpu("sqrt", quotient * quotient), quotient)


@pytest.mark.parametrize("divisor", [0.0, -0.0, np.inf])
def test_a_constant_divisor_at_an_edge(divisor):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(hy.compile(lambda x: x / divisor, EDGES, device="gpu")(EDGES), EDGES / divisor)


def test_the_driver_does_not_simplify_fused_arithmetic():
    def as_written(x):
        return hy.stack(
            [x + 1e8 - 1e8, x * 0, x - x, x / x, 1 / (x + 0), x.exp().log(), x.sqrt() * x.sqrt(), x.log1p()]
        )

    actual = hy.compile(as_written, EDGES, device="gpu")(EDGES)
    np.testing.assert_allclose(actual, as_written(hy.tensor(EDGES)).numpy(), 1e-5)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint32", *(pytest.param(each, marks=pytest.mark.slow) for each in ("int32", "uint8", "int16"))]
)
def test_integers_wrap_as_in_numpy(dtype):
    limits = np.iinfo(dtype)
    pairs = all_pairs(np.array([limits.min, limits.max, -7, -1, 0, 1, 2, 7, 33]).astype(dtype))
    for op in ("add", "sub", "mul", "div", "fmod", "pow", "shl", "shr", "maximum", "xor", "lt"):
        np.testing.assert_array_equal(on_gpu(op, *pairs), run_operation(op, pairs, {}), op)
    for op in ("neg", "abs", "not"):
        np.testing.assert_array_equal(on_gpu(op, pairs[0]), run_operation(op, pairs[:1], {}), op)


@pytest.mark.parametrize(
    ("op", "fits", "overflows"),
    [
        ("add", (2**31 - 2, 1), (2**31 - 1, 1)), ("sub", (-1, 2**31 - 1), (-2, 2**31 - 1)),
        ("mul", (-(2**16), 2**15), (2**16, 2**16)), ("pow", (-2, 31), (2, 31)), ("shl", (1, 30), (1, 40)),
        ("div", (-(2**31), 1), (-(2**31), -1)), ("neg", (1 - 2**31,), (-(2**31),)), ("abs", (1 - 2**31,), (-(2**31),)),
    ],
)  # fmt: skip
def test_int64_is_exact_or_refused(op, fits, overflows):
    arrays = [np.array([each]) for each in fits]
    assert on_gpu(op, *arrays) == run_operation(op, arrays, {})
    with pytest.raises(hy.DeviceError, match="does not fit in the 32 bits"):
        on_gpu(op, *(np.array([each]) for each in overflows))


def test_an_infinity_may_be_cast_in_a_branch_that_is_discarded():
    def buckets(n):  # as in T5's relative positions
        return hy.where(n < 2, n, 2 + ((n.float() / 2).log() * 3).long())

    n = np.arange(5)
    assert hy.compile(buckets, n, device="gpu")(n).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("count", [1000, 1001])
def test_half_precision_rounds_as_numpy_does(dtype, count):
    ties = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 65519, 65520, 2**-25, 3 * 2**-25])
    x = np.concatenate([EDGES, ties, floats(count) * np.geomspace(1e-8, 1e5, count, dtype=np.float32)])[:count]
    with np.errstate(over="ignore"):
        expected = x.astype(dtype)
    rounded = on_gpu("cast", x, dtype=getattr(hy, np.dtype(dtype).name))
    np.testing.assert_array_equal(rounded.astype(np.float32), expected.astype(np.float32))
    np.testing.assert_array_equal(on_gpu("cast", expected, dtype=hy.float32), expected.astype(np.float32))


def test_the_logarithm_of_a_denormal():
    x = np.float32([1e-38, 1e-40, 1e-45, 0])
    np.testing.assert_allclose(hy.tensor(x, device="gpu").log(), [-87.49823, -92.10341, -103.27893, -np.inf], rtol=1e-6)


def test_floats_beyond_an_integer_type_are_cast_as_on_x86():
    x = hy.tensor([np.nan, np.inf, -5.5, 300, 3e9], device="gpu")
    assert x.to(hy.int32).tolist() == [-(2**31), -(2**31), -5, 300, -(2**31)]
    assert x.to(hy.uint8).tolist() == [0, 0, 251, 44, 0]
    assert x.to(hy.uint32).tolist() == [0, 0, 2**32 - 5, 300, 3_000_000_000]
