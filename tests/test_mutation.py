"""Random programs of views and writes in place give PyTorch's values and gradients, eager and compiled."""

import random

import numpy as np
import pytest
import torch

import hybrid as hy
from tests.peers import assert_close, flattened

# Each keeps a matrix a matrix.
VIEWS = [
    lambda x: x.t(),
    lambda x: x[1:] if len(x) > 1 else x,
    lambda x: x[:, ::2],
    lambda x: x[-1][None],
    lambda x: x.chunk(2, 1)[-1],
    lambda x: x.diagonal()[:, None],
    lambda x: x.unsqueeze(0).permute(2, 0, 1)[:, 0],
]
FRESH = [lambda x: x * 2, lambda x: x.clone().sin(), lambda x: x.flip(0), lambda x: x[[0, -1]], lambda x: x.t().clone()]
WRITES = [
    lambda x, y: x.add_(y.sum()),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.clamp_(max=1.25),
    lambda x, y: x.copy_(y.mean() + 0 * x.detach()),
    lambda x, y: x.__setitem__((0, slice(None)), y[0, 0].clone()),
    lambda x, y: x.__setitem__(([-1], [0]), y.sum()),
    lambda x, y: x.masked_fill_(x > 0.75, -1.0),
    lambda x, y: x.sub_(x.clone().cos()),
]


def program(seed, leaf, state):
    """`state` outlives the program, and takes part in it."""
    rng, pool = random.Random(seed), [leaf * 1, leaf * leaf, state]
    for _ in range(14):
        x, y, kind = rng.choice(pool), rng.choice(pool), rng.random()
        if kind < 0.6:
            pool.append(rng.choice(VIEWS if kind < 0.45 else FRESH)(x))
        else:
            rng.choice(WRITES)(x, y)
    sum((each * each).sum() * weight for weight, each in enumerate(pool, 1)).backward()
    return pool


def outcome(lib, seed, wrap=lambda function: function):
    values = np.random.default_rng(seed).standard_normal((2, 4, 5))
    leaf, state = lib.tensor(values[0], requires_grad=True), lib.tensor(values[1])
    return flattened([wrap(program)(seed, leaf, state), leaf.grad, state])


def compare(seed, **options):
    try:
        expected = outcome(torch, seed)
    except RuntimeError:  # PyTorch refuses some writes, such as those through one of several outputs
        return False
    for pair in zip(outcome(hy, seed, **options), expected, strict=True):
        assert_close(*pair)
    return True


def test_eager():
    assert sum(map(compare, range(150))) > 50


@pytest.mark.slow
def test_compiled():
    assert sum(compare(seed, wrap=hy.jit) for seed in range(60)) > 20
