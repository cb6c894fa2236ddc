"""Random operators: their distributions, and when their numbers repeat."""

import json

import numpy as np
import pytest

import hybrid as hy
from hybrid.cli import main
from tests.onnx_.support import loaded, model_from, written

NOISE = "(float[n] x) => (y) { y = RandomNormalLike(x) }"
X = np.zeros(40_000, np.float32)


def test_distributions(tmp_path):
    text = """(float[n] x, float[n] p, float[2, 3] logits, bool training) => (a, b, c, d, e, f, g, kept) {
        a = RandomNormal<shape = [200, 200], mean = 3.0, scale = 2.0, dtype = 11>()
        b = RandomNormalLike(x)
        c = RandomUniform<shape = [40000], low = -1.0, high = 3.0>()
        d = RandomUniformLike<dtype = 10>(x)
        e = Bernoulli<dtype = 9>(p)
        f = Multinomial<sample_size = 20000>(logits)
        g, kept = Dropout(p, ratio, training)
    }"""
    program = hy.compile(loaded(model_from(text, 22, ratio=np.float32(0.25)), tmp_path, seed=0))
    chances = np.float32([[0.1, 0.2, 0.7], [0.5, 1e-30, 0.5]])
    *floats, flags, picks, dropped, kept = program(X, X + 0.3, np.log(chances) + 99, True)
    dtypes = [each.dtype.name for each in (*floats, flags, picks)]
    assert dtypes == ["float64", "float32", "float32", "float16", "bool", "int32"]
    moments = [(each.mean(dtype=float), each.std(dtype=float)) for each in floats]
    np.testing.assert_allclose(moments, [(3, 2), (0, 1), (1, 4 / 12**0.5), (0.5, 12**-0.5)], atol=0.06)
    assert np.abs(np.corrcoef([each.ravel() for each in floats]) - np.eye(4)).max() < 0.03
    np.testing.assert_allclose([flags.mean(), kept.mean()], [0.3, 0.75], atol=0.015)
    np.testing.assert_allclose([np.bincount(row, minlength=3) / len(row) for row in picks], chances, atol=0.02)
    np.testing.assert_allclose(dropped, kept * 0.4, rtol=1e-6)
    *_, dropped, kept = program(X, X + 0.3, chances, False)
    assert kept.all() and np.array_equal(dropped, X + 0.3)


def test_seeds(tmp_path):
    def draws(text, **options):
        program = hy.compile(loaded(model_from(text), tmp_path, **options))
        return np.stack([program(X[:8]), program(X[:8])])

    first, seeded = draws(NOISE, seed=1), NOISE.replace("Like", "Like<seed = 2.5>")
    assert len(set(first.flat)) == 16
    for a, b in ((first, draws(NOISE, seed=1)), (draws(seeded), draws(seeded)), (first, draws(seeded, seed=1))):
        np.testing.assert_array_equal(a, b)
    others = [
        first,
        draws(NOISE, seed=2),
        draws(NOISE),
        draws(NOISE),
        draws(seeded),
        draws(seeded.replace("2.5", "3.5")),
    ]
    assert len({each.tobytes() for each in others}) == len(others)
    with pytest.raises(hy.ArgumentError, match="seed"):
        draws(NOISE, seed=1.5)


@pytest.mark.parametrize("turns", [{}, {"values": {"turns": np.int64(3)}}])
def test_each_turn_of_a_loop_draws_anew(turns, tmp_path):
    text = """(int64 turns, bool flag) => (y) {
        y = Loop(turns, "") <body = outer (int64 i, bool c) => (c, rows) {
            rows = Loop(inner_turns, "") <body = inner (int64 j, bool d) => (d, row) {
                row = If(flag) <then_branch = t () => (r) { r = RandomUniform<shape = [2], dtype = 11>() },
                                else_branch = e () => (r) { r = RandomNormal<shape = [2], dtype = 11>() }>
            }>
        }>
    }"""
    program = hy.compile(loaded(model_from(text, inner_turns=np.int64(40)), tmp_path, seed=0, **turns))
    results = np.stack([program(*([] if turns else [3]), flag) for flag in (True, True, False)])
    assert len(set(results.flat)) == results.size == 720


def test_dropout_outside_training_keeps_no_state(tmp_path):
    model = model_from("(float[n] x) => (y) { y = Dropout(x, r, t) }", r=np.float32(0.5), t=np.False_)
    assert not loaded(model, tmp_path, seed=1).states


def test_the_command_line_and_saved_programs(tmp_path, capsys):
    source, saved, inputs = written(model_from(NOISE), tmp_path), tmp_path / "model.hyb", tmp_path / "x.npy"
    np.save(inputs, X[:4])

    def run(*arguments):
        capsys.readouterr()
        assert main(["run", *map(str, arguments), "--json"]) == 0
        return json.dumps(json.loads(capsys.readouterr().out)["outputs"])

    assert main(["compile", str(source), "--seed", "5", "--targets", "none"]) == 0
    assert run(saved, inputs) == run(source, inputs, "--seed", 5) != run(source, inputs, "--seed", 6)
    assert run(saved, inputs, "--seed", 6) == run(source, inputs, "--seed", 6)


def test_a_server_draws_anew_for_each_request(tmp_path):
    from starlette.testclient import TestClient

    from hybrid.serve import create_app

    app = create_app({"noise": hy.compile(loaded(model_from(NOISE), tmp_path, seed=1))})
    request = {"inputs": [{"name": "x", "shape": [4], "datatype": "FP32", "data": [0] * 4}]}
    with TestClient(app, base_url="http://localhost") as client:
        replies = [client.post("/v2/models/noise/infer", json=request).json() for _ in range(3)]
    assert len({tuple(reply["outputs"][0]["data"]) for reply in replies}) == 3
