"""The benchmark's training workloads follow PyTorch's losses, eager and compiled, in flat memory."""

import gc
import sys

import numpy as np
import pytest
import torch

import hybrid as hy
from benchmarks.training_models import WORKLOADS, build, make_step
from tests.peers import copy_weights

pytestmark = pytest.mark.slow
each_mode = pytest.mark.parametrize("wrap", [lambda step: step, hy.jit], ids=["eager", "jit"])


@each_mode
@pytest.mark.parametrize("name", WORKLOADS)
def test_losses_follow_pytorch(name, wrap):
    torch.manual_seed(0)
    (ours, x, y), (theirs, _, _) = build(name, hy), build(name, torch)
    copy_weights(theirs, ours)
    steps = {hy: wrap(make_step(hy, ours)), torch: make_step(torch, theirs)}
    losses = [[step(lib.tensor(x), lib.tensor(y)).item() for _ in range(10)] for lib, step in steps.items()]
    np.testing.assert_allclose(*losses, rtol=2e-3)
    assert losses[0][-1] < 0.8 * losses[0][0]


@each_mode
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_ten_thousand_steps(wrap):
    model, x, y = build("mlp", hy)
    step, x, y = wrap(make_step(hy, model)), hy.tensor(x[:8]), hy.tensor(y[:8])

    def usage_after(count):
        for _ in range(count):
            step(x, y)
        gc.collect()
        with open("/proc/self/statm") as file:
            return np.array([int(file.read().split()[1]) * 4096, sys.getallocatedblocks()])

    before = usage_after(200)
    grown_bytes, grown_objects = usage_after(10_000) - before
    assert grown_bytes < 4 << 20 and grown_objects < 1000
