"""Served models whose time and memory follow from a request's data."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import hybrid as hy
from hybrid import onnxruntime as ort
from hybrid.runtime.cpu import host, runner
from hybrid.serve import Limits, batching, create_app
from tests.shipping.test_server import INFER, ask, message

DEVICES = ["cpu", "gpu"]


def countdown(ids):
    """It never ends for an odd number."""
    return hy.while_loop(lambda left: left.sum() != 0, lambda left: (left - 2,), (ids,))[0]


def counted(ids):
    return hy.arange(ids[0]).flip(0)


def compiled(function, device):
    if device == "gpu" and not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    return hy.compile(function, np.array([4]), device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_an_endless_loop_ends_at_the_time_limit(device, monkeypatch):
    app = create_app({"m": compiled(countdown, device)}, limits=Limits(max_run_seconds=50))
    with monkeypatch.context() as patch:
        patch.setattr(batching, "time", SimpleNamespace(perf_counter=lambda: 200 * time.perf_counter()))
        reply = ask(app, INFER, message([3]))
    assert reply.status == 504 and "limit of 50 s" in reply.json()["error"]
    assert ask(app, INFER, message([6])).data() == [0]


@pytest.mark.parametrize("device", DEVICES)
def test_a_size_from_data_is_served_up_to_the_tensor_limit(device):
    app = create_app({"m": compiled(counted, device)}, limits=Limits(max_tensor_bytes=1 << 20))
    assert ask(app, INFER, message([3])).data() == [2, 1, 0]
    assert len(ask(app, INFER, message([50_000])).data()) == 50_000
    reply = ask(app, INFER, message([10**6]))
    assert reply.status == 413 and "past the limit of 1,048,576" in reply.json()["error"]
    assert ask(app, INFER, message([0])).data() == []


def test_a_size_from_data_past_the_memory_is_an_error(monkeypatch):
    program = hy.compile(counted, np.array([4]))
    monkeypatch.setattr(runner, "memory_bytes", lambda: 1 << 20)
    with pytest.raises(MemoryError, match="out of memory for a tensor of 8,000,"):
        program([10**6])
    assert program([2]).tolist() == [1, 0]


def test_a_container_limits_the_memory(tmp_path):
    for name, text in {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/memory.max": "12345\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert host.memory_bytes(tmp_path) == 12345 < host.memory_bytes(tmp_path / "absent")


def test_another_thread_terminates_a_session(tmp_path):
    hy.onnx.save(hy.trace(countdown, np.array([4])), tmp_path / "loop.onnx")
    session, options = ort.InferenceSession(tmp_path / "loop.onnx"), ort.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(ort.Fail, match="terminate"):
        session.run(None, {"ids": np.array([3])}, options)
