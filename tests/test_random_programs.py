"""Random programs give PyTorch's values and gradients on every path but the GPU's, whose tests are in `gpu/`."""

import pytest

import hybrid as hy
from tests.random_programs.paths import assert_all_right

QUICK = {"eager": 150, "graph": 80, "onnx": 25, "large": 5, "compiled": 5, "jit": 4, "saved": 3}


@pytest.mark.parametrize(("path", "count"), QUICK.items())
def test_a_few(path, count):
    first = 1000 * list(QUICK).index(path)
    assert_all_right(range(first, first + count), path)


def test_two_operands_do_not_turn_each_other_for_ever():
    def function(x):
        images = hy.nn.functional.conv2d(x, hy.ones(2, 3, 2, 2)).expand(2, 2, 2, 2, 2)
        return hy.cat([images, images.transpose(2, 0)], -1)

    x = hy.arange(54.0).view(2, 3, 3, 3)
    assert hy.compile(function, x)(x.numpy()).tolist() == function(x).tolist()


def test_a_write_that_depends_on_an_einsum_of_one_term_is_refused():
    def function(a, b):
        y = hy.einsum("ri,bri->br", a, b) + 1
        y.flatten()[0] = 0
        return y

    program = hy.compile(function, hy.ones(4, 3), hy.ones(2, 4, 3), dynamic=[{1: "n"}, {2: "n"}])
    a, b = hy.ones(4, 2), hy.ones(2, 4, 2)
    assert program(a.numpy(), b.numpy()).tolist() == function(a, b).tolist()
    with pytest.raises(hy.ShapeError, match="whether reshape or contiguous copies"):
        program(a[:, :1].numpy(), b[..., :1].numpy())


def test_a_slice_bound_that_is_negative_at_all_but_the_least_sizes():
    program = hy.compile(lambda x: x[1 - x.shape[0] :] * 2, hy.ones(4), dynamic=[{0: "n"}])
    assert program(hy.arange(5.0).numpy()).tolist() == [2, 4, 6, 8]
    with pytest.raises(hy.ShapeError, match="must be negative"):
        program(hy.ones(1).numpy())


@pytest.mark.slow
@pytest.mark.parametrize(("path", "count"), QUICK.items())
def test_many(path, count):
    first = 10_000 * (1 + list(QUICK).index(path))
    assert_all_right(range(first, first + 15 * count), path)
