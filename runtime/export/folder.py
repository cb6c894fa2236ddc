"""From a graph to the files of its C library."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from hybrid.codegen.cpu.library.module import library_text
from hybrid.codegen.cpu.library.systems import SYSTEMS, System
from hybrid.codegen.cpu.library.tables import Model, Piece, State, Variant
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.ir.base.types import type_of
from hybrid.ir.formats import stripped
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import Port
from hybrid.ir.graph.state import initial_state
from hybrid.ir.plan.steps import HostCall, entries
from hybrid.runtime.base.backend import Options
from hybrid.runtime.base.files import PathLike, as_path, replacing
from hybrid.runtime.cpu.planning import planned
from hybrid.runtime.export import archive, sources, weights_file
from hybrid.runtime.export.objects import object_file
from hybrid.runtime.export.variants import Scheduled, basic_targets, system_name, variants_of

MAX_EMBEDDED_BYTES = 1_500_000_000  # code reaches its data by 32-bit offsets, and the program has data of its own


class Exportable(NamedTuple):
    """A program, with its ports as a caller sees them."""

    graph: Graph
    options: Options
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    state: Mapping[str, Array]


class Exported(NamedTuple):
    """What an export has written."""

    name: str
    target: str
    variants: list[str]
    files: list[Path]


def export(
    program: Exportable,
    path: PathLike,
    name: str | None,
    target: str | None,
    isa: str | Sequence[str] | None,
    embed: bool,
) -> Exported:
    """Writes what `Program.export` describes."""
    folder, target = as_path(path), system_name(target)
    name, system = sources.c_name(folder.resolve().name if name is None else name), SYSTEMS[target]
    targets = basic_targets(system, isa)
    library, weights = folder / f"lib{name}.a", folder / f"{name}.weights"
    _check_program(program)
    _check_destinations(folder, {folder / f"{name}.h": sources.MARK, library: archive.MEMBER})
    _check_destinations(folder, {} if embed else {weights: weights_file.MAGIC.decode()})
    plan = planned(stripped(program.graph), program.options)
    if any(isinstance(entry, HostCall) for entry in entries(plan.schedule)):
        raise UnsupportedError("the program calls Python while it runs, so it cannot become a C library")
    variants = variants_of(plan, targets, program.options.threads or 1)

    with _made(folder), ExitStack() as drafts:  # no file takes its place until all are written
        written: dict[Path, BinaryIO] = {}

        def draft(file: Path) -> BinaryIO:
            return written.setdefault(file, drafts.enter_context(replacing(file)))

        memory = io.BytesIO()
        model = _with_weights(program, name, variants, memory if embed else draft(weights), embed)
        draft(library).writelines(_archive(model, variants, system, memory.getbuffer()))
        for file, content in sources.sources(model, target, program.graph.interface.labels).items():
            if file.endswith(".h") or _may_replace(folder / file):
                draft(folder / file).write(content)
        for stream in written.values():
            stream.flush()
    return Exported(name, target, [variant.name for variant in model.variants], sorted(written))


def _check_program(program: Exportable) -> None:
    if program.options.device != "cpu":
        raise UnsupportedError("only a CPU program can become a C library; compile the model with device='cpu'")
    if len(program.graph.states) > len(program.state):
        raise UnsupportedError("a training step's program cannot become a C library; compile the trained model")


def _check_destinations(folder: Path, marks: Mapping[Path, str]) -> None:
    """A file that an export wrote has its mark near the start."""
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"cannot export to {folder}: it exists, and is no folder")
    for file in filter(Path.is_file, marks):
        with file.open("rb") as stream:
            if (start := stream.read(8192)) and marks[file].encode() not in start:
                raise ArgumentError(f"exporting would overwrite {file}, which no export wrote; take another name")


def _may_replace(file: Path) -> bool:
    if file.is_file() and not sources.is_unchanged(file.read_bytes()):
        warnings.warn(f"{file} is not as an export left it, so it was kept", stacklevel=4)
        return False
    return True


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """If the block fails, the folders that were made for it go again."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            for each in missing:
                each.rmdir()
        raise


def _with_weights(program: Exportable, name: str, variants: Sequence[Scheduled], to: BinaryIO, embed: bool) -> Model:
    file = weights_file.WeightsFile(to)

    def stored(value: Array) -> Piece | None:
        return file.add(value) if np.frombuffer(value.tobytes(), np.uint8).any() else None

    states = [
        State(Port(key, *type_of(initial)), stored(program.state[key]), stored(initial))
        for key, initial in initial_state(program.graph).items()
    ]
    linked = [
        Variant(target, image, {each.symbol: each.name for each in kernels}, [file.packed(each) for each in wanted])
        for target, image, kernels, wanted in variants
    ]
    header = file.finish(repr([program.inputs, program.outputs, [sorted(each.functions) for each in linked]]))
    if embed and file.size > MAX_EMBEDDED_BYTES:
        raise UnsupportedError(
            f"the weights take {file.size:,} bytes, and at most {MAX_EMBEDDED_BYTES:,} can be embedded"
        )
    strings = program.graph.interface.strings
    return Model(name, program.inputs, program.outputs, states, strings, linked, header, file.size, embed)


def _archive(
    model: Model, variants: Sequence[Scheduled], system: System, embedded: memoryview
) -> list[bytes | memoryview]:
    """In parts. LLVM would take long to parse the weights, so it leaves a gap for them, which starts as they do."""
    text, public = library_text(model, system)
    code = object_file(text, public, dict.fromkeys(kernel for each in variants for kernel in each.kernels), system)
    before, after = archive.archive_ends(len(code), public, system.container)
    gap = code.index(model.weights_header) if model.embedded else 0
    return [before, code[:gap], embedded, code[gap + len(embedded) :], after]
