"""Winograd's convolution on data whose squares mix very different magnitudes, against PyTorch in float64."""

from functools import partial

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.codegen.cpu.schedules import winograd
from hybrid.nn import functional as F
from tests.compiler.guarded import ISAS, normal, run_guarded

pytestmark = pytest.mark.parametrize("isa", [ISAS[0], *(pytest.param(isa, marks=pytest.mark.slow) for isa in ISAS[1:])])

BOUND = 5e-4  # the manual's: of the largest output at the same pixel
SHAPE = (1, 64, 22, 25)
MARKS = [np.nan, np.inf, -np.inf, -3.4e38, 1e20, 1e8, -9999]


def compiled(weight, isa, padding=1, joined=False):
    layer = partial(F.conv2d, weight=hy.tensor(weight), padding=padding)
    program = hy.compile(lambda x: layer(x), normal(*SHAPE), isa=isa, threads=1 if joined else 2)
    (schedule,) = (x for x in program._executable.schedules.values() if isinstance(x, winograd.WinogradSchedule))
    assert schedule.joined > 1 or not joined
    return program


def direct(x, weight, padding=1):
    return torch.nn.functional.conv2d(torch.tensor(x).double(), torch.tensor(weight).double(), padding=padding).numpy()


def assert_within(actual, expected, bound):
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    assert (np.abs(actual - expected) <= bound * np.abs(expected).max(1, keepdims=True)).all()


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_a_mark_reaches_only_the_outputs_that_read_it(padding, side, isa, monkeypatch):
    monkeypatch.setattr(
        "hybrid.codegen.cpu.schedules.choice.best_side", lambda kernel, *_: side if kernel.flops > 1e7 else None
    )
    weight = normal(88, 64, 3, 3) / 100  # the last panel is not full
    program = compiled(weight, isa, padding, joined=True)
    for number, mark in enumerate(MARKS):
        x = normal(*SHAPE)
        x[0, 5, 0, 0] = x[0, 63, 21, 24] = x[0, 0, 5 + number, 7] = x[0, :, 16, 9 + number] = mark
        assert_within(run_guarded(program, x)[0], direct(x, weight, padding), 2e-5)


@pytest.mark.parametrize("kind", ["dense", "positive", "one tap", "differences", "uneven channels"])
def test_the_error_bound_holds_for_outliers_of_every_size(kind, isa):
    weight, x = normal(64, 64, 3, 3) / 24, normal(*SHAPE)
    if kind == "positive":
        weight = np.abs(weight)
    elif kind == "one tap":
        weight *= np.float32([[0, 0, 1], [0, 0, 0], [0, 0, 0]])
    elif kind == "differences":  # a mark in all channels cancels, in the outputs that read it too
        weight[:, 1::2] = -weight[:, ::2]
    elif kind == "uneven channels":
        weight[:, :8] *= 1e-6
        x[:, :8] *= 1e6
    x[..., 12:, :10] = 0
    program, rng = compiled(weight, isa), np.random.default_rng(0)
    for mark in 2.0 ** np.arange(0, 40, 0.5):
        marked, (row, column) = x.copy(), rng.integers(2, 20, 2)
        marked[0, slice(None) if kind == "differences" else rng.integers(64), row, column] = mark
        actual, expected = program(marked), direct(marked, weight)
        if kind == "differences":  # where terms cancel, the direct sum is inexact too
            actual[..., row - 1 : row + 2, column - 1 : column + 2] = 0
            expected[..., row - 1 : row + 2, column - 1 : column + 2] = 0
        assert_within(actual, expected, BOUND)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 3e37])
def test_an_odd_weight_gives_what_the_direct_sum_does(odd, isa):
    weight, x = normal(64, 64, 3, 3), normal(*SHAPE)
    weight[3, 5, 0, 1] = odd
    x[0, 5, 10:] = 0
    actual, expected = compiled(weight, isa, padding=0)(x), direct(x, weight, padding=0)
    assert_within(actual, expected, 2e-5)
    assert_within(np.delete(actual, 3, 1), np.delete(expected, 3, 1), 2e-5)


def test_a_mark_in_a_gradient_stays_in_its_place(isa):
    weight, outer = normal(64, 64, 3, 3), normal(*SHAPE)
    outer[0, 2, 9, 9], outer[0, 7, 3, 20] = np.nan, 1e20

    def gradient(lib, x, outer):
        x = x.detach().requires_grad_()
        with lib.enable_grad():
            y = lib.nn.functional.conv2d(x, lib.tensor(weight).to(x.dtype), padding=1)
            return lib.autograd.grad((y * outer).sum(), x)[0]

    program = hy.compile(lambda outer: gradient(hy, outer, outer), outer, isa=isa)
    expected = gradient(torch, *[torch.tensor(outer).double()] * 2)
    assert_within(program(outer), expected.numpy(), 2e-5)


@pytest.mark.parametrize("x", [normal(*SHAPE), normal(*SHAPE).clip(0) * 1e-6, normal(*SHAPE) + 100, 0 * normal(*SHAPE)])
def test_ordinary_data_is_seldom_summed_directly(x, isa, monkeypatch):
    pack, weight = winograd.Transformed.pack, normal(64, 64, 3, 3)

    def without_direct_weights(self, constant, out):
        pack(self, constant, out)
        out[self.starts.direct : self.starts.channel_gains] = np.nan

    monkeypatch.setattr(winograd.Transformed, "pack", without_direct_weights)
    # Scalar code judges by two outputs at a time, and both may be small by chance.
    assert np.isnan(compiled(weight, isa)(x)).mean() < (0.25 if isa == "generic" else 0.001)
