"""PyTorch's modules and exported programs as users hand them over."""

import pickle
import re
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import hybrid as hy

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH = {0: "batch"}
Pair = namedtuple("Pair", "low high")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Nested(nn.Module):
    def forward(self, x, more, scale=1, *, shift=None):
        y = x * scale + more["a"] + more["b"][1] + shift
        return {"y": y, "range": Pair(y.amin(1), y.amax(1)), "rest": [None, 3, (more["b"][0] + 1,)]}


def nested_inputs(rows):
    a, b, c, x = torch.randn(4, rows, 3)
    return (x, {"a": a, "b": (b, c)}, 2), {"shift": torch.randn(3)}


@pytest.mark.slow
def test_a_number_that_forward_makes_a_tensor_outlasts_decomposition():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

    model = Function(lambda x: x.diff() * torch.tensor(0.5) + Doubled.apply(torch.tensor([3.0])))
    x = torch.randn(2, 3)
    assert_close(hy.compile(model, x)(x), model(x))


@pytest.mark.slow
def test_a_module_compiles_as_in_eval_mode_and_stays_as_it_was():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout())
    graph = hy.trace(model, np.zeros((1, 3), np.float32), dynamic=[BATCH])
    assert all(each.training for each in model.modules())
    assert [member.names[0] for member in graph.members] == [
        *dict(model.named_parameters()),
        *dict(model.named_buffers()),
    ]
    program, x = hy.compile(graph), torch.randn(5, 3)
    assert_close(program(x), model.eval()(x))
    assert type(program(x.numpy())) is np.ndarray and type(program(hy.tensor(x.numpy()))) is hy.Tensor


def test_tensors_cross_without_a_copy():
    from hybrid.core.torch_tensors import as_array, as_torch

    for dtype in (torch.float32, torch.bfloat16, torch.bool):
        x = torch.ones(4, 3, dtype=dtype).t()
        back = as_torch(as_array(x))
        assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.stride(), dtype)
    x = torch.randn(2, 3, requires_grad=True)
    assert_close(hy.compile(lambda x: x * 2, x)(x), 2 * x.detach())


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True])
def test_nests_go_in_and_out_and_are_saved(exported, tmp_path):
    args, kwargs = nested_inputs(2)
    if exported:
        rows = {0: Dim("batch")}
        program = hy.compile(
            export(Nested(), args, kwargs, dynamic_shapes=(rows, {"a": rows, "b": (rows, rows)}, None, None))
        )
    else:
        program = hy.compile(Nested(), *args, kwargs=kwargs, dynamic=[BATCH, BATCH, None])
    assert [port.name for port in program.inputs] == ["x", "more.a", "more.b.0", "more.b.1", "shift"]
    assert [port.name for port in program.outputs] == ["y", "range.low", "range.high", "rest.2.0"]
    assert str(program.inputs[1].shape[0]) == "batch" and program.metadata == {}
    program.save(tmp_path / "nested.hyb")
    (x, more, scale), kwargs = args, _ = nested_inputs(5)
    expected = Nested()(*args, **kwargs)
    for each in (program, hy.Program.load(tmp_path / "nested.hyb"), pickle.loads(pickle.dumps(program))):
        result = each(x, more=more, **kwargs)
        assert_close((result["y"], result["range"].high), (expected["y"], expected["range"].high))
        assert result["rest"][:2] == [None, 3]
    assert_close(program(x, more["a"], *more["b"], **kwargs)["y"], expected["y"])
    with pytest.raises(hy.ArgumentError, match="scale is fixed at 2"):
        program(x, more, 3, **kwargs)
    with pytest.raises(hy.ArgumentError, match=r"more\.b: expected the entries"):
        program(x, {**more, "b": ()}, scale, **kwargs)
    assert_close(torch.tensor(hy.inspect.values(program, "y", x, more, **kwargs)["y"]), expected["y"])


@pytest.mark.slow
def test_a_decoder_gives_its_record_and_its_cache():
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=20)).eval()
    ids = torch.tensor([[1, 2, 3]])
    program, expected = hy.compile(model, ids), model(ids)
    result = program(ids)
    assert type(result) is type(expected)
    assert_close(
        (result.logits, result.past_key_values[0][0]), (expected.logits, expected.past_key_values.layers[0].keys)
    )
    record = program(ids.numpy())
    assert record.logits is record[0] is record["logits"]
    assert ("transformer.wte.weight", "lm_head.weight") in [each.names for each in hy.trace(model, ids).members]


@pytest.mark.slow
def test_lines_and_modules_reach_the_kernels():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(3, 3)])

        def forward(self, x):
            return self.layers[0](x)

    (kernel,) = hy.compile(Outer(), torch.ones(2, 3)).kernels
    assert kernel.origin == (f"{__file__}:{Outer.forward.__code__.co_firstlineno + 1}", "layers.0")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        result = x - self.last
        self.total[1:] += x[1:]
        self.last = x * 2
        return result + self.total


@pytest.mark.slow
def test_changed_buffers_become_state():
    program = hy.compile(model := Counter(), torch.ones(3))
    assert set(program.state) == {"total", "last"}
    for x in torch.randn(3, 3):
        assert_close(program(x), model(x))


@pytest.mark.slow
def test_what_else_a_call_leaves_behind_must_not_matter():
    class Keeping(nn.Module):
        def __init__(self, uses):
            super().__init__()
            self.uses, self.seen, self.calls = uses, None, 0

        def forward(self, x):
            y = self.uses(self, x)
            self.seen, self.calls = x * 2, self.calls + 1
            return y

    def hooking(self, x):
        if not self.calls:
            self.register_forward_pre_hook(lambda *_: None)
        return x + 1

    hy.trace(hooked := Keeping(hooking), torch.ones(2))
    assert not hooked._forward_pre_hooks
    x, model = torch.ones(2), Keeping(lambda self, x: x + 1)
    assert hy.compile(model, x)(x).tolist() == [2, 2] and (model.seen, model.calls) == (None, 0)
    for uses in (lambda self, x: x + self.calls, lambda self, x: x if self.seen is None else x + self.seen):
        with pytest.raises(hy.TraceError, match="second call would differ"):
            hy.trace(Keeping(uses), x)


def test_our_own_functions_return_nests():
    program = hy.compile(lambda x: ({"twice": x * 2}, None), x := np.ones(2, np.float32))
    result, nothing = program(x)
    assert result["twice"].tolist() == [2, 2] and nothing is None and program.outputs[0].name == "output0.twice"


@pytest.mark.slow
def test_an_input_is_reworked_but_never_filled():
    x = torch.ones(3)
    assert hy.compile(Function(lambda x: x.mul_(2) + 1), x)(x).tolist() == [3] * 3 and x.tolist() == [1] * 3
    with pytest.raises(hy.TraceError, match="writes to its input 'out'"):
        hy.trace(Function(lambda x, out: out.copy_(x).sum()), x, x)


@pytest.mark.slow
def test_branches_and_loops_become_regions():
    def halve(x):
        x = torch.cond(x.sum() > 0, lambda x: x * 3, lambda x: -x, (x,))
        return torch.while_loop(lambda n, x: x.amax() > 1, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))

    graph = hy.trace(Function(halve), torch.ones(3), dynamic=[BATCH])
    assert {"if", "while"} <= {node.op for node in graph.nodes}
    program = hy.compile(graph)
    assert_close(program(torch.tensor([1.0, 4.0])), (torch.tensor(4), torch.tensor([3 / 16, 0.75])))
    assert_close(program(torch.tensor([-2.0])), (torch.tensor(1), torch.tensor([1.0])))


@pytest.mark.slow
def test_sizes_from_data_and_the_models_checks():
    def first(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= x.shape[0])
        return x[:n] * x.max().item(), n

    program = hy.compile(Function(first), x := torch.arange(4.0), torch.tensor(2))
    assert_close(program(x, torch.tensor(3)), (x[:3] * 3, torch.tensor(3)))
    with pytest.raises(hy.ShapeError):
        program(x, torch.tensor(5))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_loops(kind):
    model = kind(3, 4, 2, batch_first=True, bidirectional=True, **({"proj_size": 2} if kind is nn.LSTM else {}))
    if kind is nn.GRU:  # a write through a view, so that PyTorch rewrites the graph
        model.register_forward_hook(lambda module, inputs, output: output[0].__setitem__(0, 1))
    graph = hy.trace(model, torch.ones(2, 5, 3), dynamic=[{0: "batch", 1: "length"}])
    assert sum(node.op == "while" for node in graph.nodes) == 4
    assert_close(hy.compile(graph)(x := torch.randn(3, 7, 3)), model(x))


@pytest.mark.slow
def test_pytorchs_own_transformer():
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval()
    program = hy.compile(model, torch.ones(2, 5, 8), torch.ones(2, 4, 8), dynamic=[{1: "read"}, {1: "written"}])
    assert_close(program(x := torch.randn(2, 3, 8), y := torch.randn(2, 6, 8)), model(x, y))


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True])
def test_a_python_branch_on_a_size_is_checked_at_each_call(exported):
    model, x = Function(lambda x: x * 2 if x.shape[0] % 2 == 0 and x.shape[0] < 9 else x), torch.ones(4)
    model = export(model, (x,), dynamic_shapes=({0: Dim.AUTO},)) if exported else model
    program = hy.compile(model, x, dynamic=[BATCH])
    assert program(torch.ones(6)).tolist() == [2] * 6
    for size in (5, 10):
        with pytest.raises(hy.ShapeError, match="exported for"):
            program(torch.ones(size))


@pytest.mark.slow
def test_what_cannot_be_imported_is_named():
    class Rare(nn.Module):
        def forward(self, x):
            return torch.special.airy_ai(torch.linalg.qr(x)[0])

    x = torch.ones(3, 3)
    with pytest.raises(hy.UnsupportedError, match=r"(?s)linalg_qr.*test_importing.py:\d+.*special_airy_ai"):
        hy.trace(Rare(), x)
    with pytest.raises(hy.TraceError, match="cannot capture"):
        hy.trace(Function(lambda x: x if x.sum() > 0 else -x), x)
    with pytest.raises(hy.ShapeError, match="axis 1 of 'input' cannot be width"):
        hy.trace(nn.Linear(3, 2), x, dynamic=[{1: "width"}])
    with pytest.raises(hy.ArgumentError, match="one entry for each"):
        hy.trace(nn.Linear(3, 2), x, dynamic=[None, None])
    with pytest.raises(hy.ArgumentError, match="needs example inputs"):
        hy.compile(nn.Linear(3, 2))


@pytest.mark.slow
def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "pytorch-models.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace := {"__name__": "guide"})
    assert namespace["scores"].shape == (5, 4) and namespace["hidden"].shape == (3, 9, 32)
