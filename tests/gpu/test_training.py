"""Training on the GPU follows the CPU's losses, eagerly and as one compiled step."""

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
