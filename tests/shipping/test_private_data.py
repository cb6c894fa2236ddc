"""What leaves the process holds no data and no folder that the results do not need."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.base.text import without_folders
from hybrid.ir.base.types import type_of
from hybrid.ir.formats import stripped
from hybrid.ir.graph.builder import Builder, emit
from hybrid.ir.graph.interpreter import interpret
from tests.compiler.guarded import assert_close, normal
from tests.random_graphs import random_function

DATA, X = normal(200, 8, seed=5), normal(3, 8)
FOLDER = Path(__file__).parent


def written(graph, folder):
    """Each file's bytes, and the program that it gives."""
    program = hy.compile(graph)
    program.save(folder / "m.hyb")
    hy.onnx.save(graph, folder / "m.onnx")
    yield (folder / "m.hyb").read_bytes(), hy.Program.load(folder / "m.hyb", trust=True)
    yield (folder / "m.onnx").read_bytes(), hy.compile(hy.onnx.load(folder / "m.onnx"))
    yield (content := pickle.dumps(program)), pickle.loads(content)


def held(content):
    """Which elements of the data are in it."""
    return np.array([each.tobytes() in content for each in DATA.ravel()]).reshape(DATA.shape)


def overwritten(data, row):
    copy = data.clone()
    copy[:190] = row
    return copy


def test_statistics_and_rows_take_the_place_of_the_data_in_every_file(tmp_path):
    data = hy.tensor(DATA)
    graph = hy.trace(lambda x: (x - data.mean(0)) / data.std(0) + data[3], X, dynamic=[{0: "batch"}])
    for content, program in written(graph, tmp_path):
        assert np.flatnonzero(held(content).any(1)).tolist() == [3]
        assert_close(program(X), (X - DATA.mean(0)) / DATA.std(0, ddof=1) + DATA[3])


@pytest.mark.parametrize(
    ("function", "needed"),
    [
        (lambda x, data: x @ (data.T @ data), np.s_[:0]),
        (lambda x, data: x[0, 0] * (data @ data.T), np.s_[:0]),
        (lambda x, data: x + data.softmax(0).sum(0).expand(500, 1, 8), np.s_[:0]),
        (lambda x, data: x + data[:2].mean(0) + x * data[:2].std(0) - x / data[:2].sum(0), np.s_[:0]),
        (lambda x, data: x[0] + (data - data.mean(0)), np.s_[:0]),
        (lambda x, data: x[0] + (data > 0).float(), np.s_[:0]),
        (lambda x, data: x[0] + hy.where(hy.arange(200)[:, None] < 2, data, 0), np.s_[:2]),
        (lambda x, data: x[0] + data[hy.tensor([1, 2] * 300)], np.s_[1:3]),
        (lambda x, data: x[0] * data[:150] + data[20:170], np.s_[:170]),
        (lambda x, data: x[:, 0] + data[: x.shape[0], 2], np.s_[:, 2]),
        (lambda x, data: data[(x > 0).long()][..., 5:], np.s_[:, 5:]),
        (lambda x, data: (x @ data.T).flip(1)[:, :3], np.s_[197:]),
        (lambda x, data: hy.cat([x[:1], x[0] * data])[4].sum(), np.s_[3]),
        (lambda x, data: overwritten(data, x[0]), np.s_[190:]),
    ],
)
def test_only_what_the_result_needs_is_kept(function, needed):
    data = hy.tensor(DATA)
    content = pickle.dumps(hy.trace(lambda x: function(x, data), X, dynamic=[{0: "batch"}]))
    expected = np.zeros(DATA.shape, bool)
    expected[needed] = True
    np.testing.assert_array_equal(held(content), expected)
    assert_close(interpret(pickle.loads(content), [X])[0], function(hy.tensor(X), data), 1e-4)


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (hy.int8, lambda x, w: x @ ((w.float() - 3) * hy.arange(256.0))),
        (hy.float16, lambda x, w: x @ w.float().T),
        (hy.uint8, lambda x, w: x @ hy.cat([w & 15, w >> 4], 1).float()),
        (hy.float32, lambda x, w: x @ w @ w.T + w[0]),
        (hy.float32, lambda x, w: x @ (w * 2) @ (w * 3) @ w.tanh()),
        (hy.float32, lambda x, w: x @ w.repeat(1, 4) @ hy.ones(1024, 1024).tril()),
    ],
)
def test_narrow_and_shared_weights_do_not_grow(dtype, function):
    weight = (hy.tensor(normal(256, 256)).abs() * 9).to(dtype)
    graph = hy.trace(lambda x: function(x, weight), normal(2, 256))
    assert 1 < len(pickle.dumps(graph)) / weight.numpy().nbytes < 1.1


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 3000), marks=pytest.mark.slow)])
def test_stripping_changes_no_result(seeds):
    for seed in seeds:
        function, (array,) = random_function(seed)
        data = hy.tensor(array)

        def parts(x, function=function, data=data):
            results = (*function(data), *function(data + x))
            return [y[(*[slice(1, None, 2)] * y.ndim,)] for y in results]

        graph = hy.trace(parts, normal(1))
        for actual, expected in zip(*(interpret(each, [normal(1)]) for each in (stripped(graph), graph)), strict=True):
            assert_close(actual, expected, 1e-4)


def test_no_file_export_or_report_names_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER.anchor)
    gru, table, x = hy.nn.GRU(8, 4), hy.tensor(DATA), normal(3, 1, 8)
    graph = hy.trace(lambda x: gru(x + table[: x.shape[0], None] - table.mean(0))[0], x, dynamic=[{0: "length"}])
    program = hy.compile(graph)
    hy.inspect.report(program, tmp_path / "report.html", x)
    program.profile(x).save_trace(tmp_path / "trace.json")
    texts = [graph.to_json(), graph.to_dot(), str(graph.to_networkx().nodes(data=True)), program._repr_html_()]
    contents = [text.encode() for text in texts] + [path.read_bytes() for path in tmp_path.iterdir()]
    assert not any(held(content).any() or str(DATA[0, 0]).encode() in content for content in contents)
    for content, loaded in written(graph, tmp_path):
        contents.append(content)
        with pytest.raises(hy.ShapeError, match="length=201"):
            loaded(normal(201, 1, 8))
    assert sum(b"test_private_data.py:" in content for content in contents) >= 7
    assert [number for number, content in enumerate(contents) if FOLDER.name.encode() in content] == []


def test_folders_of_any_system_go_and_names_of_onnx_nodes_stay():
    for source in ("/home/ann/net.py:8", r"C:\Users\ann\net.py:8", "../ann/net.py:8", "ann/net.py:8", "net.py:8"):
        assert without_folders(source) == "net.py:8"
    assert without_folders("/home/ann/bin/train:8") == "train:8"
    for name in ("/encoder/layer.0/Add", "model/dense/BiasAdd:0", "model/split:1", "<stdin>:1"):
        assert without_folders(name) == name


def test_nodes_are_shared_only_if_their_attributes_mean_the_same():
    with Builder().active() as builder:
        x = builder.parameter("x", type_of(X))
        nodes = [emit("rms_normalize", x, axes=(1,), eps=eps) for eps in (0.0, -0.0, 1, True, -0.0)]
    assert (len(set(nodes)), nodes[1]) == (4, nodes[4])
