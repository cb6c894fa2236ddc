"""Branches, loops, sizes from data and state, compiled for the GPU and compared with eager mode on the CPU."""

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from tests.compiler import test_control as on_cpu
from tests.gpu.support import assert_close, counting, floats, spoil_idle_memory

WEIGHTS = hy.tensor(floats(6, 6) / 3)


def branches(x):
    return hy.cond(x.sum() > 0, lambda x: (x[3:] @ WEIGHTS).tanh(), lambda x: x * x.shape[0] ** -0.5, (x,))


def halving(x):
    return hy.while_loop(lambda n, x: x.abs().sum() > 1, lambda n, x: (n + 1, x / 2), (0, x))


def shrinking(x):
    return hy.while_loop(lambda x: x.shape[0] > 2, lambda x: (x[1:] * x.shape[0] ** -0.5 + x[:-1],), (x,))


def growing(x):
    def body(n, x):
        return n + 1, hy.cond(n % 2 == 0, lambda: hy.cat([x, x[x[:, 0] > 0] @ WEIGHTS]), lambda: x + 1)

    return hy.while_loop(lambda n, x: n < 5, body, (0, x))


def captured_size(x):
    scale = hy.tensor(1.0) * x.shape[0] ** 0.5
    return hy.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * scale + x.shape[0] ** 0.5), (0, x))


def masked(x):
    kept = x[x > 0]
    return kept, kept * (kept.shape[0] + 1) ** -0.5, kept.sum()


FUNCTIONS = [shrinking]
SLOW_FUNCTIONS = [branches, masked, halving, growing, captured_size]


@pytest.mark.parametrize("function", [*FUNCTIONS, *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW_FUNCTIONS)])
def test_results_are_those_of_eager_mode(function):
    program = hy.compile(function, floats(5, 6), dynamic=[{0: "rows"}], device="gpu")
    for x in (floats(5, 6) + 1, floats(40, 6), -abs(floats(1, 6)), floats(9, 6) - 1, np.zeros((3, 6), np.float32)):
        spoil_idle_memory()
        assert_close(program(x), function(hy.tensor(x)))
    assert_close(program(hy.tensor(floats(7, 6), device="gpu")), function(hy.tensor(floats(7, 6))))


@pytest.mark.slow
@pytest.mark.parametrize("function", on_cpu.FUNCTIONS)
def test_so_are_those_of_the_functions_that_test_the_cpu(function):
    on_cpu.check(hy.compile(function, on_cpu.INPUTS[0], dynamic=[{0: "rows"}], device="gpu"), function)


@pytest.mark.slow
def test_the_gpus_own_rules_apply_inside_regions():
    layers = [nn.Linear(6, 6).requires_grad_(False) for _ in range(3)]

    def inside(x):
        a, b, c = (layer(x).view(-1, 2, 3) for layer in layers)
        return (a * b + c)[a > 0].sum()

    def function(x):
        return hy.cond(x[0, 0] < 99, inside, hy.sum, (x,))

    program = hy.compile(function, x := floats(4, 6), device="gpu")
    assert_close(program(x), function(hy.tensor(x)))
    assert sum("matmul" in step.name for step in program.kernels) == 1
    assert "scatter by atomics" in program.source("wgsl")


def test_a_condition_counts_only_in_the_branch_that_runs():
    program = hy.compile(
        lambda x: hy.cond(x[0] > 0, lambda: x[4], lambda: x[0]), floats(6), dynamic=[{0: "n"}], device="gpu"
    )
    assert program(np.float32([-1])) == -1
    with pytest.raises((hy.ShapeError, IndexError)):
        program(np.float32([1]))


@pytest.mark.slow
def test_a_recurrent_layer_neither_waits_nor_binds_for_each_turn():
    layer = nn.LSTM(4, 4).requires_grad_(False)
    program = hy.compile(lambda x: layer(x)[0], floats(3, 1, 4), dynamic=[{0: "steps"}], device="gpu")
    program(x := floats(60, 1, 4))
    with counting() as grown:
        result = program(x)
    assert_close(result, layer(hy.tensor(x))[0])
    assert grown["readbacks"] == 1 and grown["bind_groups"] <= len(program.kernels) and grown["pipelines"] == 0


@pytest.mark.slow
def test_float16_inside_regions():
    def function(x):
        def body(n, x):
            return n + 1, hy.cond(n > 0, lambda: x @ WEIGHTS @ WEIGHTS, lambda: x.relu() @ WEIGHTS)

        return hy.while_loop(lambda n, x: n < 3, body, (0, x @ WEIGHTS))[1] @ WEIGHTS

    program = hy.compile(function, x := floats(4, 6), device="gpu", precision="float16")
    assert_close(program(x), function(hy.tensor(x)), 5e-3)
    assert program._executable._executor.planner.halves


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", hy.zeros(3, 4))
        self.register_buffer("at", hy.zeros(1, dtype=hy.int64))

    def forward(self, row):
        self.rows[self.at] = row
        self.at += 1
        return self.rows.sum(0), self.rows.amax(0)


def test_state_stays_on_the_device_and_a_failed_call_leaves_it():
    model = Cache()
    program = hy.compile(model, floats(4), device="gpu")
    for seed in range(3):
        with counting() as grown:
            result = program(row := floats(4, seed=seed))
        assert_close(result, model(hy.tensor(row)))
        assert (type(result[0]), grown["submissions"], grown["readbacks"]) == (np.ndarray, 1, 1)
    with pytest.raises(IndexError):
        program(row)
    assert_close(list(program.state.values()), [model.rows, model.at])


class Patched(nn.Module):
    """Its last lookup may fail, after all writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", hy.tensor(floats(3, 4096, 5)))

    def forward(self, row, at, wanted):
        self.rows[:, at] = row
        self.rows[:, 2:4] = row * 2
        return self.rows[1, wanted]


@pytest.mark.slow
def test_a_patch_of_state_is_made_in_place_and_undone_by_a_fault():
    model, row, at = Patched(), floats(5), np.array([7, 3, 7])
    program = hy.compile(model, row, at, at, device="gpu")
    assert_close(program(row, at, at), model(*map(hy.tensor, (row, at, at))))
    assert sum(each.bytes for each in program.profile(-row, at, at).kernels) < model.rows.numel() / 10
    for indices in ((at, at + 5000), (np.array([3, 5000, 9]), at)):
        with pytest.raises(IndexError):
            program(row + 1, *indices)
    np.testing.assert_array_equal(program.state["rows"], model.rows.numpy())
    assert hy.inspect.compare(program, row + 2, at, at).first is None
    np.testing.assert_array_equal(program.state["rows"], model.rows.numpy())
