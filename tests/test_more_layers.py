"""The long tail of `nn` against PyTorch: layers, hooks, containers and utilities."""

import copy
import importlib
import pickle
import re

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from tests.layer_table import MORE_LAYERS
from tests.peers import array, assert_close, flattened, twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
each_layer = pytest.mark.parametrize("layer", MORE_LAYERS, ids=lambda layer: layer.name)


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
@pytest.mark.parametrize("layer", [x for x in MORE_LAYERS if re.search(COMPILED, x.name)], ids=lambda x: x.name)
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


def test_a_lazy_layer_stays_lazy_after_a_refused_state():
    layer = nn.LazyLinear(2)
    with pytest.raises(hy.ArgumentError, match="missing"):
        layer.load_state_dict({"weight": hy.ones(2, 3)})
    assert layer(hy.ones(5)).shape == (2,) and layer.weight.shape == (2, 5)


CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def forward_hooks(lib):
    layer = lib.nn.ReLU()
    layer.register_forward_pre_hook(lambda module, args: args[0] - 1)
    layer.register_forward_pre_hook(lambda module, args, named: ((args[0] * 3,), named), prepend=True, with_kwargs=True)
    with layer.register_forward_hook(lambda module, args, named, output: output + args[0], with_kwargs=True):
        inside = layer(lib.ones(1))
    return inside, layer(lib.ones(1))


@case
def backward_hooks(lib):
    model, seen = lib.nn.Sequential(lib.nn.PReLU(), lib.nn.Tanh()), []
    model[0].register_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs)))
    model[1].register_full_backward_pre_hook(lambda module, outputs: (outputs[0] * 2,))
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] + outputs[0],))
    for tracked in (True, False):
        model(lib.tensor([-1.0, 2.0], requires_grad=tracked)).sum().backward()
    return seen, model[0].weight.grad


@case
def state_hooks(lib):
    layer, seen = lib.nn.PReLU(), []
    layer.register_state_dict_pre_hook(lambda module, prefix, keep_vars: seen.append(prefix))
    layer.register_state_dict_post_hook(lambda module, state, prefix, _: state.update(w=state.pop("weight") * 2))
    layer.register_load_state_dict_pre_hook(lambda module, state, *_: state.update(weight=state.pop("w"), x=0))
    layer.register_load_state_dict_post_hook(lambda module, keys: keys.unexpected_keys.clear())
    layer.load_state_dict(layer.state_dict())
    return seen, layer.weight


@case
def members_by_path(lib):
    model = lib.nn.Sequential(lib.nn.Sequential(lib.nn.BatchNorm1d(2), lib.nn.ReLU()))
    model.set_submodule("0.1", lib.nn.Tanh())
    model.kept, model.scratch = lib.nn.Buffer(lib.ones(1)), lib.nn.Buffer(lib.ones(2), persistent=False)
    with pytest.raises(AttributeError):
        model.get_parameter("0.0.running_var")
    found = model.get_parameter("0.0.weight"), model.get_buffer("0.0.running_var"), str(model.get_submodule("0.1"))
    return found, list(model.state_dict()), [x.dtype == lib.float64 for x in model.type(lib.float64).buffers()]


@case
def containers(lib):
    layers = lib.nn.ModuleList([lib.nn.ReLU(), lib.nn.Tanh()]) + lib.nn.ModuleList([lib.nn.ELU()])
    layers += [lib.nn.Sigmoid()]
    layers.insert(1, layers.pop(-1))
    del layers[0]
    table = lib.nn.ParameterDict({"b": lib.ones(1), "a": lib.zeros(2), "c": lib.ones(3)})
    names = [type(layers.get_submodule(str(n))).__name__ for n in range(len(layers))]
    return names, table.pop("b"), list(table.state_dict()), "a" in table, table.get("b"), table["a"].requires_grad


@case
def lazy_layers(lib):
    def make():
        layers = lib.nn.LazyConv2d(4, 2, groups=2), lib.nn.LazyBatchNorm2d(), lib.nn.LazyConvTranspose2d(3, 2)
        return lib.nn.Sequential(*layers, lib.nn.LazyLinear(5))

    model, loaded, x = make(), make(), lib.ones(2, 6, 3, 7)
    before = list(model.parameters())
    y = model(x)
    loaded.load_state_dict(model.state_dict())
    same = all(a is b for a, b in zip(before, model.parameters(), strict=True))
    return [tuple(each.shape) for each in before], same, type(model[3]).__name__, lib.allclose(loaded(x), y)


@case
def an_old_batch_norm_state(lib):
    norm = lib.nn.BatchNorm1d(1)
    return tuple(norm.load_state_dict({name: x for name, x in norm.state_dict().items() if "num" not in name}))


@case
def parametrizations(lib):
    class Doubled(lib.nn.Module):
        def forward(self, x):
            return 2 * x

        def right_inverse(self, x):
            return x / 2

    tools, layer = lib.nn.utils.parametrize, lib.nn.PReLU()
    tools.register_parametrization(layer, "weight", Doubled()).weight = lib.ones(1)
    tools.register_parametrization(layer, "weight", lib.nn.Tanh())
    with pytest.raises(RuntimeError, match="right_inverse"):
        layer.weight = lib.ones(1)
    with tools.cached():
        seen = [
            layer.weight is layer.weight,
            copy.deepcopy(layer).weight,
            type(layer).__name__,
            list(layer.state_dict()),
        ]
    tools.remove_parametrizations(layer, "weight")
    return seen, layer.weight, type(layer).__name__, list(layer.state_dict())


@case
def removing_norms(lib):
    tools, layer = lib.nn.utils, lib.nn.Linear(2, 1)
    lib.nn.init.constant_(layer.weight, 3)
    old = pickle.loads(pickle.dumps(tools.weight_norm(layer).state_dict()))
    newer = tools.parametrizations.weight_norm(lib.nn.Linear(2, 1))
    newer.load_state_dict(old)
    tools.spectral_norm(tools.remove_weight_norm(layer))(lib.ones(2))
    return tools.parametrize.remove_parametrizations(newer, "weight").weight, tools.remove_spectral_norm(layer).weight


@case
def sequences(lib):
    rnn, rows = lib.nn.utils.rnn, [lib.arange(n) + n for n in (2, 4, 1)]
    packed = rnn.pack_sequence(rows, enforce_sorted=False)
    padded = rnn.pad_sequence(rows, True, -1, "left"), rnn.pad_sequence(rows)
    large = rnn.unpack_sequence(rnn.pack_sequence([lib.tensor([(1 << 24) + 1])]))
    return padded, large, tuple(packed), rnn.unpack_sequence(packed), tuple(rnn.pack_sequence(rows[1:]))


@case
def narrow_inputs_of_norms(lib):
    norms = lib.nn.BatchNorm1d(2), lib.nn.BatchNorm1d(2).eval(), lib.nn.LayerNorm(2), lib.nn.GroupNorm(1, 2)
    return [(y := norm(lib.eye(2).to(lib.bfloat16))).dtype == lib.bfloat16 and y.float() for norm in norms]


@case
def attention_under_autocast(lib):
    with lib.autocast("cpu"):
        x = lib.nn.Linear(4, 4)(lib.ones(3, 4))
        return [
            lib.nn.MultiheadAttention(4, 2)(x, x, x, need_weights=n)[0].dtype == lib.bfloat16 for n in (False, True)
        ]


@case
def vectors(lib):
    tools, layer = lib.nn.utils, lib.nn.Linear(2, 2)
    tools.vector_to_parameters(lib.arange(6.0), layer.parameters())
    return layer.weight, tools.parameters_to_vector(layer.parameters()), tools.get_total_norm(layer.parameters(), 1)


@case
def module_paths(lib):
    loss, conv = (importlib.import_module(f"{lib.__name__}.nn.modules.{name}") for name in ("loss", "conv"))
    kinds = (lib.nn.L1Loss(), loss._Loss), (lib.nn.Conv3d(1, 1, 1), conv._ConvNd)
    return [isinstance(*pair) for pair in kinds], lib.nn.modules.utils._pair(3), loss._Loss(False).reduction


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return np.round(array(value).astype(float), 5).tolist() if hasattr(value, "detach") else value


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_case_matches_pytorch(function):
    assert plain(function(hy)) == plain(function(torch))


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
        (lambda: nn.DataParallel(nn.ReLU(), [0, 1]), "one device"),
    ],
)
def test_bad_arguments_are_refused(action, message):
    with pytest.raises(hy.Error, match=message):
        action()
