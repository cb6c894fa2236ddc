"""One run of a step's program, with each result on the device where eager mode would have left it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hybrid.compiler.program import Program
from hybrid.compiler.steps.outlines import Outline, Work
from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.base.backend import Options
from hybrid.runtime.base.profile import Profile
from hybrid.runtime.gpu.transfers import placed
from hybrid.runtime.pipeline import compile_graph


def compiled(work: Work, isa: str | None, threads: int | None) -> Program:
    """The program for a step's graph, on the device that its tensors are on."""
    if work.on_gpu and (isa, threads) != (None, None):
        raise ArgumentError("isa and threads are settings of the CPU, but this step's tensors are on the GPU")
    graph, options = work.graph, Options("gpu" if work.on_gpu else "cpu", isa, threads)
    return Program(graph, compile_graph(graph, options))


class Launch:
    """A program, with the numbers that it takes after the inputs of its outline."""

    def __init__(self, outline: Outline, numbers: Sequence[Any]) -> None:
        self._outline, self._executable = outline, outline.family.program._executable
        self._numbers = [outline.as_array(position, numbers[position]) for position in outline.family.varying]
        self._numbers += outline.family.loose

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """The results. The inputs that the outline updates change in place."""
        if not self._outline.on_gpu:
            return self._executable.run(inputs + self._numbers)
        # State on the CPU, such as a counter, goes to the GPU for the run and comes back.
        hosts = {self._outline.inputs.index(old) for old, _ in self._outline.updates if not old.on_gpu}
        given = [placed(x, True) if number in hosts else x for number, x in enumerate(inputs)]
        results = self._executable.run(given + self._numbers)
        for number in hosts:
            np.copyto(inputs[number], placed(given[number], False))
        return [placed(x, bool(at.on_gpu)) for x, at in zip(results, self._outline.results, strict=True)]

    def profile(self, inputs: list[Any]) -> Profile:
        """Times the kernels, on copies of the state."""
        return self._executable.profile(inputs + self._numbers)


Launcher: TypeAlias = Callable[[Launch, list[Any]], list[Any]]
