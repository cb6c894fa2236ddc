"""A compiled graph, as users call it on any device."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hybrid.ir.base.dtypes import Array, as_dtype, is_integer
from hybrid.ir.base.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from hybrid.ir.base.text import Table
from hybrid.ir.graph.nodes import Graph, Port
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.base.profile import Profile
from hybrid.runtime.gpu.resident import Resident


class TensorBridge(NamedTuple):
    """How a program meets tensors, which this layer does not know."""

    is_tensor: Callable[[Any], bool]
    unwrap: Callable[[Any], Any]
    wrap: Callable[[Any], Any]


class Program(ABC):
    """Call it with arrays or tensors, by position or by name. `hybrid.compile` makes one.

    Arrays in give arrays out, and tensors give tensors. One output comes back bare, several as a tuple.
    Results belong to the caller, and any number of threads may call at once.
    A program can be copied, and pickled; unpickling compiles it again, through the kernel cache.
    """

    device: ClassVar[str]
    precision = "float32"
    _bridge: ClassVar[TensorBridge]
    _compile: ClassVar[Callable[..., Program]]  # `hybrid.compile`, which knows the devices and precisions
    _plan: Plan

    def __init__(self, graph: Graph, updates: Mapping[int, int] | None = None) -> None:
        """`updates` maps outputs to the inputs whose memory they are written into, instead of being returned."""
        self._graph = graph
        self._updates = dict(updates or {})
        for output, position in self._updates.items():
            if graph.results[output].type != graph.parameters[position].type:
                raise ShapeError(f"{graph.outputs[output]} cannot update {graph.inputs[position]}")
        self.inputs: tuple[Port, ...] = graph.inputs
        self.outputs: tuple[Port, ...] = tuple(p for n, p in enumerate(graph.outputs) if n not in self._updates)

    @property
    def kernels(self) -> tuple[Step, ...]:
        """What a call launches, in order."""
        return tuple(self._plan.steps)

    def source(self, language: str, kernel: int | None = None) -> str:
        """The generated code, "llvm" or "asm" on the CPU and "wgsl" on the GPU, of all kernels or of one by number."""
        steps = self._plan.steps
        if kernel is None:
            return self._source(language, steps)
        if not is_integer(kernel) or not -len(steps) <= kernel < len(steps):
            raise ArgumentError(f"kernel: expected None or a number below {len(steps)}, got {kernel!r}")
        return self._source(language, [steps[kernel]])

    @abstractmethod
    def _source(self, language: str, steps: Sequence[Step]) -> str: ...

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        given = self._in_order(inputs, named)
        results = self._run(self._converted(given))
        if any(map(self._bridge.is_tensor, given)):
            results = [self._bridge.wrap(result) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """Times each kernel inside real calls with these inputs."""
        return self._profile(self._converted(self._in_order(inputs, named)))

    def save(self, path: str | os.PathLike[str], *, targets: Sequence[str] | None = None) -> None:
        """Writes the graph and its weights as one file, with machine code for the instruction sets in `targets`.

        By default a CPU program stores the code of its own `isa`. The file loads on any target either way.
        """
        from hybrid.runtime import saving

        saving.save(self, path, targets)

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
        from hybrid.runtime import saving

        return saving.load(path, device, isa, threads, precision, trust)

    def __copy__(self) -> Self:
        """Code and weights never change, so a copy shares them, and keeps them alive."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        from hybrid.runtime import saving

        return saving.reduced(self)

    def _fault(self) -> str | None:
        """Why the program can no longer run, such as that its device is lost."""
        return None

    @abstractmethod
    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs for inputs of the right types, whose shapes are still to be checked."""

    @abstractmethod
    def _profile(self, inputs: Sequence[Any]) -> Profile: ...

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if not named and len(inputs) == len(self.inputs):
            return inputs
        rest = [port.name for port in self.inputs[len(inputs) :]]
        if len(inputs) > len(self.inputs) or set(rest) != set(named):
            got = [f"{len(inputs)} by position", *map(repr, named)]
            raise ArgumentError(f"expected the inputs ({', '.join(map(repr, self.inputs))}), got {', '.join(got)}")
        return [*inputs, *(named[name] for name in rest)]

    def _converted(self, given: Sequence[Any]) -> list[Any]:
        unwrap, is_tensor = self._bridge.unwrap, self._bridge.is_tensor
        return [
            self._convert(port, unwrap(x) if is_tensor(x) else x) for port, x in zip(self.inputs, given, strict=True)
        ]

    def _convert(self, port: Port, value: Any) -> Any:
        if type(value) is Resident:
            raise DeviceError(f"input {port.name!r} is on the GPU, but the program is on the CPU; move it with .cpu()")
        return host_input(port, value)

    def __repr__(self) -> str:
        signature = f"({', '.join(map(repr, self.inputs))}) -> ({', '.join(map(repr, self.outputs))})"
        return f"<Program {signature}, {len(self.kernels)} kernels on {self.device}>"

    def _repr_html_(self) -> str:
        rows = (
            (number, step.name, ", ".join(str(node.type) for node in step.reasons), step.origin.without_folders())
            for number, step in enumerate(self.kernels)
        )
        return Table((">#", "kernel", "writes", "where"), rows).html(repr(self)[1:-1])


def host_input(port: Port, value: Any) -> Array:
    """The value as an array of the port's type. Floats may be rounded; integers must stay what they are."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"input {port.name!r}: expected nested lists of equal lengths: {error}") from None
    wanted = port.dtype
    if array.dtype == wanted.numpy:
        return array
    try:
        given = as_dtype(array.dtype)
    except DTypeError:
        raise DTypeError(
            f"input {port.name!r}: expected {wanted}, got {type(value).__name__} of {array.dtype}"
        ) from None
    if array.size and not wanted.is_floating_point:
        if given.is_floating_point:
            raise DTypeError(f"input {port.name!r}: expected {wanted}, got {given}")
        if int(array.min()) < wanted.limits[0] or int(array.max()) > wanted.limits[1]:
            raise DTypeError(f"input {port.name!r}: values from {array.min()} to {array.max()} do not fit in {wanted}")
    with np.errstate(over="ignore"):
        return array.astype(wanted.numpy, order="C")
