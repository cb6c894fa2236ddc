import json
import statistics
import time

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.codegen.cpu.driver.image import Context
from hybrid.runtime.base.profile import KernelTime, Profile, Roofline
from tests.inspection.models import images, net_graph, real_model


def eventually(check):
    """Noise can spoil one timing, but cannot make a wrong one right."""
    seen = []
    for _ in range(20):
        passed, figure = check()
        seen.append(figure)
        if passed:
            return
    pytest.fail(f"never in range: {seen}")


def adds_up(program, inputs):
    def check():
        profiled, plain = program.profile(**inputs).seconds, []
        for _ in range(9):
            start = time.perf_counter()
            program(**inputs)
            plain.append(time.perf_counter() - start)
        ratio = profiled / statistics.median(plain)
        return 0.9 <= ratio <= 1.1, ratio

    eventually(check)


def test_the_kernels_times_add_up_to_a_call():
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 16), nn.Softmax(1))
    x = np.ones((96, 256), np.float32)
    program = hy.compile(model, x, threads=1)
    adds_up(program, {program.inputs[0].name: x})
    first, second, _ = program.profile(x).kernels
    assert first.seconds > 3 * second.seconds  # it has 16 times the work


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["resnet50.b1", "minilm.b1s128"])
def test_the_times_of_real_models_add_up(workload, tmp_path_factory):
    path, inputs = real_model(workload, tmp_path_factory)
    adds_up(hy.compile(hy.onnx.load(path), threads=1), inputs)


def test_ordinary_calls_read_no_clock(program):
    program.profile(images())
    program(images())
    assert [call.words[Context.CLOCK] for call in program._executable.runner._idle] == [0]


def test_flops_and_bytes(device):
    table, layer = nn.Embedding(5000, 32), nn.Linear(32, 48, bias=False)
    ids = np.arange(10)
    lookup, product = hy.compile(lambda ids: layer(table(ids)), ids, device=device).profile(ids).kernels
    assert (lookup.weight_bytes, lookup.bytes) == (10 * 32 * 4, 2 * 10 * 32 * 4 + 10 * 8)  # ten rows, not the table
    assert (product.flops, product.bytes) == (2 * 10 * 32 * 48, 4 * (10 * 32 + 32 * 48 + 10 * 48))
    assert lookup.seconds > 0 and product.seconds > 0


def test_loops_add_up_and_idle_kernels_keep_their_place(device):
    rnn, x = nn.GRU(4, 4), np.ones((7, 1, 4), np.float32)
    looped = hy.compile(lambda x: rnn(x)[0], x, device=device)
    assert {each.launches for each in looped.profile(x).kernels} == {1, 7}
    program = hy.compile(net_graph(), device=device)
    empty = program.profile(images(0))
    assert [each.kernel for each in empty.kernels] == list(program.kernels) and empty.seconds == 0
    assert "0 s in all" in repr(empty)


def test_the_share_of_the_roofline(program):
    roofline = Roofline({"float32": 100.0}, ((10, 50.0), (1000, 5.0)))
    step = program.kernels[0]
    times = (
        KernelTime(step, 4.0, 200, 20, 0, 1),
        KernelTime(step, 2.0, 10, 50, 0, 1),
        KernelTime(step, 400.0, 0, 990, 990, 1),
    )
    rows = Profile((*times, KernelTime(step, 4.0, 0, 10, 10, 1)), lambda: roofline).rows()
    # The last two are small enough for the cache, but their weights together are not.
    expected = [("compute", 0.5), ("memory", 0.5), ("memory", 0.495), ("memory", 0.5)]
    assert [(row["bound"], pytest.approx(row["roofline"])) for row in rows] == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_large_product_comes_near_the_measured_roofline_but_not_past_it(precision):
    from hybrid.runtime.cpu import roofline

    x = np.ones((384, 512), np.float32)
    program = hy.compile(nn.Linear(512, 512), x, threads=1, precision=precision)

    def check():
        share = max(program.profile(x).rows(), key=lambda row: row["flops"])["roofline"]
        if not 0.3 < share < 1.05:
            roofline.measure.cache_clear()
        return 0.3 < share < 1.05, share

    eventually(check)


def test_winograd_counts_the_multiplications_that_it_does():
    x = np.ones((1, 64, 32, 32), np.float32)
    program = hy.compile(nn.Conv2d(64, 64, 3, padding=1), x)
    direct = 2 * 32 * 32 * 9 * 64 * 64
    assert max(each.flops for each in program.profile(x).kernels) in (direct // 4, direct * 4 // 9)


def test_the_gpus_roofline_is_measured(gpu):
    x = np.ones((64, 256), np.float32)
    profile = hy.compile(nn.Linear(256, 256), x, device=gpu).profile(x)
    assert 1e8 < profile.roofline.peaks["float32"] < 1e15 and 1e8 < profile.roofline.bandwidth(1e9) < 1e14
    assert profile.rows()[0]["roofline"] > 0


def test_the_trace_has_the_kernels_end_to_end(program, tmp_path):
    profile = program.profile(images())
    profile.save_trace(tmp_path / "trace.json")
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [span["name"] for span in spans] == [step.name for step in program.kernels]
    ends = [span["ts"] + span["dur"] for span in spans]
    assert [span["ts"] for span in spans] == pytest.approx([0, *ends[:-1]])
    assert ends[-1] == pytest.approx(profile.seconds * 1e6, abs=0.01) and spans[2]["args"]["module"] == "blocks.0.conv"
