"""The machine code that a saved program carries.

Each module is stored under its key in the kernel cache, which covers the kernel, the target, LLVM and the
generator. So code is only ever found for exactly what this release would have compiled.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256

from hybrid.codegen.cpu.schedule import Module
from hybrid.codegen.cpu.targets import ISAS, VECTOR_TARGETS, Target, generic_target
from hybrid.ir.errors import ArgumentError
from hybrid.runtime.cpu import jit, pool
from hybrid.runtime.cpu.executable import modules_of, schedules_of
from hybrid.runtime.cpu.host import host_arch, host_target, host_targets
from hybrid.runtime.cpu.program import CpuProgram
from hybrid.runtime.program import Program


def _name(isa: str, key: str) -> str:
    return f"{isa}.{sha256(key.encode()).hexdigest()}"


def _runner(target: Target) -> tuple[Module, Target]:
    generic = generic_target(target.arch)
    return pool.RUNNER._replace(target=generic), generic


def code_of(program: Program, isas: Sequence[str] | None) -> dict[str, bytes]:
    """All that a new process needs to run the program on each target. This machine need not be able to run them."""
    assert isinstance(program, CpuProgram)
    if isas is not None and not (isinstance(isas, list | tuple) and all(isa in ISAS for isa in isas)):
        raise ArgumentError(f"targets: expected a list out of {', '.join(ISAS)}, got {isas!r}")
    code = {}
    for target in (*VECTOR_TARGETS, generic_target(host_arch())):
        if target.isa in ([program.isa] if isas is None else isas):
            modules = [(module, target) for module in modules_of(schedules_of(program._plan, target))]
            for each in (_runner(target), *modules):
                code[_name(target.isa, jit.cache_key(*each))] = jit.object_code(*each)
    return code


@contextmanager
def trusting(code: Mapping[str, bytes], isa: str | None) -> Iterator[str | None]:
    """Inside, programs take their code from `code`. Gives the best of its targets that runs here, or else `isa`."""
    candidates = host_targets() if isa is None else [host_target(isa)]
    usable = (each.isa for each in candidates if _name(each.isa, jit.cache_key(*_runner(each))) in code)
    if (chosen := next(usable, None)) is None:
        held = ", ".join(each for each in ISAS if any(name.startswith(f"{each}.") for name in code)) or "no target"
        warnings.warn(
            f"the file has no machine code that this release of hybrid made for {candidates[0].isa} on this system "
            f"(it has code for {held}), so its graph is compiled",
            stacklevel=5,
        )
        yield isa
        return
    token = jit.stored.set(lambda key: code.get(_name(chosen, key)))
    try:
        yield chosen
    finally:
        jit.stored.reset(token)
