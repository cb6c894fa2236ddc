"""Finds the first kernel of a program that goes wrong."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hybrid.compiler.program import Program
from hybrid.inspect.index import Index, read, written
from hybrid.inspect.inputs import arrays_for, executable_of, graph_of
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.sizes import Shape, evaluate
from hybrid.ir.base.text import Table, printable
from hybrid.ir.base.types import Several, inverse_order
from hybrid.ir.graph.export import names_in
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.nodes import Graph, Node, ancestors, dims_in
from hybrid.ir.graph.provenance import REORDERINGS
from hybrid.ir.ops.primitives import PRIMITIVES
from hybrid.ir.plan.steps import Loop, Step, entries, flattened
from hybrid.runtime.gpu.precision import HalfOverflow
from hybrid.runtime.gpu.transfers import placed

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
    precisions = [executable_of(each).options.precision for each in (program, reference) if each is not None]
    if tolerance is None:
        halves = {node.dtype.name for node in graph_of(program).all_nodes() if node.dtype.is_half}
        tolerance = max(_TOLERANCES[name] for name in (*halves, *precisions))
    if not isinstance(tolerance, int | float | np.floating) or not 0 <= tolerance < math.inf:
        raise ArgumentError(f"tolerance: expected a finite number of at least 0, got {tolerance!r}")
    arrays, dims = arrays_for(program, inputs, named)
    run = _Run(program, arrays, dims)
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


class _Run:
    """One call in which no buffer is overwritten, but by a loop's next turn."""

    def __init__(self, program: Program, arrays: Sequence[Array], dims: Mapping[str, int]) -> None:
        self.index, self.arrays, self.dims = Index(program), arrays, dims
        self.graph, executable, plan = self.index.graph, self.index.executable, self.index.plan
        states = {state.output: state.input for state in self.graph.states}
        returned = [number for number in range(len(self.graph.results)) if number not in states]
        # The buffer of each result. A plan that writes its state in place has no outputs for it.
        self.results = {output: plan.inputs[position] for output, position in states.items()}
        self.results.update(zip(returned, plan.outputs, strict=False))
        if len(plan.outputs) > len(returned):
            self.results = dict(enumerate(plan.outputs[: len(self.graph.results)]))

        def inputs(on_gpu: bool) -> list[Any]:
            return [placed(x.copy(), on_gpu) if n in states.values() else x for n, x in enumerate(arrays)]

        self.temporaries = self._with_values()
        kept, updated = replace(plan, outputs=(*plan.outputs, *self.temporaries)), inputs(False)
        self.given = dict(zip(plan.inputs, arrays, strict=False))
        self.buffers = dict(zip(kept.outputs, executable.run_plan(kept, updated, dims), strict=True))
        self.buffers.update(
            (node, x) for node, x in zip(plan.inputs, updated, strict=False) if node in self.index.writers
        )
        # From an ordinary call, so that a fault in the sharing of memory shows too.
        with suppress(HalfOverflow):
            results = executable.run(inputs(program.device == "gpu"))
            self.buffers.update((self.results[n], placed(x, False)) for n, x in zip(returned, results, strict=True))

    def _with_values(self) -> list[Node]:
        """The temporaries that a kernel writes in this call, and whose shapes are still known at its end."""
        index, steps = self.index, self.index.plan.steps
        outside = {step for step in steps if not index.around[step]}
        ran = set(outside)
        if len(ran) < len(steps):
            with suppress(HalfOverflow):
                ran.update(each.kernel for each in index.executable.profile(self.arrays).kernels if each.launches)
        final = {*self.dims, *self.graph.defined}
        steady = final.difference(*(node.attrs["dims"] for node in self.graph.nodes if node.op == "while"))
        writers = {node: {steps[number] for number in index.writers.get(node, ())} for node in index.plan.lifetimes}
        return [
            node
            for node, by in writers.items()
            if by & ran and dims_in(node.shape) <= (final if by & outside else steady)
        ]

    def traced_values(self) -> dict[Node, list[tuple[Node, Array]]]:
        """By traced node, the buffers that hold its value, each laid out as that node is."""
        found, tensors = defaultdict(list), {node for node in self.index.names if not isinstance(node.type, Several)}
        for number, buffer in self.results.items():
            if buffer in self.buffers:
                found[self.graph.results[number]].append((buffer, self.buffers[buffer]))
        for buffer in self.temporaries:
            with suppress(ValueError):  # several sizes from data leave a shape open
                node, value = buffer, self.buffers[buffer]
                while node.op in REORDERINGS or (node.op == "cast" and _only_rounds(node)):
                    if node.op == "permute":
                        value = value.transpose(inverse_order(node.attrs["order"]))
                    node = node.inputs[0]
                    value = self._reshaped(value, node.shape)
                if node.lineage and node.lineage.equals in tensors:
                    for view in node.lineage.after:
                        is_permute = view.op == "permute"
                        value = (
                            value.transpose(view.attrs["order"]) if is_permute else self._reshaped(value, view.shape)
                        )
                    found[node.lineage.equals].append((buffer, value))
        return found

    def _reshaped(self, value: Array, shape: Shape) -> Array:
        return value.reshape([evaluate(size, self.dims) if dims_in(size) <= self.dims.keys() else -1 for size in shape])


def _only_rounds(cast: Node) -> bool:
    """A cast that a lower precision added, and the model knows nothing of."""
    between_floats = cast.dtype.is_floating_point and cast.inputs[0].dtype.is_floating_point
    return between_floats and (cast.lineage is None or cast.lineage.equals is None)


def _interpreted(run: _Run) -> list[tuple[Node, str, float]]:
    """Compares as the interpreter goes, so that it need not keep its values. In a loop, the last turn counts."""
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


def _computed_by(reference: Program, run: _Run) -> Iterator[tuple[Node, str, float]]:
    if _structure(graph_of(reference)) != _structure(run.graph):
        raise ArgumentError("reference: expected a program of the same model, but the two traced graphs differ")
    other = _Run(reference, run.arrays, run.dims)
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
