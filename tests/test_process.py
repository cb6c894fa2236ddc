"""Interrupts, killed saves and threads. This file needs no PyTorch, so it also runs on free-threaded Python."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.runtime.base import files
from hybrid.utils.data import DataLoader, Subset

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and locks")


def test_freeing_results_runs_no_python_code():
    """Python swallows a Ctrl-C that arrives in a finalizer."""
    model, x = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)), hy.randn(256, 256)
    results, called = [model(x) for _ in range(3)], set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_qualname))
    try:
        results.clear()
    finally:
        sys.setprofile(None)
    assert called == set()


INTERRUPTED_FINALIZER = """
import signal, sys
import hybrid as hy

class Foreign:
    def __del__(self):
        self.action()

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.unraisablehook = lambda error: print(error.exc_type.__name__)
(hy.ones(300, 300, device=sys.argv[1]) @ hy.ones(300, 300, device=sys.argv[1])).cpu()
try:
    Foreign().action = lambda: 1 / 0
    Foreign().action = lambda: signal.raise_signal(signal.SIGINT)
    for _ in range(100):
        pass
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_ctrl_c_in_another_librarys_finalizer_interrupts():
    printed = subprocess.check_output([sys.executable, "-c", INTERRUPTED_FINALIZER, "cpu"], text=True)
    assert printed.split() == ["ZeroDivisionError", "interrupted"]


INTERRUPTED_TRAINING = """
import random, signal, time
import hybrid as hy
from hybrid import nn

model, x = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)), hy.randn(256, 256)
optimizer = hy.optim.Adam(model.parameters())

def step():
    with hy.enable_grad():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

step()
signal.signal(signal.SIGALRM, signal.default_int_handler)
swallowed = 0
for _ in range(3000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 5e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            step()
        for _ in range(100):  # the signal may be on its way
            time.sleep(1e-3)
        swallowed += 1
    except KeyboardInterrupt:
        pass
print(swallowed)
"""


@on_posix
@pytest.mark.slow
def test_each_ctrl_c_interrupts_training():
    job = subprocess.run([sys.executable, "-c", INTERRUPTED_TRAINING], capture_output=True, text=True)
    assert job.stdout.strip() == "0", job.stderr[-2000:]


KILLED_SAVE = """
import os, signal, sys
from hybrid.runtime.base.files import replacing
with replacing(sys.argv[1]) as first, replacing(sys.argv[1]) as second:
    os.kill(os.getpid(), signal.SIGTERM)
"""


@on_posix
def test_the_next_save_clears_the_drafts_of_a_killed_one(tmp_path):
    hy.save(1, path := tmp_path / "run")
    path.chmod(0o400)
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, path]).returncode == -signal.SIGTERM
    assert hy.load(path) == 1 and len(list(tmp_path.iterdir())) == 3
    hy.save(2, path)
    assert hy.load(path) == 2 and list(tmp_path.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o400


def test_a_save_leaves_the_draft_of_a_running_one(tmp_path):
    with files.replacing(path := tmp_path / "run") as stream:
        hy.save(1, path)
        stream.write(b"later")
    assert path.read_bytes() == b"later" and list(tmp_path.iterdir()) == [path]


@on_posix
def test_a_save_on_macos_reaches_the_drive(tmp_path, monkeypatch):
    path, flushed = tmp_path / "run", []
    monkeypatch.setattr(files.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(files.fcntl, "fcntl", lambda file, command: flushed.append((os.fstat(file).st_ino, command)))
    hy.save(1, path)
    assert flushed == [(path.stat().st_ino, 51), (tmp_path.stat().st_ino, 51)]

    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(files.fcntl, "fcntl", fail)
    code = errno.ENOTSUP
    hy.save(2, path)
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        hy.save(3, path)
    assert hy.load(path) == 2


FIRST_CALLS = """
import os, threading
import numpy as np
import hybrid as hy

x, together, done = np.ones((512, 512), np.float32), threading.Barrier(8), threading.Barrier(9)
program = hy.compile(lambda x: x @ x, x, threads=32)

def call():
    together.wait()
    program(x)
    done.wait()
    done.wait()

before = len(os.listdir("/proc/self/task"))
for _ in range(8):
    threading.Thread(target=call).start()
done.wait()
print(len(os.listdir("/proc/self/task")) - before - 8)
done.wait()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_first_calls_at_once_start_one_set_of_workers():
    for _ in range(5):
        assert subprocess.check_output([sys.executable, "-c", FIRST_CALLS], text=True).strip() == "31"


class Seeking:
    """A data set with a position, as an open file has."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.position = index
        time.sleep(1e-3)
        return np.array([self.position, hy.is_grad_enabled()])


def test_loaders_take_turns_at_a_data_set():
    shared = Seeking()
    loaders = DataLoader(shared, num_workers=4), DataLoader(Subset(shared, range(11, -1, -1)), num_workers=4)
    with hy.no_grad():
        seen = [[each.tolist() for each in pair] for pair in zip(*loaders, strict=True)]
    assert seen == [[[[index, True]], [[11 - index, True]]] for index in range(12)]


def test_workers_overlap_at_a_thread_safe_data_set():
    class Meeting(Seeking):
        thread_safe, barrier = True, threading.Barrier(3, timeout=20)

        def __getitem__(self, index):
            self.barrier.wait()
            return index

    assert [int(each) for each in DataLoader(Subset(Meeting(), range(6)), num_workers=3)] == list(range(6))
