"""Branches, loops and sizes from data as users write them, beside PyTorch's own `cond` and `while_loop`."""

import numpy as np
import pytest
import torch

import hybrid as hy
from tests.compiler.guarded import assert_close, normal
from tests.compiler.test_state import assert_follows, cache, holder, listed

INPUTS = [normal(rows, 4) for rows in (5, 3, 1, 0)]
SELECTIONS = [
    "x[x.sum() > 0]",
    "x[lib.where(x > 0)]",
    "x[x > 1].roll(2)",
    "x[: (x > 0).sum() - 7]",
    "x[-(x > 1).sum() :: 2]",
    "lib.arange((x > 0).sum()) + lib.ones((x > 0).sum())",
    "x.flatten().topk((x > 0).sum()).values",
    "x * (x.shape[0] > 2) + ((x.shape[0] > 1) + (x.shape[0] < 4))",
    "(x > 0) & ((x.shape[0] < 2) | (x.shape[0] > 4))",
]
CONTROL = [
    "lib.cond((x.shape[0] > 1) & (x.sum() < 9), lambda a: a.sum(0), lambda a: a.cos().sum(0), (x,))",
    "lib.cond((x > 1).any(), lambda a: {'y': a * 2}, lambda a: {'y': -a}, (x,))['y']",
    "lib.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, a * i + 1), (lib.tensor(0), x))[1]",
    "lib.while_loop(lambda a: a.abs().sum() > 1, lambda a: (a / 2,), [x])[0]",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("text", [*SELECTIONS, *(pytest.param(each, marks=pytest.mark.slow) for each in CONTROL)])
def test_it_gives_pytorchs_result(text):
    theirs, ours = (eval(f"lambda x: {text}", {"lib": lib}) for lib in (torch, hy))
    program, step = hy.compile(ours, INPUTS[0], dynamic=[{0: "rows"}]), hy.jit(ours)
    for x in INPUTS[::2] if text in CONTROL else INPUTS:  # PyTorch compiles those for each size, and fails at 0
        for run in (ours, program, step)[: 3 if x is INPUTS[0] else 2]:
            assert_close(run(hy.tensor(x)).numpy(), theirs(torch.tensor(x)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "lines",
    [
        "m.a = hy.cond(m.at % 2 == 0, lambda: m.b + x, lambda: m.a * 0.5); m.at += 1; m.a, m.b = m.b, m.a; m.a + x",
        "m.at += 1; m.a.copy_(hy.while_loop(lambda i, a: i < m.at, lambda i, a: (i + 1, a / 2 + m.a), (0, x))[1]); x",
        "y = hy.cond(x.sum() > 0, lambda: m.a, lambda: m.b[1:]); m.a += x; m.b *= 0.5; y",
        "m.a = hy.cat([m.a, x[x[:, 0] > 0]])[-2:]; m.a[x > 0] += 1; m.a",
    ],
)
def test_with_state(lines, device):
    assert_follows(holder(lines), [normal(2, 3, seed=seed) for seed in range(5)], device)


def test_a_cache_takes_chunks_until_it_is_full():
    lines = "m.a[:, m.at : m.at + x.shape[1]] = x; m.at += x.shape[1]; m.a[:, : m.at].cumsum(1)"
    chunks = [normal(2, length) for length in (2, 1, 4)]
    program = assert_follows(holder(lines, a=hy.zeros(2, 8)), chunks, dynamic=[{1: "length"}])
    before = listed(program)
    with pytest.raises(hy.ShapeError):
        program(normal(2, 7))
    assert listed(program) == before


def test_a_loop_that_fails_leaves_the_state_whole():
    module = cache()
    fill = module.act

    def act(m, x):
        filled = fill(m, x)
        return hy.while_loop(lambda i, y: i < x.sum(), lambda i, y: (i + 1, y + filled[i]), (0, x))[1]

    module.act = act
    program = hy.compile(module, normal(2, 3))
    before = listed(program)
    with pytest.raises(hy.OutOfRangeError):
        program(np.ones((2, 3), "f"))
    assert listed(program) == before


def test_each_turn_draws_anew():
    def inner(i, rows):
        return i + 1, hy.cat([rows, hy.cond(i >= 0, lambda: hy.randn(1, 4000), lambda: hy.zeros(1, 4000))])

    def outer(j, rows):
        return j + 1, hy.while_loop(lambda i, _: i < 3, inner, (0, rows))[1]

    hy.manual_seed(0)
    program = hy.compile(lambda x: hy.while_loop(lambda j, _: j < 2, outer, (0, x))[1], empty := hy.zeros(0, 4000))
    rows = np.concatenate([program(empty).numpy(), program(empty).numpy()])
    assert np.abs(np.corrcoef(rows) - np.eye(12)).max() < 0.07 and np.abs(rows.std(1) - 1).max() < 0.05
