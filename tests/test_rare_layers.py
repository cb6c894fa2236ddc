"""The rarer layers, losses and initialisers against PyTorch."""

import re

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from tests.layer_table import RARE_LAYERS
from tests.peers import array, assert_close, flattened, twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
each_layer = pytest.mark.parametrize("layer", RARE_LAYERS, ids=lambda layer: layer.name)


def results(layer, module, *inputs):
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    outputs = flattened(layer.call(module, *inputs))
    module.zero_grad()
    sum((each * each.detach().cos()).sum() for each in outputs if each.requires_grad).backward()
    gradients = [each.grad for each in (*inputs, *module.parameters()) if each.grad is not None]
    return [each.detach().clone() for each in (*outputs, *gradients, *module.state_dict().values())]


@each_layer
def test_layer_matches_pytorch(layer):
    ours, theirs = twins(lambda lib: layer.make(lib.nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for training in (True, False) if list(ours.buffers()) else (True,):
        pairs = ((hy, ours.train(training)), (torch, theirs.train(training)))
        both = [results(layer, module, *map(lib.tensor, layer.arrays("float64"))) for lib, module in pairs]
        for pair in zip(*both, strict=True):
            assert_close(*pair, 1e-7)  # some of PyTorch's constants are float32


COMPILED = "Hardswish|Unpool2d|InstanceNorm2d 4|Conv3d|Fold|LSTMCell 8|padding_idx=1|spectral_norm Conv2d|CTCLoss"


@pytest.mark.slow
@pytest.mark.parametrize("layer", [x for x in RARE_LAYERS if re.search(COMPILED, x.name)], ids=lambda x: x.name)
def test_layer_gives_the_same_under_jit(layer):
    eager, compiled = (hy.manual_seed(0) and layer.make(nn) for _ in range(2))
    step, inputs = hy.jit(lambda *x: results(layer, compiled, *x)), list(map(hy.tensor, layer.arrays("float32")))
    for _ in range(4):
        for pair in zip(step(*inputs), results(layer, eager, *inputs), strict=True):
            assert_close(*pair, 1e-4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Bilinear", (9, 30, 20)), ("GRUCell", (30, 20)), ("Conv3d", (9, 9, 3)), ("Transformer", (16, 2, 1, 1, 64))],
)
def test_initial_weights_are_spread_as_in_pytorch(name, arguments):
    hy.manual_seed(0), torch.manual_seed(0)
    ours, theirs = ([array(x).std() for x in getattr(lib.nn, name)(*arguments).parameters()] for lib in (hy, torch))
    np.testing.assert_allclose(ours, theirs, rtol=0.4)


@pytest.mark.slow
def test_adaptive_softmax_compiles_for_targets_in_any_clusters():
    layer, x = nn.AdaptiveLogSoftmaxWithLoss(8, 9, [2, 5], 2.0), hy.randn(3, 8)
    program = hy.compile(lambda x, target: layer(x, target).output, x, hy.tensor([0, 3, 8]))
    for target in hy.tensor([[0, 1, 1], [8, 2, 6]]):
        assert hy.as_tensor(program(x, target)).allclose(layer(x, target).output, atol=1e-5)


def test_other_spellings_of_arguments():
    def results(lib):
        x, functions = lib.arange(8.0).sin().view(2, 2, 2), lib.nn.functional
        projections = x.view(4, 2).repeat(2, 1)[:6], None, x[0, 0], x[1, 1], False, 0.0, x[0], None
        yield functions.avg_pool2d(x, 2, ())
        yield functions.multi_margin_loss(x.flatten(), lib.tensor([3]), reduction="none")
        yield functions.multi_head_attention_forward(x, x, x, 2, 1, *projections)[0]

    for pair in zip(results(hy), results(torch), strict=True):
        assert_close(*pair, 1e-5)


def test_initialisers():
    hy.manual_seed(0), torch.manual_seed(0)
    assert_close(*(lib.nn.init.eye_(lib.ones(2, 3)) for lib in (hy, torch)))
    assert_close(*(lib.nn.init.dirac_(lib.ones(6, 2, 3, 4), 2) for lib in (hy, torch)))
    assert (nn.init.sparse_(hy.ones(10, 3), 0.25) == 0).sum(0).tolist() == [3, 3, 3]
    ours, theirs = (array(lib.nn.init.trunc_normal_(lib.ones(4000), 1, 2, -1, 2)) for lib in (hy, torch))
    np.testing.assert_allclose(*(np.quantile(x, [0, 0.2, 0.5, 0.8, 1]) for x in (ours, theirs)), atol=0.1)


def test_random_layers():
    hy.manual_seed(0)
    for layer, shape, axes in ((nn.Dropout1d(), (9, 4), (1,)), (nn.Dropout3d(), (3, 4, 2, 2, 2), (2, 3, 4))):
        y = layer(hy.ones(shape))
        assert y.amax(axes).equal(y.amin(axes)) and y.unique().tolist() == [0, 2]
    for name in ("AlphaDropout", "FeatureAlphaDropout"):
        assert_close(*(getattr(lib.nn, name)(0.3)(lib.ones(9, 9, 2)).unique() for lib in (hy, torch)), 1e-6)
    slopes = -nn.RReLU(0.1, 0.3)(-hy.ones(500))
    assert 0.1 <= slopes.min() < 0.11 and 0.29 < slopes.max() <= 0.3
    chances = hy.tensor([0.1, 0.2, 0.7])
    assert F.gumbel_softmax(chances.log().expand(3000, 3), hard=True).mean(0).allclose(chances, atol=0.03)


@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose1d", "Linear"])
def test_a_norm_folds_into_the_layer_before_it(name):
    hy.manual_seed(0)
    layer = nn.Linear(4, 6, False) if name == "Linear" else getattr(nn, name)(4, 6, 2, groups=2)
    pair, x = nn.Sequential(layer, nn.BatchNorm1d(6, momentum=1)), hy.randn(5, 4, *[3] * (name != "Linear"))
    pair(x * 2 + 1)
    nn.init.normal_(pair[1].weight), nn.init.normal_(pair[1].bias)
    fuse = nn.utils.fuse_linear_bn_eval if name == "Linear" else nn.utils.fuse_conv_bn_eval
    assert_close(fuse(*pair.eval())(x), pair(x), 1e-4)


def test_sync_batch_norm_sees_both_processes(monkeypatch):
    """The other process is a stand-in with the same batch, so each sum over the two is a doubling."""
    ours, theirs = twins(lambda lib: lib.nn.Sequential(lib.nn.BatchNorm1d(2, momentum=None)))
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(ours)
    monkeypatch.setattr(hy.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(hy.distributed, "get_world_size", lambda group: 2)
    monkeypatch.setattr(hy.distributed, "all_reduce", lambda tensor, group: tensor.mul_(2))
    values = np.random.default_rng(0).standard_normal((3, 2, 4))
    x, both = hy.tensor(values, requires_grad=True), torch.tensor(np.concatenate([values] * 2), requires_grad=True)
    y, expected = ours(x), theirs(both)
    y.sin().sum().backward(), expected.sin().sum().backward()
    for pair in ((y, expected[:3]), (x.grad, both.grad[:3]), *zip(ours.buffers(), theirs.buffers(), strict=True)):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: nn.utils.rnn.pack_padded_sequence(hy.ones(3, 2), [1, 2]), "longest sequence first"),
        (lambda: nn.utils.rnn.pack_padded_sequence(hy.ones(3, 2), [4, 2]), "lengths from 1 to 3"),
        (lambda: nn.EmbeddingBag(3, 2)(hy.tensor([0, 1]), hy.tensor([1])), "offsets that rise from 0"),
        (lambda: F.ctc_loss(hy.ones(2, 1, 3), hy.tensor([[1]]), [3], [1]), "input_lengths of 0 to 2"),
        (lambda: F.avg_pool2d(hy.ones(1, 2, 2).long(), 2, divisor_override=3), "floating-point"),
        (lambda: nn.PixelShuffle(2)(hy.ones(1, 3, 2, 2)), "4 does not divide 3"),
        (lambda: nn.Fold(4, 2)(hy.ones(1, 4, 8)), "fold: the windows"),
        (lambda: nn.ConvTranspose1d(1, 1, 2)(hy.ones(1, 3), output_size=[9]), "output_size"),
        (lambda: nn.LSTMCell(2, 3)(hy.ones(4, 2), (hy.ones(1, 3),) * 2), "hidden state"),
        (lambda: nn.utils.weight_norm(nn.utils.weight_norm(nn.Linear(1, 1))), "norm already"),
        (lambda: nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "bias", nn.GLU()), "must keep bias"),
        (lambda: F.linear(hy.ones(3, 2), hy.ones(2, 2, 1)), "weight of 1 or 2 axes"),
        (lambda: F.linear(hy.ones(3, 2), hy.ones(1, 2), hy.ones(4)), "with its bias"),
        (lambda: F.bilinear(hy.ones(2), hy.ones(2), hy.ones(1, 2, 2), hy.ones(4)), "bilinear: bias"),
        (lambda: F.conv_transpose1d(hy.ones(2, 3), hy.ones(2, 1, 1), groups=0), "into 0 groups"),
        (lambda: F.multilabel_soft_margin_loss(hy.ones(2), hy.ones(2), hy.ones(2, 1)), "after weighting"),
        (lambda: F.smooth_l1_loss(hy.ones(2), hy.ones(2), beta=-1), "beta >= 0"),
        (lambda: F.pdist(hy.ones(2, 2), -1), "p >= 0"),
        (lambda: nn.BatchNorm1d(2, eps=-1)(hy.ones(2, 2)), "eps >= 0"),
        (lambda: nn.DataParallel(nn.ReLU(), [0, 1]), "one device"),
    ],
)
def test_bad_arguments_are_refused(action, message):
    with pytest.raises(hy.Error, match=message):
        action()
