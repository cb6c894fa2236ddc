"""`jit`: compiled steps do what eager ones do, or say why they cannot."""

import collections
import dataclasses
import itertools
import random
import threading
from random import choice

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from tests.layer_table import LAYERS
from tests.peers import array, assert_close, flattened

SCALE = 2.0
X, Y = hy.arange(24.0).view(6, 4).sin(), hy.tensor([0, 1, 2, 2, 1, 0])


def both(scenario, tolerance=2e-5):
    """Runs `scenario(wrap)` with and without `jit` from one seed, and compares the tensors that it gives."""
    results = []
    for wrap in (hy.jit, lambda function: function):
        hy.manual_seed(0)
        results.append(flattened(scenario(wrap)))
    for pair in zip(*results, strict=True):
        assert_close(*pair, tolerance)


def network():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


def step_of(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss, norm

    return step


@pytest.mark.parametrize(
    "make",
    [
        lambda params: hy.optim.SGD(params, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.01),
        lambda params: hy.optim.AdamW(params, 0.01, eps=1e-4),
    ],
)
def test_masks_statistics_schedules_and_gradients_follow_eager_with_one_program(make):
    def scenario(wrap):
        model = network()
        optimizer = make(model.parameters())
        schedule, step, seen = hy.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), wrap(step_of(model, optimizer)), []
        for _ in range(6):
            seen += [step(X, Y), model(X), [each.grad for each in model.parameters()]]
            schedule.step()
            model[0].weight.data.mul_(0.9)
        assert wrap is not hy.jit or (len(step.programs), len(step.reasons)) == (1, 1)
        return seen, list(model.state_dict().values())

    both(scenario)


def test_it_recompiles_for_each_change_and_says_why():
    def scenario(wrap):
        model = network()
        optimizer = hy.optim.SGD(model.parameters(), 0.1)
        step, seen = wrap(step_of(model, optimizer)), []
        changes = [
            ("first call with (float32[6, 4], int64[6])", lambda: None),
            ("the mode of model changed from True to False", model.eval),
            (None, model.train),
            ("model.2.p changed from 0.3 to 0.0", lambda: setattr(model[2], "p", 0.0)),
            (".requires_grad changed", lambda: model[0].requires_grad_(False)),
            ("model.3.bias changed", lambda: setattr(model[3], "bias", nn.Parameter(hy.ones(3), False))),
            ("the optimizer's settings changed", lambda: optimizer.param_groups[0].update(momentum=0.5)),
            ("the optimizer's state changed", lambda: optimizer.load_state_dict(optimizer.state_dict())),
        ]
        for reason, change in changes:
            known = len(step.reasons) if wrap is hy.jit else 0
            change()
            seen.append(step(X, Y))
            assert wrap is not hy.jit or [reason in each for each in list(step.reasons)[known:]] == [True] * bool(
                reason
            )
        return seen, step(X[:4], Y[:4]), list(model.parameters())

    both(scenario)


def test_gradients_accumulate_across_calls():
    def scenario(wrap):
        model = nn.Linear(4, 3)
        optimizer = hy.optim.SGD(model.parameters(), 0.1)
        add = wrap(lambda x: model(x).square().sum().backward())
        apply = wrap(lambda: (optimizer.step(), optimizer.zero_grad()))
        for _ in range(2):
            for _ in range(3):
                add(X)
            total = model.weight.grad
            apply()
        assert model.weight.grad is None
        return total, model.weight

    both(scenario)


def test_an_update_written_by_hand_and_a_running_total():
    def scenario(wrap):
        w, total = hy.ones(4, requires_grad=True), hy.zeros(())

        @wrap
        def step(x, rate):
            loss = (x @ w).square().mean()
            loss.backward()
            w.data -= rate * w.grad
            w.grad.zero_()
            total.add_(loss)

        for number in range(4):
            step(X.numpy() if wrap is hy.jit else X, hy.tensor(0.1 / (number + 1)))
        return w, total

    both(scenario)


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0


class Trainer:
    power = 1

    def __init__(self):
        self.settings, self.table, self.label, self.mul = Settings(), {"shift": [0.0]}, 0, 0
        self.weights = np.ones(1, np.float32)

    def value(self, x):
        return x.mul(self.settings.gain) * SCALE * hy.from_numpy(self.weights) + self.table["shift"][0]

    @hy.jit
    def step(self, x, *, offset=0):
        return {"value": self.value(x) ** self.power + offset, "label": "fixed"}


def test_python_values_are_never_stale(monkeypatch):
    trainer, x = Trainer(), hy.ones(1)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: setattr(trainer.settings, "gain", 2.0),
        lambda: trainer.table["shift"].__setitem__(0, 1.0),
        lambda: trainer.weights.fill(2),
        lambda: monkeypatch.setattr(Trainer, "power", 2),
        lambda: setattr(trainer, "power", 1),
    ]
    assert [change() or trainer.step(x)["value"].item() for change in changes] == [2, 3, 6, 7, 13, 169, 13]
    known, trainer.label, trainer.mul = len(Trainer.step.reasons), 5, 5  # names that only look alike
    assert trainer.step(x)["label"] == "fixed" and len(Trainer.step.reasons) == known
    assert [trainer.step(x, offset=each)["value"].item() for each in (1, 2)] == [14, 15]
    assert Trainer.step.reasons[-1] == "an argument changed from 1 to 2"


def test_values_are_found_behind_protocols_constructors_and_other_steps():
    knobs, table, model = [1.0], collections.UserDict(gain=1.0), nn.Module()
    settings, model.late = Settings(), None

    class Made:
        def __init__(self):
            self.gain = knobs[0]

    class Config(dict):
        def __float__(self):
            return self.gain

    class Descent(hy.optim.SGD):
        def gain(self):
            return self.boost

    config, optimizer = Config(), Descent([hy.ones(1)])
    config.gain = optimizer.boost = 1.0
    inner = hy.jit(lambda x: x * table["gain"])
    for function, change in [
        (lambda x: x * Made().gain, lambda: knobs.insert(0, 2.0)),
        (lambda x: x * float(config), lambda: setattr(config, "gain", 2.0)),
        (lambda x: x * optimizer.gain(), lambda: setattr(optimizer, "boost", 2.0)),
        (lambda x: x * dataclasses.astuple(settings)[0], lambda: setattr(settings, "gain", 2.0)),
        (lambda x: inner(x), lambda: table.update(gain=2.0)),
        (lambda x: x * sum(model.parameters(), 1), lambda: setattr(model, "late", nn.Parameter(hy.ones(1)))),
    ]:
        step = hy.jit(function)
        assert (step(hy.ones(1)).item(), change() or step(hy.ones(1)).item()) == (1, 2)


def test_assigned_data_and_accumulated_gradients_keep_their_aliases():
    def scenario(wrap):
        a, b, x = hy.rand(2, requires_grad=True), hy.rand(2), hy.rand(2)
        a.grad = gradient = hy.zeros(2)

        @wrap
        def step(x):
            a.data, b.data = b.data, a.data
            backup, a.data, x.data = a.data, a.data + 1, x.data * 2
            (a * a * x).sum().backward()
            a.data = backup

        for _ in range(3):
            step(x)
        return a, b, x, gradient

    both(scenario)


def test_backward_into_a_compiled_function_is_an_error():
    encoder, head = hy.jit(nn.Linear(4, 2)), nn.Linear(2, 1)
    with pytest.raises(hy.AutogradError, match="compiled step"):
        head(encoder(X)).sum().backward()


def test_a_value_that_keeps_changing_is_an_error():
    step = hy.jit(lambda x, epoch: x * epoch, recompile_limit=2)
    assert [step(hy.ones(1), epoch).item() for epoch in (2, 3, 2)] == [2, 3, 2]
    with pytest.raises(hy.TraceError, match=r"changed from 2 to 4.*as a tensor"):
        step(hy.ones(1), 4)


class Ticks:
    def __init__(self):
        self.count = 0

    def __next__(self):
        self.count += 1
        return self.count

    def __iter__(self):
        return self


def uncapturable():
    log, state, module = [], {"count": 0}, nn.Module()
    module.hidden = hy.zeros(2)
    rng, batches, stream = np.random.default_rng(0), iter([1, 2, 3]), (n for n in range(3))
    schedule = hy.optim.lr_scheduler.StepLR(hy.optim.SGD([hy.ones(1, requires_grad=True)]), 1)
    cycle, ticks, weight = itertools.cycle([1, 2]), Ticks(), hy.ones(2, requires_grad=True)
    adam, start, weight.grad = hy.optim.Adam([weight]), weight.data, hy.ones(2)
    adam.step()
    return {
        "value is not known": lambda x: x * x.sum().item(),
        "branch on it": lambda x: x if x.sum() > 0 else -x,
        "depends on the data": lambda x: x[x > 0],
        "changes the contents of log": lambda x: log.append(x),
        r"changes state\['count'\]": lambda x: state.update(count=state["count"] + 1),
        "changes module.hidden": lambda x: setattr(module, "hidden", module.hidden + x),
        "changes the attributes of module": lambda x: setattr(module, "fresh", x),
        "Python's random state": lambda x: x * random.random(),
        "NumPy's random state": lambda x: x * np.random.rand(),
        "changes the owner of choice": lambda x: x * choice([1, 2]),
        "changes rng": lambda x: x * rng.random(),
        "changes batches": lambda x: x * next(batches),
        "the iterator stream": lambda x: x * next(stream),
        "the iterator cycle": lambda x: x * next(cycle),
        "changes ticks.count": lambda x: x * next(ticks),
        "count of steps": lambda x: x * adam.state[weight]["step"],
        "assigns a tensor's data": lambda x: setattr(weight, "data", weight.data + x + start),
        "a scheduler's step": lambda x: schedule.step(),
        "seeding": lambda x: hy.manual_seed(0),
        "must return": lambda x: module,
        "nothing to compile": lambda x: None,
    }


@pytest.mark.parametrize("message", uncapturable())
def test_what_cannot_be_captured_is_an_error(message):
    with pytest.raises(hy.TraceError, match=message):
        hy.jit(uncapturable()[message])(hy.ones(2))


def test_a_refused_step_leaves_no_trace():
    model, losses = nn.Linear(4, 1), []
    optimizer, before = hy.optim.Adam(model.parameters()), model.weight.clone()

    def step(x):
        losses.append(model(x).sum())
        losses[-1].backward()
        optimizer.step()

    with pytest.raises(hy.TraceError, match="losses"):
        hy.jit(step)(X)
    assert losses == [] and model.weight.grad is None and model.weight.equal(before)
    step(X)
    assert optimizer.state[model.weight]["step"] == 1


def test_a_bad_label_is_an_error_that_leaves_the_weights_and_the_optimizer():
    model = nn.Linear(4, 3)
    optimizer = hy.optim.Adam(model.parameters())
    step = hy.jit(step_of(model, optimizer))
    step(X, Y)
    before = model.weight.clone()
    with pytest.raises(IndexError, match="out of range for a size of 3"):
        step(X, Y + 1)
    assert model.weight.equal(before) and optimizer.state[model.weight]["step"] == 1


def test_an_argument_may_change_in_place_unless_it_is_shared():
    state = hy.zeros(2)

    @hy.jit
    def step(a, b):
        state.add_(1)
        return a.mul_(2) + b

    a = hy.ones(2)
    assert (step(a, hy.ones(2)).tolist(), a.tolist()) == ([3, 3], [2, 2])
    for shared in ((a, a), (a, state)):
        with pytest.raises(hy.TraceError, match="shares memory"):
            step(*shared)
    with pytest.raises(hy.TraceError, match="history"):
        step(a, hy.ones(2, requires_grad=True) * 2)


def test_state_that_is_swapped_transposed_or_viewed():
    def scenario(wrap):
        a, b = hy.rand(2, 2), hy.from_numpy(np.arange(4, dtype=np.float32).reshape(2, 2).T)
        row = a[0]

        @wrap
        def step():
            old = a.clone()
            a.copy_(b.T)
            b.copy_(old)
            row.mul_(2)
            return old

        return [step() for _ in range(3)], a, b, row

    both(scenario)


def test_the_tape_notices_weights_that_a_compiled_step_changed():
    w = hy.ones(2, requires_grad=True)
    loss = (w * w).sum()
    hy.jit(lambda: w.data.add_(1))()
    with pytest.raises(hy.AutogradError, match="changed in place"):
        loss.backward()


def test_a_gradient_penalty_and_a_custom_function():
    class Reversed(hy.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def scenario(wrap):
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())

        @wrap
        def step(x):
            x = (x + hy.randn_like(x)).requires_grad_()
            (slope,) = hy.autograd.grad(Reversed.apply(model(x)).sum(), x, create_graph=True)
            (slope - 1).square().sum().backward()
            return slope

        return step(X), model[0].weight.grad

    both(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_every_layer_trains_compiled(layer):
    def scenario(wrap):
        module = layer.make(nn)
        inputs = [hy.tensor(each, requires_grad=each.dtype.kind == "f") for each in layer.arrays("float32")]

        @wrap
        def step():
            outputs = flattened(layer.call(module, *inputs))
            sum((each * each.detach().sin()).sum() for each in outputs).backward()
            return outputs

        return step(), [each.grad for each in (*inputs, *module.parameters())], list(module.buffers())

    both(scenario, 1e-4)


def test_the_programs_can_be_inspected():
    model = nn.Linear(4, 3)
    step = hy.jit(step_of(model, hy.optim.SGD(model.parameters())))
    before = array(model.weight).copy()
    profile = step.profile(X, Y)
    assert [each.kernel for each in profile.kernels] == list(step.programs[0].kernels) and profile.seconds > 0
    np.testing.assert_array_equal(array(model.weight), before)


def test_an_update_after_a_product_needs_no_copy_unless_the_product_reads_the_state():
    def scenario(wrap):
        a, b, x = hy.rand(70, 70), hy.rand(70, 70), hy.rand(70, 70)
        step = wrap(lambda: (a.add_(x @ x), b.sub_(b @ x))[:0])
        step()
        assert wrap is not hy.jit or [each.name for each in step.programs[0].kernels].count("copy") == 1
        return a, b

    both(scenario)


def test_a_step_may_switch_modes_and_freeze():
    def scenario(wrap):
        model, critic, seen = network(), nn.Linear(3, 1), []

        @wrap
        def step():
            model.train().zero_grad()
            critic.requires_grad_(False)
            critic(model(X)).square().sum().backward()
            critic.weight.requires_grad_(True)
            return model[0].weight.grad

        for _ in range(3):
            seen += [step(), step()]
            assert model.training and critic.weight.requires_grad and not critic.bias.requires_grad
            model.eval()
        assert critic.weight.grad is None and (wrap is not hy.jit or len(step.programs) == 3)
        return seen

    both(scenario)


def test_draws_that_a_loaders_thread_makes_meanwhile_are_no_error():
    worker = threading.Thread(target=random.random)
    assert hy.jit(lambda x: worker.start() or worker.join() or x + 1)(hy.ones(())).item() == 2


def test_a_live_convolution_weight_is_put_in_order_once_and_not_gathered():
    layer, x = nn.Conv2d(32, 32, 3, groups=32), hy.ones(1, 5, 5, 32).permute(0, 3, 1, 2)
    step = hy.jit(lambda: layer(x).permute(0, 2, 3, 1))
    assert_close(step(), layer(x).permute(0, 2, 3, 1), 1e-5)
    assert [each.name for each in step.programs[0].kernels] == ["copy", "conv_add"]
