"""Intermediate values, and the search for the first kernel that goes wrong."""

import re

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.codegen.cpu.driver import translation
from hybrid.inspect import compare, values
from hybrid.ir.graph.builder import emit
from hybrid.ir.passes import lowering as rewrites
from tests.inspection.models import Net, images, net_graph, real_model, spelled_attention


def test_each_modules_output_by_its_path(device):
    model, expected = Net().eval(), {}
    graph = hy.trace(model, images())
    for path, layer in list(model.named_modules())[1:]:
        layer.register_forward_hook(lambda _, __, output, path=path: expected.update({path: output.detach().numpy()}))
    model(hy.tensor(images()))
    for subject in (graph, hy.compile(graph, device=device)):
        found = values(subject, list(expected), images())
        assert len(found) == 12
        for path, value in expected.items():
            np.testing.assert_allclose(found[path], value, rtol=1e-4, atol=1e-5, err_msg=path)


def test_values_by_number_line_and_port():
    q, k, v = np.random.default_rng(0).standard_normal((3, 5, 4), np.float32)
    program = hy.compile(spelled_attention, q, k, v)
    line = f"models.py:{spelled_attention.__code__.co_firstlineno + 1}"
    softmax = re.search(r"(%\d+): \S+ \S+ = softmax", repr(program._graph))[1]
    found = values(program, [line, softmax, "k", "output"], hy.tensor(q), v=v, k=k)
    np.testing.assert_allclose(found[line], q @ k.T / 4, atol=1e-6)
    np.testing.assert_allclose(found[softmax] @ v, found["output"], atol=1e-6)
    assert len(program.kernels) == 1 and np.array_equal(found["k"], k)


def test_a_wrong_name_suggests_the_right_one(program):
    with pytest.raises(hy.ArgumentError, match=r"no value is named 'blocks.0.nrom'.*'blocks.0.norm'"):
        values(program, "blocks.0.nrom")
    with pytest.raises(hy.ArgumentError, match="expected the inputs"):
        values(program, "stem", images(), image=images())


def test_a_sound_program_has_every_kernel_checked(device):
    program = hy.compile(net_graph(), device=device)
    result = compare(program, images(3))
    assert result.first is None and "no kernel diverges" in repr(result)
    assert {check.number for check in result.checks if check.against} == set(range(len(program.kernels)))
    assert 0 < max(check.error for check in result.checks) < 1e-5


def packed_weights(program, number):
    """The first floats of a kernel's first constant, as its machine code reads them."""
    linked = program._executable.runner.linked
    first = [step for _, step, _ in linked.image.constants].index(number)
    block = linked.blocks[0]
    start = linked.constants[first] - block.ctypes.data
    return block[start : start + 16].view(np.float32)


@pytest.mark.parametrize("against_program", [False, True])
@pytest.mark.parametrize("number", [1, 3, 6])
def test_a_planted_fault_is_found_in_its_kernel(number, against_program):
    program = hy.compile(net_graph())
    packed_weights(program, number)[:] += 0.5
    result = compare(program, images(), reference=hy.compile(net_graph(), isa="generic") if against_program else None)
    assert (result.first.number, result.first.diverges, result.first.makes_nan) == (number, True, False)
    assert f"kernel {number} ({program.kernels[number].name}" in repr(result).splitlines()[-1]


def test_a_planted_nan_is_blamed_on_its_maker_alone():
    program = hy.compile(net_graph())
    packed_weights(program, 2)[0] = np.nan
    result = compare(program, images())
    assert [check.number for check in result.checks if check.makes_nan] == [2] == [result.first.number]
    assert result.checks[-1].error == np.inf


def test_a_planted_fault_in_a_rewrite(device, monkeypatch):
    def wrong(node):
        return emit("tanh", *node.inputs) if node.op == "erf" else None

    monkeypatch.setitem(rewrites.PASSES, "fault", [wrong])
    first = compare(hy.compile(net_graph(), device=device), images()).first
    assert (first.kernel.name, first.against.split()[1]) == ("matmul_add_gelu", "gelu")


def test_a_planted_fault_in_the_sharing_of_memory(monkeypatch):
    plan_arena = translation.plan_arena

    def overlapping(lifetimes, *sizes):
        return dict.fromkeys(lifetimes, 0), plan_arena(lifetimes, *sizes)[1]

    monkeypatch.setattr(translation, "plan_arena", overlapping)
    assert compare(hy.compile(net_graph(), threads=1), images()).first.buffer == "output"


def test_a_nan_that_the_model_itself_makes():
    def model(x, w):
        return hy.log(x @ w) @ w

    x, w = np.ones((4, 4), np.float32), -np.ones((4, 4), np.float32)
    program = hy.compile(model, x, w)
    first = compare(program, x, w).first
    assert (first.number, first.makes_nan, first.diverges) == (0, True, False)
    assert compare(program, x * np.nan, w).first is None  # it came in with the input


@pytest.mark.parametrize(("device", "precision"), [("cpu", "bfloat16"), ("cpu", "int8"), ("gpu", "float16")])
def test_two_precisions(program, device, precision, request):
    narrow = hy.compile(
        net_graph(), device=request.getfixturevalue("gpu") if device == "gpu" else device, precision=precision
    )
    assert compare(narrow, images(), reference=program).first is None
    strict = compare(narrow, images(), reference=program, tolerance=1e-5).first
    assert strict.kernel.origin.module == ("head.2" if precision == "int8" else "stem")


def test_loops_parts_integers_and_empty_batches(device):
    rnn, table = nn.LSTM(4, 5), nn.Embedding(9, 4)

    def model(ids):
        states = rnn(table(ids))[0]
        return hy.cat([states * n for n in range(2, 8)], -1).exp(), states.argmax(-1), ids

    ids = np.arange(6).reshape(3, 2)
    program = hy.compile(model, ids, dynamic=[{0: "steps", 1: "batch"}], device=device)
    result = compare(program, ids)
    assert result.first is None and any(re.match(r"%\d+\.\d+ ", check.against) for check in result.checks)
    assert compare(program, ids[:, :0]).first is None


def test_a_nan_inside_a_loop():
    rnn = nn.GRU(3, 4)
    with hy.no_grad():
        rnn.weight_hh_l0[0, 0] = float("nan")
    x = np.ones((5, 1, 3), np.float32)
    first = compare(hy.compile(lambda x: rnn(x)[0] * 2, x), x).first
    assert first.makes_nan and not first.diverges


def test_a_training_step_keeps_its_state():
    layer = nn.Linear(3, 2)
    optimizer = hy.optim.SGD(layer.parameters(), lr=0.1)

    @hy.jit
    def step(x):
        optimizer.zero_grad()
        layer(x).square().sum().backward()
        optimizer.step()

    step(hy.ones(4, 3))
    inputs = hy.inspect.example_inputs(step.programs[0])
    before = {name: x.copy() for name, x in inputs.items()}
    assert compare(step.programs[0], **inputs).first is None
    assert all(np.array_equal(inputs[name], x) for name, x in before.items())
    assert "t0" in hy.inspect.why_not_fused(step.programs[0])


def test_bad_references_and_tolerances(program):
    with pytest.raises(hy.ArgumentError, match="the two traced graphs differ"):
        compare(program, reference=hy.compile(hy.neg, images()))
    with pytest.raises(hy.ArgumentError, match="tolerance"):
        compare(program, tolerance=float("nan"))


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["resnet50.b1", "minilm.b1s16", "dinov2.b1"])
def test_real_models_agree_with_the_interpreter_kernel_by_kernel(workload, tmp_path_factory):
    path, inputs = real_model(workload, tmp_path_factory)
    result = compare(hy.compile(hy.onnx.load(path)), **inputs)
    assert result.first is None and all(check.against for check in result.checks)
    assert sum(check.against.startswith("%") for check in result.checks) > 0.9 * len(result.checks)
