"""The process's one thread pool, and the builtin that enters native code."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from hybrid.codegen.cpu.runner import Pool, Runner, Seat, Table
from hybrid.runtime.cpu import jit
from hybrid.runtime.cpu.host import MAX_THREADS, host_target

_SPIN_SECONDS = 300e-6  # how long an idle worker stays awake
_TIMED_SPINS = 2048
_POOL_WORDS = Pool.SEATS + MAX_THREADS * Seat.LENGTH
_METH_FASTCALL = 0x80
_FREE_THREADED = "free-threading" in sys.version

RUNNER = Runner(host_target("generic"), object.__basicsize__)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Native(NamedTuple):
    pool: int
    run: Callable[..., int]  # a builtin, since a call through ctypes would take longer than a small model


def native() -> Native:
    with jit.lock:
        return _start()


@cache
def _start() -> Native:
    jit.load([RUNNER], RUNNER.target)
    memory = (ctypes.c_int64 * (_POOL_WORDS + 16))()
    words = (ctypes.c_int64 * _POOL_WORDS).from_buffer(memory, -ctypes.addressof(memory) % 128)
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    words[Pool.YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
    words[Pool.SPINS] = _spins_for(_SPIN_SECONDS, ctypes.addressof(words))
    if hasattr(os, "register_at_fork"):  # a child has no workers; the next call starts new ones
        fresh = bytes(words)
        os.register_at_fork(after_in_child=lambda: ctypes.memmove(words, fresh, len(fresh)))
    definition = _MethodDef(b"run_plan", jit.address(RUNNER.symbol), _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, definition)))  # workers outlive the interpreter
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    run = make(ctypes.addressof(definition), None, None)

    def run_without_gil(table: Any, *arrays: Any) -> Any:
        """A call starts the workers that it lacks, and counts on the GIL to keep other calls out meanwhile."""
        if table.item(Table.THREADS) <= words[Pool.WORKERS] + 1:
            return run(table, *arrays)
        with jit.lock:
            return run(table, *arrays)

    return Native(ctypes.addressof(words), run_without_gil if _FREE_THREADED else run)


def _spins_for(seconds: float, pool: int) -> int:
    """A pause takes from 10 to 150 cycles, depending on the CPU."""
    spin = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(jit.address("pool_spin"))
    times = []
    for _ in range(3):
        start = time.perf_counter()
        spin(pool, _TIMED_SPINS)
        times.append(time.perf_counter() - start)
    return max(round(seconds / min(times) * _TIMED_SPINS), _TIMED_SPINS)
