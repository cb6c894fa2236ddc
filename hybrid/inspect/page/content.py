"""All that the report shows, as plain data for its scripts."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from hybrid.compiler.program import Program
from hybrid.inspect.index import Index, reasons
from hybrid.inspect.overview import summary
from hybrid.inspect.page.diagram import Box, diagram_of
from hybrid.inspect.page.layout import layouts_of
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.base.text import without_folders
from hybrid.ir.graph.nodes import Node, dims_in
from hybrid.ir.plan.steps import Step, buffers_of


def content_of(program: Program, inputs: Sequence[Array], dims: Mapping[str, int], title: str) -> dict[str, Any]:
    index = Index(program)
    root, backend = diagram_of(index), index.executable
    numbers = {box: number for number, box in enumerate(root.walk())}
    layouts, memory, profile = layouts_of(root, numbers), backend.memory(dims), backend.profile(inputs)
    sources = _Sources(index)
    texts: dict[str, int] = {}  # equal layers have equal code

    code = {step.kernel.digest: step for step in index.plan.steps}
    listings = {digest: backend.code(step) for digest, step in code.items()}

    def shared(*parts: str) -> list[int]:
        return [texts.setdefault(part, len(texts)) for part in parts]

    kernels = [
        {
            **row,
            "around": index.around[step],
            "sources": sources.of(index.sources(step)),
            "writes": [
                {"buffer": index.buffer(node), **_type(node, dims), "reason": why, "readers": index.readers[node]}
                for node, why in reasons(step).items()
            ],
            "code": {"loops": shared(repr(step.kernel))}
            | {k: shared(*v) for k, v in listings[step.kernel.digest].items()},
        }
        for step, row in zip(program.kernels, profile.rows(), strict=False)
    ]
    boxes = [
        {"kind": box.kind, "label": box.label, "kernel": box.kernel}
        | ({"children": [numbers[child] for child in box.children], **layouts[box]} if box.children else {})
        | (_leaf(box, sources, dims) if box.nodes else {})
        for box in numbers
    ]
    # A lifetime also counts the entries that read a size or call Python, which here go with the kernel before them.
    timed = (isinstance(entry, Step) for entry in index.around if buffers_of(entry))
    kernel_at = [max(count - 1, 0) for count in accumulate(map(int, timed))]
    buffers = [
        {
            "buffer": index.buffer(node),
            "offset": offset,
            "bytes": size,
            "first": kernel_at[first],
            "last": kernel_at[last],
        }
        for node, (first, last) in index.plan.lifetimes.items()
        if not index.plan.is_late(node.type.numel)
        for offset, size in [memory.places[node]]
    ]
    return {
        "title": title,
        "summary": asdict(summary(program, dims)),
        "roofline": profile.roofline._asdict(),
        "boxes": boxes,
        "kernels": kernels,
        "buffers": buffers,
        "sources": sources.entries,
        "texts": list(texts),
    }


def _type(node: Node, dims: Mapping[str, int]) -> dict[str, Any]:
    """A size that the inputs' shapes do not give stays a formula."""
    shape = [evaluate(size, dims) if dims_in(size) <= dims.keys() else str(size) for size in node.shape]
    return {"dtype": node.weight.held_as if node.op == "constant" else node.dtype.name, "shape": shape}


def _leaf(box: Box, sources: _Sources, dims: Mapping[str, int]) -> dict[str, Any]:
    constants = list({each: None for node in box.nodes for each in node.inputs if each.op == "constant"})
    found = [source for node in (*constants, *box.nodes) for source in node.sources if source.inputs]
    principal = max(box.nodes, key=lambda node: node.kind == "contraction")
    return {
        **_type(box.nodes[-1], dims),
        "family": principal.kind if principal.kind == "contraction" or not principal.composite else "composite",
        "constants": [_type(node, dims) for node in constants if node.shape],
        "sources": sources.of(dict.fromkeys([principal.principal, *found])) if box.kind == "op" else [],
    }


class _Sources:
    """The traced operations, each listed once."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._numbers: dict[Node, int] = {}
        self.entries: list[dict[str, str]] = []
        # A model from a file may name any path, which must not bring that file's lines into a report.
        # So lines come only from code that this process has loaded, a notebook's cells included.
        modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        self._loaded = {*linecache.cache, *(module.get("__file__") for module in modules)}

    def of(self, nodes: Collection[Node]) -> list[int]:
        for node in nodes:
            if node not in self._numbers:
                self._numbers[node] = len(self.entries)
                self.entries.append(self._entry(node))
        return [self._numbers[node] for node in nodes]

    def _entry(self, node: Node) -> dict[str, str]:
        source, module = node.origin
        path, _, line = source.rpartition(":")
        known = path in self._loaded and line.isdecimal() and len(line) < 10
        return {
            "operation": self._index.operation(node),
            "module": module,
            "source": without_folders(source),
            "line": linecache.getline(path, int(line)).strip() if known else "",
        }
