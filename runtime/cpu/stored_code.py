"""The machine code that a saved program carries, and the plan that goes with it.

Each module is stored under its key in the kernel cache, which covers the kernel, the target, LLVM and the
generator. So code is only ever found for exactly what this release would have compiled.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import combinations

import numpy as np

from hybrid.codegen.cpu.schedules.schedule import Module
from hybrid.codegen.cpu.targets import EXTENSIONS, ISAS, VECTOR_TARGETS, Target, generic_target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.steps import Plan
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import jit
from hybrid.runtime.cpu.backend import CPU, plan_of
from hybrid.runtime.cpu.executable import CpuExecutable, modules_of, schedules_of
from hybrid.runtime.cpu.host import host_arch, host_target, host_targets
from hybrid.runtime.cpu.native import driver_modules
from hybrid.runtime.cpu.stored_plan import read_plan, write_plan

_SMALL_PLAN_BYTES = 1 << 20


def _basic_targets() -> dict[str, Target]:
    return {target.isa: target for target in (*VECTOR_TARGETS, generic_target(host_arch()))}


def _runner(target: Target) -> tuple[Module, Target]:
    generic = generic_target(target.arch)
    return driver_modules(generic)[0], generic


def _code_name(isa: str, module: Module, target: Target) -> str:
    return f"code.{isa}.{sha256(jit.cache_key(module, target).encode()).hexdigest()}"


def _plan_name(precision: str) -> str:
    return f"plan.{precision}.{jit.generator_digest()}"


def _planned(graph: Graph, options: Options) -> Plan:
    return plan_of(lower(graph, own=CPU.passes(options)))


def native_tensors(graph: Graph, weights: Mapping[str, Array], precision: str, isas: Sequence[str]) -> dict[str, Array]:
    """All that a new process needs to start on each target. This machine need not be able to run them."""
    if not (isinstance(isas, list | tuple) and all(isa in ISAS for isa in isas)):
        raise ArgumentError(f"targets: expected a list out of {', '.join(ISAS)}, got {isas!r}")
    if not isas:
        return {}
    planned = _planned(graph, Options(precision=precision))
    code = {
        _code_name(isa, *each): np.frombuffer(jit.object_code(*each), np.uint8)
        for isa in isas
        for each in _modules(planned, _basic_targets()[isa])
    }
    plan = write_plan(planned, weights, _plan_name(precision))
    # Where rewrites change most weights, as folding batch norms does, the plan would double the file.
    plan_bytes, weight_bytes = (sum(x.nbytes for x in each.values()) for each in (plan, weights))
    return code | plan if plan_bytes < _SMALL_PLAN_BYTES + 0.6 * weight_bytes else code


def _modules(plan: Plan, basic: Target) -> Iterator[tuple[Module, Target]]:
    """Those of the basic target, and for each set of its extensions, those that come out differently."""
    yield from ((module, generic_target(basic.arch)) for module in driver_modules(generic_target(basic.arch)))
    modules = modules_of(schedules_of(plan, basic))
    yield from ((module, basic) for module in modules)
    extensions = EXTENSIONS.get(basic.isa, ())
    texts = {module.text() for module in modules} if extensions else set()
    for count in range(len(extensions), 0, -1):
        variants = [basic._replace(features=(*basic.features, *chosen)) for chosen in combinations(extensions, count)]
        changed = [(m, x) for x in variants for m in modules_of(schedules_of(plan, x)) if m.text() not in texts]
        if not changed:
            return
        yield from changed


def trusted_executable(graph: Graph, tensors: Mapping[str, Array], options: Options) -> CpuExecutable:
    """Unless `isa` is given, it is the best one that the file has code for and this CPU can run."""
    isa, precision = options.isa, options.precision
    candidates = host_targets() if isa is None else [host_target(isa)]
    chosen = next((x for x in candidates if _code_name(x.isa, *_runner(x)) in tensors), candidates[0]).isa
    missing = []

    def find(module: Module, target: Target) -> bytes | None:
        for name in (_code_name(chosen, module, each) for each in (target, _basic_targets()[target.isa])):
            if name in tensors:
                return tensors[name].tobytes()
        missing.append(module)
        return None

    options = CPU.settle(options._replace(isa=chosen))
    plan = read_plan(tensors, name) if (name := _plan_name(precision)) in tensors else _planned(graph, options)
    token = jit.stored.set(find)
    try:
        executable = CpuExecutable(plan, options)
    finally:
        jit.stored.reset(token)
    if missing or _code_name(chosen, *_runner(host_target(chosen))) not in tensors:
        held = ", ".join(each for each in ISAS if any(name.startswith(f"code.{each}.") for name in tensors))
        warnings.warn(
            f"the file has no machine code from this release of hybrid for {chosen} and {precision} on this system "
            f"(it has code for {held or 'no target'}), so its graph was compiled",
            stacklevel=4,
        )
    return executable
