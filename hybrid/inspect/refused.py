"""What can still be said of a model file that does not compile."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from hybrid.ir.formats import read_graph
from hybrid.onnx.model import opened
from hybrid.onnx.survey import unsupported_in
from hybrid.runtime import hyb_file


class Census(NamedTuple):
    """Node counts, the commonest first."""

    operators: dict[str, int]
    unsupported: dict[str, int]


def census_of(path: Path) -> Census:
    """Of an ONNX file it counts the nodes as written, those of subgraphs and functions once each."""
    if path.suffix.lower() != ".onnx":
        stored, tensors = hyb_file.read(path)
        return Census(
            dict(Counter(node.op for node in read_graph(stored["graph"], tensors).all_nodes()).most_common()), {}
        )
    with opened(path) as model:
        blocks = [model.graph, *(function.body for function in model.functions.values())]
        for block in blocks:  # grows as it goes
            blocks += [inner for call in block.calls for inner in call.blocks]
        operators = Counter(call.operator for block in blocks for call in block.calls)
        return Census(dict(operators.most_common()), dict(unsupported_in(model).most_common()))
