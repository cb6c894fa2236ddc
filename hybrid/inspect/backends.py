"""What inspection needs from the inside of a program, which differs from device to device."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.program import Program


class Memory(NamedTuple):
    """For one set of sizes, in bytes."""

    weights: int
    arena: int
    places: Mapping[Node, tuple[int, int]]  # each temporary's offset and size


class Backend(Protocol):
    def options(self) -> dict[str, Any]:
        """The arguments of `compile` that make a program like this one."""

    def lower(self, after_pass: Callable[[str, Graph], None]) -> None:
        """Repeats the program's passes."""

    def code(self, step: Step) -> dict[str, list[str]]:
        """By language, the step's own code and then the code that it calls."""

    def memory(self, dims: Mapping[str, int]) -> Memory: ...

    def run(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        """Runs the program's own kernels and weights under a plan that differs from its own in the outputs alone."""


def backend_of(program: Program) -> Backend:
    backend: Backend = importlib.import_module(f"hybrid.inspect.on_{program.device}").Inside(program)
    return backend
