"""`jit`: compiled steps do what eager ones do, with their Python or without."""

import collections
import dataclasses
import random
import threading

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


def test_it_traces_again_for_each_change_and_says_why():
    def scenario(wrap):
        model = network()
        optimizer = hy.optim.SGD(model.parameters(), 0.1)
        step, seen = wrap(step_of(model, optimizer)), []
        changes = [
            ("first call with (float32[6, 4], int64[6])", lambda: None),
            ("model.training changed from True to False", model.eval),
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
            assert wrap is not hy.jit or [reason in each for each in list(step.reasons)[known:]] == [True]
            seen += [step(X, Y) for _ in range(12)]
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
    assert Trainer.step.reasons[-1] == "traced again, because an argument changed from 1 to 2"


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


def test_numbers_that_keep_changing_become_inputs():
    table = hy.arange(400.0).view(20, 20)

    def step(x, weight, row, column):
        table[row, column : column + 2] += 1
        return x * weight + table[row : row + 2, column]

    expected, compiled = table.numpy().copy(), hy.jit(step, recompile_limit=2)
    for turn in range(18):
        expected[turn, 18 - turn : 20 - turn] += 1
        result = compiled(hy.ones(2), turn + 0.5, turn, 18 - turn)
        assert result.tolist() == (turn + 0.5 + expected[turn : turn + 2, 18 - turn]).tolist()
    assert table.tolist() == expected.tolist() and len(compiled.programs) == 2
    with pytest.raises(IndexError):
        compiled(hy.ones(2), 1.5, 20, 0)


def test_work_that_keeps_changing_is_an_error():
    step = hy.jit(lambda x, count: x.repeat(count), dynamic=False, recompile_limit=2)
    assert [len(step(hy.ones(1), count)) for count in (2, 3, 2)] == [2, 3, 2]
    with pytest.raises(hy.TraceError, match=r"recompile_limit=2 .* float32\[4, 1\] by broadcast"):
        step(hy.ones(1), 4)


def test_work_before_an_exception_counts():
    total = hy.zeros(())

    @hy.jit
    def step(x):
        total.add_(x)
        raise StopIteration

    with pytest.raises(StopIteration):
        step(hy.tensor(2.0))
    assert total.item() == 2


@pytest.mark.parametrize("calls", [0, 5], ids=["traced", "shortcut"])
def test_a_bad_label_is_an_error_that_changes_nothing(calls):
    model = network()
    optimizer = hy.optim.Adam(model.parameters())
    step_of(model, optimizer)(X, Y)
    step = hy.jit(step_of(model, optimizer))
    for _ in range(calls * 2):
        step(X, Y)

    def state():
        tensors = [*model.state_dict().values(), model[0].weight.grad, hy.get_rng_state()]
        return [each.tolist() for each in tensors], optimizer.state[model[0].weight]["step"]

    before = state()
    with pytest.raises(IndexError, match="out of range for a size of 3"):
        step(X, Y + 1)
    assert state() == before


def test_a_tensor_that_a_failed_step_kept_has_no_value():
    kept = []
    with pytest.raises(IndexError):
        hy.jit(lambda x, index: kept.append(x[index]))(hy.ones(2), hy.tensor([2]))
    with pytest.raises(hy.TraceError, match="step that made it failed"):
        kept[0] + 1


def test_arguments_may_share_memory_and_have_a_history():
    def scenario(wrap):
        state, a, table, weight = hy.zeros(2), hy.ones(2), hy.rand(3, 2), hy.ones(2, requires_grad=True)

        @wrap
        def step(a, b):
            state.add_(0.25)
            return a.mul_(0.5) + b

        seen = [step(a, hy.ones(2)) for _ in range(7)]
        for pair in [(a, a), (a, state), (state, a), (a, a[:]), (table[0], table[1]), (table[1], table[1])]:
            seen += [step(*pair) for _ in range(5)]
        learn = wrap(lambda y: y.square().sum().backward())
        for _ in range(5):
            learn(weight * 2)
        return seen, state, a, table, weight.grad

    both(scenario)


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
        assert critic.weight.grad is None and (wrap is not hy.jit or len(step.programs) == 1)
        return seen

    both(scenario)


def test_draws_that_a_loaders_thread_makes_meanwhile_are_no_error():
    worker = threading.Thread(target=random.random)
    assert hy.jit(lambda x: worker.start() or worker.join() or x + 1)(hy.ones(())).item() == 2


def test_a_live_convolution_weight_is_put_in_order_once_and_not_gathered():
    layer, x = nn.Conv2d(32, 32, 3, groups=32), hy.ones(1, 5, 5, 32).permute(0, 3, 1, 2)
    step = hy.jit(lambda: layer(x).permute(0, 2, 3, 1).clone())
    assert_close(step(), layer(x).permute(0, 2, 3, 1), 1e-5)
    assert [each.name for each in step.programs[0].kernels] == ["copy", "conv_add"]
