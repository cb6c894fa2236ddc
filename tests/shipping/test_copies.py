"""Copies and pickles of programs and graphs work without their originals."""

import copy
import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import hybrid as hy
from tests.compiler.guarded import assert_close, normal

WAYS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}


def linear(seed, **options):
    weight = hy.tensor(normal(64, 64, seed=seed))
    return hy.compile(lambda x: x @ weight, normal(2, 64), dynamic=[{0: "batch"}], **options)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("way", WAYS)
def test_a_copy_outlives_its_original(way, device):
    if device == "gpu" and not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    original, x = linear(1, device=device), normal(3, 64)
    original(x)
    duplicate = WAYS[way]({"held": original})["held"] if way != "copy" else copy.copy(original)
    assert (duplicate is original, duplicate.device, duplicate.inputs) == (False, device, original.inputs)
    del original
    gc.collect()
    others = [linear(seed, device=device) for seed in (2, 3)]  # which take over any memory that was freed
    assert_close(duplicate(x), x @ normal(64, 64, seed=1), 1e-4)
    assert_close(others[0](x), x @ normal(64, 64, seed=2), 1e-4)


def test_a_pickle_keeps_the_options():
    original = linear(1, isa="generic", threads=3, precision="int8")
    duplicate = WAYS["pickle"](original)
    assert (duplicate.isa, duplicate.threads, duplicate.precision) == ("generic", 3, "int8")
    np.testing.assert_array_equal(duplicate(normal(3, 64)), original(normal(3, 64)))


@pytest.mark.parametrize("way", WAYS)
def test_a_deep_graph(way):
    def deep(x):
        for _ in range(2000):
            x = x + 1
        return x

    assert hy.inspect.values(WAYS[way](hy.trace(deep, hy.zeros(1))), "output", hy.ones(1))["output"] == 2001


def test_another_process_gets_loops_sizes_and_checks():
    lstm, table, x = hy.nn.LSTM(4, 5, batch_first=True), hy.randn(6, 4), normal(3, 5, 4)
    graph = hy.trace(lambda x: lstm(x + table[: x.shape[1]])[0], x, dynamic=[{0: "batch", 1: "length"}])
    script = """
import pickle, sys, hybrid as hy
graph, program, ports, x = pickle.load(sys.stdin.buffer)
assert set(ports) == set(hy.trace(lambda x: x, x, dynamic=[{0: "batch", 1: "length"}]).inputs)
try:
    program(x.repeat(2, 1))
except hy.ShapeError:
    pickle.dump((hy.compile(graph)(x), program(x)), sys.stdout.buffer)
"""
    sent = pickle.dumps((graph, hy.compile(graph), graph.inputs, x))
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    answer = subprocess.run([sys.executable, "-c", script], input=sent, env=environment, stdout=-1, check=True)
    for result in pickle.loads(answer.stdout):
        assert_close(result, lstm(hy.tensor(x) + table[:5])[0])
