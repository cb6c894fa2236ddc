"""`torch.compile(model, backend="hybrid")` against eager PyTorch."""

import copy
import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

ROOT = Path(__file__).parents[2]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Lists each program that is made, by how many weights it has frozen. The tree need not be installed."""
    from hybrid.pytorch import backend

    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    function = EntryPoint("hybrid", points["hybrid"], "torch_dynamo_backends").load()
    registry = torch._dynamo.backends.registry
    monkeypatch.setitem(registry._COMPILER_FNS, "hybrid", function)
    monkeypatch.setitem(registry._BACKENDS, "hybrid", None)
    made, runner = [], backend.Runner
    monkeypatch.setattr(backend, "Runner", lambda *given: made.append(len(given[-1])) or runner(*given))
    torch.manual_seed(0)
    with torch._dynamo.config.patch(allow_rnn=True):
        yield made
    torch._dynamo.reset()


def compiled(model, **options):
    return torch.compile(model, backend="hybrid", **options)


class Language(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.words, self.core, self.head = nn.Embedding(11, 8, padding_idx=0), core, nn.Linear(8, 11)
        self.head.weight = self.words.weight

    def forward(self, ids):
        hidden = self.core(self.words(ids))
        return self.head(hidden[0] if isinstance(hidden, tuple) else hidden)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, 2, groups=2), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )


def transformer():
    return Language(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True))


MODELS = {
    "cnn": (cnn, lambda n: torch.randn(n, 3, 12, 12), False),
    "transformer": (transformer, lambda n: torch.randint(11, (n, n + 3)), True),
    "rnn": (lambda: Language(nn.LSTM(8, 8, batch_first=True)), lambda n: torch.randint(11, (n, 3)), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_and_inference_match_eager(name, programs):
    make, data, dynamic = MODELS[name]
    eager = make()
    ours = compiled(model := copy.deepcopy(eager), dynamic=dynamic, fullgraph=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (ours, eager)]
    for size in (3, 4) if dynamic else (3, 3):
        x = data(size)
        for each, optimizer in zip((ours, eager), optimizers, strict=True):
            optimizer.zero_grad()
            each(x).sin().mean().backward()
            optimizer.step()
        assert_close([each.grad for each in ours.parameters()], [each.grad for each in eager.parameters()], **CLOSE)
        assert_close(model.state_dict(), eager.state_dict(), **CLOSE)
    assert programs == [0, 0]
    with torch.no_grad():
        for x in map(data, (3, 5) if dynamic else (3, 3)):
            assert_close(ours.eval()(x), eager.eval()(x), **CLOSE)
    assert len(programs) == 3 and programs[2] >= len(list(eager.parameters()))


@torch.no_grad()
def test_the_fused_layers_of_inference():
    layers = [nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=first).eval() for first in (False, True)]
    attention, lstm = layers[0].self_attn, nn.LSTM(8, 4, bias=False, bidirectional=True)
    later, padding = torch.ones(3, 3).triu(1).bool(), torch.tensor([[False] * 3, [False, False, True]])

    def function(x):
        encoded = layers[0](x, src_key_padding_mask=padding), layers[1](x, later, padding)
        return encoded, attention(x, x, x, attn_mask=later), lstm(x)

    assert_close(compiled(function, fullgraph=True)(x := torch.randn(2, 3, 8)), function(x), **CLOSE)


def fused_step(layer):
    layer.weight.grad = torch.ones(64, 64).tril(-62)
    torch.optim.Adam([layer.weight], 1.0, fused=True).step()


CHANGES = {
    "in place": lambda layer: layer.weight.add_(1),
    "one element through data": lambda layer: layer.weight.data[5, 7].add_(9),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(64, 64)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(64, 64))),
    "through NumPy": lambda layer: layer.weight.detach().numpy().__setitem__((5, 7), 9),
    "a fused optimizer": fused_step,
    "a vector of all": lambda layer: nn.utils.vector_to_parameters(torch.randn(64 * 65), layer.parameters()),
    "a result written there": lambda layer: torch.neg(layer.weight.data, out=layer.weight.data),
    "through its storage": lambda layer: layer.weight.untyped_storage().__setitem__(4 * 77 + 3, 66),
    "an assigned state": lambda layer: layer.load_state_dict(nn.Linear(64, 64).state_dict(), assign=True),
    "a small one through data": lambda layer: layer.bias.data[3].add_(1),
    "a state": lambda layer: layer.load_state_dict(nn.Linear(64, 64).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_never_stale(change, programs):
    layer, x = nn.Linear(64, 64), torch.ones(2, 64)
    first, second = compiled(lambda x: layer(x)), compiled(lambda x: -layer(x))
    for _ in range(2):
        layer.weight.data_ptr()  # no write, though it could have been one
        before = first(x), second(x)
    assert programs == [2, 2]
    CHANGES[change](layer)
    assert_close((first(x), second(x)), (layer(x), -layer(x)), **CLOSE)
    assert not before[0].allclose(layer(x))


ALIASES = {
    "NumPy": lambda weight: weight.detach().numpy(),
    "DLPack": lambda weight: np.from_dlpack(weight),
    "data": lambda weight: weight.data,
}


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("alias", ALIASES)
@torch.no_grad()
def test_a_write_through_an_older_alias_is_seen(alias, early):
    layer, x = nn.Linear(64, 64), torch.ones(2, 64)
    layer.weight.requires_grad_(False)
    run = compiled(layer)
    for _ in range(0 if early else 2):
        run(x)
    elements = ALIASES[alias](layer.weight)
    for row in range(12):
        assert_close(run(x), layer(x), **CLOSE)
        elements[row, 7] += 9 * (row % 2)


@torch.no_grad()
def test_a_weight_in_foreign_memory_is_frozen_only_on_request(programs):
    layer, x = nn.Linear(64, 64), torch.ones(2, 64)
    layer.weight.data = torch.from_numpy(array := layer.weight.numpy().copy())
    (run := compiled(layer))(x)
    array[5, 7] += 9
    assert_close(run(x), layer(x), **CLOSE)
    compiled(lambda x: -layer(x), options={"freezing": True})(x)
    assert programs == [1, 2]


@torch.no_grad()
def test_weights_freeze_only_while_they_are_steady(programs):
    layer, other, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.ones(2, 4)
    run = compiled(lambda layer, x: layer(x))
    for turn in range(24):
        if turn < 12:
            layer.weight.mul_(1.1)
        assert_close(run(layer, x), layer(x))
    assert programs == [2, 0, 2]
    for _ in range(3):
        assert_close([run(other, x), run(layer, x)], [other(x), layer(x)])
    assert programs == [2, 0, 2, 2]
    compiled(other, options={"freezing": False})(x)
    assert programs[4:] == [0]


def test_graph_breaks_and_writes_to_inputs():
    def function(x, total, count):
        y = (x * 2).relu()
        total[1:].add_(y.detach().sum(0)[1:])
        if y.sum() > 0:
            y = y.roll(count, 0) + count
        return y.square(), x.shape[0] * 2

    ours = compiled(function)
    for size, count in ((3, 1), (4, 2), (5, -3)):
        x = torch.randn(size, 3, requires_grad=True)
        totals = torch.zeros(3), torch.zeros(3)
        results = [each(x, total, count) for each, total in zip((ours, function), totals, strict=True)]
        assert_close(*results), assert_close(*totals)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y, _ in results))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides_and_aliases(dynamic):
    def function(x):
        y = x + 1
        return y, y[1:, :, 1], x.mT, x.clone(), x + 1, y.contiguous(), y.sum(1, True).expand(-1, 2, -1, -1), y > 1

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    ours, theirs = compiled(function, dynamic=dynamic)(x), function(x)
    assert_close(ours, theirs, check_stride=True)

    def aliases(tensors):
        places = [each.untyped_storage().data_ptr() for each in (x, *tensors)]
        return list(map(places.index, places))

    assert aliases(ours) == aliases(theirs)


def test_dropout_follows_pytorchs_seed_and_its_own_mask():
    drop, x = compiled(nn.Dropout(0.25)), torch.ones(4000, requires_grad=True)
    first, second, again = ((torch.manual_seed(1) if seeded else None, drop(x))[1] for seeded in (True, False, True))
    assert first.equal(again) and not first.equal(second) and abs((first == 0).float().mean() - 0.25) < 0.04
    assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_what_is_missing_is_named():
    with pytest.raises(Exception, match=r"(?s)not supported.*linalg_eig.*special_airy_ai"):
        compiled(lambda x: (torch.linalg.eig(x)[0].real, torch.special.airy_ai(x)))(torch.eye(2))
    with pytest.raises(Exception, match=r"the gradient of aten\._embedding_bag"):
        compiled(nn.EmbeddingBag(4, 2))(torch.tensor([[1, 3]]))
    with pytest.raises(Exception, match="triton"):
        compiled(torch.sin, options={"triton.cudagraphs": True})(torch.ones(1))
    with pytest.raises(Exception, match="on the CPU"):
        compiled(lambda x: x + 1)(torch.ones(1, device="meta"))


def test_the_page_runs(programs):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pytorch-backend.md").read_text("utf-8"), re.DOTALL)
    exec(script, {})
    assert programs == [0, 0, 4]
