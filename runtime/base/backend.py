"""What a device gives the compile pipeline, and the artifact that comes out of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from hybrid.ir.base.dtypes import Array
    from hybrid.ir.graph.nodes import Graph, Node
    from hybrid.ir.graph.ports import Port
    from hybrid.ir.passes.lowering import Pass
    from hybrid.ir.plan.steps import Plan, Step
    from hybrid.runtime.base.profile import Profile


class Options(NamedTuple):
    """The settings of `hybrid.compile`. A back end fills in those that are None, if it has them."""

    device: str = "cpu"
    isa: str | None = None
    threads: int | None = None
    precision: str = "float32"

    def given(self) -> dict[str, Any]:
        """As keyword arguments."""
        return {name: value for name, value in self._asdict().items() if value is not None}


class Memory(NamedTuple):
    """For one set of sizes, in bytes."""

    weights: int
    arena: int
    places: Mapping[Node, tuple[int, int]]  # each temporary's offset and size


class Executable(ABC):
    """A plan with its code and weights. Running, saving and inspecting all go through it."""

    options: Options
    plan: Plan
    passes: Sequence[tuple[str, int, int]] = ()  # each one that ran for it, with the nodes before and after

    @abstractmethod
    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs but for state, which changes in place. The inputs have the right types, and any shapes."""

    def run_directly(self, *inputs: Any) -> Any:
        """A user's result, if the inputs are plain arrays that need no conversion. Otherwise None, and nothing ran."""
        return None

    @abstractmethod
    def accept(self, port: Port, value: Any) -> Any:
        """A user's value, or what a tensor holds, as an input of `run`."""

    @abstractmethod
    def profile(self, inputs: Sequence[Any]) -> Profile:
        """Times each kernel inside real calls, which leave state as it is."""

    @abstractmethod
    def source(self, language: str, steps: Sequence[Step]) -> str:
        """The generated code of some kernels."""

    @abstractmethod
    def code(self, step: Step) -> dict[str, list[str]]:
        """By language, the step's own code and then the code that it calls."""

    @abstractmethod
    def memory(self, dims: Mapping[str, int]) -> Memory:
        """Where the temporaries lie in a call with these dimensions."""

    @abstractmethod
    def run_plan(self, plan: Plan, inputs: Sequence[Array], dims: Mapping[str, int]) -> list[Array]:
        """Runs its own kernels and weights under a plan that differs from its own in the outputs alone."""

    def fault(self) -> str | None:
        """Why no call can succeed any more, such as that the device is lost."""
        return None


class Backend(NamedTuple):
    """A device's part of the pipeline."""

    settle: Callable[[Options], Options]  # checks the options, and fills in the defaults
    passes: Callable[[Options], Mapping[str, Pass]]  # they run after the shared ones
    build: Callable[[Graph, Options], Executable]  # plans a lowered graph within the device's limits, and compiles it
    hold: Callable[[Graph, Options], Graph] = lambda graph, options: graph  # see `pipeline.held_graph`
