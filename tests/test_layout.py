"""A write reaches the same tensors as in PyTorch, however the elements lie and wherever the code runs."""

import copy
import math
import random

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.core import fused
from hybrid.ir.graph.interpreter import interpret
from tests.op_table import OPS, F, assigned, listed
from tests.peers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def shuffled(lib, array, rng):
    """A tensor of the array's elements, with its axes in some order in memory."""
    axes = list(range(array.ndim))
    order = rng.choice([axes, rng.sample(axes, len(axes)), [0, 2, 3, 1] if len(axes) == 4 else axes[::-1]])
    return lib.tensor(array.transpose(order).copy()).permute(tuple(np.argsort(order).tolist()))


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_results_have_pytorchs_strides(op):
    def strides(lib, arrays, seed):
        rng = random.Random(seed)
        results = listed(op.on(lib)(*(shuffled(lib, each, rng) for each in arrays)))
        return [[x.stride(axis) for axis in range(x.ndim) if x.shape[axis] > 1] for x in results if x.numel()]

    with fused.fusing_from(math.inf):
        for sample in op.samples[:3]:
            arrays = op.arrays(sample, op.dtypes[0])
            for seed in range(3):
                assert strides(hy, arrays, seed) == strides(torch, arrays, seed)


@pytest.mark.parametrize("equation", ["ai,bi->ba", "ai,bi->ab", "aij,bi->ba", "abi,aci->cab", "d,ecd->de", "eca,a->ac"])
def test_a_product_by_einsum_has_pytorchs_strides(equation):
    shapes = [[3] * len(term) for term in equation.partition("->")[0].split(",")]
    assert (
        hy.einsum(equation, *map(hy.ones, shapes)).stride() == torch.einsum(equation, *map(torch.ones, shapes)).stride()
    )


def test_a_new_axis_has_pytorchs_stride():
    def strides(lib):
        row = lib.ones(6)[::2][None]
        return row.stride(), (row.expand(2, 1, 3).permute(1, 0, 2) + 0).stride()

    assert strides(hy) == strides(torch)


TURNED = {
    "unsqueeze": lambda lib: lib.ones(1, 2, 4).permute(2, 0, 1)[..., 0].unsqueeze(-2),
    "None": lambda lib: lib.ones(3, 1, 1).transpose(2, 0)[None],
    "squeeze": lambda lib: lib.ones(3, 1, 1, 2).permute(1, 3, 2, 0).squeeze(0),
    "einsum": lambda lib: lib.einsum("i...->...i", lib.ones(1, 5, 1)),
    "index": lambda lib: lib.ones(4, 1, 2).permute(1, 2, 0)[:, [1, 0]],
    "stack": lambda lib: lib.stack([lib.ones(2, 2, 2).mT] * 2, 2),
}


@pytest.mark.parametrize("make", TURNED.values(), ids=TURNED)
def test_axes_of_size_1_in_a_turned_tensor_have_pytorchs_strides(make):
    assert make(hy).stride() == make(torch).stride()


def writing(make, through):
    def function(lib, x):
        y = make(lib, x)
        through(lib, y).fill_(-1)
        return y

    return function


def convolved(lib, x):
    return F(lib).conv2d(x.expand(2, 3, -1, -1), lib.ones(4, 3, 2, 2))


WRITES = {
    "diagonal": writing(lambda lib, x: x @ x.T, lambda lib, y: y.diagonal()),
    "diagonal of a transpose": writing(lambda lib, x: x @ x.T, lambda lib, y: y.T[1:].diagonal(1)[1:]),
    "einsum": writing(lambda lib, x: x @ x.T, lambda lib, y: lib.einsum("ii->i", y)),
    "convolution": writing(convolved, lambda lib, y: y.flatten(1)[:, 0]),
    "after a convolution": writing(lambda lib, x: convolved(lib, x).relu() + 1, lambda lib, y: y.reshape(-1)[::2]),
    "pooling": writing(lambda lib, x: F(lib).max_pool2d(convolved(lib, x), 2), lambda lib, y: y.contiguous()[0]),
    "whole slice": writing(lambda lib, x: F(lib).max_pool1d(x.T, 2, 1)[...], lambda lib, y: y.reshape(-1)[0]),
    "turned result": writing(lambda lib, x: x.t() * 2, lambda lib, y: y.flatten()[0]),
    "turned clone": writing(lambda lib, x: x.t().clone(), lambda lib, y: y.contiguous()),
    "turned back": writing(lambda lib, x: x.t().exp(), lambda lib, y: y.t().flatten()[1]),
    "joined": writing(lambda lib, x: lib.cat([x.t(), x.t()]), lambda lib, y: y.flatten()[1]),
    "idle expand": writing(lambda lib, x: x * 1, lambda lib, y: y.expand(1, -1, -1)[0, 0]),
}


def traced(function, x):
    return hy.tensor(interpret(hy.trace(function, x[:4], dynamic=[{0: "n"}]), [x.numpy()])[0])


@pytest.mark.parametrize("run", [lambda function, x: function(x), traced], ids=["eager", "traced"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_what_it_does_in_pytorch(name, run):
    values = np.arange(15, dtype=np.float32).reshape(5, 3) / 8
    ours = run(lambda x: WRITES[name](hy, x), hy.tensor(values))
    assert_close(ours, WRITES[name](torch, torch.tensor(values)), 1e-6)


def test_an_array_of_a_large_convolution_shares_its_memory():
    y = hy.nn.functional.conv2d(hy.ones(2, 16, 32, 32), hy.ones(16, 16, 3, 3))
    flat = y.flatten(1)
    assert y.is_contiguous() and flat[0, 1] == 144
    whole = y.numpy()
    flat.numpy()[0, 1] = -1
    flat[0, 2] = -2
    assert y[0, 0, 0, :4].tolist() == whole[0, 0, 0, :4].tolist() == [144, -1, -2, 144]


def test_a_view_that_no_strides_describe_loses_no_write():
    source = np.zeros((2, 3))
    flat = hy.from_numpy(source).T.view(-1)
    source[0, 1] = 1
    assert flat.tolist() == [0, 0, 1, 0, 0, 0]
    flat[1] = 2
    assert source.tolist() == [[0, 1, 0], [2, 0, 0]]
    with pytest.raises(ValueError, match="read-only"):
        flat.numpy()[0] = 3


def test_a_size_at_which_a_copy_would_be_a_view_is_refused_only_if_that_shows():
    def function(x):
        y = x * 1
        flat = y.mT.flatten(1).zero_()
        return y, flat

    def run(function, *shape):
        graph = hy.trace(function, hy.ones(4, 5, 3), dynamic=[{0: "batch", 1: "length"}])
        return interpret(graph, [np.ones(shape, np.float32)])[0]

    assert run(function, 1, 2, 3).all()
    assert not run(lambda x: function(x)[1], 2, 1, 3).any()
    with pytest.raises(hy.ShapeError, match="whether reshape or contiguous copies"):
        run(function, 2, 1, 3)


def test_a_dynamic_size_of_1_can_close_the_gaps_of_a_column():
    def function(x):
        y = x + 1
        column = y[:, 0].contiguous()
        y.zero_()
        return column

    program = hy.compile(function, hy.ones(3, 4), dynamic=[{1: "n"}])
    assert program(np.ones((3, 2), np.float32)).tolist() == [2, 2, 2]
    with pytest.raises(hy.ShapeError, match="whether reshape or contiguous copies"):
        program(np.ones((3, 1), np.float32))


def test_writing_nothing_by_index_to_an_expanded_tensor():
    x = hy.ones(3)
    x.expand(2, 3)[:, :0][[0, 1]] = 5
    assert x.tolist() == [1, 1, 1]


def test_a_gradient_lies_as_its_leaf():
    x = hy.ones(3, 2, requires_grad=True)
    (x.T * 2).contiguous().sum().backward()
    x.grad.flatten().zero_()
    assert not x.grad.any()


@pytest.mark.parametrize(
    "key", [True, False, np.True_, (0, True), (True, [1, 0]), (slice(None), False), (True, ..., True), (1, None, True)]
)
def test_true_and_false_are_masks_over_a_new_axis(key):
    def results(lib):
        x, part = lib.arange(6).view(2, 3), bool(key) if isinstance(key, np.bool_) and lib is torch else key
        x[part].zero_()  # a copy
        return x[part], assigned(x, part, 9), x[lib.tensor(True)], assigned(x, lib.tensor(False), 9)

    for pair in zip(results(hy), results(torch), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("dim", range(5))
def test_stacked_images_keep_their_channels_last(dim):
    ours, theirs = (lib.stack([lib.ones(2, 3, 4, 5).permute(0, 3, 1, 2)] * 2, dim) for lib in (hy, torch))
    assert ours.stride() == theirs.stride()


def test_copies_share_what_they_do_in_pytorch():
    def results(lib):
        x, leaf = lib.arange(6.0), lib.ones(2, requires_grad=True)
        leaf.sum().backward()
        (whole, part, other), shallow = copy.deepcopy([x, x[2:4], leaf]), copy.copy(x)
        part += 10
        shallow[0] = -1
        other.grad.add_(1)
        return x, whole, other.grad, leaf.grad

    for pair in zip(results(hy), results(torch), strict=True):
        assert_close(*pair)
