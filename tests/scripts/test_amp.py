"""`autocast` and `GradScaler`, beside PyTorch's."""

import numpy as np
import pytest
import torch

import hybrid as hy


def wave(lib, *shape):
    return lib.arange(float(np.prod(shape))).sin().view(shape).requires_grad_()


def waved(lib, layer):
    for each in layer.parameters():
        each.data.copy_(wave(lib, *each.shape).detach() / 2)
    return layer


CALLS = {
    "@": lambda lib, x: x[0] @ x[1].T,
    "bmm": lambda lib, x: lib.bmm(x, x),
    "einsum": lambda lib, x: lib.einsum("bij,bjk->bik", x, x),
    "float64": lambda lib, x: x.double().matmul(x.double()),
    "pointwise": lambda lib, x: x.exp().softmax(-1),
    "convolution": lambda lib, x: lib.nn.functional.conv1d(x, wave(lib, 2, 4, 3), wave(lib, 2)),
    "attention": lambda lib, x: lib.nn.functional.scaled_dot_product_attention(x, x, x),
    "loss": lambda lib, x: lib.nn.functional.cross_entropy(x[0] @ x[1], lib.arange(4)),
    "loss as a layer": lambda lib, x: lib.nn.MSELoss()(x @ x, x.detach()),
    "convolution as a layer": lambda lib, x: waved(lib, lib.nn.Conv1d(4, 2, 3))(x),
    "encoder": lambda lib, x: waved(lib, lib.nn.TransformerEncoderLayer(4, 2, 8, 0.0, norm_first=True))(x),
    "layer norm": lambda lib, x: lib.nn.LayerNorm(4)(x @ x),
    "batch norm": lambda lib, x: lib.nn.BatchNorm1d(4)(x @ x),
    "residual": lambda lib, x: x + lib.nn.functional.linear(x, x[0]),
    "resizing": lambda lib, x: lib.nn.functional.interpolate(x[None], size=(3, 3), mode="bilinear", antialias=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_pytorchs_types_and_values(name):
    found = []
    for lib in (hy, torch):
        x = wave(lib, 2, 4, 4)
        with lib.autocast("cpu"):
            y = CALLS[name](lib, x)
            (y * wave(lib, *y.shape).detach()).sum().backward()
        found.append((str(y.dtype).removeprefix("torch."), y.detach().float().numpy(), x.grad.numpy()))
    assert found[0][0] == found[1][0]
    for ours, theirs in zip(found[0][1:], found[1][1:], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.03 * abs(theirs).max())


def test_autocast_nests_and_leaves_other_devices_alone():
    x = hy.ones(2, 2)
    with hy.autocast("cpu", hy.float16):
        with hy.autocast("cpu", enabled=False):
            assert (x @ x).dtype is hy.float32 and not hy.is_autocast_enabled("cpu")
        assert (x @ x).dtype is hy.get_autocast_dtype("cpu") is hy.float16
    with pytest.warns(UserWarning, match="no cuda"), hy.cuda.amp.autocast():
        assert (x @ x).dtype is hy.float32
    assert hy.autocast("cpu")(lambda: x @ x)().dtype is hy.bfloat16 and (x @ x).dtype is hy.float32


def test_a_compiled_step_notices_autocast():
    step, x = hy.jit(lambda x: x @ x), hy.ones(2, 2)
    assert [step(x).dtype for _ in range(7)] == [hy.float32] * 7
    with hy.autocast("cpu"):
        assert [step(x).dtype for _ in range(2)] == [hy.bfloat16] * 2


def test_the_scaler_follows_pytorchs():
    def train(lib):
        weight = wave(lib, 3)
        optimizer, scaler = lib.optim.SGD([weight], lr=0.1), lib.amp.GradScaler("cpu", 8.0, growth_interval=2)
        for turn, factor in enumerate([1, 2, 3, np.inf, 1, np.nan, 1, 2, 3]):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            if turn % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            scaler.load_state_dict(scaler.state_dict())
            yield scaler.state_dict(), weight.tolist()

    for (ours, found), (theirs, expected) in zip(train(hy), train(torch), strict=True):
        assert (ours, found) == (theirs, pytest.approx(expected))


def test_a_scaler_for_cuda_only_passes_calls_on():
    with pytest.warns(UserWarning, match="no cuda"):
        scaler, weight = hy.cuda.amp.GradScaler(), hy.ones(1, requires_grad=True)
    scaler.scale(weight.sum()).backward()
    scaler.step(hy.optim.SGD([weight], lr=0.5))
    scaler.update()
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (0.5, 1, {})
