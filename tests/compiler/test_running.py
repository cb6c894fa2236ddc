"""Threads, forks, memory and the kernel cache."""

import gc
import os
import subprocess
import sys
import textwrap
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hybrid as hy
from hybrid import nn
from hybrid.codegen.cpu.driver.arena import plan_arena
from hybrid.runtime.cpu import host, recycling
from tests.compiler.guarded import assert_close, normal, workspace_bytes

SETUP = """
import os, time, numpy as np, hybrid as hy
weight, x = hy.ones(256, 256), np.ones((512, 256), np.float32)
program = hy.compile(lambda x: (x @ weight).relu() + 1, x, threads=2)
assert (program(x) == 257).all()
"""


def start(script, **environment):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    return subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True)


def finish(process):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return output.strip()


def best_seconds(*calls):
    """Interleaved, so that a busy machine slows all alike."""
    times = [[] for _ in calls]
    for _ in range(30):
        for call, samples in zip(calls, times, strict=True):
            started = time.perf_counter()
            call()
            samples.append(time.perf_counter() - started)
    return [min(samples) for samples in times]


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 128), nn.Softmax(-1))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_runs_and_compiles():
    child = """
    if os.fork() == 0:
        right = all((program(x) == 257).all() for _ in range(50)) and hy.compile(hy.neg, x)(x)[0, 0] == -1
        os._exit(0 if right else 1)
    print(os.wait()[1], (program(x) == 257).all())
    """
    assert finish(start(SETUP + textwrap.dedent(child))) == "0 True"


def test_an_idle_program_uses_no_cpu():
    idle = "time.sleep(0.5); before = time.process_time(); time.sleep(0.5); print(time.process_time() - before)"
    assert float(finish(start(SETUP + idle, OPENBLAS_NUM_THREADS="1"))) < 0.01


def test_eight_threads_each_keep_their_own_results(model):
    program = hy.compile(model, normal(2, 128), dynamic=[{0: "batch"}], threads=2)

    def calls(seed):
        inputs = [normal(rows, 128, seed=seed) for rows in (1, 300, 7, 64) * 10]
        return [(x, program(x)) for x in inputs]

    with ThreadPoolExecutor(8) as threads:
        kept = [pair for results in threads.map(calls, range(8)) for pair in results]
    for x, result in kept:
        np.testing.assert_array_equal(result, program(x))
    assert_close(kept[1][1], model(hy.tensor(kept[1][0])))


def test_a_long_call_releases_the_gil():
    x = normal(1024, 1024)
    program = hy.compile(lambda x: x @ x @ x, x, threads=1, isa="generic")
    with ThreadPoolExecutor(1) as threads:
        running, turns = threads.submit(program, x), 0
        while not running.done():
            time.sleep(0.001)
            turns += 1
    assert turns > 20


def test_more_threads_than_cores_cost_a_small_factor(model):
    x = normal(1024, 128)
    alone, crowded = (hy.compile(model, x, threads=count) for count in (1, 8 * hy.cpu.default_threads() + 1))
    np.testing.assert_array_equal(alone(x), crowded(x))
    one, many = best_seconds(lambda: alone(x), lambda: crowded(x))
    assert many < 4 * one


def test_denormal_weights_are_no_slower_and_the_callers_mode_stays():
    x = normal(8, 64, 16, 16)
    programs = [
        hy.compile(lambda x, w=weight: nn.functional.conv2d(x, w).flatten(1)[:, :4608] @ w.view(4608, 8), x, threads=2)
        for weight in (hy.full((64, 64, 3, 3), 1e-40), hy.full((64, 64, 3, 3), 1e-3))
    ]
    denormal, usual = best_seconds(*(lambda program=program: program(x) for program in programs))
    assert denormal < 2 * usual
    tiny = np.full(100_000, 1e-40, np.float32)
    assert (tiny * 2).view(np.int32).min() > 0
    assert hy.compile(lambda x: x * 2, tiny, threads=2)(tiny).view(np.int32).min() > 0


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda y: (e := y.exp()) / e.sum(1, keepdim=True), -95),
        (lambda y: y.sigmoid().log(), -88),
        (lambda y: y.log(), 1e-40),
        (lambda y: y * 1e38, 1e-40),
        (lambda y: y / 1e-38, 1e-40),
        (lambda y: y / y.abs(), -1e-40),
        (lambda y: y**0.01, 1e-40),
    ],
)
def test_denormals_are_kept_where_they_decide_the_result(function, value):
    x, identity = np.full((4, 16), value, np.float32), hy.eye(16)
    expected = function(hy.tensor(x)).numpy()
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(hy.compile(lambda x: function(x @ identity), x)(x), expected, rtol=1e-3)


def test_a_thousand_shapes_take_bounded_memory(model, monkeypatch):
    monkeypatch.setattr(recycling, "MAX_KEPT_BYTES", 0)  # the shelf has a limit and a test of its own
    program = hy.compile(model, normal(2, 128), dynamic=[{0: "batch"}])
    x = normal(1000, 128)
    tracemalloc.start()
    for rows in range(1000, 0, -1):
        program(x[:rows])
        if rows == 700:
            early = tracemalloc.get_traced_memory()[1]
    late = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert late < early


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 6), *[st.integers(1, 500)] * 2), max_size=30))
def test_buffers_that_live_together_never_overlap(buffers):
    buffers = sorted(buffers)
    lifetimes = {n: (first, first + span) for n, (first, span, _, _) in enumerate(buffers)}
    offsets, total = plan_arena(lifetimes, *({n: each[at] for n, each in enumerate(buffers)} for at in (3, 2)))
    for moment in range(27):
        spans = sorted((offsets[n], offsets[n] + buffers[n][2]) for n, (a, b) in lifetimes.items() if a <= moment <= b)
        edges = [edge for span in spans for edge in span] + [total]
        assert edges == sorted(edges)


def test_the_default_thread_count_follows_the_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert hy.compile(hy.exp, normal(2)).threads == 3
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(host, "cpu_quotas", lambda root: [1])
    assert hy.cpu.default_threads() == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_the_default_thread_count_follows_affinity():
    script = """
    import os, hybrid
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(hybrid.cpu.default_threads())
    """
    assert finish(start(script, OMP_NUM_THREADS="")) == "1"


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"cgroup": "0::/a/b\n", "a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, [2]),
        ({"cgroup": "0::/\n", "cpu.max": "50000 100000\n"}, [1]),
        (
            {
                "cgroup": "4:cpu,cpuacct:/docker/x\n",
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [3],
        ),
        ({"cgroup": "4:cpu:/\n", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ({}, []),
    ],
)
def test_quotas_of_both_cgroup_versions(tmp_path, files, quotas):
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert host.cpu_quotas(tmp_path) == quotas


COUNTING = """
from hybrid.runtime.cpu import jit
compiled, parse = [], jit._parsed
jit._parsed = lambda *arguments: compiled.append(1) or parse(*arguments)
"""


def compilations(cache, prelude=""):
    return start(COUNTING + prelude + SETUP + "print(len(compiled))", HYBRID_CACHE_DIR=str(cache))


@pytest.mark.slow
def test_a_cache_that_is_shared_damaged_or_foreign_gives_right_results(tmp_path):
    together = [compilations(tmp_path), compilations(tmp_path)]
    assert max(map(finish, together)) > "0"
    assert finish(compilations(tmp_path)) == "0"
    first, second, third, _ = sorted(tmp_path.iterdir())
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-9])
    third.write_bytes(third.read_bytes()[:200] + b"\xff" + third.read_bytes()[201:])
    assert finish(compilations(tmp_path)) == "3"
    another_cpu = "from hybrid.runtime.cpu import host; host.host_targets = lambda all=host.host_targets(): all[1:]"
    assert finish(compilations(tmp_path, another_cpu)) == "2"  # all but the driver, which is generic


def test_a_cache_that_cannot_be_written_is_only_slower(tmp_path):
    (tmp_path / "file").touch()
    assert finish(compilations(tmp_path / "file" / "cache")) == "4"


def test_programs_share_a_workspace_which_goes_with_them():
    sizes = (500, 501, 502)
    gc.collect()
    programs = [hy.compile(lambda x: ((y := x @ x.T) @ y).sum(0), normal(size, 2)) for size in sizes]
    tracemalloc.start()
    for program, size in zip(programs, sizes, strict=True):
        program(normal(size, 2))
    shared = tracemalloc.get_traced_memory()[0]
    largest = workspace_bytes(program, (size, 2))
    del programs, program
    gc.collect()
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert left < largest / 4
    assert largest < shared < 1.5 * largest
