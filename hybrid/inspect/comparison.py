"""Finds the first kernel of a program that goes wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program
from hybrid.inspect.index import Index, read, written
from hybrid.inspect.inputs import call_of, executable_of, graph_of
from hybrid.inspect.kept_run import KeptRun
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.text import Table, printable
from hybrid.ir.graph.export import names_in
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.nodes import Graph, Node, ancestors
from hybrid.ir.ops.primitives import PRIMITIVES
from hybrid.ir.plan.steps import Loop, Step, entries, flattened

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-1}


class Check(NamedTuple):
    """One buffer in a `Comparison`, as the last kernel that writes it leaves it.

    `kernel` is that kernel and `number` its number; `writers` has the numbers of all that write the `buffer`.
    `against` names what it was compared with, and is empty if the reference has no such value. `error` is the
    largest difference, over the reference's largest finite magnitude, and past the tolerance the buffer `diverges`.
    It `makes_nan` if it holds a NaN that did not come from an input or from an earlier kernel.
    """

    number: int
    kernel: Step
    buffer: str
    writers: tuple[int, ...]
    against: str
    error: float
    diverges: bool
    makes_nan: bool


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found: `checks` has a `Check` for each buffer, in the kernels' order. It prints as a table."""

    checks: tuple[Check, ...]
    tolerance: float

    @property
    def first(self) -> Check | None:
        """The first check that diverges or makes a NaN, or None if all is well."""
        return next((check for check in self.checks if check.diverges or check.makes_nan), None)

    def __repr__(self) -> str:
        rows = [
            (
                check.number,
                check.kernel.name,
                check.buffer,
                check.against or "nothing",
                f"{check.error:.1e}" if check.against else "",
                _findings(check),
            )
            for check in self.checks
        ]
        return f"{Table(('>#', 'kernel', 'buffer', 'compared with', '>error', ''), rows)}\n{printable(self._verdict())}"

    def _verdict(self) -> str:
        if (first := self.first) is None:
            largest = max((check.error for check in self.checks), default=0.0)
            return f"no kernel diverges or makes a NaN: the largest error is {largest:.1e}, within {self.tolerance:g}"
        others = f"; kernels {list(first.writers[:-1])} write parts of the same buffer" if first.writers[1:] else ""
        return f"kernel {first.number} ({first.kernel.name}, {first.kernel.origin}) first {_findings(first)}{others}"


def _findings(check: Check) -> str:
    findings = {"diverges": check.diverges, "makes a NaN": check.makes_nan}
    return " and ".join(text for text, found in findings.items() if found)


def compare(
    program: Program, /, *inputs: Any, reference: Program | None = None, tolerance: float | None = None, **named: Any
) -> Comparison:
    """Runs a program, and checks all that its kernels write against a plain interpreter of the traced graph.

    `reference` may instead be another program of the same model, for another device or precision.
    `tolerance` defaults to what suits the coarsest precision involved, and is 1e-4 for float32.
    Integers and booleans must be equal, and so must the places of NaNs and infinities.
    Without inputs it uses `example_inputs`.

    >>> program = hy.compile(lambda x: x.log(), hy.ones(2))
    >>> hy.inspect.compare(program, hy.ones(2)).first is None
    True
    >>> hy.inspect.compare(program, -hy.ones(2)).first.makes_nan
    True
    """
    precisions = [executable_of(each).options.precision for each in (program, reference) if each is not None]
    if tolerance is None:
        halves = {node.dtype.name for node in graph_of(program).all_nodes() if node.dtype.is_half}
        tolerance = max(_TOLERANCES[name] for name in (*halves, *precisions))
    if not isinstance(tolerance, int | float | np.floating) or not 0 <= tolerance < math.inf:
        raise ArgumentError(f"tolerance: expected a finite number of at least 0, got {tolerance!r}")
    arrays, dims, _ = call_of(program, inputs, named)
    run = KeptRun(program, arrays, dims)
    found = _interpreted(run) if reference is None else _computed_by(reference, run)
    errors = {buffer: (against, error) for buffer, against, error in found}
    given_nan, has_nan = _with_nan(run.given), _with_nan(run.buffers)
    steps, checks = run.index.plan.steps, []
    for buffer, writers in run.index.writers.items():
        if buffer not in run.buffers:
            continue
        against, error = errors.get(buffer, ("", 0.0))
        diverges = error > (float(tolerance) if buffer.dtype.is_floating_point else 0)
        makes_nan = buffer in has_nan - given_nan and (has_nan | given_nan).isdisjoint(_operands(run.index, buffer))
        name, last = run.index.buffer(buffer), writers[-1]
        checks.append(Check(last, steps[last], name, tuple(writers), against, error, diverges, makes_nan))
    return Comparison(tuple(sorted(checks, key=lambda check: check.number)), float(tolerance))


def _with_nan(buffers: Mapping[Node, Array]) -> set[Node]:
    return {node for node, value in buffers.items() if node.dtype.is_floating_point and np.isnan(value).any()}


def _operands(index: Index, buffer: Node) -> set[Node]:
    """What the buffer is computed from. A loop feeds on its own results, so it counts as one kernel."""
    makers = {index.plan.steps[number] for number in index.writers[buffer]}
    for loop in (entry for entry in entries(index.plan.schedule) if isinstance(entry, Loop)):
        if not makers.isdisjoint(steps := flattened(loop.body)):
            makers.update(steps)
    return {each for step in makers for each in read(step)} - {each for step in makers for each in written(step)}


def _interpreted(run: KeptRun) -> list[tuple[Node, str, float]]:
    """Compares as the interpreter goes, so that it need not keep its values. In a loop, the last iteration counts."""
    actual, index = run.traced_values(), run.index
    errors: dict[Node, tuple[str, float]] = {}

    def check(node: Node, value: Array) -> None:
        errors.update({buffer: (index.operation(node), _error(got, value)) for buffer, got in actual.get(node, ())})

    interpret(run.graph, run.arrays, run.dims, check)
    # What only the rewrites made, such as a padded copy, is checked against its own kernel's operations.
    known = run.buffers | run.given
    for buffer in run.temporaries:
        if buffer not in errors and not any(index.around[index.plan.steps[n]] for n in index.writers[buffer]):
            operands = ancestors(buffer.inputs, stop=known.__contains__)
            loaded = tuple(node for node in operands if node in known)
            computed = [*(node for node in operands if node not in known), buffer]
            if all(node.op in PRIMITIVES and node.dims <= run.dims.keys() for node in computed):
                own = Graph(loaded, (buffer,), ("",), (*loaded, *computed))
                (value,) = interpret(own, [known[node] for node in loaded], run.dims)
                errors[buffer] = "its own operations", _error(run.buffers[buffer], value)
    return [(buffer, *found) for buffer, found in errors.items()]


def _computed_by(reference: Program, run: KeptRun) -> Iterator[tuple[Node, str, float]]:
    if _structure(graph_of(reference)) != _structure(run.graph):
        raise ArgumentError("reference: expected a program of the same model, but the two traced graphs differ")
    other = KeptRun(reference, run.arrays, run.dims)
    expected = {other.index.names[node]: pairs[0][1] for node, pairs in other.traced_values().items()}
    for node, pairs in run.traced_values().items():
        for buffer, got in pairs if (name := run.index.names[node]) in expected else ():
            yield buffer, run.index.operation(node), _error(got, expected[name])


def _structure(graph: Graph) -> list[object]:
    names = names_in(graph)
    return [(node.op, node.type, [names[operand] for operand in node.inputs]) for node in names]


@np.errstate(all="ignore")
def _error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return math.inf
    differs = actual != expected
    if not differs.any():
        return 0.0
    if not as_dtype(expected.dtype).is_floating_point:  # float64 may not tell large integers apart
        gap = np.abs(actual[differs].astype(float) - expected[differs].astype(float)).max()
        return float(max(gap, 1) / max(np.abs(expected.astype(float)).max(), 1))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return math.inf
    gap = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return float(gap and gap / np.abs(expected[finite]).max())
