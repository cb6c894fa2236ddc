"""A program that updates its inputs changes all of them, or none."""

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.kernel.kernels import extent
from hybrid.nn import functional as F
from tests.compiler.guarded import assert_close, normal


def late_gather(state, table, x, picks):
    y = x @ (state := state * 0.9 + 1)
    return state, table - 1, y[picks].sum()


def late_scatter(state, table, x, picks):
    y = x @ (state := state + x.T @ x)
    table = table.clone()
    table[picks] = y[:2]
    return state, table, y.sum()


def computed_index(state, table, x, picks):
    y = x @ (state := state * 2)
    return state, table * 2, table[(y.sum(1)[:2] > 1e9).long() + picks].sum()


def index_from_a_sort(state, table, x, picks):
    y = x @ (state := state * 2)
    return state, table * 2, table[y[0, :2].argsort() // 2 + picks].sum()


def index_of_an_index(state, table, x, picks):
    y = x @ (state := state * 2)
    return state, table * 2, y[hy.tensor([5, 4, 3, 2, 1, 0, 9, 9])[picks]].sum()


def labels(state, table, x, picks):
    return (state := state * 2), table + 1, F.cross_entropy((x @ state)[:2], picks)


@pytest.mark.parametrize("dynamic", [None, [None, None, {0: "rows"}, None]])
@pytest.mark.parametrize(
    "step", [late_gather, late_scatter, computed_index, index_from_a_sort, index_of_an_index, labels]
)
def test_a_failed_check_changes_no_input(step, dynamic):
    state, table, x, picks = normal(6, 6), normal(6, 6, seed=1), normal(6, 6, seed=2), np.array([1, 4])
    program = hy.compile(hy.trace(step, state, table, x, picks, dynamic=dynamic).updating({0: 0, 1: 1}))
    expected = step(*map(hy.tensor, (state, table, x, picks)))
    with pytest.raises(IndexError, match=r"is out of range for a size of 6 \(at "):
        program(state, table, x, np.array([1, 7]))
    np.testing.assert_array_equal([state, table], [normal(6, 6), normal(6, 6, seed=1)])
    total = program(state, table, x, picks)
    for actual, wanted in zip((state, table, total), expected, strict=True):
        assert_close(actual, wanted)


def test_a_check_of_labels_costs_no_copy_of_the_state():
    arrays = normal(6, 6), normal(6, 6), normal(6, 6), np.array([1, 4])
    program = hy.compile(hy.trace(labels, *arrays).updating({0: 0, 1: 1}))
    assert [step for step in program.kernels if "it is state" in step.reasons.values()] == []


WRITES = {
    "one position": "cache[0, :, at] = key",
    "a slice": "cache[:, :, at : at + 1] = key[:, None]",
    "a tensor": "cache[:, :, lib.tensor(at)] = key",
    "each layer": "cache[0][:, at] = key; cache[1][:, lib.tensor(at)] = key * 2",
    "each row": "cache[1, lib.arange(2), lib.tensor([at, at + 2])] = key",
    "from itself": "cache[:, :, at] += cache[:, :, at + 1]",
}


@pytest.mark.parametrize("line", WRITES.values(), ids=WRITES)
def test_a_write_to_a_cache_touches_only_its_own_elements(line):
    cache, expected = hy.tensor(normal(2, 2, 512, 4)), hy.tensor(normal(2, 2, 512, 4))

    def write(cache, key, at):
        exec(line, {"lib": hy, "cache": cache, "key": key, "at": at})

    step = hy.jit(write)
    for at in (3, 0, 7):
        key = hy.tensor(normal(2, 4, seed=at))
        step(cache, key, at), write(expected, key, at)
        np.testing.assert_array_equal(cache, expected)
    for program in step.programs:
        for each in program.kernels:
            loops = [part for part in vars(each.kernel.anchor).values() if isinstance(part, tuple)]
            assert extent(*(variable for part in loops for variable in part)) <= 16
