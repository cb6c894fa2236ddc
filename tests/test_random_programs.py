"""Random programs give PyTorch's values and gradients on every path but the GPU's, whose tests are in `gpu/`."""

import pytest

from tests.random_programs.paths import assert_all_right

QUICK = {"eager": 150, "graph": 80, "onnx": 25, "large": 5, "compiled": 5, "jit": 4, "saved": 3}


@pytest.mark.parametrize(("path", "count"), QUICK.items())
def test_a_few(path, count):
    first = 1000 * list(QUICK).index(path)
    assert_all_right(range(first, first + count), path)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "count"), QUICK.items())
def test_many(path, count):
    first = 10_000 * (1 + list(QUICK).index(path))
    assert_all_right(range(first, first + 15 * count), path)
