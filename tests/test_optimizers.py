"""Optimizers, clipping and weight averaging, step by step against PyTorch."""

import copy
import importlib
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
DECAY = {"weight_decay": 0.1, "maximize": True}
RARE_OPTIMIZERS = [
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
# Each of these steps is too small for a 16-bit weight of 1.
SMALL_STEPS = [
    *((name, {"lr": 2e-4}) for name in ("Adam", "NAdam", "Adafactor", "Muon", "SparseAdam")),
    ("ASGD", {"lr": 6e-7}),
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


@pytest.mark.parametrize(("name", "options"), RARE_OPTIMIZERS)
def test_rare_optimizer_follows_pytorch_and_resumes(name, options):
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
@pytest.mark.parametrize(
    ("name", "options"), [*RARE_OPTIMIZERS[:4], RARE_OPTIMIZERS[5], *RARE_OPTIMIZERS[7:10], ("SparseAdam", {})]
)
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
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(hy.ArgumentError):
        make(hy.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: hy.optim.Adam([w], differentiable=True), "differentiable"),
        (lambda w: hy.optim.SGD([w], momentun=0.9), "momentun"),
        (lambda w: hy.optim.Adafactor([w], eps=(-1, 0)), "eps >= 0"),
        (lambda w: hy.optim.Muon([w]), "only matrices"),
        (lambda w: hy.optim.LBFGS([w]).step(), "closure"),
    ],
)
def test_a_refusal_names_its_cause(make, message):
    with pytest.raises(hy.Error, match=message):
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


@pytest.mark.slow
def test_small_steps_of_nadam_add_up_under_jit():
    small = {"lr": 2e-4}
    assert half_run("NAdam", small, hy.float16, compiled=True).equal(half_run("NAdam", small, hy.float32).half())


@pytest.mark.parametrize("dtype", [hy.float16, hy.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "options"), [*OPTIMIZERS, *SMALL_STEPS])
def test_16_bit_weights_follow_the_float32_run_through_a_checkpoint(tmp_path, name, options, dtype):
    assert half_run(name, options, dtype, resume_in=tmp_path).equal(half_run(name, options, hy.float32).to(dtype))


def test_small_steps_of_lbfgs_add_up():
    weight = hy.nn.Parameter(hy.ones(1).half())
    optimizer = hy.optim.LBFGS([weight], lr=2**-13, max_iter=1)

    def closure():
        weight.grad = hy.ones(1).half()
        return weight.detach().sum()

    for _ in range(8):
        optimizer.step(closure)
    assert weight.item() == 1 - 2**-10


@pytest.mark.parametrize("name", ["SGD", "ASGD"])
def test_a_write_to_a_16_bit_weight_between_steps_counts(name):
    weight = hy.nn.Parameter(hy.ones(2).half())
    optimizer, weight.grad = getattr(hy.optim, name)([weight], lr=0.25), hy.ones(2).half()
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
