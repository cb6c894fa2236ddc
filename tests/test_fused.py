"""Eager operations on large tensors run as cached programs, with the same results."""

import copy
import math
import random

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn
from hybrid.autograd import fused_gradients
from hybrid.core import fused
from hybrid.nn import functional as F
from tests.op_table import BY_NAME, OPS
from tests.peers import assert_close, twins
from tests.test_layers import each_layer, forward_and_backward
from tests.test_operations import each, gradients, inputs
from tests.test_optimizers import OPTIMIZERS, grouped, network, train


def both_ways(compute):
    results = []
    for work in (0, math.inf):
        hy.manual_seed(0)
        with fused.fusing_from(work):
            results.append(compute())
    return results


@pytest.mark.slow
@each([op for op in OPS if op.differentiable])
def test_values_and_gradients_match_numpy(op):
    for sample in op.samples[:3]:
        op.check(*both_ways(lambda sample=sample: gradients(hy, op, sample, "float64")), "float64")
    for sample in op.special:
        op.check(*both_ways(lambda sample=sample: op.eager(op.arrays(sample, "float32"))), "float32")


@pytest.mark.slow
@each_layer
def test_every_layer_matches_numpy(layer):
    original = layer.make(nn).double()

    def results():
        module = copy.deepcopy(original)
        return [each for mode in (True, False) for each in forward_and_backward(hy, layer, module.train(mode))]

    for pair in zip(*both_ways(results), strict=True):
        assert_close(*pair)


def test_dropout_matches_numpy():
    def results():
        x = hy.ones(3, 5, 2, 2, requires_grad=True)
        y = F.dropout2d(F.dropout(x, 0.3), 0.2, inplace=True)
        return y, hy.autograd.grad(y.square().sum(), x)[0]

    for pair in zip(*both_ways(results), strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize(("name", "options"), [OPTIMIZERS[1], OPTIMIZERS[4]])
def test_optimizer_matches_numpy(name, options):
    def trained():
        model = network(hy).double()
        train(hy, model, grouped(hy, model, name, options), range(3))
        return list(model.parameters())

    for pair in zip(*both_ways(trained), strict=True):
        assert_close(*pair)


def test_random_draws_match_numpy():
    for pair in zip(*both_ways(lambda: [hy.rand(5, 7), hy.randint(1000, (33,)), hy.randn(40)]), strict=True):
        assert_close(*pair, 1e-5)


def test_second_derivatives_with_one_tensor_in_two_places():
    def curvature():
        x, _ = inputs(hy, BY_NAME["mse_loss"], [(3, 3), ()], "float64")
        (slope,) = hy.autograd.grad(F.gelu(x @ x).sum(), x, create_graph=True)
        return hy.autograd.grad(slope.square().sum(), x)[0]

    assert_close(*both_ways(curvature))


def test_only_what_the_gradient_reads_must_stay_unchanged():
    def gradient():
        x, frozen = hy.randn(4, 3, requires_grad=True), nn.Linear(3, 3).requires_grad_(False)
        hidden = x * 2
        output = F.leaky_relu(F.relu(frozen(hidden), inplace=True) - 0.1, inplace=True)
        hidden += 1
        output += hidden
        return hy.autograd.grad(output.square().sum(), x)[0]

    assert_close(*both_ways(gradient), 1e-5)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)], lambda n: (n, n + 20, 8)),
        (lambda: [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.MaxPool2d(2)], lambda n: (n, 3, 4 * n + 21, 9 * n)),
    ],
)
@pytest.mark.slow
def test_new_sizes_compile_nothing(layers, shape):
    model = nn.Sequential(*layers())

    def programs_after(sizes):
        with fused.fusing_from(0):
            for size in sizes:
                model(hy.ones(shape(size))).sum().backward()
        return fused._forward.cache_info().misses + fused_gradients._backward.cache_info().misses

    assert programs_after([17]) == programs_after(range(18, 24))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_and_pools_match_pytorch_at_several_sizes(seed):
    pick = random.Random(seed).choice
    kernel, stride, dilation = ((pick([1, 2, 3]), pick([1, 2, 3])) for _ in range(3))
    groups, width, ceil_mode = pick([1, 2, 16]), pick([16, 32]), pick([False, True])
    padding, pool = (pick([0, 1, 3]), pick([0, 2])), (pick([2, 3]), pick([1, 2, 3]), pick([0, 1]))
    ours, theirs = twins(
        lambda lib: lib.nn.Sequential(
            lib.nn.Conv2d(16, width, kernel, stride, padding, dilation, groups),
            lib.nn.MaxPool2d(*pool, ceil_mode=ceil_mode),
            lib.nn.ConvTranspose2d(width, 16, kernel, stride, groups=groups, dilation=dilation),
            lib.nn.AvgPool2d(*pool, ceil_mode=ceil_mode, count_include_pad=seed % 2 == 0),
        )
    )

    def results(lib, model, shape):
        x = lib.tensor(np.random.default_rng(0).standard_normal(shape), requires_grad=True)
        y = model(x)
        return y, *lib.autograd.grad(y.sin().sum(), [x, *model.parameters()])

    for shape in [(2, 16, 29, 35), (3, 16, 30, 37), (2, 16, 31, 39)]:
        with fused.fusing_from(0):
            for pair in zip(results(hy, ours, shape), results(torch, theirs, shape), strict=True):
                assert_close(*pair, 1e-9)


def test_errors_show_the_real_sizes():
    with pytest.raises(hy.ShapeError, match=r"\[300, 200\] and \[100, 400\]"):
        hy.ones(300, 200) @ hy.ones(100, 400)
    with pytest.raises(IndexError, match="index 9 is out of range for a size of 4"):
        F.embedding(hy.tensor(np.full(500, 9)), hy.ones(4, 100))
