"""A program from any kind of model file, and the names of served models, for the command line and the cluster."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.runtime.model_copies import ITSELF, Copy

if TYPE_CHECKING:
    from hybrid.compiler.program import Program

PROGRAM_SUFFIXES = (".hyb", ".onnx", ".pt2")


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
    seed: int | None = None,
) -> Program:
    """It takes and gives its tensors one by one, whatever nests the model had."""
    from hybrid.compiler.program import Program, without_nests  # the commands for text models need none
    from hybrid.ir.graph.ports import RANDOM_KEY

    if path.suffix.lower() == ".onnx":
        from hybrid.compiler.compiling import compile  # a saved program starts without these
        from hybrid.onnx.loading import load

        graph = load(path, sizes=sizes, shapes=shapes, seed=seed)
        precision = "float32" if precision is None else precision
        return compile(graph, device=device or "cpu", isa=isa, threads=threads, precision=precision)
    if path.suffix.lower() not in PROGRAM_SUFFIXES:
        raise ArgumentError(f"{path}: expected a file whose name ends in .hyb, .onnx or .pt2")
    if path.suffix.lower() == ".pt2":
        if not find_spec("torch"):
            raise UnsupportedError(f"{path}: reading a .pt2 file needs PyTorch; pip install torch")
        from hybrid.compiler.compiling import compile
        from hybrid.pytorch import archive

        graph, precision = archive.load(path, sizes or {}, shapes or {}), "float32" if precision is None else precision
        program = compile(graph, device=device or "cpu", isa=isa, threads=threads, precision=precision)
    elif sizes or shapes:
        raise ArgumentError(f"{path}: a saved program keeps its sizes; they can be fixed only in an ONNX or .pt2 file")
    else:
        program = Program.load(path, device=device, isa=isa, threads=threads, precision=precision, trust=trust)
    if seed is not None and RANDOM_KEY in program.state:
        from hybrid.core.generator import seeded_key

        program.state[RANDOM_KEY] = seeded_key(seed)
    return without_nests(program)


def files_of(path: Path) -> set[Path]:
    """A model's file, and those of its external data."""
    if path.suffix.lower() != ".onnx":
        return {path}
    if copy := Copy.of(str(path.absolute())):
        return {path, *(path.parent / location for location in copy.digests if location != ITSELF)}
    from hybrid.onnx.model import opened

    with opened(path) as model:
        return {path, *model.external_files()}


def is_repository(path: Path) -> bool:
    """Whether it reads as `owner/repository`, or a GGUF file in one, and not as a path on this machine."""
    is_remote = re.fullmatch(r"\w[\w.-]*/[\w.-]+(/.+\.gguf)?", path.as_posix()) and not path.parents[-2].exists()
    return bool(is_remote) and is_text_model(path)


def is_text_model(path: Path) -> bool:
    """All but the kinds of program: a GGUF file, a folder or a repository."""
    return path.suffix.lower() not in PROGRAM_SUFFIXES


def _default_name(path: Path) -> str:
    if path.suffix.lower() in (".gguf", *PROGRAM_SUFFIXES):
        return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    return path.as_posix() if is_repository(path) else os.path.basename(os.path.abspath(path))


def by_name(models: Iterable[tuple[str | None, Path]]) -> dict[str, Path]:
    """A served model that is given no name is named after its file, folder or repository."""
    named: dict[str, Path] = {}
    for given, path in models:
        if (name := given or _default_name(path)) in named:
            raise ArgumentError(f"{named[name]} and {path} would both be served as {name!r}; give each a name")
        named[name] = path
    return named
