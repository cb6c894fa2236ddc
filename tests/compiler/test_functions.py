"""Our own exp, log, tanh, erf, sin and cos, and the half-precision conversions, against exact values."""

import math

import ml_dtypes
import numpy as np
import pytest

import hybrid as hy
from tests.compiler.guarded import ISAS

# Units in the last place, as docs/compiling.md states them.
BOUNDS = {
    "float32": {"exp": 2, "log": 2, "tanh": 8, "erf": 8, "sin": 3, "cos": 3},
    "float64": {"exp": 2, "log": 2, "tanh": 4, "erf": 16, "sin": 2, "cos": 2},
}
EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf, [np.float64])}
EXACT |= {"sin": np.sin, "cos": np.cos}


def arguments(dtype):
    """Every exponent and both signs, densely where the functions change, and each special value."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(100_000 * info.bits // 8), dtype)
    dense = [rng.uniform(-reach, reach, 50_000) for reach in (1, 2, 10, -np.log(info.smallest_subnormal) + 2)]
    edges = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, info.max, info.min, info.tiny, info.smallest_subnormal]
    return np.concatenate(
        [anywhere[~np.isnan(anywhere)], *(each.astype(dtype) for each in dense), np.array(edges, dtype)]
    )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("name", EXACT)
@np.errstate(all="ignore")
def test_error_bound(name, dtype, isa):
    x = arguments(dtype)
    actual = hy.compile(getattr(hy, name), x, isa=isa)(x)
    exact = EXACT[name](x.astype(np.float64))
    rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(rounded[finite]))
    assert (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[finite].max() <= BOUNDS[dtype][name]
    if name in ("tanh", "erf", "cos"):
        assert np.nanmax(np.abs(actual)) == 1


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("dtype", "half"), [(hy.float16, np.float16), (hy.bfloat16, ml_dtypes.bfloat16)])
@np.errstate(all="ignore")
def test_half_conversions_are_exact(dtype, half, isa):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(hy.compile(lambda x: x.float(), every, isa=isa)(every), wide)
    ties = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), arguments("float32")])
    narrowed = hy.compile(lambda x: x.to(dtype), x, isa=isa)(x)
    np.testing.assert_array_equal(narrowed.astype(np.float32), x.astype(half).astype(np.float32))


@pytest.mark.parametrize("isa", ISAS)
def test_softmax_error_bound(isa):
    x = np.zeros((400, 64), np.float32)
    x[:, 1:] = -np.random.default_rng(0).uniform(0, 80, (400, 63))
    x[0, 1:4], x[1, 5] = (-np.inf, -3e38, -1e-10), np.nan
    actual = hy.compile(lambda x: (x - x.amax(-1, True)).exp(), x, isa=isa)(x)
    assert actual[0, :3].tolist() == [1, 0, 0]
    assert actual[0, 3] == pytest.approx(1, abs=3e-7)
    assert np.isnan(actual[1]).all()
    assert (np.abs(actual[2:] / np.exp(x[2:].astype(np.float64)) - 1) <= 3e-7 - 1.5e-7 * x[2:]).all()
