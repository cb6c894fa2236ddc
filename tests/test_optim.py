"""Optimizers, schedules and clipping, step by step against PyTorch."""

import math

import numpy as np
import pytest
import torch

import hybrid as hy
from tests.peers import assert_close, twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"weight_decay": 0.2}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "weight_decay": 0.1, "alpha": 0.9}),
]
SCHEDULES = [
    ("StepLR", (3, 0.5)),
    ("MultiStepLR", ([2, 5, 5], 0.5)),
    ("ExponentialLR", (0.9,)),
    ("LinearLR", (0.1, 0.9, 7)),
    ("LambdaLR", ([lambda n: 1 / (1 + n), math.cos],)),
    ("CosineAnnealingLR", (6, 0.01)),
    ("CosineAnnealingWarmRestarts", (3,)),
    ("CosineAnnealingWarmRestarts", (2, 2, 0.01)),
    ("ReduceLROnPlateau", ("min", 0.5, 1, 0.1, "rel", 2, [0.02, 0])),
    ("ReduceLROnPlateau", ("max", 0.5, 2, 0.1, "abs")),
]


def network(lib):
    return lib.nn.Sequential(lib.nn.Linear(3, 4), lib.nn.Tanh(), lib.nn.Linear(4, 2))


def grouped(lib, model, name, options):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
    return getattr(lib.optim, name)(groups, lr=0.05, **options)


def train(lib, model, optimizer, steps):
    for step in steps:
        model[0].bias.requires_grad_(step % 3 != 1)  # a parameter without a gradient sits the step out
        optimizer.zero_grad()
        model(lib.tensor(np.random.default_rng(step).standard_normal((5, 3)))).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_optimizer_follows_pytorch(name, options):
    ours, theirs = twins(network)
    for lib, model in ((hy, ours), (torch, theirs)):
        train(lib, model, grouped(lib, model, name, options), range(8))
    for pair in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(*pair)


def rates(lib, name, arguments, resume_at=None):
    def fresh():
        optimizer = grouped(lib, network(lib), "SGD", {})
        return optimizer, getattr(lib.optim.lr_scheduler, name)(optimizer, *arguments)

    (optimizer, scheduler), seen = fresh(), []
    for epoch in range(30):
        if epoch == resume_at:
            state = scheduler.state_dict()
            optimizer, scheduler = fresh()
            scheduler.load_state_dict(state)
        seen.append([group["lr"] for group in optimizer.param_groups])
        scheduler.step(*[2 + math.sin(epoch)] * (name == "ReduceLROnPlateau"))
    return seen


@pytest.mark.parametrize(("name", "arguments"), SCHEDULES)
def test_schedule_follows_pytorch_and_resumes(name, arguments):
    ours = rates(hy, name, arguments)
    np.testing.assert_allclose(ours, rates(torch, name, arguments), rtol=1e-9, atol=1e-15)
    assert len({pair[0] for pair in ours}) > 2
    assert rates(hy, name, arguments, resume_at=4) == ours


def test_schedules_compound_and_restarts_take_fractions():
    def run(lib):
        schedules, optimizer = lib.optim.lr_scheduler, grouped(lib, network(lib), "SGD", {})
        plateau = schedules.ReduceLROnPlateau(optimizer, patience=0)
        for loss in (1, 2):
            plateau.step(loss)
        pair = schedules.CosineAnnealingLR(optimizer, 10), schedules.StepLR(optimizer, 2)
        for scheduler in pair * 5:
            scheduler.step()
        compounded, restarts = pair[1].get_last_lr(), schedules.CosineAnnealingWarmRestarts(optimizer, 2, 3)
        restarts.step(9.25)
        between = restarts.get_last_lr()
        restarts.step()
        return compounded + between + restarts.get_last_lr()

    np.testing.assert_allclose(run(hy), run(torch), rtol=1e-9)


@pytest.mark.parametrize(("limit", "order"), [(0.1, 2), (100, 2), (0.1, 1), (0.01, math.inf)])
def test_clipping_matches_pytorch(limit, order):
    def run(lib, model):
        model(lib.ones(2, 3).double()).sum().backward()
        return [lib.nn.utils.clip_grad_norm_(model.parameters(), limit, order), *(p.grad for p in model.parameters())]

    for pair in zip(*map(run, (hy, torch), twins(network)), strict=True):
        assert_close(*pair)


def test_clipping_by_value_and_refusing_nan():
    w = hy.zeros(3, requires_grad=True)
    w.grad = hy.tensor([-5, 0.5, math.nan])
    hy.nn.utils.clip_grad_value_(w, 1)
    assert w.grad[:2].tolist() == [-1, 0.5]
    with pytest.raises(hy.ArgumentError, match="not finite"):
        hy.nn.utils.clip_grad_norm_(w, 1, error_if_nonfinite=True)


def test_a_closure_runs_with_the_tape_on():
    w = hy.ones(1, requires_grad=True)

    def closure():
        loss = (3 * w).sum()
        loss.backward()
        return loss

    with hy.no_grad():
        assert hy.optim.SGD([w], lr=0.5).step(closure).item() == 3
    assert w.item() == -0.5


def test_a_state_that_does_not_fit_changes_nothing():
    model, other = network(hy).double(), hy.nn.Sequential(hy.nn.Linear(3, 5), hy.nn.Tanh(), hy.nn.Linear(5, 2))
    source, target = grouped(hy, model, "Adam", {"eps": 0.5}), grouped(hy, other, "Adam", {})
    train(hy, model, source, [0])
    with pytest.raises(hy.ShapeError, match="exp_avg"):
        target.load_state_dict(source.state_dict())
    with pytest.raises(hy.ArgumentError, match="no state of SGD"):
        grouped(hy, model, "SGD", {}).load_state_dict(source.state_dict())
    assert target.param_groups[0]["eps"] == 1e-8 and not target.state


@pytest.mark.parametrize(
    "make",
    [
        lambda w: hy.optim.SGD([]),
        lambda w: hy.optim.SGD(w),
        lambda w: hy.optim.SGD([w, w]),
        lambda w: hy.optim.SGD([w * 2]),
        lambda w: hy.optim.SGD([w], lr=-1),
        lambda w: hy.optim.SGD([w], nesterov=True),
        lambda w: hy.optim.Adam([w], betas=(0.9, 1.0)),
        lambda w: hy.optim.Adam([{"params": [w], "lr": math.nan}]),
        lambda w: hy.optim.RMSprop([{"params": [w], "centered": True}]),
        lambda w: hy.optim.lr_scheduler.StepLR(hy.optim.SGD([w]), 0),
        lambda w: hy.optim.lr_scheduler.StepLR(hy.optim.SGD([w]), 1, last_epoch=3),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(hy.ArgumentError):
        make(hy.ones(2, requires_grad=True))
