"""A program from either kind of model file, for the command line and the cluster."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import hybrid
from hybrid.ir.errors import ArgumentError
from hybrid.runtime.program import Program


def load_program(
    path: Path,
    *,
    device: str | None = None,
    isa: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    trust: bool = False,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> Program:
    if path.suffix.lower() == ".onnx":
        graph = hybrid.onnx.load(path, sizes=sizes, shapes=shapes)
        precision = "float32" if precision is None else precision
        return hybrid.compile(graph, device=device or "cpu", isa=isa, threads=threads, precision=precision)
    if path.suffix.lower() != ".hyb":
        raise ArgumentError(f"{path}: expected a file whose name ends in .hyb or .onnx")
    if sizes or shapes:
        raise ArgumentError(f"{path}: a saved program keeps its sizes; they can be fixed only in an ONNX file")
    return Program.load(path, device=device, isa=isa, threads=threads, precision=precision, trust=trust)


def by_stem(paths: Iterable[Path]) -> dict[str, Path]:
    """A served model is named after its file."""
    named: dict[str, Path] = {}
    for path in paths:
        if path.stem in named:
            raise ArgumentError(f"{named[path.stem]} and {path} would both be served as {path.stem!r}; rename one")
        named[path.stem] = path
    return named
