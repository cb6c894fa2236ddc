"""What modules share, against PyTorch: their state, hooks, containers, parametrizations and utilities."""

import copy
import importlib
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import nn
from tests.peers import array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 3), nn.Linear(3, 4)
        self.head.weight = self.table.weight
        self.register_buffer("count", hy.tensor(1))
        self.register_buffer("scratch", hy.zeros(2), persistent=False)


def test_tied_weights_are_trained_once_and_listed_under_each_name():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["table.weight", "head.bias"]
    assert list(model.state_dict()) == ["count", "table.weight", "head.weight", "head.bias"]
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.head.weight is clone.table.weight and isinstance(clone.head.weight, nn.Parameter)
        assert clone.head.weight.equal(model.head.weight) and clone.head.weight.requires_grad
        nn.init.zeros_(clone.head.weight)
        assert model.head.weight.any()


def test_conversion_keeps_parameters_and_integer_buffers():
    model = Tied()
    weight = model.head.weight
    weight.sum().backward()
    model.double().to("cpu")
    assert model.head.weight is weight and weight.requires_grad
    assert (weight.dtype, weight.grad.dtype, model.scratch.dtype, model.count.dtype) == (*[hy.float64] * 3, hy.int64)
    with pytest.raises(hy.DTypeError):
        model.to(hy.int64)
    with pytest.raises(hy.DeviceError, match="cuda"):
        model.to("cuda")


def test_a_state_that_does_not_fit_changes_nothing():
    model = nn.Linear(2, 2)
    before = model.weight.clone()
    with pytest.raises(hy.ShapeError, match=r"bias: expected shape \[2\], got \[3\]"):
        model.load_state_dict({"weight": hy.zeros(2, 2), "bias": hy.zeros(3)})
    with pytest.raises(hy.ArgumentError, match=r"missing=\['bias'\], unexpected=\['b'\]"):
        model.load_state_dict({"weight": hy.zeros(2, 2), "b": hy.zeros(2)})
    assert model.weight.equal(before)
    assert model.load_state_dict({"weight": hy.zeros(2, 2)}, strict=False).missing_keys == ["bias"]
    assert not model.weight.any()


def test_a_frozen_layer_gets_no_gradient():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[0].requires_grad_(False)
    model(hy.ones(1, 2)).backward()
    assert [each.grad is None for each in model.parameters()] == [True, True, False, False]


def test_containers():
    relu = nn.ReLU()
    model = nn.Sequential(OrderedDict(a=nn.Linear(2, 3), b=relu, c=nn.Linear(3, 1), d=relu))
    assert len(model) == 4 and model[-1] is model.b and list(model[2:].state_dict()) == ["c.weight", "c.bias"]
    layers = nn.ModuleList([nn.Tanh()]).append(model)
    layers[0] = nn.ModuleDict({"x": nn.Linear(1, 1, bias=False)})
    assert list(layers.state_dict())[:2] == ["0.x.weight", "1.a.weight"] and "x" in layers[0]
    assert len(list(nn.ParameterList([hy.ones(1), hy.ones(2)]).parameters())) == 2
    assert "(x): Linear(in_features=1, out_features=1, bias=False)" in repr(layers)
    with pytest.raises(IndexError):
        layers[2]


def test_none_keeps_its_place_only_where_it_was_registered():
    def names(nn):
        model = nn.Module()
        model.late, model.early = None, nn.ModuleList([None, nn.Linear(1, 1), None])
        model.late, model.early[0] = nn.ModuleDict({"a": None, "b": nn.Linear(1, 1)}), nn.Linear(1, 1)
        return list(model.state_dict()), len(model.early), model.early[2], list(model.late)

    assert names(nn) == names(torch.nn)


def test_a_hook_sees_and_replaces_the_output_until_removed():
    layer = nn.ReLU()
    hook = layer.register_forward_hook(lambda module, inputs, output: output + inputs[0])
    assert layer(hy.tensor(-1.0)).item() == -1
    hook.remove()
    assert layer(hy.tensor(-1.0)).item() == 0


def test_traced_nodes_know_their_module():
    graph = hy.trace(nn.Sequential(nn.Tanh(), nn.Sequential(nn.Dropout(), nn.Linear(2, 2))), hy.ones(1, 2))
    assert {node.op: node.origin.module for node in graph.nodes if node.op in ("tanh", "matmul")} == {
        "tanh": "0",
        "matmul": "1.1",
    }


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
