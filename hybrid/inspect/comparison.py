"""Finds the first kernel of a program that goes wrong."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.compiling import compile
from hybrid.compiler.program import Program
from hybrid.inspect.index import Index, read, written
from hybrid.inspect.inputs import arrays_for, check_is_program, concrete
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.base.text import Table, printable
from hybrid.ir.base.types import inverse_order
from hybrid.ir.graph.interpreter import interpret, run_operation, walk
from hybrid.ir.graph.nodes import Graph, Node, ancestors, map_sizes
from hybrid.ir.graph.provenance import REORDERINGS
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.ir.plan.steps import Step, flattened
from hybrid.runtime.gpu.precision import HalfOverflow

_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-1}


class Check(NamedTuple):
    """One buffer, as the last kernel that writes it leaves it."""

    number: int  # of that kernel
    kernel: Step
    buffer: str
    writers: tuple[int, ...]  # several if it is put together from parts
    against: str  # what it was compared with; empty if the reference has nothing like it
    error: float  # the largest difference, over the reference's largest finite magnitude
    diverges: bool
    makes_nan: bool  # it holds a NaN, and nothing that its kernels read from earlier ones or the inputs does


@dataclass(frozen=True, repr=False)
class Comparison:
    """`checks` are in the order of the kernels."""

    checks: tuple[Check, ...]
    tolerance: float

    @property
    def first(self) -> Check | None:
        """The first that diverges or makes a NaN."""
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
    """Runs the program's own kernels, and checks all that they write against the reference interpreter.

    `reference` may instead be another program of the same model, for another target or precision.
    `tolerance` defaults to what suits the coarsest precision involved, and is 1e-4 for float32.
    Integers and booleans must be equal, and so must the places of NaNs and infinities.
    """
    programs = [program] if reference is None else [program, reference]
    for each in programs:
        check_is_program(each)
    if tolerance is None:
        halves = {node.dtype.name for node in program._graph.nodes if node.dtype.is_half}
        tolerance = max(_TOLERANCES[name] for name in (*halves, *(each.precision for each in programs)))
    if not isinstance(tolerance, int | float | np.floating) or not 0 <= tolerance < math.inf:
        raise ArgumentError(f"tolerance: expected a finite number of at least 0, got {tolerance!r}")
    arrays, dims = arrays_for(program, inputs, named)
    run = _Run(program, arrays, dims)
    found = _interpreted(run) if reference is None else _computed_by(reference, run)
    errors = {buffer: (against, error) for buffer, against, error in found}
    has_nan = {node for node, value in run.buffers.items() if node.dtype.is_floating_point and np.isnan(value).any()}
    steps, checks = run.index.plan.steps, []
    for buffer, writers in run.index.writers.items():
        against, error = errors.get(buffer, ("", 0.0))
        diverges = error > (float(tolerance) if buffer.dtype.is_floating_point else 0)
        makes_nan = buffer in has_nan and has_nan.isdisjoint(_operands(run.index, buffer))
        name, last = run.index.buffer(buffer), writers[-1]
        checks.append(Check(last, steps[last], name, tuple(writers), against, error, diverges, makes_nan))
    return Comparison(tuple(sorted(checks, key=lambda check: check.number)), float(tolerance))


def _operands(index: Index, buffer: Node) -> set[Node]:
    """What the buffer is computed from. A loop feeds on its own results, so it counts as one kernel."""
    makers = [index.plan.steps[number] for number in index.writers[buffer]]
    if buffer.op == "history":
        loops = (flattened((entry,)) for entry in index.plan.schedule)
        makers = [step for steps in loops if not set(steps).isdisjoint(makers) for step in steps]
    return {each for step in makers for each in read(step)} - {each for step in makers for each in written(step)}


class _Run:
    """One call in which no buffer is overwritten."""

    def __init__(self, program: Program, arrays: Sequence[Array], dims: Mapping[str, int]) -> None:
        self.graph, self.arrays, self.dims = program._graph, arrays, dims
        if self.graph.states:  # state that is updated in place would be lost to the reference
            program = compile(replace(self.graph, states=()), **program._executable.options.given())
        self.index, plan = Index(program), program._executable.plan
        kept = replace(plan, outputs=(*plan.outputs, *plan.lifetimes))
        self.buffers = dict(zip(kept.outputs, program._executable.run_plan(kept, arrays, dims), strict=True))
        # From an ordinary call, so that a fault in the sharing of memory shows too.
        with suppress(HalfOverflow):
            self.buffers.update(zip(plan.outputs, program._executable.run(arrays), strict=True))
        self.buffers.update(zip(plan.inputs, arrays, strict=False))

    def traced_values(self) -> dict[int, list[tuple[Node, Array]]]:
        """By a traced node's number, the buffers that hold its value, each laid out as that node is."""
        plan, found = self.index.plan, defaultdict(list)
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        for buffer, result in zip(plan.outputs, self.graph.results, strict=True):
            found[numbers[result]].append((buffer, self.buffers[buffer]))
        for buffer in plan.lifetimes:
            node, value = buffer, self.buffers[buffer]
            if node.op == "history":  # its last entry is the state before the loop
                value = value[:-1]
            while node.op in REORDERINGS or (node.op == "cast" and _only_rounds(node)):
                if node.op == "permute":
                    value = value.transpose(inverse_order(node.attrs["order"]))
                node = node.inputs[0]
                value = value.reshape(concrete(node.shape, self.dims))
            if node.lineage and node.lineage.equals in numbers:
                for view in node.lineage.after:
                    value = _apply(view, [value], self.dims)
                found[numbers[node.lineage.equals]].append((buffer, value))
        return found


def _only_rounds(cast: Node) -> bool:
    """A cast that a lower precision added, and the model knows nothing of."""
    between_floats = cast.dtype.is_floating_point and cast.inputs[0].dtype.is_floating_point
    return between_floats and (cast.lineage is None or cast.lineage.equals is None)


def _apply(node: Node, operands: Sequence[Array], dims: Mapping[str, int]) -> Array:
    attrs = {key: map_sizes(value, lambda size: evaluate(size, dims)) for key, value in node.attrs.items()}
    return run_operation(node.op, operands, attrs)


def _interpreted(run: _Run) -> list[tuple[Node, str, float]]:
    """Compares as the interpreter goes, so that it need not keep its values."""
    actual, numbers = run.traced_values(), {node: number for number, node in enumerate(run.graph.nodes)}
    errors: list[tuple[Node, str, float]] = []

    def check(node: Node, value: Array) -> Array:
        number = numbers[node]
        errors.extend((buffer, f"%{number} {node.op}", _error(got, value)) for buffer, got in actual.get(number, ()))
        return value

    inputs = [check(*pair) for pair in zip(run.graph.parameters, run.arrays, strict=True)]
    walk(run.graph, inputs, lambda node, operands: check(node, _apply(node, operands, run.dims)))
    # What only the rewrites made, such as a padded copy, is checked against its own kernel's operations.
    checked, plan = {buffer for buffer, *_ in errors}, run.index.plan
    outside_loops = {entry for entry in plan.schedule if isinstance(entry, Step)}
    for buffer in plan.lifetimes:
        if buffer not in checked and outside_loops.issuperset(plan.steps[n] for n in run.index.writers[buffer]):
            operands = ancestors(buffer.inputs, stop=run.buffers.__contains__)
            loaded = tuple(node for node in operands if node in run.buffers)
            computed = [*(node for node in operands if node not in run.buffers), buffer]
            if all(node.op in OPERATIONS for node in computed):
                own = Graph(loaded, (buffer,), ("",), (*loaded, *computed))
                (value,) = interpret(own, [run.buffers[node] for node in loaded], run.dims)
                errors.append((buffer, "its own operations", _error(run.buffers[buffer], value)))
    return errors


def _computed_by(reference: Program, run: _Run) -> Iterator[tuple[Node, str, float]]:
    if _structure(reference._graph) != _structure(run.graph):
        raise ArgumentError("reference: expected a program of the same model, but the two traced graphs differ")
    expected = _Run(reference, run.arrays, run.dims).traced_values()
    for number, pairs in run.traced_values().items():
        for buffer, got in pairs if number in expected else ():
            yield buffer, f"%{number} {run.graph.nodes[number].op}", _error(got, expected[number][0][1])


def _structure(graph: Graph) -> list[object]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    return [(node.op, node.type, [numbers[operand] for operand in node.inputs]) for node in graph.nodes]


@np.errstate(all="ignore")
def _error(actual: Array, expected: Array) -> float:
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
