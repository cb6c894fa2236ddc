"""Loops over tensors cost in proportion to what they touch. Work is counted, not timed."""

import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.autograd import fused_gradients
from hybrid.core import fused
from hybrid.core.storage import Storage
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from hybrid.nn import functional as F
from tests.peers import assert_close


def filled(lib, w, count):
    y = lib.zeros(count, len(w))
    for row in range(count):
        y[row] = w * 2
    return y


def accumulated(lib, w, count):
    y = lib.zeros(count, len(w))
    for row in range(1, count):
        y[row] += y[row - 1] + w
    return y


def filled_by_index(lib, w, count):
    y = lib.zeros(count, len(w))
    for row in range(count):
        y[[row, 0]] = w * row
    return y


def shrinking(lib, w, count):
    x = y = w.repeat(count + 2, 1)
    for _ in range(count):
        x = x[1:]
        x[0] = 2
    return y


def shrinking_sideways(lib, w, count):
    x = y = w.repeat(count + 2, 1)
    for _ in range(count):
        x = x.t()[:, 1:].t()
        x[0] = w * 3
    return y


def restacked(lib, w, count):
    return lib.stack([part + 1 for part in lib.stack([w * number for number in range(count)]).unbind()])


LOOPS = [filled, accumulated, filled_by_index, shrinking, shrinking_sideways, restacked]


def trained(lib, loop, count, width=4):
    w = lib.ones(width, requires_grad=True)
    y = loop(lib, w, count)
    return y, *lib.autograd.grad(y, w, lib.arange(1.0, len(y) + 1)[:, None].expand_as(y))


def calls(action, *arguments):
    with cProfile.Profile() as profile:
        action(*arguments)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_makes_calls_in_proportion_to_its_turns(loop):
    for pair in zip(trained(hy, loop, 7), trained(torch, loop, 7), strict=True):
        assert_close(*pair)
    assert calls(trained, hy, loop, 100) < 4.5 * calls(trained, hy, loop, 25)


@pytest.mark.parametrize("loop", [shrinking, shrinking_sideways, restacked])
def test_planning_a_loop_makes_calls_in_proportion_to_its_turns(loop):
    def planned(count):
        fuse(lower(hy.trace(lambda w: loop(hy, w, count), hy.ones(4))))

    assert calls(planned, 128) < 4.5 * calls(planned, 32)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_makes_elements_in_proportion_to_its_turns(loop, monkeypatch):
    made, start = [], Storage.__init__

    def counting(storage, data, *others):
        made.append(data.size if isinstance(data, np.ndarray) and data.flags.owndata else 0)
        start(storage, data, *others)

    monkeypatch.setattr(Storage, "__init__", counting)
    trained(hy, loop, 100, 16)
    assert 100 * 16 <= sum(made) < 30 * 100 * 16


ROWS = hy.arange(32) * 999


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.__setitem__(ROWS, hy.ones(32, 4)),
        lambda x: x.__setitem__((ROWS, ROWS % 4), 1),
        lambda x: x.T.__setitem__((slice(None), ROWS), x.T[:, ROWS] + 1),
        lambda x: x.scatter_(0, ROWS[:, None], 1),
        lambda x: x.scatter_add_(0, ROWS[:, None], hy.ones(32, 1)),
    ],
)
def test_a_write_by_index_does_not_copy_the_tensor(action):
    buffer = hy.zeros(250_000, 4)
    tracemalloc.start()
    action(buffer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 and buffer[ROWS].amax(1).min() == 1 and buffer.sum() == buffer[ROWS].sum()


SETTINGS = {
    "leaky_relu": lambda F, x, number: F.leaky_relu(x, number),
    "elu": lambda F, x, number: F.elu(x, number),
    "hardtanh": lambda F, x, number: F.hardtanh(x, -number, 2 * number),
    "softplus": lambda F, x, number: F.softplus(x, number, number),
    "attention": lambda F, x, number: F.scaled_dot_product_attention(x, x, x, scale=number),
    "layer_norm": lambda F, x, number: F.layer_norm(x, [4], eps=number),
    "rms_norm": lambda F, x, number: F.rms_norm(x, [4], eps=number),
    "group_norm": lambda F, x, number: F.group_norm(x, 1, eps=number),
    "batch_norm": lambda F, x, number: F.batch_norm(x, None, None, training=True, eps=number),
    "cross_entropy": lambda F, x, number: F.cross_entropy(
        x, x.argmax(1), label_smoothing=number, ignore_index=int(number * 10)
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_new_numbers_compile_nothing(name):
    def results(lib, functional, number):
        x = lib.linspace(-2, 3, 24).sin().view(2, 3, 4).requires_grad_()
        y = SETTINGS[name](functional, x, number)
        return y, *lib.autograd.grad(y.exp().sum(), x)

    def programs_after(numbers):
        for number in numbers:
            with fused.fusing_from(0):
                ours = results(hy, F, number)
            for pair in zip(ours, results(torch, torch.nn.functional, number), strict=True):
                assert_close(*pair, 1e-5)
        return fused._forward.cache_info().misses + fused_gradients._backward.cache_info().misses

    assert programs_after([0.05]) == programs_after([0.15, 0.25, 0.9])
