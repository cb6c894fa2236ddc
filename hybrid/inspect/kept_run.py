"""A call that keeps all that its kernels write, and the traced values that those buffers hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hybrid.compiler.program import Program
from hybrid.inspect.index import Index
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import Shape, evaluate
from hybrid.ir.base.types import Several, inverse_order
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import dims_in
from hybrid.ir.graph.provenance import REORDERINGS
from hybrid.runtime.gpu.precision import HalfOverflow
from hybrid.runtime.gpu.transfers import placed


class KeptRun:
    """One call in which no buffer is overwritten, but by a loop's next iteration."""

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
