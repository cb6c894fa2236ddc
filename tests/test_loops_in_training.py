"""Recurrent layers and long attention: their gradients are loops, in eager mode and under `jit`."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn
from hybrid.autograd import long_attention
from hybrid.nn import functional as F
from tests.peers import assert_close, copy_weights, flattened

slow = pytest.mark.slow
WRAPS = [pytest.param(lambda function: function, id="eager", marks=slow), pytest.param(hy.jit, id="jit")]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def twins(name, **options):
    theirs, ours = (getattr(each, name)(5, 6, **options) for each in (torch.nn, nn))
    copy_weights(theirs, ours)
    return ours, theirs


def with_gradients(lib, results, leaves, **options):
    loss = sum((each * each.detach().cos()).sum() for each in results)
    return [*(each.detach() for each in results), *lib.autograd.grad(loss, leaves, **options)]


def assert_all_close(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {}),
        pytest.param("LSTM", {"num_layers": 2, "bidirectional": True, "bias": False}, marks=slow),
        pytest.param("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, marks=slow),
        pytest.param("RNN", {"nonlinearity": "relu"}, marks=slow),
    ],
)
def test_recurrent_layers_match_pytorch(wrap, name, options):
    ours, theirs = twins(name, **options)
    x = normal(11, 9, 5)
    starts = normal(2, len(theirs.all_weights), 11 if theirs.batch_first else 9, 6)[: 1 + (name == "LSTM")]

    def run(lib, layer, x, *starts):
        leaves = [each.clone().requires_grad_() for each in (x, *starts)]
        results = layer(leaves[0], tuple(leaves[1:]) if name == "LSTM" else leaves[1])
        return with_gradients(lib, flattened(results), [*leaves, *layer.parameters()])

    found = wrap(run)(hy, ours, *map(hy.tensor, (x, *starts)))
    assert_all_close(found, run(torch, theirs, *map(torch.tensor, (x, *starts))))


def test_a_projecting_lstm_matches_pytorch():
    def run(lib, layer):
        return with_gradients(lib, flattened(layer(lib.tensor(normal(3, 2, 5)))), list(layer.parameters()))

    ours, theirs = twins("LSTM", num_layers=2, bidirectional=True, proj_size=2)
    assert_all_close(run(hy, ours), run(torch, theirs))


def test_a_recurrent_gradient_has_a_gradient():
    def run(lib, layer):
        x = lib.tensor(normal(3, 2, 5), requires_grad=True)
        *_, slope = with_gradients(lib, [layer(x)[0]], [x], create_graph=True)
        return with_gradients(lib, [slope], [x, *layer.parameters()])

    ours, theirs = twins("GRU")
    assert_all_close(run(hy, ours), run(torch, theirs))


@slow
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_packed_sequences_match_pytorch(wrap, name):
    def run(lib, layer, x):
        x = x.clone().requires_grad_()
        output, last = layer(lib.nn.utils.rnn.pack_padded_sequence(x, [4, 10, 1, 7], enforce_sorted=False))
        return with_gradients(lib, [output.data, *flattened([last])], [x, *layer.parameters()])

    (ours, theirs), x = twins(name, bidirectional=True), normal(10, 4, 5)
    assert_all_close(wrap(run)(hy, ours, hy.tensor(x)), run(torch, theirs, torch.tensor(x)))


@slow
def test_a_step_has_as_many_kernels_at_any_length():
    layer = nn.LSTM(5, 6)
    step = hy.jit(lambda x: hy.autograd.grad(layer(x)[0].sum(), list(layer.parameters())), dynamic=False)
    step(hy.ones(3, 2, 5)), step(hy.ones(500, 2, 5))
    short, long = (len(program.kernels) for program in step.programs)
    assert long <= short + 2 < 40  # a long sum takes two kernels


HIDDEN = normal(200, 50) > -0.5
HIDDEN[7] = False
ATTENTION = {
    "causal": ({"is_causal": True}, None, 4),
    "rows without keys": ({}, HIDDEN, 4),
    "padding and groups": ({"enable_gqa": True, "scale": 0.3}, normal(2, 1, 1, 50) > -1, 2),
    "a bias that learns": ({}, normal(4, 200, 50), 4),
    "a bias for each key, and one head of keys": ({}, normal(1, 50), 1),
}


@slow
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_in_blocks_matches_pytorch(wrap, case, monkeypatch):
    monkeypatch.setattr(long_attention, "_LEAST_SCORES", 0)
    options, mask, heads = ATTENTION[case]
    arrays = [normal(2, 4, 200, 8), normal(2, heads, 50, 8), normal(2, heads, 50, 3), *([] if mask is None else [mask])]

    def run(lib, *operands):
        operands = [each.clone().requires_grad_(each.is_floating_point()) for each in operands]
        mixed = lib.nn.functional.scaled_dot_product_attention(*operands, **options)
        assert lib is torch or mixed.grad_fn.name == "LongAttention"
        return with_gradients(lib, [mixed], [each for each in operands if each.requires_grad])

    assert_all_close(wrap(run)(hy, *map(hy.tensor, arrays)), run(torch, *map(torch.tensor, arrays)))


def test_attention_in_blocks_has_a_second_gradient(monkeypatch):
    def run():
        query, key = (hy.tensor(normal(rows, 2), requires_grad=True) for rows in (200, 3))
        mixed = F.scaled_dot_product_attention(query, key, key, hy.tensor([0.0, 1.0, -1.0]), is_causal=True)
        return with_gradients(hy, with_gradients(hy, [mixed], [query, key], create_graph=True)[1:], [query, key])

    expected = run()
    monkeypatch.setattr(long_attention, "_LEAST_SCORES", 0)
    assert_all_close(run(), expected)


GROWTH = """
import pathlib, re, hybrid as hy

def step(query, key, mask):
    attention = hy.nn.functional.scaled_dot_product_attention
    attention(query, key, key, mask, is_causal=True, enable_gqa=True).square().sum().backward()

def peak_after(step, length):
    step(*(hy.randn(1, heads, length, 32).requires_grad_() for heads in (4, 2)), hy.arange(length) % 7 != 3)
    return int(re.search("VmHWM:(.*)kB", pathlib.Path("/proc/self/status").read_text())[1])

step = {}(step)
print(-peak_after(step, 800) + peak_after(step, 4096))
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("wrap", ["", "hy.jit"])
def test_the_gradient_of_long_attention_takes_little_memory(wrap):
    assert int(subprocess.check_output([sys.executable, "-c", GROWTH.format(wrap)])) < 60_000
