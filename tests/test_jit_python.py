"""`jit` and the step's Python: reads are never stale, changes happen, and it is skipped where that is right."""

import collections
import copy
import dataclasses
import gc
import queue
import subprocess
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import hybrid as hy
from benchmarks.training_models import WORKLOADS, build, make_step
from hybrid import nn
from hybrid.compiler.steps import surroundings
from tests import random_steps
from tests.test_jit import X, Y, both, network, step_of

CHECKED_CALLS = 6  # of 24: two to learn the shortcut, and its uses 2, 4, 8 and 16


@pytest.mark.parametrize("setting", random_steps.SETTINGS)
def test_a_setting_is_never_stale(setting):
    step = random_steps.check([setting], [], {12: [(0, 2.0)], 20: [(0, 0.5)]})
    assert len(step.programs) <= 3


@pytest.mark.parametrize("setting", ["complex", "sparse"])
def test_complex_and_sparse_tensors_skip_the_python(setting):
    assert random_steps.check([setting], [], {}).traces == CHECKED_CALLS


@pytest.mark.parametrize("effect", random_steps.EFFECTS)
def test_an_effect_happens_at_every_call(effect):
    step = random_steps.check([], [effect], {})
    assert step.traces == CHECKED_CALLS or any("traced again" in reason for reason in step.reasons)


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(each, marks=pytest.mark.slow) for each in range(10, 200))])
def test_random_steps(seed):
    random_steps.check_seed(seed)


@pytest.mark.parametrize("workload", [pytest.param(x, marks=[pytest.mark.slow] * (x != "mlp")) for x in WORKLOADS])
def test_the_benchmark_steps_skip_their_python(workload):
    model, x, y = build(workload, hy)
    step = hy.jit(make_step(hy, model))
    for _ in range(24):
        step(x, y)
    assert (step.traces, len(step.programs), len(step.reasons)) == (CHECKED_CALLS, 1, 1)


def test_batches_that_are_views_skip_the_python():
    def scenario(wrap):
        model, data = network(), hy.from_numpy(np.random.default_rng(0).random((200, 4), np.float32))
        step = wrap(step_of(model, hy.optim.SGD(model.parameters(), 0.1)))
        seen = [step(data[6 * turn : 6 * turn + 6], Y) for turn in range(24)]
        assert wrap is not hy.jit or (step.traces, len(step.programs)) == (CHECKED_CALLS, 1)
        return seen

    both(scenario)


def test_a_step_that_the_guards_misjudge_leaves_the_fast_path(monkeypatch):
    monkeypatch.setitem(surroundings._PURE, id(getattr), getattr)
    settings = nn.Module()
    settings.gain, step = 1.0, hy.jit(lambda x: x * getattr(settings, "gain"))  # noqa: B009
    results = []
    for call in range(9):
        settings.gain = 1.0 if call < 5 else call
        results.append(step(hy.ones(())).item())
    assert results[5:] == [5, 6, 7, 8] and "something else" in step.reasons[-1] + step.reasons[-2]


@pytest.mark.parametrize("draw", ["np.random.default_rng().random()", "np.random.rand()", "torch.rand(1).item()"])
def test_other_libraries_draw_anew_at_each_call(draw):
    import torch

    step = hy.jit(eval(f"lambda x: x * {draw}", {"np": np, "torch": torch}))
    assert len({step(hy.ones(())).item() for _ in range(12)}) == 12 and len(step.programs) == 2


def test_a_helper_in_a_folder_called_code(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "__init__.py").write_text("gain = 1\ndef scaled(x): return x * gain")
    script = """
import code, hybrid as hy
step = hy.jit(lambda x: code.scaled(x))
for call in range(12):
    code.gain = 1 + (call == 11)
    print(int(step(hy.ones(()))), end="")
"""
    (tmp_path / "train.py").write_text(script)
    assert subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True) == "1" * 11 + "2"


class Batch(dict):
    pass


@dataclasses.dataclass(slots=True)
class Record:
    x: hy.Tensor
    names: list


@pytest.mark.parametrize("names", [lambda turn: ["same"], lambda turn: [f"{turn}.png"]], ids=["same", "changing"])
@pytest.mark.parametrize("kind", [Batch, collections.UserDict, collections.OrderedDict, Record])
def test_containers_keep_their_type_and_compile_once(kind, names):
    @hy.jit
    def step(batch):
        assert type(batch) is kind
        x, given = (batch.x, batch.names) if kind is Record else batch.values()
        return kind(x=x * 2, names=given)

    for turn in range(40):
        result = step(kind(x=hy.full((2,), turn), names=names(turn)))
        x, given = (result.x, result.names) if kind is Record else result.values()
        assert (type(result), x.tolist(), given) == (kind, [2 * turn] * 2, names(turn))
    assert len(step.programs) == 1


def test_arrays_in_containers_count_as_tensors_and_stay_arrays():
    batch = {"x": np.ones(2, np.float32), "files": np.array(["a", "b"]), "seen": []}
    step = hy.jit(lambda batch: batch["seen"].append(batch["x"].sigmoid()))
    step(batch)
    assert type(batch["x"]) is np.ndarray and batch["seen"][0].shape == (2,)


def test_a_step_that_takes_arrays_gets_them_as_in_eager_mode():
    def step(x):
        x = x / 255 if x.dtype == np.uint8 and isinstance(x, np.ndarray) else x
        return hy.from_numpy((x - x.max(0)) / x.std())

    compiled = hy.jit(step)
    for seed in range(8):
        x = np.random.default_rng(seed).integers(0, 255, (3, 2), np.uint8)
        assert compiled(x).tolist() == step(x).tolist()
    assert "ndarray" in compiled.reasons[-1]


def test_a_step_that_cannot_take_arrays_gets_tensors_and_runs_once():
    model, total, calls, x = nn.Linear(4, 3), hy.zeros(()), [], X.numpy().copy()

    def step(x, scale):
        total.add_(1), calls.append(1)
        x *= scale
        return model(x)

    hy.jit(step).profile(x, 2)
    with pytest.raises(hy.ShapeError, match="3"):
        hy.jit(lambda x: model(x))(x[:, :3])
    assert hy.allclose(hy.jit(step)(x, 2), model(X * 2)) and (total.item(), calls) == (1, [1])
    fast = hy.jit(lambda x: model(x))
    assert all(hy.allclose(fast(x + turn), model(X * 2 + turn), atol=1e-5) for turn in range(24))
    assert (fast.traces, len(fast.programs), len(fast.reasons)) == (CHECKED_CALLS, 1, 1)


def test_an_array_in_a_data_class_is_not_stale_beside_converted_ones():
    step = hy.jit(lambda x, batch: x.sigmoid() * float(batch.x[0]))
    assert [step(np.zeros(1), Record(np.full(1, 2 * turn), [])).item() for turn in range(8)] == list(range(8))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(nn.Linear, "__call__"), (nn.Linear, "forward"), (nn.Module, "__call__"), (nn.functional, "linear")],
)
def test_a_patch_of_the_library_counts_at_once(owner, name, monkeypatch):
    model = nn.Linear(4, 3)
    step = hy.jit(lambda x: model(x))
    for _ in range(12):
        step(X)
    monkeypatch.setattr(owner, name, lambda *_: hy.ones(1))
    assert step(X).tolist() == model(X).tolist() == [1]


@pytest.mark.parametrize("use", [lambda i: X[i], lambda i: X.gather(0, i[None]), lambda i: i // (i - 9)])
def test_a_fault_raises_though_its_result_is_dropped(use):
    step = hy.jit(lambda index: (use(index), index + 1)[1])
    assert [step(hy.tensor([1])).item() for _ in range(3)] == [2] * 3
    with pytest.raises(IndexError):
        step(hy.tensor([9]))


class Trainer:
    def __init__(self):
        self.model = nn.Linear(4, 3)
        self.optimizer = hy.optim.Adam(self.model.parameters())

    def step(self):
        return step_of(self.model, self.optimizer)(X, Y)[0] * self.optimizer.param_groups[0]["lr"]


def test_instances_loaded_states_and_rates_share_programs():
    def scenario(wrap):
        step, seen = wrap(Trainer.step), []
        for number, trainer in enumerate([Trainer() for _ in range(40)]):
            seen.append(step(trainer))
            trainer.model.load_state_dict(trainer.model.state_dict())
            trainer.optimizer.load_state_dict(trainer.optimizer.state_dict())
            trainer.optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            seen.append(step(trainer))
        assert wrap is not hy.jit or len(step.programs) == 2
        return seen

    both(scenario)


def test_a_finished_trainer_is_not_kept_alive():
    step, first, second = hy.jit(lambda model: model(X)), nn.Linear(4, 1), nn.Linear(4, 1)
    for model in [first] * 3 + [second] * 1100:
        step(model)
    first = weakref.ref(first)
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("count", [500_000, 10_000_000])
def test_a_large_array_is_not_copied(count):
    data = np.ones(count, np.float32)
    shared = hy.from_numpy(data)
    step = hy.jit(lambda index: shared[index].sum() / len(data))
    for _ in range(3):
        step(hy.tensor([1, 2]))
    tracemalloc.start()
    try:
        for value in range(8):
            data[5] = value
            assert step(hy.tensor([5, 6])).item() == pytest.approx((value + 1) / count)
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_large_shared_array_is_read_before_python_changes_it():
    data = np.ones(5_000_000, np.float32)
    shared, kept = hy.from_numpy(data), hy.zeros(2)

    @hy.jit
    def step():
        before = shared[:2] * 1
        kept.copy_(shared[:2])
        data[0] += 1
        return before, kept, shared[:2] * 1

    assert [[each[0].item() for each in step()] for _ in range(5)] == [[n, n, n + 1] for n in range(1, 6)]


def test_images_cross_a_pause_in_a_step_as_they_lie():
    def scenario(wrap):
        layers = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
        model, seen = nn.Sequential(*layers), []
        optimizer = hy.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            loss = (out := model(x)).square().mean()
            written, lent = out.detach() * 2, out.detach() * 3
            loss.item()
            loss.backward()
            optimizer.step()
            seen.extend([written + lent, written.mul_(2)[:, 1:] + 1, written])
            lent.numpy().reshape(-1)[1] = 5
            seen.append(lent * 1)

        step = wrap(step)
        for _ in range(2):
            step(hy.randn(2, 2, 8, 8))
        assert wrap is not hy.jit or (2, 6, 6, 8) in [port.shape for port in step.programs[1].inputs]
        return [*seen, *model.parameters()]

    both(scenario)


def test_a_copy_of_a_trainer_trains_its_own_weights():
    class Counter:
        def __init__(self):
            self.total, self.step = hy.zeros(()), hy.jit(self.add)

        def add(self):
            self.total.add_(1)

    first = Counter()
    for _ in range(5):
        first.step()
    second = copy.deepcopy(first)
    second.step()
    assert (first.total.item(), second.total.item()) == (5, 6)


def test_another_thread_waits_for_a_tensor_that_it_was_handed():
    handed, seen = queue.Queue(), []
    logger = threading.Thread(target=lambda: seen.extend(each.item() for each in iter(handed.get, None)))
    logger.start()
    step = hy.jit(lambda x: handed.put(x * 2))
    for value in range(4):
        step(hy.tensor(value))
    handed.put(None)
    logger.join()
    assert seen == [0, 2, 4, 6]


def test_a_profile_puts_back_what_the_step_changes():
    model, losses = network(), []
    optimizer = hy.optim.Adam(model.parameters())
    schedule, train = hy.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), step_of(model, optimizer)
    train(X, Y)

    def state():
        tensors = [*model.state_dict().values(), model[0].weight.grad, hy.get_rng_state()]
        return (
            [x.tolist() for x in tensors],
            schedule.get_last_lr(),
            optimizer.state[model[0].weight]["step"],
            losses[:],
        )

    before = state()
    profile = hy.jit(lambda: (losses.append(train(X, Y)[0].item()), schedule.step())).profile()
    assert profile.seconds > 0 and state() == before


def test_a_tracer_is_handed_back():
    def tracer(*event):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        hy.jit(hy.neg)(X), hy.trace(hy.neg, X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
