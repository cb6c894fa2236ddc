"""The driver in this process: its one thread pool, and the builtin that enters it."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from hybrid.codegen.cpu.driver.layout import LINUX_FUNCTIONS, MAX_THREADS, Pool, Seat
from hybrid.codegen.cpu.targets import Target
from hybrid.runtime.cpu import loader
from hybrid.runtime.cpu.host import host_target

if TYPE_CHECKING:
    from hybrid.codegen.cpu.schedules.schedule import Module

DRIVER_SYMBOLS = ("hybrid_run", f"enter_driver_{object.__basicsize__}")  # of `driver_modules`

_SPIN_SECONDS = 300e-6  # how long an idle worker stays awake
_TIMED_SPINS = 2048
_POOL_WORDS = Pool.SEATS + MAX_THREADS * Seat.LENGTH
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Native(NamedTuple):
    pool: int
    enter: Callable[..., int]
    resume: Callable[[int], int]  # without the GIL


def driver_modules(generic: Target) -> list[Module]:
    from hybrid.codegen.cpu.driver.builtin import Builtin
    from hybrid.codegen.cpu.driver.interpreter import Driver

    return [Driver(generic), Builtin(object.__basicsize__)]


def native() -> Native:
    with loader.lock:
        return _start()


@cache
def _start() -> Native:
    if not loader.objects.keys() >= set(DRIVER_SYMBOLS):  # a kept or a trusted program brings them along
        from hybrid.runtime.cpu import jit

        jit.load(driver_modules(generic := host_target("generic")), generic)
    memory = (ctypes.c_int64 * (_POOL_WORDS + 16))()
    words = (ctypes.c_int64 * _POOL_WORDS).from_buffer(memory, -ctypes.addressof(memory) % 128)
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    system = {  # CPython's wrappers of the system's functions, which need no GIL
        Pool.YIELD: give_way,
        Pool.NEW_LOCK: ctypes.pythonapi.PyThread_allocate_lock,
        Pool.ACQUIRE: ctypes.pythonapi.PyThread_acquire_lock,
        Pool.RELEASE: ctypes.pythonapi.PyThread_release_lock,
        Pool.START_THREAD: ctypes.pythonapi.PyThread_start_new_thread,
    }
    if sys.platform == "linux":
        system |= {position: getattr(ctypes.CDLL(None), name) for position, name in LINUX_FUNCTIONS.items()}
    for position, function in system.items():
        words[position] = ctypes.cast(function, ctypes.c_void_p).value or 0
    words[Pool.SPINS] = _spins_for(_SPIN_SECONDS, ctypes.addressof(words))
    if hasattr(os, "register_at_fork"):  # a child has no workers; the next call starts new ones
        fresh = bytes(words)
        os.register_at_fork(after_in_child=lambda: ctypes.memmove(words, fresh, len(fresh)))
    definition = _MethodDef(b"enter_driver", loader.address(DRIVER_SYMBOLS[1]), _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, definition)))  # workers outlive the interpreter
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    resume = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(loader.address("hybrid_resume"))
    return Native(ctypes.addressof(words), make(ctypes.addressof(definition), None, None), resume)


def _spins_for(seconds: float, pool: int) -> int:
    """A pause takes from 10 to 150 cycles, depending on the CPU."""
    spin = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(loader.address("pool_spin"))
    times = []
    for _ in range(3):
        start = time.perf_counter()
        spin(pool, _TIMED_SPINS)
        times.append(time.perf_counter() - start)
    return max(round(seconds / min(times) * _TIMED_SPINS), _TIMED_SPINS)
