"""A compiled graph, as users call it on any device."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from hybrid.compiler.state import ProgramState
from hybrid.compiler.strings import Vocabulary, as_called
from hybrid.compiler.tensor_side import tensor_side
from hybrid.core.nests import NESTS, nests_in
from hybrid.core.tensor_base import is_tensor
from hybrid.core.torch_tensors import as_array, as_torch, is_torch_tensor
from hybrid.ir.base.dtypes import Array, is_integer
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.text import Table
from hybrid.ir.base.types import type_of
from hybrid.ir.graph.interface import Labels
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.runtime import loading
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.gpu.resident import Resident
from hybrid.runtime.kept_programs import LateGraph, compiled_or_found, outline

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph
    from hybrid.ir.plan.steps import Step
    from hybrid.runtime.base.profile import Profile
    from hybrid.runtime.export.folder import Exported


class Program:
    """A compiled model, which `hybrid.compile` makes. Call it with arrays or tensors, by position or by name.

    Arrays in give arrays out, and tensors give tensors, ours or PyTorch's. One output comes back bare, several as a
    tuple. A program of a PyTorch model takes and gives the nests that the model does.
    Results belong to the caller, and any number of threads may call at once.
    The buffers that the model changes are the program's `state`; calls that share state take turns.
    A program can be copied, and pickled; unpickling compiles it again, through the kernel cache.
    `inputs` and `outputs` describe its ports; `device`, `isa`, `threads` and `precision` say how it was compiled.
    """

    def __init__(
        self, graph: Graph | LateGraph, executable: Executable, state: Mapping[str, Array] | None = None
    ) -> None:
        self._source, self._executable = graph, executable
        self.device, self.isa, self.threads, self.precision = executable.options
        self._ports, outputs, interface, self._initial = outline(graph)
        self._interface = interface
        self.inputs, self.outputs = as_called(self._ports, interface), as_called(outputs, interface)
        self._vocabulary = Vocabulary(interface, self._ports, outputs) if interface.string_ports else None
        self._nests = nests_in(interface.metadata, *([port.name for port in each] for each in (self._ports, outputs)))
        self._hold(state or self._initial)

    @property
    def _graph(self) -> Graph:
        return self._source() if isinstance(self._source, LateGraph) else self._source

    def _hold(self, values: Mapping[str, Array]) -> None:
        self._state = ProgramState(values, self.device == "gpu")
        self._run_directly = None if values else self._executable.run_directly
        if self._vocabulary and self._run_directly:
            self._run_directly = partial(self._vocabulary.attempt, self._run_directly)

    def _attempt(self) -> Callable[..., Any]:
        """What a call tries first. It gives None, and nothing ran, unless the inputs need no conversion."""
        return self._run_directly or self._run_directly_with_state

    @property
    def metadata(self) -> dict[str, str]:
        """The keys and values that the model's ONNX file came with."""
        return {key: text for key, text in self._interface.metadata.items() if key != NESTS}

    @property
    def labels(self) -> dict[str, Labels]:
        """For each input or output that is a map in the model's ONNX file, the key of each column."""
        return dict(self._interface.labels)

    @property
    def state(self) -> ProgramState:
        """The buffers that calls change, by name. Assign to one entry, or a mapping of all to `state` itself."""
        return self._state

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        if isinstance(values, Mapping) and (missing := [name for name in self._state if name not in values]):
            raise ArgumentError(f"the state lacks {missing}; program.state.update sets only some")
        self._state.update(values)

    def reset(self) -> None:
        """Puts the state back to what the model had when it was traced."""
        self._state.update(self._initial)

    def spawn(self) -> Self:
        """A program for another stream: the same code and weights, the initial state, and other random numbers."""
        from hybrid.core.generator import KEY_TYPE, new_key

        values = dict(self._initial)
        if RANDOM_KEY in values and type_of(values[RANDOM_KEY]) == KEY_TYPE:
            values[RANDOM_KEY] = new_key()
        return self._with(values)

    def _with(self, values: Mapping[str, Array]) -> Self:
        """Code and weights never change, so the two share them, and each keeps them alive."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._hold(values)
        return twin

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
        if self._nests:
            results = self._results(self._in_order(inputs, named))
            return self._nests.nested({port.name: x for port, x in zip(self.outputs, results, strict=True)})
        if not named and (result := (self._run_directly or self._run_directly_with_state)(*inputs)) is not None:
            return result
        results = self._results(self._in_order(inputs, named))
        return results[0] if len(results) == 1 else tuple(results)

    def _results(self, given: Sequence[Any]) -> Sequence[Any]:
        values, new_strings = self._converted(given)
        results = self._executable.run(values) if self._run_directly else self._run_with_state(values)
        if self._vocabulary:
            on_host = [tensor_side().as_tensor(x).cpu().numpy() if type(x) is Resident else x for x in results]
            results = self._vocabulary.spelled(on_host, new_strings)
        elif any(map(is_tensor, given)):
            results = [tensor_side().as_tensor(result) for result in results]
        elif any(map(is_torch_tensor, given)):
            results = [as_torch(result) for result in results]
        return results

    def _run_directly_with_state(self, *inputs: Any) -> Any:
        if len(inputs) != len(self.inputs) or tensor_side().active_trace.get() or self._vocabulary:
            return None
        with (state := self._state)._lock:
            return self._executable.run_directly(*inputs, *state._values.values())

    def _run_with_state(self, values: list[Any]) -> list[Any]:
        tensor_side().note_effect("calling a program with state")
        with (state := self._state)._lock:
            return self._executable.run([*values, *state._values.values()])

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Times each kernel inside real calls with these inputs. The state stays as it is."""
        values, _ = self._converted(self._in_order(inputs, named))
        with (state := self._state)._lock:
            return self._executable.profile([*values, *state._values.values()])

    def save(self, path: str | os.PathLike[str], *, targets: Sequence[str] | None = None) -> None:
        """Writes the graph, weights and state as one file, with machine code for the instruction sets in `targets`.

        By default a CPU program stores the code of its own `isa`. The file loads on any target either way.

        >>> hy.compile(hy.neg, hy.ones(2)).save("model.hyb")
        >>> hy.Program.load("model.hyb")([1.0, 2.0]).tolist()
        [-1.0, -2.0]
        """
        from hybrid.runtime import saving

        saving.save(self._graph, self._executable.options, path, targets, self._state.copy())

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | None = None,
        target: str | None = None,
        isa: str | Sequence[str] | None = None,
        embed: bool = False,
    ) -> Exported:
        """Writes the program as a C library that needs no Python, with a header, its weights and an example.

        `name`, by default the folder's, starts the names of the files and functions. `target` is "linux-x86_64",
        "linux-aarch64", "windows-x86_64" or "macos-arm64", by default this machine. When it is opened, the library
        picks among the instruction sets in `isa`, by default all that the target's CPUs may have. `embed` puts the
        weights inside it. The result has the `name`, the `target`, the `variants` of the code, and the `files`.
        """
        from hybrid.runtime.export.folder import Exportable, export

        parts = Exportable(self._graph, self._executable.options, self.inputs, self.outputs, self._state.copy())
        return export(parts, folder, name, target, isa, embed)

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
        return Program(*loading.load(path, device, isa, threads, precision, trust))

    def __copy__(self) -> Self:
        return self._with(self._state.copy())

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code belongs to one process, and what is this machine's default is left to the one that unpickles."""
        options = self._executable.options
        if self.device == "cpu":
            from hybrid.runtime.cpu.host import default_threads, host_target

            isa = None if self.isa == host_target(None).isa else self.isa
            options = options._replace(isa=isa, threads=None if self.threads == default_threads() else self.threads)
        return compiled, (self._graph, options, self._state.copy())

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if self._nests and (ports := self._nests.flattened(inputs, named)) is not None:
            return [ports[port.name] for port in self.inputs]
        if not named and len(inputs) == len(self.inputs):
            return inputs
        rest = [port.name for port in self.inputs[len(inputs) :]]
        if len(inputs) > len(self.inputs) or set(rest) != set(named):
            got = [f"{len(inputs)} by position", *map(repr, named)]
            raise ArgumentError(f"expected the inputs ({', '.join(map(repr, self.inputs))}), got {', '.join(got)}")
        return [*inputs, *(named[name] for name in rest)]

    def _converted(self, given: Sequence[Any]) -> tuple[list[Any], list[str]]:
        """The inputs of the executable, and the strings among them that the model does not know."""
        values = [
            tensor_side().value_of(x) if is_tensor(x) else as_array(x) if is_torch_tensor(x) else x for x in given
        ]
        values, new_strings = self._vocabulary.numbered(values) if self._vocabulary else (values, [])
        return list(map(self._executable.accept, self._ports, values)), new_strings

    def __repr__(self) -> str:
        signature = f"({', '.join(map(repr, self.inputs))}) -> ({', '.join(map(repr, self.outputs))})"
        return f"<Program {signature}, {len(self.kernels)} kernels on {self.device}>"

    def _repr_html_(self) -> str:
        rows = (
            (number, step.name, ", ".join(str(node.type) for node in step.reasons), step.origin.without_folders())
            for number, step in enumerate(self.kernels)
        )
        return Table((">#", "kernel", "writes", "where"), rows).html(repr(self)[1:-1])


def parts_of(program: Program) -> tuple[Graph, Executable]:
    """For the tools that look inside a program: the graph as traced, and what the compiler made of it."""
    return program._graph, program._executable


def without_nests(program: Program) -> Program:
    """For the tools that call a program port by port. It shares all else, the state too."""
    if not program._nests:
        return program
    twin = object.__new__(type(program))
    vars(twin).update(vars(program), _nests=None)
    return twin


def compiled(graph: Graph, options: Options, state: Mapping[str, Array] | None = None) -> Program:
    """The program for a graph, on "cpu" or "gpu"."""
    return Program(*compiled_or_found(graph, options), state)
