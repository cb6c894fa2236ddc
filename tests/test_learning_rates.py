"""Schedules of the learning rate, epoch by epoch against PyTorch."""

import importlib
import math

import numpy as np
import pytest
import torch

import hybrid as hy
from tests.test_optimizers import grouped, network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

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


def rates(lib, name, arguments, resume_at=None):
    def fresh():
        optimizer = grouped(lib, network(lib), "SGD", {})
        return optimizer, getattr(lib.optim.lr_scheduler, name)(optimizer, *arguments)

    (optimizer, scheduler), seen = fresh(), []
    for epoch in range(30):
        if epoch == resume_at:
            states = scheduler.state_dict(), optimizer.state_dict()
            optimizer, scheduler = fresh()
            scheduler.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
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


MAKERS = {
    "constant": lambda S, o: S.ConstantLR(o, 0.3, 6),
    "polynomial": lambda S, o: S.PolynomialLR(o, 9, 2),
    "multiplicative": lambda S, o: S.MultiplicativeLR(o, lambda n: 0.9 + 0.1 * math.cos(n)),
    "chained": lambda S, o: S.ChainedScheduler([S.ConstantLR(o, 0.5, 2), S.ExponentialLR(o, 0.9)]),
    "sequential": lambda S, o: S.SequentialLR(
        o, [S.LinearLR(o, 0.1), S.CosineAnnealingLR(o, 9), S.CosineAnnealingWarmRestarts(o, 3)], [3, 8]
    ),
    "cyclic": lambda S, o: S.CyclicLR(o, 0.01, [0.1, 0.2], 3, 2, "triangular2"),
    "fading cycles": lambda S, o: S.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9, cycle_momentum=False),
    "own cycles": lambda S, o: S.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda n: 1 / n),
    "one cycle": lambda S, o: S.OneCycleLR(o, [0.1, 0.3], epochs=2, steps_per_epoch=7),
    "three phases": lambda S, o: S.OneCycleLR(o, 0.1, 15, anneal_strategy="linear", three_phase=True),
    "SWALR": lambda S, o: importlib.import_module(S.__package__ + ".swa_utils").SWALR(o, 0.005, 6),
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_rates_and_momenta_follow_pytorch_through_a_checkpoint(name, kind, tmp_path):
    def fresh(lib):
        optimizer = grouped(lib, network(lib), kind, {})
        return optimizer, MAKERS[name](lib.optim.lr_scheduler, optimizer)

    def settings(lib):
        (optimizer, schedule), seen = fresh(lib), []
        for epoch in range(14):
            if epoch == 5 and lib is hy:
                hy.save([optimizer.state_dict(), schedule.state_dict()], tmp_path / "state")
                optimizer, schedule = fresh(hy)
                for each, state in zip((optimizer, schedule), hy.load(tmp_path / "state"), strict=True):
                    each.load_state_dict(state)
            group = optimizer.param_groups[1]
            seen.append([*schedule.get_last_lr(), group["lr"], *group.get("betas", [group.get("momentum")])])
            schedule.step()
        return seen

    np.testing.assert_allclose(settings(hy), settings(torch), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize(
    "name", ["StepLR", "MultiStepLR", "ExponentialLR", "LinearLR", "ConstantLR", "PolynomialLR", "CosineAnnealingLR"]
)
def test_a_schedule_jumps_to_an_epoch(name):
    def rates(lib):
        first = {"MultiStepLR": [2, 3], "StepLR": 2, "PolynomialLR": 6, "CosineAnnealingLR": 5}.get(name, 0.5)
        schedule = getattr(lib.optim.lr_scheduler, name)(grouped(lib, network(lib), "SGD", {}), first)
        return [schedule.step(epoch) or schedule.get_last_lr() for epoch in (3, None, 7, 1)]

    np.testing.assert_allclose(rates(hy), rates(torch), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("name", [*MAKERS, "milestones"])
def test_a_schedule_resumes_from_pytorchs_file(name, tmp_path):
    def fresh(lib):
        optimizer = grouped(lib, network(lib), "Adam", {})
        make = MAKERS.get(name, lambda S, o: S.MultiStepLR(o, [2, 7, 7, 9]))
        return optimizer, make(lib.optim.lr_scheduler, optimizer)

    def rates(schedule, count):
        return [schedule.step() or schedule.get_last_lr() for _ in range(count)]

    ours, theirs = fresh(hy), fresh(torch)
    rates(theirs[1], 5)
    torch.save([each.state_dict() for each in theirs], tmp_path / "state.pt")
    for each, state in zip(ours, hy.load(tmp_path / "state.pt"), strict=True):
        each.load_state_dict(state)
    np.testing.assert_allclose(rates(ours[1], 8), rates(theirs[1], 8), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda S, w: S.StepLR(hy.optim.SGD([w]), 0), "step_size"),
        (lambda S, w: S.StepLR(hy.optim.SGD([w]), 1, last_epoch=3), "load the optimizer"),
        (lambda S, w: S.OneCycleLR(hy.optim.SGD([w]), 0.1), "total_steps"),
        (lambda S, w: S.OneCycleLR(hy.optim.Adagrad([w]), 0.1, 5), "momentum"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(hy.ArgumentError, match=message):
        make(hy.optim.lr_scheduler, hy.ones(2, requires_grad=True))
