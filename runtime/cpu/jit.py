"""From LLVM IR to addresses in this process. Each module is compiled once, and stays loaded."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

import hybrid.codegen.cpu
import hybrid.ir
import hybrid.runtime.cpu
from hybrid.codegen.cpu.schedules.schedule import Module
from hybrid.codegen.cpu.targets import Target
from hybrid.runtime.base.interrupts import deliver_swallowed_interrupts
from hybrid.runtime.cpu import cache as disk
from hybrid.runtime.cpu.host import host_arch, host_target

_PYTHON_FUNCTIONS = (
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyList_Append",
    "PyLong_FromLongLong",
    "PyObject_Vectorcall",
    "PyTuple_GetItem",
    "PyTuple_New",
    "PyTuple_SetItem",
    "PyTuple_Size",
    "Py_DecRef",
)

lock = threading.RLock()
_addresses: dict[str, int] = {}

if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a call
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

deliver_swallowed_interrupts()


def _triple(target: Target) -> str:
    return llvm.get_process_triple() if target.arch == host_arch() else f"{target.arch}-unknown-linux-gnu"


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in target.features)
    # No host CPU is named, so the code depends on the target alone. The model only tunes the instruction order.
    model = {"avx512": "x86-64-v4", "avx2": "x86-64-v3"}.get(target.isa, "")
    return llvm.Target.from_triple(_triple(target)).create_target_machine(cpu=model, features=features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    machine = _new_machine(host_target("generic"))  # an engine owns its machine
    for name in _PYTHON_FUNCTIONS:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # workers may still run its code while Python exits
    return engine


@cache
def generator_digest() -> str:
    folders = (Path(package.__path__[0]) for package in (hybrid.codegen.cpu, hybrid.ir, hybrid.runtime.cpu))
    sources = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@contextmanager
def _parsed(text: str, target: Target) -> Iterator[Any]:
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.triple, parsed.data_layout = _triple(target), _data_layout(target)
        parsed.verify()
        yield parsed


@cache
def _data_layout(target: Target) -> str:
    return str(_machine(target).target_data)


def assembly(module: Module, target: Target) -> str:
    """Works for any target, whether or not this machine can run it."""
    with _parsed(module.text(), target) as parsed:
        return _machine(target).emit_assembly(parsed)  # type: ignore[no-any-return]


def cache_key(name: str, target: Target) -> str:
    return f"{name} {target} {_triple(target)} {llvm.llvm_version_info} {generator_digest()}"


def objects_of(modules: Iterable[Module], target: Target) -> dict[str, bytes]:
    """By symbol. While LLVM compiles one module, for which it needs no GIL, another thread writes the next."""
    objects: dict[str, bytes] = {}
    missing = []
    for module in modules:
        if code := disk.read(cache_key(module.symbol, target)):
            objects[module.symbol] = code
        else:
            missing.append(module)
    with ThreadPoolExecutor(1) as writer:
        ahead: Callable[[], str] | None = None
        for module, following in zip_longest(missing, missing[1:]):
            with _parsed((ahead or module.text)(), target) as parsed:
                machine, ahead = _machine(target), None
                with suppress(RuntimeError):  # Python starts no thread once it has begun to exit
                    ahead = writer.submit(following.text).result if following else None
                objects[module.symbol] = machine.emit_object(parsed)
            disk.write(cache_key(module.symbol, target), objects[module.symbol])
    return objects


def load(modules: Iterable[Module], target: Target) -> None:
    with lock:
        load_objects(objects_of((each for each in modules if each.symbol not in _addresses), target))


def load_objects(objects: Mapping[str, bytes]) -> None:
    """By the symbol of its module."""
    with lock:
        missing = [symbol for symbol in objects if symbol not in _addresses]
        for symbol in missing:
            _engine().add_object_file(llvm.ObjectFileRef.from_data(objects[symbol]))
        if missing:
            _engine().finalize_object()
        for symbol in missing:
            address(symbol)


def address(symbol: str) -> int:
    """Of a function in a loaded module."""
    if symbol not in _addresses:
        with lock:
            found = _engine().get_function_address(symbol)
        assert found, f"{symbol} is not loaded"
        _addresses[symbol] = found
    return _addresses[symbol]
