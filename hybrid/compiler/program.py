"""A compiled graph, as users call it on any device."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from hybrid.core import dispatch
from hybrid.core.capture import active_trace
from hybrid.core.storage import Storage
from hybrid.ir.base.dtypes import is_integer
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.text import Table
from hybrid.ir.graph.nodes import Graph, Port
from hybrid.ir.plan.steps import Step
from hybrid.runtime import saving
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.base.profile import Profile
from hybrid.runtime.gpu.resident import Resident
from hybrid.runtime.pipeline import compile_graph


class Program:
    """Call it with arrays or tensors, by position or by name. `hybrid.compile` makes one.

    Arrays in give arrays out, and tensors give tensors. One output comes back bare, several as a tuple.
    Results belong to the caller, and any number of threads may call at once.
    A program can be copied, and pickled; unpickling compiles it again, through the kernel cache.
    """

    def __init__(self, graph: Graph, executable: Executable) -> None:
        self._graph, self._executable, self._run_directly = graph, executable, executable.run_directly
        self.device, self.isa, self.threads, self.precision = executable.options
        states = {state.output for state in graph.states}
        self.inputs: tuple[Port, ...] = graph.inputs
        self.outputs: tuple[Port, ...] = tuple(port for n, port in enumerate(graph.outputs) if n not in states)

    @property
    def kernels(self) -> tuple[Step, ...]:
        """What a call launches, in order."""
        return tuple(self._executable.plan.steps)

    def source(self, language: str, kernel: int | None = None) -> str:
        """The generated code, "llvm" or "asm" on the CPU and "wgsl" on the GPU, of all kernels or of one by number."""
        steps = self.kernels
        if kernel is None:
            return self._executable.source(language, steps)
        if not is_integer(kernel) or not -len(steps) <= kernel < len(steps):
            raise ArgumentError(f"kernel: expected None or a number below {len(steps)}, got {kernel!r}")
        return self._executable.source(language, [steps[kernel]])

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if not named and (result := self._run_directly(*inputs)) is not None:
            return result
        given = self._in_order(inputs, named)
        results = self._executable.run(self._converted(given))
        if any(map(dispatch.is_tensor, given)):
            results = [_as_tensor(result) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Times each kernel inside real calls with these inputs."""
        return self._executable.profile(self._converted(self._in_order(inputs, named)))

    def save(self, path: str | os.PathLike[str], *, targets: Sequence[str] | None = None) -> None:
        """Writes the graph and its weights as one file, with machine code for the instruction sets in `targets`.

        By default a CPU program stores the code of its own `isa`. The file loads on any target either way.
        """
        saving.save(self._graph, self._executable.options, path, targets)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        device: str | None = None,
        isa: str | None = None,
        threads: int | None = None,
        precision: str | None = None,
        trust: bool = False,
    ) -> Program:
        """Compiles a file that `save` wrote, by default for the device and precision that it was saved with.

        On another device, the precision defaults to "float32".
        With `trust=True` the file's machine code runs instead, if it fits this CPU and this release. That code
        can do whatever the process can, so trust only a file of your own.
        """
        return Program(*saving.load(path, device, isa, threads, precision, trust))

    def __copy__(self) -> Self:
        """Code and weights never change, so a copy shares them, and keeps them alive."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code belongs to one process, and what is this machine's default is left to the one that unpickles."""
        options = self._executable.options
        if self.device == "cpu":
            from hybrid.runtime.cpu.host import default_threads, host_target

            isa = None if self.isa == host_target(None).isa else self.isa
            options = options._replace(isa=isa, threads=None if self.threads == default_threads() else self.threads)
        return compiled, (self._graph, options)

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if not named and len(inputs) == len(self.inputs):
            return inputs
        rest = [port.name for port in self.inputs[len(inputs) :]]
        if len(inputs) > len(self.inputs) or set(rest) != set(named):
            got = [f"{len(inputs)} by position", *map(repr, named)]
            raise ArgumentError(f"expected the inputs ({', '.join(map(repr, self.inputs))}), got {', '.join(got)}")
        return [*inputs, *(named[name] for name in rest)]

    def _converted(self, given: Sequence[Any]) -> list[Any]:
        values = (_value_of(x) if dispatch.is_tensor(x) else x for x in given)
        return list(map(self._executable.accept, self.inputs, values))

    def __repr__(self) -> str:
        signature = f"({', '.join(map(repr, self.inputs))}) -> ({', '.join(map(repr, self.outputs))})"
        return f"<Program {signature}, {len(self.kernels)} kernels on {self.device}>"

    def _repr_html_(self) -> str:
        rows = (
            (number, step.name, ", ".join(str(node.type) for node in step.reasons), step.origin.without_folders())
            for number, step in enumerate(self.kernels)
        )
        return Table((">#", "kernel", "writes", "where"), rows).html(repr(self)[1:-1])


def compiled(graph: Graph, options: Options) -> Program:
    """The program for a graph, on "cpu" or "gpu"."""
    return Program(graph, compile_graph(graph, options))


def _value_of(tensor: Any) -> Any:
    if active_trace.get() is None:
        return dispatch.value_of(tensor)
    refusal = "a compiled program cannot be traced; call the model that it was made from"
    return dispatch.revealed(tensor, dispatch.value_of, refusal)


def _as_tensor(value: Any) -> Any:
    if type(value) is Resident:
        return dispatch.over(Storage(value, value.type), value.type)
    return dispatch.from_array(value)
