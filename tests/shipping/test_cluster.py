"""MPI and Ray Serve. Each job runs in namespaces of its own: it sees only loopback, and leaves no process behind."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from hybrid.core import dispatch
from hybrid.core.capture import active_trace
from hybrid.utils.data import DataLoader, Subset
from tests.compiler.guarded import assert_close, normal
from tests.shipping import data_parallel
from tests.shipping.test_saved import compiled

ROOT = Path(__file__).parents[2]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")


def isolated(*command, seconds=300):
    namespaces = ["--net", "--pid", "--kill-child", "--mount-proc", *["--map-root-user"] * (os.geteuid() != 0)]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    arguments = ["unshare", *namespaces, "sh", "-c", 'ip link set lo up && "$@"', "sh", *map(str, command)]
    return subprocess.run(arguments, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=seconds)


def two_ranks(scenario, folder):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    return isolated(mpiexec, "-n", 2, sys.executable, "-m", data_parallel.__name__, scenario, folder)


@on_linux
@pytest.mark.slow
def test_two_ranks_follow_one_process_on_the_doubled_batch(tmp_path):
    job = two_ranks("train", tmp_path)
    assert job.returncode == 0, job.stderr
    expected = data_parallel.train(
        data_parallel.model_for(0), DataLoader(Subset(data_parallel.DATA, [*range(49), 0]), 10)
    )
    assert expected["losses"][-5:].mean() < expected["losses"][:5].mean()
    for mode in ("eager", "jit"):
        first, second = (hy.load(tmp_path / f"{mode}{rank}") for rank in range(2))
        for name, value in expected.items():
            assert_close(first[name].numpy(), value)
            assert hy.equal(first[name], second[name])


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "cause"),
    [("raise", "planted failure"), ("exit", "exited"), ("crash", ""), ("differ", "or has other tensors")],
)
def test_a_failing_rank_ends_the_job(tmp_path, scenario, cause):
    job = two_ranks(scenario, tmp_path)
    assert (job.returncode != 0, cause in job.stderr, list(tmp_path.iterdir())) == (True, True, []), job.stderr


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "LOCAL_WORLD_SIZE"])
def test_a_foreign_launcher_is_an_error(variable):
    alone, foreign = (
        isolated("env", f"{variable}={size}", sys.executable, "-c", "import hybrid.cluster.mpi") for size in (1, 2)
    )
    assert alone.returncode == 0, alone.stderr
    assert foreign.returncode != 0 and f"DeviceError: this process is one of several ({variable}=2)" in foreign.stderr


@on_linux
@pytest.mark.slow
def test_service_goes_on_when_one_of_two_replicas_is_killed(tmp_path):
    compiled().save(tmp_path / "model.hyb")
    job = isolated(sys.executable, "-m", "tests.shipping.replicas", tmp_path / "model.hyb")
    assert (job.returncode, "served throughout" in job.stdout) == (0, True), job.stderr[-3000:]


def test_a_compiled_step_can_call_the_host_in_its_middle():
    weight = hy.tensor(normal(3, 3))

    def on_host(function, x):
        trace = active_trace.get()
        return (
            dispatch.from_node(trace.on_host(function, function.__name__, dispatch.value_of(x)))
            if trace
            else hy.tensor(function(x.numpy()))
        )

    def step(x, weight):
        hidden = (x @ weight.T).tanh()
        first = on_host(np.flip, hidden.T)
        weight.add_(first * hidden)
        return on_host(np.sin, first + weight) * hidden, hidden

    jitted, eager_weight = hy.jit(lambda x: step(x, weight)), weight.clone()
    for seed in range(3):
        x = hy.tensor(normal(3, 3, seed=seed))
        for actual, expected in zip((*jitted(x), weight), (*step(x, eager_weight), eager_weight), strict=True):
            assert_close(actual.numpy(), expected)
    (program,) = jitted.programs
    assert sum("matmul" in each.name for each in program.kernels) == 1
    assert len(jitted.profile(x).kernels) == len(program.kernels)
    assert "define" in program.source("llvm", -1)
    assert_close(weight.numpy(), eager_weight)
