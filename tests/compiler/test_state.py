"""Buffers that a call changes stay in the program, which then follows the eager module call by call."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.cli import main
from hybrid.nn import functional as F
from hybrid.runtime import hyb_file
from tests.compiler.guarded import assert_close, normal

X = normal(2, 3)
SAMPLE = Path(__file__).parents[1] / "data" / "program-v2-state.hyb"
GPU = pytest.param("gpu", marks=pytest.mark.slow)


class Holder(nn.Module):
    def __init__(self, act, **buffers):
        super().__init__()
        self.act, self.weight = act, nn.Parameter(hy.tensor(normal(3, 3)) / 3)
        defaults = {"a": hy.tensor(normal(2, 3, seed=1)), "b": hy.tensor(normal(2, 3, seed=2)), "at": hy.tensor(0)}
        for name, value in (defaults | buffers).items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.act(self, x)


def holder(lines, **buffers):
    """A module whose forward is these statements, and returns the last. `m` is the module."""
    *statements, result = lines.split("; ")
    exec("\n    ".join(["def act(m, x):", *statements, f"return {result}"]), space := {"hy": hy, "F": F})
    return Holder(space["act"], **buffers)


def on(device):
    if device == "gpu" and not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    return device


def assert_follows(module, inputs, device="cpu", **options):
    def held():
        return {name: (id(x), x._storage.version, x.tolist()) for name, x in module.named_buffers()}

    before = held()
    program = hy.compile(module, inputs[0], device=on(device), **options)
    assert held() == before
    expected = []
    with hy.no_grad():
        for x in inputs:
            expected.append(module(hy.tensor(x)).numpy().copy())
            assert_close(program(x), expected[-1], least_scale=1)
            for name, value in program.state.items():
                assert_close(value, dict(module.named_buffers(remove_duplicate=False))[name], least_scale=1)
    program.reset()
    assert_close(program(inputs[0]), expected[0], least_scale=1)
    return program


CHANGES = {
    "m.a = (m.a @ m.weight + x).tanh(); m.a": "a",
    "m.a += x; m.a": "a",
    "old, m.a = m.a, x; old": "a",
    "m.a, m.b = m.b, m.a; m.a * x": "a b",
    "m.a = m.a + 1; x * m.a": "a",
    "m.a = m.b = m.a * 0.5 - m.b + x; x": "a b",
    "m.a[1].add_(x[0]); m.a.t()[2].mul_(0.5); m.a.view(-1)[:2] = x[0, :2]; m.a + m.b": "a",
    "m.a[:, m.at % 3] = x[:, 0]; m.at += 1; m.a.sum(1)": "a at",
    "m.a[:, :-1] = m.a[:, 1:].clone(); m.a[:, -1] = x[:, 0]; m.a @ m.weight": "a",
    "m.a.copy_(m.a.flip(0) @ m.weight + x); x": "a",
    "m.a.mul_(0.5); m.a = m.a + x; m.a": "a",
    "m.a.add_(x); m.a = m.a.detach(); m.a": "a",
    "m.a.data = m.a * 0.5 + x; m.a": "a",
    "m.a.data.mul_(0.5); m.a + x": "a",
    "y = m.a + x; m.a = hy.zeros(2, 3); y": "a",
    "m.a = x * 2; x": "a",
    "y = m.b + x; m.at += 1; m.b = m.a * m.at; y": "at b",
    "m.a = m.a.to(x.dtype).detach(); m.b = x[0]; m.a + x": "",
    "F.batch_norm(x, m.a[0], m.a[1].abs_(), training=True) + m.a": "a",
}


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("lines", CHANGES)
def test_it_follows_the_module(lines, device):
    program = assert_follows(holder(lines), [normal(2, 3, seed=n) for n in range(5)], device)
    assert sorted(program.state) == CHANGES[lines].split()
    assert ([port.name for port in program.inputs], [port.name for port in program.outputs]) == (["x"], ["output"])


@pytest.mark.parametrize("kept", ["y[:, -3:]", "y[:, x.shape[1] :]", "x[:, -3:]"])
def test_chunks_of_any_length(kept):
    module = holder(f"y = hy.cat([m.a, x], 1); m.a = {kept}; y.cumsum(1)")
    program = assert_follows(module, [normal(2, n) for n in (4, 3, 9)], dynamic=[{1: "time"}])
    if kept.startswith("x"):
        with pytest.raises(hy.ShapeError, match="the buffer 'a' would go from"):
            program(normal(2, 2))


def test_views_of_a_buffer_see_its_writes():
    whole = hy.zeros(6).view(3, 2).t()
    module = holder("m.row.add_(x[0]); m.twin.mul_(0.5); m.a + m.first", row=whole[1], a=whole, twin=whole)
    module.first = whole[0]
    assert list(assert_follows(module, [X] * 3).state) == ["a"]


def test_names():
    model = nn.Sequential(holder("m.a += x; m.a"), nn.BatchNorm1d(3), nn.Sequential(holder("m.b = m.b + x; m.b")))
    assert sorted(hy.compile(model, X).state) == ["0.a", "2.0.b"]  # the norm acts as in eval mode
    assert sorted(hy.compile(lambda x: model(x) + 1, X).state) == ["model.0.a", "model.2.0.b"]


def test_a_table_that_is_made_once_is_no_state():
    module = holder("m.a = m.a if m.ready else m.a * 2; m.ready = True; m.a + x")
    module.ready = False
    assert not assert_follows(module, [X] * 2).state


SHARED = hy.ones(2, 2, 3)
ARRAY = np.ones((2, 3), "f")


@pytest.mark.parametrize(
    ("lines", "buffers", "message"),
    [
        ("m.a = hy.cat([m.a, x]); m.a", {}, r"'a' would go from float32\[2, 3\] to float32\[4, 3\]"),
        ("m.at = m.at + x.sum(); x", {}, r"'at' would go from int64\[\] to float32\[\]"),
        ("m.a = hy.cat([m.a, m.b]); x", {}, r"changes Holder\._buffers\.a"),
        ("m.a = x if m.a is None else m.a + x; m.a", {"a": None}, "full size from the start"),
        ("y = x if m.a is None else m.a + x; m.a = None; y", {}, "does not do the same"),
        ("m.weight.mul_(0.5); x", {}, "only a module's buffers can be state"),
        ("m.weight.data = m.weight * 2; x", {}, "only a module's buffers can be state"),
        ("m.at += 1; x if m.at < 5 else -x", {}, r"(?s)not known while tracing.*values are unknown: \['at'\]"),
        ("m.a.add_(x); m.b = m.a; x", {}, "'a' is changed in place while it shares memory"),
        ("m.a.add_(1); m.a = m.b = m.a + m.b + x; x", {}, "shares memory"),
        ("m.a.add_(x); y = m.a * 1; m.a = m.b; y", {}, "shares memory"),
        ("m.a.add_(x); m.a, m.b, m.c = m.b, *[m.c + x] * 2; x", {"c": hy.ones(2, 3)}, "'b' is changed in place"),
        ("m.a.add_(x); m.a = m.a * 2; m.b", {"a": SHARED[0], "b": SHARED[0]}, "shares memory"),
        ("m.a.add_(x); m.b", {"a": SHARED[0], "b": SHARED[1]}, "shares memory"),
        ("m.a.add_(x); m.b", {"a": hy.from_numpy(ARRAY), "b": hy.from_numpy(ARRAY)}, "shares memory"),
    ],
)
def test_what_cannot_be_state_is_refused(lines, buffers, message):
    module = holder(lines, **buffers)
    before = {name: (id(x), x.tolist()) for name, x in module.state_dict(keep_vars=True).items()}
    with pytest.raises(hy.TraceError, match=message):
        hy.trace(module, X)
    assert {name: (id(x), x.tolist()) for name, x in module.state_dict(keep_vars=True).items()} == before


def test_a_hook_sees_one_call():
    module, calls = holder("m.a += x; m.a"), []
    module.register_forward_hook(lambda *_: calls.append(1))
    hy.trace(module, X)
    assert calls == [1]


def cache():
    """Three calls fill it."""
    return holder("m.b += 1; m.a[:, m.at] = x[:, 0]; m.at += 1; m.a + 0", a=hy.zeros(2, 3), b=hy.zeros(2, 3))


@pytest.fixture(params=["cpu", GPU])
def program(request):
    """After one call."""
    program = hy.compile(cache(), X, device=on(request.param))
    program(X)
    return program


def listed(program):
    return {name: value.tolist() for name, value in program.state.items()}


def test_a_call_that_fails_leaves_the_state_whole(program):
    results = [program(X), program(hy.tensor(X))]
    full = listed(program)
    with pytest.raises(hy.OutOfRangeError):
        program(X)
    with pytest.raises(hy.ShapeError):
        program(X[:1])
    with pytest.raises(hy.ArgumentError):
        program(X, *program.state.values())
    assert listed(program) == full and full["at"] == 3
    assert type(results[0]) is np.ndarray and results[0][0, 2] == 0 and results[1].device.type == "cpu"


def test_reading_and_setting(program):
    before, given = program.state.copy(), np.full((2, 3), 7.0, "f")
    with pytest.raises(ValueError, match="read-only"):
        program.state["a"][0] = 1
    program.state["a"], program.state["at"] = given, hy.tensor(2)
    assert program(X)[0].tolist() == [7, 7, X[0, 0]] and (given == 7).all() and before["at"] == 1
    for values, error, message in [
        ({"c": 0}, hy.ArgumentError, "no state 'c'"),
        ({"a": X[0]}, hy.ShapeError, r"state 'a': expected shape \[2, 3\]"),
        ({"at": 0.5}, hy.DTypeError, "state 'at': expected int64"),
    ]:
        with pytest.raises(error, match=message):
            program.state.update({"b": X, **values})
    with pytest.raises(hy.ArgumentError, match="lacks"):
        program.state = {"b": X}
    assert program.state["b"][0, 0] == 2
    program.state = before
    assert program(X)[0].tolist() == [X[0, 0], X[0, 0], 0]


def test_copies_go_their_own_way(program, tmp_path):
    program.save(tmp_path / "m.hyb")
    loaded = [hy.Program.load(tmp_path / "m.hyb", trust=trust) for trust in (False, True)]
    for twin in (copy.copy(program), copy.deepcopy(program), pickle.loads(pickle.dumps(program)), *loaded):
        assert twin(X * 2)[0].tolist() == [X[0, 0], 2 * X[0, 0], 0]
        twin.reset()
        assert listed(twin) == listed(program.spawn()) and twin.state["at"] == 0
    assert program.state["at"] == 1 and program.spawn()._executable is program._executable


def test_the_kept_file():
    program = hy.Program.load(SAMPLE)
    assert program(np.full((2, 3), 5, "f")).tolist() == [[1, 5, 0]] * 2
    assert program.spawn()(np.full((2, 3), 5, "f")).tolist() == [[5, 0, 0]] * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph, tensors: tensors.update({"state.0": np.zeros(1, "f")}),
        lambda graph, tensors: tensors.update({graph["states"][0]: np.zeros(1, "f")}),
        lambda graph, tensors: graph["states"].append(graph["states"][0]),
        lambda graph, tensors: graph["outputs"][-1].update(value=0),
        lambda graph, tensors: graph.update(states="all"),
    ],
)
def test_damaged_state_is_refused(damage, tmp_path):
    contents = hyb_file.read(SAMPLE)
    damage(contents.program["graph"], tensors := dict(contents.tensors))
    hyb_file.write(tmp_path / "m.hyb", contents._replace(tensors=tensors))
    with pytest.raises(hy.FormatError):
        hy.Program.load(tmp_path / "m.hyb")


def test_threads_take_turns():
    program = hy.compile(holder("m.a += 1; m.at += 1; m.a[-1] + m.at", a=hy.zeros(200_000)), X)

    def work(_):
        result, state = program(X), program.state.copy()
        assert (state["a"] == state["at"]).all()
        return result.item()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(work, range(200))) == list(range(2, 401, 2))


def test_a_step_calls_it_every_time(program):
    program = hy.compile(holder("m.at += 1; m.at"), X)
    step = hy.jit(lambda x: x + int(program(X)))
    assert [step(hy.zeros(())).item() for _ in range(8)] == list(range(1, 9))
    with pytest.raises(hy.TraceError, match="calling a program with state"):
        hy.trace(lambda x: x + int(program(X)), X)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_random_draws(device):
    def compiled():
        hy.manual_seed(3)
        return hy.compile(lambda x: hy.stack([hy.rand(4000), hy.rand(4000)]) + x, hy.zeros(()), device=on(device))

    program = compiled()
    first = program(0.0)
    rows = np.concatenate([first, program(0.0), copy.copy(program)(0.0), program.spawn()(0.0)])
    assert np.abs(np.corrcoef(rows) - np.eye(8)).max() < 0.07 and np.abs(rows.mean(1) - 0.5).max() < 0.02
    program.reset()
    assert (program(0.0) == first).all() and (compiled()(0.0) == first).all()
    program.state["<random>"] = np.array([1, 2**32 - 1, 1, 1], np.uint32)
    program(0.0)
    assert program.state["<random>"].tolist() == [1, 1, 1, 2]


def test_inspection_uses_the_state_and_leaves_it(program, tmp_path):
    before = listed(program)
    assert program.profile(X).kernels and hy.inspect.compare(program).first is None
    assert hy.inspect.values(program, "state.at")["state.at"] == 1
    assert hy.inspect.values(program._graph, "next.at", X)["next.at"] == 1
    assert list(hy.inspect.example_inputs(program)) == list(hy.inspect.summary(program).inputs) == ["x"]
    hy.inspect.report(program, tmp_path / "report.html")
    assert listed(program) == before


def test_commands(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.full((2, 3), 5, "f"))
    assert not main(["run", str(SAMPLE), str(tmp_path / "x.npy"), "--json"])
    assert json.loads(capsys.readouterr().out)["outputs"][0]["data"] == [[1, 5, 0]] * 2
    assert not main(["bench", str(SAMPLE), "--seconds", "0.02", "--json"])
    assert json.loads(capsys.readouterr().out)["calls"] >= 3
    assert not main(["inspect", str(SAMPLE), "--show", "summary", "--show", "compare"])
    assert not main(["compile", str(SAMPLE), "-o", str(tmp_path / "m.hyb"), "--targets", "none"])
    assert listed(hy.Program.load(tmp_path / "m.hyb")) == listed(hy.Program.load(SAMPLE))


def test_onnx_refuses_state_that_the_outputs_need(tmp_path):
    with pytest.raises(hy.UnsupportedError, match="an ONNX file keeps no state"):
        hy.onnx.save(hy.trace(cache(), X), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    hy.onnx.save(hy.trace(holder("m.a = x * 3; x * 2"), X), tmp_path / "m.onnx")
    assert_close(hy.compile(hy.onnx.load(tmp_path / "m.onnx"))(X), X * 2)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_attention_reads_a_half_precision_cache_where_it_lies(device):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", hy.linspace(-1, 1, 2 * 50 * 8).reshape(2, 50, 8).half())

        def forward(self, x):
            self.cache[:, 3:5] = x.half()
            return (x @ self.cache.float().mT).softmax(-1) @ self.cache.flip(-1).float()

    program = hy.compile(module := Attending(), x := hy.linspace(-2, 3, 32).reshape(2, 2, 8), device=on(device))
    assert_close(program(x.numpy()), module(x).numpy(), least_scale=1)
    assert all(node.type.numel < 2 * 50 * 8 for node in program._executable.plan.lifetimes)
