"""The inside of a CPU program."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybrid.inspect.backends import Backend, Memory
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.cpu import jit
from hybrid.runtime.cpu.executable import modules_of
from hybrid.runtime.cpu.memory import plan_arena
from hybrid.runtime.cpu.program import CpuProgram


class Inside(Backend):
    def __init__(self, program: CpuProgram) -> None:
        self.program = program
        self._code: dict[str, tuple[str, str]] = {}

    def options(self) -> dict[str, Any]:
        return {name: getattr(self.program, name) for name in ("device", "isa", "threads", "precision")}

    def lower(self, after_pass: Callable[[str, Graph], None]) -> None:
        lower(self.program._graph, after_pass, self.program.precision)

    def code(self, step: Step) -> dict[str, list[str]]:
        modules = modules_of({step: self.program._executable.schedules[step]})
        for module in modules:
            if module.symbol not in self._code:
                self._code[module.symbol] = module.text(), jit.assembly(module, self.program._target)
        llvm, assembly = zip(*(self._code[module.symbol] for module in modules), strict=True)
        return {"llvm": list(llvm), "asm": list(assembly)}

    def memory(self, dims: Mapping[str, int]) -> Memory:
        lifetimes = self.program._plan.lifetimes
        sizes = {node: evaluate(node.type.nbytes, dims) for node in lifetimes}
        offsets, arena = plan_arena(lifetimes, sizes)
        packed, addresses = self.program._executable._weights, self.program._executable._constants
        block = range(packed.ctypes.data, packed.ctypes.data + packed.nbytes)
        tables = {step.buffers[slot] for (step, slot), address in addresses.items() if address not in block}
        weights = packed.nbytes + sum(node.attrs["value"].nbytes for node in tables)  # large tables stay in place
        return Memory(weights, arena, {node: (offsets[node], sizes[node]) for node in lifetimes})

    def run(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        executable = copy.copy(self.program._executable)
        executable.plan = plan
        return self.program._run(inputs, executable.bind(dims))
