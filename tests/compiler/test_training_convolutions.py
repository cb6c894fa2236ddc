"""Winograd's method with live weights, and for their gradient, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.codegen.cpu.schedules.filter_gradient import FilterGradientSchedule
from hybrid.codegen.cpu.schedules.live_winograd import LiveWinogradSchedule
from tests.compiler.guarded import ISAS, assert_close, normal, run_guarded

pytestmark = pytest.mark.parametrize("isa", [ISAS[0], *(pytest.param(isa, marks=pytest.mark.slow) for isa in ISAS[1:])])


def with_gradients(lib, padding):
    def run(x, weight, seed):
        with lib.enable_grad():
            x, weight = (each.detach().requires_grad_() for each in (x, weight))
            y = lib.nn.functional.conv2d(x, weight, padding=padding)
            return y.detach(), *lib.autograd.grad(y, (x, weight), seed)

    return run


def operands(images, channels, columns, height, width, padding):
    outputs = (images, columns, height + 2 * padding - 2, width + 2 * padding - 2)
    return normal(images, channels, height, width), normal(columns, channels, 3, 3), normal(*outputs, seed=1)


def compiled(arrays, padding, isa, **options):
    program = hy.compile(with_gradients(hy, padding), *arrays, isa=isa, **options)
    assert {LiveWinogradSchedule, FilterGradientSchedule} <= set(map(type, program._executable.schedules.values()))
    return program


def both(program, arrays, padding):
    expected = with_gradients(torch, padding)(*(torch.tensor(each).double() for each in arrays))
    return zip(run_guarded(program, *arrays), (each.float().numpy() for each in expected), strict=True)


@pytest.mark.parametrize(
    "sizes",
    [(3, 80, 112, 19, 22, 1), pytest.param((40, 96, 64, 4, 4, 0), marks=pytest.mark.slow)],
)
def test_results_and_gradients_follow_pytorch_even_beside_marks(sizes, isa):
    x, _, seed = arrays = operands(*sizes)
    program = compiled(arrays, sizes[-1], isa)
    for actual, expected in both(program, arrays, sizes[-1]):
        assert_close(actual, expected)
    seed[1, :, :2, :2] = 0  # no gradient reaches the mark
    for mark in (1e8, 1e30, np.nan):
        x[1, 5, 0, 0] = mark
        (y, expected_y), _, (gradient, expected_gradient) = both(program, arrays, sizes[-1])
        untouched = np.abs(expected_y).max(1, keepdims=True) < 1e3
        assert_close(np.where(untouched, y, 0), np.where(untouched, expected_y, 0))
        assert_close(gradient, expected_gradient)


@pytest.mark.slow
def test_one_program_serves_every_batch_and_image(isa):
    axes = {0: "images", 2: "height", 3: "width"}
    program = compiled(operands(2, 64, 48, 9, 10, 1), 1, isa, dynamic=[axes, {}, axes])
    for images, height, width in [(1, 1, 1), (0, 4, 4), (5, 2, 7), (2, 33, 18)]:
        for actual, expected in both(program, operands(images, 64, 48, height, width, 1), 1):
            assert_close(actual, expected)


def test_a_mirrored_axis_turns_at_fixed_and_dynamic_sizes(isa):
    x = normal(20, 9)
    for dynamic in ({}, {1: "taps"}):
        program = hy.compile(lambda x: x.flip(1).T.contiguous(), x, isa=isa, dynamic=[dynamic])
        assert_close(run_guarded(program, x)[0], x[:, ::-1].T)
