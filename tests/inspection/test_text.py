"""The summaries, and each level as text."""

import re
from itertools import pairwise

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.core import dispatch, shortcuts
from hybrid.inspect import example_inputs, kernels, layers, memory_plan, passes, summary, tape, why_not_fused
from tests.inspection.models import HOSTILE, Block, Net, hostile_graph, images, net_graph

# For one image: the stem, two blocks and the head.
FLOPS = 2 * (64 * 27 * 12 + 2 * 64 * 108 * 12 + 12 * 32 + 32 * 10)


def cells(table):
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()[1:]]


def test_the_summary_counts_what_the_model_has(program):
    result, model = summary(program, {"batch": 3}), Net()
    floats = sum(each.numel() for each in model.state_dict().values() if each.is_floating_point())
    assert (result.parameters, result.flops) == (floats, 3 * FLOPS)
    assert result.inputs == {"image": "float32[batch, 3, 8, 8]"} and result.outputs == {"output": "float32[batch, 10]"}
    assert result.operations["contraction"] == {"conv": 3, "matmul": 2}
    assert sum(result.kernels.values()) == len(program.kernels)
    assert result.arena_bytes >= 2 * 3 * 64 * 12 * 4  # a block's input and output
    assert result.weight_bytes >= 4 * (floats - 8 * 12)  # the norms are folded away
    counts = [len(graph.nodes) for graph in passes(program).values()]
    assert [row[1:] for row in result.passes] == list(pairwise(counts))
    assert re.search(r"parameters +3,794\nmodel FLOPs +1.12 M\n", str(result))


def test_weights_include_a_large_table():
    program = hy.compile(nn.Embedding(1 << 15, 128), np.arange(3))
    assert summary(program).weight_bytes == (1 << 15) * 128 * 4


def test_a_graph_has_a_summary_without_being_compiled():
    result = summary(net_graph())
    assert (result.flops, result.weight_bytes, result.arena_bytes) == (FLOPS, 4 * result.parameters, None)
    assert "working memory" not in str(result)


def test_flops_include_those_inside_composites_and_loops():
    q = np.ones((2, 5, 8), np.float32)
    assert summary(hy.trace(nn.functional.scaled_dot_product_attention, q, q, q)).flops == 2 * 2 * (2 * 5 * 5 * 8)
    rnn = nn.GRU(4, 6)
    graph = hy.trace(lambda x: rnn(x)[0], np.ones((3, 1, 4), np.float32), dynamic=[{0: "steps"}])
    assert summary(graph, {"steps": 7}).flops == 7 * 2 * 3 * (4 * 6 + 6 * 6)


def test_layers_leaves_the_module_as_it_was():
    model = Net()
    before = model.blocks[0].norm.running_mean.clone()
    rows = {row[0]: row[1:] for row in cells(layers(model, images(1)))}
    assert rows["blocks.1.conv"] == ["Conv2d", "float32[1, 12, 8, 8]", "1", "1,308", "166 k"]
    assert rows["blocks"][-1] == "332 k" and rows["(all)"][-2:] == ["3,746", "375 k"]
    assert model.training and hy.equal(model.blocks[0].norm.running_mean, before)
    assert not any(each._forward_hooks for each in model.modules())


def test_the_tape_names_parameters_and_what_is_saved():
    layer = nn.Linear(3, 2)
    loss = hy.tanh(layer(hy.ones(4, 3))).sum()
    text = tape(loss, layer)
    assert "weight: float32[2, 3]" in text and "matmul(_: float32[4, 3], %" in text
    assert re.search(r"= tanh\(%\d: float32\[4, 2\]\)  # saves float32\[4, 2\]", text)
    loss.backward()
    assert "# freed by backward" in tape(loss) and "leaf: float32[2, 3]" in tape(loss)
    with pytest.raises(hy.AutogradError, match="no tape"):
        tape(hy.ones(2))


def test_a_deep_tape_and_one_with_a_custom_function():
    class Halves(hy.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x / 2, x / 2

        @staticmethod
        def backward(context, a, b):
            return (a + b) / 2

    x = Halves.apply(hy.ones(2, requires_grad=True))[1]
    for _ in range(3000):
        x = -x
    lines = tape(x).splitlines()
    assert len(lines) == 3003 and lines[1:3] == ["%1 = Halves(%0)", "%2 = %1[1]"]


def test_each_pass_has_its_graph(device):
    program = hy.compile(net_graph(), device=device)
    graphs = passes(program)
    assert "softmax(" in repr(graphs["traced"]) and "softmax(" not in repr(graphs["expand"])
    assert list(graphs)[-2:] == [{"cpu": "precision", "gpu": "gpu"}[device], "decode"]


def test_a_kernel_names_its_operations_modules_and_lines(program):
    line = f"models.py:{Block.forward.__code__.co_firstlineno + 1}"
    text = kernels(program, 2)
    for operation, module in (("conv", "blocks.0.conv"), ("sqrt", "blocks.0.norm"), ("relu", "blocks.0")):
        number = re.search(rf"%(\d+) {operation} +{module} +\S*{line}", text)[1]
        assert program._graph.nodes[int(number)].op == operation
    assert "blocks.1" not in text and "Contraction(" in text and text in kernels(program)


def test_the_tape_reads_the_same_after_many_equal_calls(monkeypatch):
    monkeypatch.setattr(shortcuts, "CALLS_BEFORE", 2)
    layer, x = nn.Linear(3, 7), hy.ones(2, 3)
    losses = [nn.functional.mse_loss(layer(x), hy.ones(2, 7)) for _ in range(4)]
    assert isinstance(dispatch.record_of(losses[-1]), shortcuts.ShortcutRecord)
    assert tape(losses[-1], layer) == tape(losses[0], layer)


def test_every_written_tensor_has_the_fusers_reason(program):
    recorded = [reason for step in program.kernels for reason in step.reasons.values()]
    rows = cells(why_not_fused(program))
    assert [row[-1] for row in rows] == recorded and len(rows) >= len(program.kernels)


def test_the_memory_plan_is_sound_and_shares(device):
    text = memory_plan(hy.compile(net_graph(), device=device), {"batch": 4})
    rows = [[int(n) for cell in row[2:] for n in cell.replace(",", "").split(" to ")] for row in cells(text)[:-1]]
    assert rows[1][1] == 4 * 64 * 12 * 4 and len({offset for offset, *_ in rows}) < len(rows)
    for number, (offset, size, writer, reader, start, last) in enumerate(rows):
        assert (start, last) == (writer, reader)
        for other, length, first, *_ in rows[number + 1 :]:
            assert first > last or other >= offset + size or offset >= other + length


@pytest.mark.parametrize(("language", "start"), [("llvm", "define void @kernel_"), ("asm", "\nkernel_")])
def test_the_code_of_one_kernel(program, language, start):
    one = program.source(language, kernel=-1).replace("\n_kernel", "\nkernel")
    assert one.count(start) == 1 and program.kernels[-1].kernel.digest[:32] in one
    assert program.source(language, kernel=-1) in program.source(language)


def test_the_wgsl_of_one_kernel(gpu):
    program = hy.compile(net_graph(), device=gpu)
    assert set(re.findall("// Kernel (.*)", program.source("wgsl", 5))) == {"5 (matmul_add_gelu)"}


def test_example_inputs_fit_the_signature():
    table = nn.Embedding(5, 3)
    examples = np.zeros((2, 3), np.int64), np.ones((2, 3), bool), np.ones((), np.float16)
    graph = hy.trace(lambda ids, mask, x: table(ids)[..., 0] * mask * x, *examples, dynamic=[{1: "n"}, {1: "n"}, None])
    inputs = example_inputs(graph, {"n": 7})
    assert [(x.dtype, x.shape) for x in inputs.values()] == [("int64", (2, 7)), ("bool", (2, 7)), ("float16", ())]
    assert np.all(hy.compile(graph)(**inputs) != 0) and example_inputs(graph)["ids"].shape == (2, 1)


def test_names_cannot_drive_the_terminal():
    graph = hostile_graph()
    program = hy.compile(graph)
    x, model = np.ones((2, 4), np.float32), nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(4, 4))
    shown = [graph, program, summary(program), kernels(program), why_not_fused(program), program.profile(x)]
    for each in (*shown, layers(model, x), tape(model(hy.tensor(x)), model), hy.inspect.compare(program, x)):
        assert r"\x1b[2J" in repr(each) and repr(each).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: summary(Net()), hy.ArgumentError, "expected a graph or a program, got Net"),
        (lambda p: kernels(p._graph), hy.ArgumentError, "expected a program, got Graph"),
        (lambda p: kernels(p, 99), hy.ArgumentError, "a number below 8"),
        (lambda p: kernels(p, 1.0), hy.ArgumentError, "a number below 8"),
        (lambda p: hy.inspect.values(p, 12), hy.ArgumentError, "expected a name"),
        (lambda p: tape(hy.ones(1), p), hy.ArgumentError, "expected a module"),
        (lambda p: hy.inspect.report(p, "report.html", title=p), hy.ArgumentError, "expected text"),
        (lambda p: p.source("asm", 8), hy.ArgumentError, "a number below 8"),
        (lambda p: summary(p, {"bach": 2}), hy.ArgumentError, r"its dimensions are \['batch'\]"),
        (lambda p: summary(p, {"batch": -1}), hy.ArgumentError, "expected a count"),
        (lambda p: example_inputs(p, {"batch": 1 << 40}), hy.ShapeError, "past the limit"),
        (lambda p: layers(p), hy.ArgumentError, "expected a module"),
    ],
)
def test_bad_arguments(program, call, error, message):
    with pytest.raises(error, match=message):
        call(program)


def test_a_default_size_that_the_model_refuses():
    graph = hy.trace(nn.Conv1d(1, 1, 5), np.ones((1, 1, 9), np.float32), dynamic=[{2: "length"}])
    with pytest.raises(hy.ShapeError, match="length=1; give sizes"):
        example_inputs(graph)
