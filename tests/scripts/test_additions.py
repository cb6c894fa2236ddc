"""The names that take more than a row of a table to check: complex members, transforms, sharing and other libraries."""

import multiprocessing
import os

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn
from tests.compiler.guarded import assert_close, normal


def in_both(function):
    for ours, theirs in zip(function(hy), function(torch), strict=True):
        assert_close(ours.numpy(force=True), theirs.numpy(force=True))


def spectral_layer(lib):
    class Spectral(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = lib.nn.Parameter(lib.view_as_complex(lib.tensor(normal(2, 2, 3, 2))))
            self.register_buffer("turn", lib.polar(lib.ones(3), lib.arange(3.0)))

        def forward(self, x):
            spectrum = lib.zeros(len(x), 2, 5, dtype=lib.cfloat)
            spectrum[..., :3] = lib.einsum("bix,iox->box", lib.fft.rfft(x)[..., :3], self.weight)
            spectrum[..., :3] *= self.turn
            return lib.fft.irfft(spectrum)

    return Spectral()


def test_a_complex_parameter_trains_as_pytorchs():
    def trained(lib):
        model, x = spectral_layer(lib), lib.tensor(normal(4, 2, 8))
        optimizer = lib.optim.Adam(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
        return model(x), lib.view_as_real(model.weight)

    in_both(trained)


def test_complex_tensors_refuse_what_they_lack():
    z = hy.from_numpy(array := np.array([1 + 2j], np.complex64))
    z *= 2
    assert array.tolist() == z.tolist() == [2 + 4j] and z.dtype is hy.complex64 and hy.is_complex(z)
    (x := hy.ones(1)).to(hy.cfloat).mul_(2)
    assert x.item() == 1
    for error, refused in (
        (hy.UnsupportedError, lambda: hy.sigmoid(z)),
        (hy.UnsupportedError, lambda: hy.zeros(1, dtype=hy.cfloat, requires_grad=True)),
        (hy.ArgumentError, lambda: hy.linalg.norm(z[None], 2)),
        (hy.DTypeError, lambda: z.to(hy.float32)),
        (hy.ArgumentError, lambda: hy.view_as_real(z).zero_()),
        (hy.ArgumentError, lambda: hy.ones(2).view(hy.int32).zero_()),
        (hy.ArgumentError, lambda: nn.ParameterList([nn.Parameter(z)])),
        (hy.ArgumentError, lambda: hy.fft.fft(z, norm="unit")),
    ):
        with pytest.raises(error):
            refused()


def test_gradients_of_each_sample_and_an_ensemble():
    def results(lib):
        models, x = [lib.nn.Linear(3, 2) for _ in range(2)], lib.tensor(normal(4, 3))
        for seed, each in enumerate(each for model in models for each in model.parameters()):
            each.data.copy_(lib.tensor(normal(*each.shape, seed=seed)))

        def output(state, sample):
            return lib.func.functional_call(models[0], state, (sample,))

        state = {name: each.detach() for name, each in models[1].named_parameters()}
        found = lib.vmap(lib.func.grad(lambda *pair: output(*pair).square().sum()), (None, 0))(state, x)
        assert not found["weight"].requires_grad
        return *found.values(), lib.vmap(output, (0, None))(lib.func.stack_module_state(models), x), models[0](x)

    in_both(results)


def test_a_draw_in_vmap_follows_randomness():
    with pytest.raises(hy.ArgumentError, match="randomness"):
        hy.vmap(hy.rand_like)(hy.ones(2, 3))
    same, different = (hy.vmap(hy.rand_like, randomness=each)(hy.ones(2, 3)) for each in ("same", "different"))
    assert hy.equal(*same) and not hy.equal(*different)


def test_small_methods_and_autocast_decorators():
    def results(lib):
        class Product(lib.autograd.Function):
            @staticmethod
            @lib.amp.custom_fwd(device_type="cpu", cast_inputs=lib.float32)
            def forward(ctx, x):
                return x @ x

            @staticmethod
            @lib.amp.custom_bwd(device_type="cpu")
            def backward(ctx, gradient):
                return gradient @ gradient

        x = lib.tensor(normal(3, 3), requires_grad=True)
        with lib.autocast("cpu"):
            y = Product.apply(x)
        assert lib.typename(y) == "torch.FloatTensor"
        return y, *lib.autograd.grad(y, x, y), x.detach().clone().apply_(abs)

    in_both(results)


def take_a_step(model, row):
    model(hy.ones(2)).sum().backward()
    hy.optim.SGD(model.parameters(), 1).step()
    row += 1


@pytest.mark.slow
def test_another_process_trains_a_shared_model():
    model, table = nn.Linear(2, 1).share_memory(), hy.zeros(2, 2).T.clone().share_memory_()
    expected = (model.weight - 1).tolist()
    process = multiprocessing.get_context("spawn").Process(target=take_a_step, args=(model, table[1]))
    process.start()
    process.join()
    assert model.weight.tolist() == expected and table.tolist() == [[0, 0], [1, 1]]
    assert model.bias.is_shared() and not model.bias.clone().is_shared()


def test_export_takes_pytorchs_arguments(tmp_path):
    model, path = nn.LSTM(3, 2), tmp_path / "model.onnx"
    options = {"input_names": ["x"], "output_names": ["y", "h", "c"], "dynamic_axes": {"x": {0: "steps"}, "y": [0]}}
    with pytest.warns(UserWarning, match="not 9"):
        hy.onnx.export(model, (hy.ones(2, 1, 3), (hy.ones(1, 1, 2),) * 2), path, opset_version=9, **options)
    x, state = normal(5, 1, 3), normal(1, 1, 2)
    ours = (
        pytest.importorskip("onnxruntime").InferenceSession(path).run(["y"], {"x": x, "input1": state, "input2": state})
    )
    assert_close(ours[0], model(hy.tensor(x), (hy.tensor(state),) * 2)[0].numpy(force=True))
    with pytest.raises(hy.UnsupportedError, match="training"):
        hy.onnx.export(model, hy.ones(2, 1, 3), path, training=True)


def test_export_leaves_a_model_in_training(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.BatchNorm1d(2))
    hy.onnx.export(model, hy.ones(3, 2), tmp_path / "model.onnx")
    assert model.training
    assert_close(
        hy.compile(hy.onnx.load(tmp_path / "model.onnx"))(normal(3, 2)), model.eval()(hy.tensor(normal(3, 2))).detach()
    )


def test_fx_says_what_to_use():
    with pytest.raises(hy.UnsupportedError, match=r"hybrid\.trace"):
        from hybrid.fx import symbolic_trace  # noqa: F401


def test_einops_takes_our_tensors_and_layers():
    einops = __import__("einops") if os.environ.get("CI") else pytest.importorskip("einops")
    from einops.layers.torch import Rearrange, Reduce

    def results(lib):
        model, x = lib.nn.Sequential(Rearrange("b (h w) -> b w h", h=2)), lib.tensor(normal(3, 8), requires_grad=True)
        model.last = Reduce("b w h -> w b", "max")
        packed, sizes = einops.pack([model(x).T, einops.repeat(x, "b n -> b r n", r=2)], "b *")
        y = einops.einsum(*einops.unpack(packed, sizes, "b *"), "b w, b r n -> w n")
        return y, einops.reduce([x, x], "s b n -> n", "prod"), *lib.autograd.grad(y.square().sum(), x)

    in_both(results)


@pytest.mark.slow
def test_compile_without_examples_takes_dynamic():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    for dynamic, most in ((True, 2), (None, 2), (False, 4), ([{0: "batch"}], 2)):
        compiled = hy.compile(model, dynamic=dynamic)
        with hy.no_grad():
            for x in [hy.tensor(normal(count, 3)) for count in (2, 3, 5, 7)] * 2:
                assert_close(compiled(x).numpy(), model(x).numpy())
        assert 1 <= len(compiled.forward.step.programs) <= most, dynamic


def test_a_list_of_parameters_may_hold_lists():
    def names(lib):
        outer = lib.nn.ParameterList([lib.nn.ParameterList([lib.ones(1), lib.ones(2)]), lib.ones(3)])
        return list(outer.state_dict()), [len(each) for each in outer], len(outer[0][1])

    assert names(hy) == names(torch)
