"""The rarer optimizers and schedules, and weight averaging, step by step against PyTorch."""

import copy
import importlib
import math

import numpy as np
import pytest
import torch

import hybrid as hy
from tests.peers import assert_close, twins
from tests.test_optim import grouped, network, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DECAY = {"weight_decay": 0.1, "maximize": True}
OPTIMIZERS = [
    ("Adadelta", {"rho": 0.8, "foreach": False, **DECAY}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, **DECAY}),
    ("Adamax", DECAY),
    ("RAdam", {"betas": (0.8, 0.9), **DECAY}),
    ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("NAdam", DECAY),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.5}),
    ("ASGD", {"t0": 2, "lambd": 0.1, **DECAY}),
    ("Rprop", {"step_sizes": (0.02, 0.07)}),
    ("Adafactor", DECAY),
    ("RMSprop", {"centered": True, "momentum": 0.5, **DECAY}),
    ("AdamW", {"fused": True}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_optimizer_follows_pytorch_and_resumes(name, options):
    ours, theirs = twins(network)
    first, second, reference = (grouped(*pair, name, options) for pair in ((hy, ours), (hy, ours), (torch, theirs)))
    train(hy, ours, first, range(4))
    second.load_state_dict(first.state_dict())
    train(hy, ours, second, range(4, 9))
    train(torch, theirs, reference, range(9))
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(a, b, 1e-6)  # PyTorch keeps some of its numbers in float32
        assert second.state[a].keys() == reference.state[b].keys()
        for key, value in second.state[a].items():
            np.testing.assert_allclose(value, reference.state[b][key], rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [*OPTIMIZERS[:4], OPTIMIZERS[5], *OPTIMIZERS[7:10], ("SparseAdam", {})])
def test_optimizer_gives_the_same_under_jit(name, options):
    def run(wrap):
        weight = hy.linspace(-1, 2, 6).view(2, 3).clone().requires_grad_()
        optimizer = getattr(hy.optim, name)([weight], 0.05, **options)

        @wrap
        def step():
            optimizer.zero_grad()
            weight.sin().square().sum().backward()
            optimizer.step()

        for _ in range(7):
            step()
        return weight

    assert_close(run(hy.jit), run(lambda step: step), 1e-5)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
@pytest.mark.slow
def test_muon_follows_pytorch(options):
    ours, theirs = twins(network, double=False)
    start = copy.deepcopy(theirs)
    for lib, model in ((hy, ours), (torch, theirs)):
        optimizer = lib.optim.Muon([model[0].weight, model[2].weight], 0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(lib.eye(3)).square().sum().backward()
            optimizer.step()
    assert (theirs[0].weight - start[0].weight).abs().max() > 0.05
    for pair in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(*pair, 1e-5)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_a_sparse_embedding_learns_as_in_pytorch(name):
    ours, theirs = twins(lambda lib: lib.nn.Embedding(5, 2, sparse=True))
    for lib, table in ((hy, ours), (torch, theirs)):
        optimizer = getattr(lib.optim, name)(table.named_parameters(), 0.1)
        for rows in ([0, 1, 1], [2], [0, 3]):
            optimizer.zero_grad()
            table(lib.tensor(rows)).sin().sum().backward()
            optimizer.step()
    assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("start", [[-1.2, 1.0, 0.5], [2.0, -1.0, 3.0]])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.3, "history_size": 3},
        {"line_search_fn": "strong_wolfe"},
        {"lr": 0.02, "line_search_fn": "strong_wolfe"},
    ],
)
@pytest.mark.slow
def test_lbfgs_visits_the_points_that_pytorch_does(options, start):
    def visited(lib):
        x, seen = lib.tensor(np.array(start), requires_grad=True), []
        optimizer = lib.optim.LBFGS([x], max_iter=6, **options)

        def closure():
            optimizer.zero_grad()
            seen.append(x.tolist())
            loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
            loss.backward()
            return loss

        losses = [optimizer.step(closure).item() for _ in range(3)]
        return [*seen, x.tolist(), losses]

    np.testing.assert_allclose(visited(hy), visited(torch), rtol=1e-6)


SCHEDULES = {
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


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_schedule_follows_pytorch_and_resumes(name, kind, tmp_path):
    def fresh(lib):
        optimizer = grouped(lib, network(lib), kind, {})
        return optimizer, SCHEDULES[name](lib.optim.lr_scheduler, optimizer)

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


@pytest.mark.parametrize("name", [*SCHEDULES, "milestones"])
def test_a_schedule_resumes_from_pytorchs_file(name, tmp_path):
    def fresh(lib):
        optimizer = grouped(lib, network(lib), "Adam", {})
        make = SCHEDULES.get(name, lambda S, o: S.MultiStepLR(o, [2, 7, 7, 9]))
        return optimizer, make(lib.optim.lr_scheduler, optimizer)

    def rates(schedule, count):
        return [schedule.step() or schedule.get_last_lr() for _ in range(count)]

    ours, theirs = fresh(hy), fresh(torch)
    rates(theirs[1], 5)
    torch.save([each.state_dict() for each in theirs], tmp_path / "state.pt")
    for each, state in zip(ours, hy.load(tmp_path / "state.pt"), strict=True):
        each.load_state_dict(state)
    np.testing.assert_allclose(rates(ours[1], 8), rates(theirs[1], 8), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("fading", [False, True])
def test_averaged_weights_match_pytorch(fading):
    def averaged(lib, model):
        tools, optimizer = lib.optim.swa_utils, lib.optim.SGD(model.parameters(), 0.1)
        average = tools.AveragedModel(model, multi_avg_fn=tools.get_ema_multi_avg_fn(0.7) if fading else None)
        for step in range(4):
            train(lib, model, optimizer, [step])
            average.update_parameters(model)
        tools.update_bn([(lib.eye(3).double() * n, None) for n in (1, 2)], average)
        return average.state_dict()

    ours, theirs = map(averaged, (hy, torch), twins(lambda lib: network(lib).append(lib.nn.BatchNorm1d(2))))
    assert list(ours) == list(theirs)
    for name in ours:
        assert_close(ours[name], theirs[name], 1e-6)


def test_optimizers_have_pytorchs_paths():
    assert importlib.import_module("hybrid.optim.adamw").AdamW is hy.optim.AdamW


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: hy.optim.Adam([w], differentiable=True), "differentiable"),
        (lambda w: hy.optim.SGD([w], momentun=0.9), "momentun"),
        (lambda w: hy.optim.Muon([w]), "only matrices"),
        (lambda w: hy.optim.LBFGS([w]).step(), "closure"),
        (lambda w: hy.optim.lr_scheduler.OneCycleLR(hy.optim.SGD([w]), 0.1), "total_steps"),
        (lambda w: hy.optim.lr_scheduler.OneCycleLR(hy.optim.Adagrad([w]), 0.1, 5), "momentum"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(hy.Error, match=message):
        make(hy.ones(2, requires_grad=True))
