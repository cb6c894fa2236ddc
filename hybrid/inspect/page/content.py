"""All that the report shows, as plain data for its scripts."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from hybrid.compiler.program import Program
from hybrid.inspect.flow import blocks_of
from hybrid.inspect.index import Index, reasons
from hybrid.inspect.overview import summary
from hybrid.inspect.page.diagram import Box, diagram_of
from hybrid.inspect.page.layout import layouts_of
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.base.text import without_folders
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import dims_in
from hybrid.ir.plan.steps import Loop, entries, flattened


def content_of(program: Program, inputs: Sequence[Array], dims: Mapping[str, int], title: str) -> dict[str, Any]:
    index = Index(program)
    root, backend = diagram_of(index), index.executable
    numbers = {box: number for number, box in enumerate(root.walk())}
    layouts, profile = layouts_of(root, numbers), backend.profile(inputs)
    sources = _Sources(index)
    texts: dict[str, int] = {}  # equal layers have equal code

    buffers = {node: number for number, node in enumerate(index.writers)}
    code = {step.kernel.digest: step for step in index.plan.steps}
    listings = {digest: backend.code(step) for digest, step in code.items()}

    def shared(*parts: str) -> list[int]:
        return [texts.setdefault(part, len(texts)) for part in parts]

    kernels = [
        {
            **row,
            "around": index.around[step],
            "sources": sources.of(index.sources(step)),
            "writes": [{"buffer": buffers[node], "reason": why} for node, why in reasons(step).items()],
            "code": {"loops": shared(repr(step.kernel))}
            | {k: shared(*v) for k, v in listings[step.kernel.digest].items()},
        }
        for step, row in zip(program.kernels, profile.rows(), strict=False)
    ]
    boxes = [
        {"kind": box.kind, "label": box.label, "kernel": box.kernel, "module": box.module}
        | ({"children": [numbers[child] for child in box.children], **layouts[box]} if box.children else {})
        | (_leaf(box, sources, dims) if box.nodes else {})
        for box in numbers
    ]
    return {
        "title": title,
        "summary": asdict(summary(program, dims)),
        "roofline": profile.roofline._asdict(),
        "boxes": boxes,
        "kernels": kernels,
        "buffers": _buffers(index, dims),
        "loops": _loops(index),
        "sources": sources.entries,
        "texts": list(texts),
    }


def _buffers(index: Index, dims: Mapping[str, int]) -> list[dict[str, Any]]:
    """All that kernels write, and then what Python does. A temporary has its life, and a place if its size is known."""
    places, lives = index.executable.memory(dims).places, {node: life for node, life in index.lives().items() if life}
    buffers = []
    for node in dict.fromkeys([*index.writers, *lives]):
        users = {"writers": index.writers.get(node, []), "readers": index.readers.get(node, [])}
        buffers.append(buffer := {"label": index.buffer(node), **_type(node, dims), **users})
        if node in lives:
            buffer.update(first=lives[node][0], last=lives[node][-1])
            if not index.plan.is_late(node.type.numel):
                buffer.update(offset=places[node][0], bytes=places[node][1])
    return buffers


def _loops(index: Index) -> list[dict[str, Any]]:
    loops = (block for entry in entries(index.plan.schedule) if isinstance(entry, Loop) for block in blocks_of(entry))
    return [
        {"label": loop.heading, "first": index.numbers[steps[0]], "last": index.numbers[steps[-1]]}
        for loop in loops
        if (steps := flattened(loop.schedule))
    ]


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
