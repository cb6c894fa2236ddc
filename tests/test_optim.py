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


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RAdam", "NAdam"])
def test_a_state_from_before_pytorchs_later_switches_loads(name):
    ours, theirs = twins(network)
    for lib, model in ((hy, ours), (torch, theirs)):
        optimizer = grouped(lib, model, name, {"weight_decay": 0.1, "maximize": True})
        state = optimizer.state_dict()
        for group in state["param_groups"]:
            group.pop("maximize"), group.pop("decoupled_weight_decay", None)
        optimizer.load_state_dict(state)
        train(lib, model, optimizer, range(2))
    for pair in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(*pair, 1e-6)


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
        lambda w: hy.optim.NAdam([{"params": [w], "lr": -1}]),
        lambda w: hy.optim.NAdam([w]).load_state_dict(hy.optim.SGD([w]).state_dict()),
        lambda w: hy.optim.lr_scheduler.StepLR(hy.optim.SGD([w]), 0),
        lambda w: hy.optim.lr_scheduler.StepLR(hy.optim.SGD([w]), 1, last_epoch=3),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(hy.ArgumentError):
        make(hy.ones(2, requires_grad=True))


def half_run(name, options, dtype, size=1, compiled=False, resume_in=None):
    """Five steps from weights of 1, on gradients whose squares vanish or overflow in float16."""

    def start(values):
        weight = hy.nn.Parameter(values)
        optimizer = getattr(hy.optim, name)([weight], **({"lr": 0.01} | options))

        def step(gradient):
            weight.grad = gradient.clone()
            optimizer.step()

        return weight, optimizer, hy.jit(step) if compiled else step

    weight, optimizer, step = start(hy.ones(size, 3, dtype=dtype))
    for number in range(5):
        if resume_in and number == 2:
            hy.save([weight, optimizer.state_dict()], resume_in / "run")
            values, state = hy.load(resume_in / "run")
            weight, optimizer, step = start(values)
            optimizer.load_state_dict(state)
        step(hy.tensor([0, 2**-10, 300]).repeat(size, 1).to(dtype))
    return weight[-1].detach()


@pytest.mark.parametrize("how", [{}, {"size": 20_000}, {"compiled": True}], ids=["small", "large", "jit"])
@pytest.mark.parametrize("dtype", [hy.float16, hy.bfloat16], ids=str)
def test_adam_on_16_bit_weights(dtype, how):
    assert half_run("Adam", {}, dtype, **how).equal(hy.tensor([1, 0.95, 0.95]).to(dtype))


@pytest.mark.parametrize("dtype", [hy.float16, hy.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), [*OPTIMIZERS, ("Adam", {"lr": 2e-4})])
def test_16_bit_weights_follow_the_float32_run_through_a_checkpoint(tmp_path, name, options, dtype):
    assert half_run(name, options, dtype, resume_in=tmp_path).equal(half_run(name, options, hy.float32).to(dtype))


def test_a_write_to_a_16_bit_weight_between_steps_counts():
    weight = hy.nn.Parameter(hy.ones(2).half())
    optimizer, weight.grad = hy.optim.SGD([weight], lr=0.25), hy.ones(2).half()
    optimizer.step()
    weight.data[0] = 8
    optimizer.step()
    assert weight.tolist() == [7.75, 0.5]


def test_a_state_with_16_bit_moments_still_loads():
    weight = hy.nn.Parameter(hy.ones(1).half())
    optimizer, weight.grad = hy.optim.Adam([weight], lr=0.25, betas=(0, 0)), hy.full((1,), 300.0).half()
    state = {0: {"step": 1, "exp_avg": hy.ones(1).half(), "exp_avg_sq": hy.ones(1).half()}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    optimizer.step()
    assert weight.item() == 0.75


@pytest.mark.parametrize("dtype", [hy.float16, hy.bfloat16], ids=str)
def test_clipping_16_bit_gradients_whose_norm_is_beyond_float16(dtype):
    weight = hy.zeros(64, dtype=dtype, requires_grad=True)
    weight.grad = hy.full((64,), 32768.0, dtype=dtype)
    assert hy.nn.utils.clip_grad_norm_(weight, 2**-7).item() == 8 * 32768
    assert weight.grad.float().tolist() == [2**-10] * 64
