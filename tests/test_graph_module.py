"""Graphs as modules that train."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch

import hybrid as hy
from hybrid import nn
from tests.peers import assert_close
from tests.test_examples import run

BATCH = [{0: "batch"}]


def classifier(lib):
    class Classifier(lib.nn.Module):
        def __init__(self):
            super().__init__()
            layers = lib.nn.Conv2d(2, 4, 3), lib.nn.BatchNorm2d(4), lib.nn.ReLU(), lib.nn.BatchNorm2d(4)
            self.body, self.drop, self.fc = lib.nn.Sequential(*layers), lib.nn.Dropout(), lib.nn.Linear(4, 3)
            self.spare = lib.nn.Linear(1, 1).requires_grad_(False)
            self.register_buffer("shift", lib.ones(1, 4).view(4), persistent=False)

        def forward(self, x):
            return self.fc(self.drop(self.body(x).mean((2, 3)) + self.shift)).log_softmax(-1)

    return Classifier().eval()


def language_model(lib):
    class Language(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = lib.nn.Embedding(7, 4), lib.nn.Linear(4, 7)
            self.layer = lib.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
            self.head.weight = self.words.weight

        def forward(self, ids):
            return self.head(self.layer(self.words(ids)))

    return Language().eval()


def trained(model, lib, batches, wrap=lambda step: step):
    optimizer = lib.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.05)

    @wrap
    def step(x):
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()

    for x in batches:
        step(x if lib is torch else hy.tensor(x.numpy()))
    return model


def graph_from(source, make, theirs, x, dynamic):
    if source == "pytorch":
        return hy.trace(theirs, x, dynamic=dynamic)
    ours = make(hy)
    ours.load_state_dict({name: each.numpy() for name, each in theirs.state_dict().items()})
    return hy.trace(ours, x.numpy(), dynamic=dynamic)


MODELS = {
    "classifier": (classifier, lambda n: torch.randn(n, 2, 5, 5), BATCH),
    "language": (language_model, lambda n: torch.randint(7, (n, n + 1)), [{0: "batch", 1: "length"}]),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("source", ["hybrid", pytest.param("pytorch", marks=pytest.mark.slow)])
def test_it_trains_as_the_original_does(name, source):
    make, data, dynamic = MODELS[name]
    theirs, twin, batches = make(torch), make(torch), [data(2), data(3)]
    module = nn.GraphModule(graph_from(source, make, theirs, data(2), dynamic))
    for listed in ("named_parameters", "named_buffers"):
        names = [{name: x.requires_grad for name, x in getattr(each, listed)()} for each in (module, theirs)]
        assert names[0] == names[1]
    trained(module, hy, batches), trained(theirs, torch, batches)
    twin.load_state_dict({name: torch.from_numpy(x.numpy()) for name, x in module.state_dict().items()})
    for key, value in theirs.state_dict().items():
        assert_close(twin.state_dict()[key], value, 1e-5)
    assert name != "language" or module.head.weight is module.words.weight


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_it_runs_under_jit_and_compiles_again(name):
    make, data, dynamic = MODELS[name]
    theirs, batches, steps = make(torch), [data(2) for _ in range(6)], []
    module = nn.GraphModule(graph_from("hybrid", make, theirs, data(2), dynamic))
    trained(module, hy, batches, lambda step: steps.append(hy.jit(step)) or steps[0]), trained(theirs, torch, batches)
    assert len(steps[0].reasons) == 1 and steps[0].traces < len(batches)
    graph, x = hy.trace(module, data(2).numpy(), dynamic=dynamic), data(5)
    assert_close(hy.compile(graph)(hy.tensor(x.numpy())), theirs(x), 1e-4)
    assert list(nn.GraphModule(graph).state_dict()) == list(module.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_keeps_its_names():
    theirs, batches = classifier(torch), [torch.randn(3, 2, 5, 5)]
    options = {"input_names": ["x"], "dynamic_axes": {"x": BATCH[0]}, "do_constant_folding": False}
    for each in theirs.body.state_dict().values():  # the exporter merges equal ones
        each.copy_(torch.rand(each.shape) + 0.5)
    torch.onnx.export(theirs, (torch.randn(2, 2, 5, 5),), file := io.BytesIO(), dynamo=False, **options)
    module = trained(nn.GraphModule(hy.onnx.load(file.getvalue())), hy, batches)
    expected = trained(theirs, torch, batches).state_dict()
    assert {"body.0.weight", "body.3.bias", "fc.weight"} <= dict(module.named_parameters()).keys()
    assert "body.1.running_var" in dict(module.named_buffers())
    for name, value in module.state_dict().items():
        assert_close(value, expected[name], 1e-5)
    module.fc = nn.Linear(4, 9)
    assert module(x=batches[0].numpy()).shape == (3, 9)


def test_a_head_is_replaced_or_added():
    original, x = classifier(hy), hy.randn(3, 2, 5, 5)
    module = nn.GraphModule(hy.trace(lambda x: original(x), x, dynamic=BATCH))
    module.fc = original.fc = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
    assert_close(module(x), original(x), 1e-6)
    assert list(module.state_dict()) == list(original.state_dict())
    longer = nn.Sequential(copy.deepcopy(module), nn.Linear(6, 2))
    longer(x).sum().backward()
    assert longer[0].body._modules["0"].weight.grad.any() and module.fc[0].weight.grad is None
    assert str(hy.trace(longer, x, dynamic=BATCH).outputs[0].shape) == "(batch, 2)"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda module: setattr(module, "head", nn.ReLU()), "never be called"),
        (lambda module: setattr(module, "drop", nn.ReLU()), "never be called"),
        (lambda module: delattr(module, "fc"), "is gone"),
        (lambda module: setattr(module, "spare", nn.ReLU()), "takes 0 and gives 0"),
        (lambda module: setattr(module, "body", nn.Conv2d(2, 4, 1)), "another shape"),
        (lambda module: setattr(module.fc, "bias", nn.Parameter(hy.ones(1))), "replace its module"),
        (lambda module: module(hy.ones(1, 2, 6, 5)), "input 'x'"),
        (lambda module: module(hy.ones(1, 2, 5, 5).double()), "input 'x'"),
        (lambda module: module(), "expected the inputs"),
    ],
)
def test_what_the_graph_cannot_follow_is_refused(change, cause):
    module = nn.GraphModule(hy.trace(classifier(hy), x := hy.ones(1, 2, 5, 5)))
    with pytest.raises(hy.Error, match=cause):
        change(module)
        module(x)


class Winding(nn.Module):
    def __init__(self):
        self.rnn, self.gain = nn.GRU(2, 2), nn.Parameter(hy.tensor([[1.5], [2.0]]).T)
        self.register_buffer("total", hy.zeros(()))

    def forward(self, x):
        y = self.rnn(x)[0].abs() + 0.1
        y = hy.cond(x.sum() > 0, lambda: y * self.gain, lambda: y[:1] + self.gain)
        (y,) = hy.while_loop(lambda y: y.sum() < 9, lambda y: (y * self.gain,), [y])
        result = y[y > 0.5].sum() + self.total
        self.total += y.detach().sum()
        return result


def test_branches_loops_and_state_go_on_working():
    original = Winding()
    module = nn.GraphModule(hy.trace(original, hy.ones(3, 1, 2), dynamic=[{0: "length"}]))
    for x in (hy.rand(4, 1, 2), -hy.rand(2, 1, 2), hy.rand(90, 1, 2)):
        results = [each(x) for each in (module, original)]
        assert_close(*results, 1e-5)
        sum(results).backward()
    for name, each in original.named_parameters():
        assert_close(dict(module.named_parameters())[name].grad, each.grad, 1e-4)
    assert_close(module.total, original.total, 1e-5)
    again = nn.GraphModule(hy.trace(module, hy.ones(3, 1, 2), dynamic=[{0: "length"}]))
    assert_close(again(x := -hy.rand(5, 1, 2)), original(x), 1e-5)


@pytest.mark.slow
def test_a_pytorch_models_nests_and_head_are_kept():
    class Nested(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.fc = torch.nn.Linear(2, 3), torch.nn.Linear(3, 4)

        def forward(self, pair):
            hidden = self.body(pair["a"] * pair["b"])
            return {"logits": self.fc(hidden), "hidden": [hidden]}

    module = nn.GraphModule(hy.trace(Nested(), {"a": torch.ones(1, 5, 2), "b": torch.ones(2)}))
    module.fc = nn.Identity()
    result = module({"a": hy.rand(1, 5, 2), "b": hy.rand(2)})
    assert result["logits"].shape == (1, 5, 3) and result["logits"].equal(result["hidden"][0])
    again = hy.trace(lambda a, b: module({"a": a, "b": b}), hy.ones(1, 5, 2), hy.ones(2))
    assert again.output_names == ("logits", "hidden.0")


def test_draws_follow_the_seed():
    module = nn.GraphModule(hy.trace(lambda x: x + hy.randn(4), x := hy.zeros(4)))
    draws = [(hy.manual_seed(1), module(x).tolist(), module(x).tolist())[1:] for _ in range(2)]
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1] and not module.state_dict()


def test_the_page_runs():
    page = (Path(__file__).parents[1] / "docs" / "graph-module.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], namespace := {})
    assert namespace["tuned"].outputs[0].shape[1] == 3


@pytest.mark.slow
def test_the_example_tunes_a_published_model(tmp_path):
    result = run("finetune.py", tmp_path / "digits.hyb")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"held-out images: ([\d.]+)%", result.stdout)[1]) >= 65 and "server reads" in result.stdout
