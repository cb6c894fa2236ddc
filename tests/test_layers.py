"""The common layers and losses against PyTorch."""

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn
from hybrid.ir.graph.interpreter import interpret
from tests.layer_table import LAYERS
from tests.peers import array, assert_close, flattened, twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)


def forward_and_backward(lib, layer, module):
    inputs = [lib.tensor(each, requires_grad=each.dtype.kind == "f") for each in layer.arrays("float64")]
    outputs = flattened(layer.call(module, *inputs))
    module.zero_grad()
    sum((each * each.detach().sin()).sum() for each in outputs).backward()
    leaves = [each for each in (*inputs, *module.parameters()) if each.requires_grad]
    return [*outputs, *(each.grad for each in leaves), *module.buffers()]


@each_layer
def test_layer_matches_pytorch(layer):
    ours, theirs = twins(lambda lib: layer.make(lib.nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for training in (True, True, False):
        results = forward_and_backward(hy, layer, ours.train(training))
        for pair in zip(results, forward_and_backward(torch, layer, theirs.train(training)), strict=True):
            assert_close(*pair, 1e-9)


@each_layer
def test_layer_traces_with_a_dynamic_batch(layer):
    module, arrays = layer.make(nn), layer.arrays("float32")
    graph = hy.trace(lambda *x: flattened(layer.call(module, *x)), *arrays, dynamic=[{0: "batch"}] * len(arrays))
    assert module.training
    shorter = [each[:2] for each in arrays]
    expected = flattened(layer.call(module.eval(), *map(hy.tensor, shorter)))
    for actual, wanted in zip(interpret(graph, shorter), expected, strict=True):
        np.testing.assert_allclose(actual, array(wanted), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@each_layer
def test_layer_compiles_and_exports(layer, tmp_path):
    module, arrays = layer.make(nn).eval(), layer.arrays("float32")
    graph = hy.trace(lambda *x: flattened(layer.call(module, *x)), *arrays, dynamic=[{0: "batch"}] * len(arrays))
    hy.onnx.save(graph, tmp_path / "layer.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "layer.onnx")
    shorter = {port.name: each[:2] for port, each in zip(graph.inputs, arrays, strict=True)}
    expected = flattened(layer.call(module, *map(hy.tensor, shorter.values())))
    for results in (flattened(hy.compile(graph)(**shorter)), session.run(None, shorter)):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, array(wanted), rtol=1e-4, atol=1e-5)


@each_layer
def test_initial_weights_are_spread_as_in_pytorch(layer):
    hy.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (
        np.concatenate([[0], *(array(p).ravel() for _ in range(20) for p in layer.make(lib.nn).parameters())])
        for lib in (hy, torch)
    )
    np.testing.assert_allclose(
        [ours.mean(), ours.std()], [theirs.mean(), theirs.std()], rtol=0.12, atol=0.15 * ours.std()
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MSELoss", {}),
        ("L1Loss", {}),
        ("HuberLoss", {"delta": 0.2}),
        ("SmoothL1Loss", {"beta": 0.2}),
        ("BCELoss", {"weight": [1.0, 2.0, 3.0]}),
        ("BCEWithLogitsLoss", {"weight": [1.0, 2.0, 3.0], "pos_weight": [3.0, 0.5, 1.0]}),
        ("KLDivLoss", {"log_target": True}),
        ("NLLLoss", {"weight": [1.0, 2.0, 3.0], "ignore_index": 0}),
        ("CrossEntropyLoss", {"weight": [1.0, 2.0, 3.0], "ignore_index": 2, "label_smoothing": 0.1}),
    ],
)
def test_loss_matches_pytorch(name, options, reduction):
    def run(lib):
        rng = np.random.default_rng(0)
        x = lib.tensor(rng.random((6, 3)), requires_grad=True)
        target = lib.tensor(np.arange(6) % 3 if "ignore_index" in options else rng.random((6, 3)))
        given = {k: lib.tensor(np.array(v)) if isinstance(v, list) else v for k, v in options.items()}
        loss = getattr(lib.nn, name)(**given, reduction=reduction)(x, target)
        loss.sum().backward()
        return loss, x.grad

    for pair in zip(run(hy), run(torch), strict=True):
        assert_close(*pair)


def test_binary_cross_entropy_at_certainty_matches_pytorch():
    def run(lib):
        p = lib.tensor(np.array([0.0, 0.0, 1.0, 1.0]), requires_grad=True)
        loss = lib.nn.BCELoss(reduction="none")(p, lib.tensor(np.array([0.0, 1.0, 0.0, 1.0])))
        loss.sum().backward()
        return loss, p.grad

    for pair in zip(run(hy), run(torch), strict=True):
        assert_close(*pair, 1e-6)
    with pytest.raises(hy.ArgumentError, match="from 0 to 1"):
        nn.BCELoss()(hy.tensor([1.5]), hy.tensor([1.0]))


def test_max_pool_gives_a_tie_to_the_first():
    x = hy.ones(1, 1, 2, 2, requires_grad=True)
    nn.MaxPool2d(2)(x).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0, 0, 0]


def test_dropout_scales_what_it_keeps_and_rests_in_eval_mode():
    hy.manual_seed(0)
    layer, x = nn.Dropout(0.25), hy.ones(100, 100, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    np.testing.assert_allclose(np.unique(array(y)), [0, 4 / 3])
    assert abs((y == 0).float().mean().item() - 0.25) < 0.02
    assert x.grad.equal(y) and not layer(x).equal(y)
    assert layer.eval()(x) is x
    assert nn.Dropout(1.0)(x).sum().item() == 0
    channels = nn.Dropout2d()(hy.ones(4, 8, 3, 3))
    assert channels.amax((2, 3)).equal(channels.amin((2, 3))) and 0 < channels.mean().item() < 2


def test_large_inputs_allow_the_writes_that_small_ones_do():
    x, norm = hy.ones(200, 200, requires_grad=True), nn.BatchNorm1d(200)
    y = nn.ReLU(inplace=True)(norm.eval()(x))
    norm.train()(x)
    assert hy.autograd.grad(y.sum(), x, create_graph=True)[0].mean().item() == pytest.approx(1, abs=1e-4)


def test_half_precision_statistics_do_not_overflow():
    layer = nn.BatchNorm1d(1, momentum=1.0).half()
    layer(hy.tensor([[-16.0], [16.0]]).repeat(1000, 1).half())
    assert layer.running_var.item() == pytest.approx(256, abs=1)


def test_a_plain_average_of_half_precision_statistics_goes_on():
    layer = nn.BatchNorm1d(1, momentum=None).half()
    layer.num_batches_tracked.fill_((1 << 16) - 1)
    layer(hy.full((2, 1), 1024.0).half())
    assert layer.running_mean.item() == 1 / 64


@pytest.mark.parametrize("need_weights", [False, True])
def test_is_causal_takes_only_a_mask_that_agrees(need_weights):
    ours, theirs = twins(lambda lib: lib.nn.MultiheadAttention(2, 1))

    def run(lib, layer, diagonal):
        x, mask = lib.arange(6).double().sin().view(3, 2), lib.ones(3, 3).bool().triu(diagonal)
        return layer(x, x, x, attn_mask=mask, is_causal=True, need_weights=need_weights)[0]

    assert_close(run(hy, ours, 1), run(torch, theirs, 1))
    with pytest.raises(hy.ArgumentError, match="hides all later keys"):
        run(hy, ours, 2)


@pytest.mark.parametrize(
    "name", ["xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_", "orthogonal_"]
)
def test_initializer_has_pytorchs_spread(name):
    hy.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (array(getattr(lib.nn.init, name)(lib.empty(60, 20, 3, 3))) for lib in (hy, torch))
    quantiles = [0.02, 0.25, 0.75, 0.98]
    np.testing.assert_allclose(np.quantile(ours, quantiles), np.quantile(theirs, quantiles), rtol=0.08)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), hy.ArgumentError),
        (lambda: nn.Conv2d(3, 4, (1, 2, 3)), hy.ArgumentError),
        (lambda: nn.Conv2d(3, 4, 3, stride=2, padding="same"), hy.ArgumentError),
        (lambda: nn.BCELoss()(hy.ones(1), hy.tensor([255.0])), hy.ArgumentError),
        (lambda: nn.BCEWithLogitsLoss(hy.ones(2, 1))(hy.ones(2), hy.ones(2)), hy.ShapeError),
        (lambda: nn.MaxPool2d(2, padding=2)(hy.ones(1, 1, 4, 4)), hy.ArgumentError),
        (lambda: nn.MSELoss(reduction="avg")(hy.ones(1), hy.ones(1)), hy.ArgumentError),
        (lambda: nn.Dropout(2)(hy.ones(1)), hy.ArgumentError),
        (lambda: nn.MultiheadAttention(5, 2), hy.ArgumentError),
        (lambda: nn.Sequential([nn.ReLU()]), hy.ArgumentError),
        (lambda: setattr(nn.Linear(1, 1), "weight", hy.ones(1, 1)), hy.ArgumentError),
        (lambda: nn.Linear(3, 1)(hy.ones(2, 4)), hy.ShapeError),
        (lambda: nn.Linear(3, 1)(hy.ones(2, 3).double()), hy.DTypeError),
        (lambda: nn.BatchNorm2d(3)(hy.ones(2, 3)), hy.ShapeError),
        (lambda: nn.BatchNorm1d(3)(hy.ones(2, 1)), hy.ShapeError),
        (lambda: nn.GRU(2, 3)(hy.ones(4, 5, 2), hy.ones(1, 1, 3)), hy.ShapeError),
        (lambda: nn.Embedding(3, 2)(hy.ones(2)), hy.DTypeError),
        (lambda: nn.Module()(1), hy.UnsupportedError),
    ],
)
def test_bad_arguments_are_refused(action, error):
    with pytest.raises(error):
        action()
