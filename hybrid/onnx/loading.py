"""`load`. For a file that was compiled before, it imports the importer only if the graph is needed."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.graph.nodes import Graph
from hybrid.onnx.late_graph import late_graph
from hybrid.runtime.kept_programs import Source, source_of, sources
from hybrid.runtime.model_copies import Copy

if TYPE_CHECKING:
    from onnx import ModelProto


def load(
    path: str | os.PathLike[str] | bytes | ModelProto,
    *,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[Any]] | None = None,
    values: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Graph:
    """The graph of an ONNX model: a file, its bytes or a ModelProto.

    Named dimensions stay dynamic; an unnamed one is called `<input>_<axis>`.
    `sizes` fixes dimensions by name, as in `{"batch": 1}`. `shapes` gives an input's whole shape, of counts
    and names, where the file has none or names its dimensions badly, as in `{"image": ("batch", 3, 224, 224)}`.
    For a sequence it gives a shape for each item, and an input with an initializer stays one only if it is named.
    `values` makes constants of inputs, such as one that decides a shape or a branch.
    `seed` fixes the numbers that a model with random operators draws; each call still draws others.
    """
    for option, value in (("sizes", sizes), ("shapes", shapes), ("values", values)):
        if not isinstance(value, Mapping | None):
            raise ArgumentError(f"{option}: expected a mapping with names as keys, got {value!r}")
    sizes, shapes = sizes or {}, shapes or {}
    # A model from memory never goes to the disk, and nor do the caller's values.
    if values or not isinstance(path, str | os.PathLike):
        return _imported(path, sizes, shapes, values or {}, seed, None)
    source = source_of(path, repr(([*sizes.items()], [*shapes.items()], seed)))
    if isinstance(source.files, Copy):
        return kept_graph(source, sizes, shapes, seed)
    graph = _imported(path, sizes, shapes, {}, seed, source.files)
    if seed is not None or not graph.states:  # or else each load draws a key of its own
        sources[graph] = source._replace(note=True)
    return graph


def kept_graph(
    source: Source, sizes: Mapping[str, int], shapes: Mapping[str, Sequence[Any]], seed: int | None
) -> Graph:
    """Of the cache's copy of a model, which was imported with these settings before."""
    graph = late_graph(partial(_imported, source.files, dict(sizes), deepcopy(dict(shapes)), {}, seed, None))
    sources[graph] = source
    return graph


def _imported(*arguments: Any) -> Graph:
    from hybrid.onnx.specialising import imported

    return imported(*arguments)
