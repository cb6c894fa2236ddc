"""Eager mode's quicker ways give what the plain ones do."""

import gc
import weakref

import numpy as np
import pytest
import torch

import hybrid as hy
from benchmarks.training_small_work import SMALL_WORK, tiny_mlp
from hybrid.core import replay
from hybrid.nn import functional as F
from tests.compiler.guarded import assert_close, normal


def test_replayed_steps_have_the_same_bits(monkeypatch):
    def losses():
        replay._replay_for.cache_clear()
        hy.autograd.rules._replay_of.cache_clear()
        step = tiny_mlp(hy)
        return [step().item() for _ in range(12)]

    replayed = losses()
    monkeypatch.setattr(replay, "_CALLS_BEFORE_TRACING", 1000)
    assert replayed == losses()


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_WORK)
def test_the_benchmarks_small_work_follows_pytorch(name):
    assert_close(SMALL_WORK[name](hy)().detach().numpy(), SMALL_WORK[name](torch)())


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("used", [[0, 1, 2], [2, 0]])
def test_unbound_parts_differentiate_twice(used, axis):
    def curvature(lib):
        x = lib.tensor(normal(3, 3), requires_grad=True)
        parts = x.unbind(axis)
        (slope,) = lib.autograd.grad(sum((parts[n] ** 3).sum() * (n + 1) for n in used), x, create_graph=True)
        return lib.autograd.grad(slope.square().sum(), x)[0]

    assert_close(curvature(hy).numpy(), curvature(torch))


@pytest.mark.parametrize("k", [0, 3, 90, 100])
def test_a_compiled_topk_follows_pytorch(k):
    x = normal(90, 100)
    for ours, theirs in zip(hy.tensor(x).topk(k), torch.tensor(x).topk(k), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_the_tape_keeps_no_result_that_no_gradient_reads():
    x, weight = hy.tensor(normal(256, 256)), hy.tensor(normal(256, 256, seed=1), requires_grad=True)
    hidden = F.linear(x, weight)
    expected, storage, output = (hidden > 0).float().T @ x, weakref.ref(hidden._storage), hidden.relu()
    del hidden
    gc.collect(0)
    assert storage() is None
    output.sum().backward()
    assert_close(weight.grad.numpy(), expected.numpy())
