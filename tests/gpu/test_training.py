"""Training on the GPU follows the CPU's losses, eagerly and as one compiled step."""

import functools

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from tests.gpu.support import assert_close, counting, floats


def mlp():
    return nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4)), floats(16, 12)


def cnn():
    layers = [nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(36, 4)), floats(16, 1, 6, 6)


def transformer():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    tokens = np.random.default_rng(0).integers(0, 20, (16, 5))
    return nn.Sequential(nn.Embedding(20, 8), block, nn.Flatten(), nn.Linear(40, 4)), tokens


def training(make, device):
    hy.manual_seed(0)
    model, inputs = make()
    optimizer = hy.optim.AdamW(model.to(device).parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return model, step, hy.tensor(inputs, device=device), hy.arange(16, device=device) % 4


@pytest.mark.parametrize("wrap", [lambda step: step, hy.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("make", [mlp, *(pytest.param(each, marks=pytest.mark.slow) for each in (cnn, transformer))])
def test_losses_follow_the_cpu(make, wrap):
    _, step, x, y = training(make, "cpu")
    expected = [step(x, y).item() for _ in range(12)]
    model, step, x, y = training(make, "gpu")
    step = wrap(step)
    losses = [step(x, y) for _ in range(8)]
    with counting() as grown:
        losses += [step(x, y) for _ in range(4)]
    np.testing.assert_allclose([loss.item() for loss in losses], expected, rtol=1e-3)
    assert expected[-1] < 0.9 * expected[0]
    assert {each.device.type for weight in model.parameters() for each in (weight, weight.grad)} == {"gpu"}
    assert grown["pipelines"] == 0
    if wrap is hy.jit:
        assert [program.device for program in step.programs] == ["gpu"]
    else:
        assert grown["readbacks"] <= 4 * 6  # only what works on indices waits


@pytest.mark.parametrize("wrap", [lambda step: step, hy.jit], ids=["eager", "jit"])
def test_a_step_with_a_bad_label_changes_no_weight(wrap):
    model, step, x, y = training(mlp, "gpu")
    step = wrap(step)
    step(x, y)
    before = [weight.detach().cpu() for weight in model.parameters()]
    with pytest.raises(IndexError):
        step(x, y + 4)
    assert_close([weight.detach() for weight in model.parameters()], before, 0)
    assert step(x, y).item() < 2
    with pytest.raises(hy.DeviceError, match="one device"):
        step(x.cpu(), y)


def test_a_model_on_the_gpu_saves_loads_and_compiles(tmp_path):
    model, _, x, _ = training(mlp, "gpu")
    hy.save(model.state_dict(), tmp_path / "model.safetensors")
    other = mlp()[0].to("gpu").eval()
    other.load_state_dict(hy.load(tmp_path / "model.safetensors"))
    assert_close(hy.compile(model, x)(x.cpu()), other(x).detach())


@pytest.mark.parametrize("wrap", [hy.jit, lambda f: hy.compile(f, hy.ones(3), device="gpu")], ids=["jit", "compile"])
def test_a_tensor_that_a_cached_helper_makes_is_on_the_default_device(wrap):
    table = functools.lru_cache(lambda: hy.arange(3.0) * 2)
    hy.set_default_device("gpu")
    try:
        assert wrap(lambda x: x + table())(hy.ones(3)).tolist() == [1, 3, 5]
    finally:
        hy.set_default_device(None)
    assert table().device.type == "gpu" and (table() + hy.ones(3, device="gpu")).tolist() == [1, 3, 5]


def test_a_step_may_move_tensors_and_count_on_the_cpu():
    weight, calls = hy.ones(3, device="gpu", requires_grad=True), hy.zeros(2)

    @hy.jit
    def step(x):
        loss = (weight * x.to(weight.device)).sum()
        loss.backward()
        calls.add_(1)
        return loss.detach().cpu(), loss.detach()

    for _ in range(7):
        assert [(each.item(), each.device.type) for each in step(hy.ones(3))] == [(3, "cpu"), (3, "gpu")]
    assert (weight.grad.tolist(), weight.grad.device.type, calls.tolist()) == ([7, 7, 7], "gpu", [7, 7])
    assert step.traces < 7
