"""`Program.save`, `Program.load` and pickling."""

from __future__ import annotations

import importlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from hybrid.ir.base.errors import ArgumentError, FormatError, UnsupportedError
from hybrid.ir.formats import read_graph, stripped, write_graph
from hybrid.runtime import hyb_file
from hybrid.runtime.base.files import PathLike, as_path
from hybrid.runtime.program import Program


def reduced(program: Program) -> tuple[Any, ...]:
    """A pickle holds the graph and the options. Machine code and its addresses belong to one process."""
    options: dict[str, Any] = {"precision": program.precision, "updates": program._updates}
    if program.device == "cpu":
        from hybrid.runtime.cpu.host import default_threads, host_target

        # What is this machine's default is left to the machine that unpickles.
        defaults = {"isa": host_target(None).isa, "threads": default_threads()}
        options |= {name: getattr(program, name) for name in defaults if getattr(program, name) != defaults[name]}
    return partial(type(program), **options), (program._graph,)


def save(program: Program, path: PathLike, targets: Sequence[str] | None) -> None:
    destination = as_path(path)
    if program._updates:
        raise UnsupportedError("a training step's program cannot be saved; hybrid.save stores its model and optimizer")
    document, tensors = write_graph(stripped(program._graph))
    try:
        graph = read_graph(json.loads(json.dumps(document)), tensors)  # exactly what loading will get
    except FormatError as error:
        raise UnsupportedError(f"the graph is past what a saved program can hold: {error}") from None
    if program.device == "cpu":
        from hybrid.runtime.cpu.stored_code import native_tensors  # loads LLVM

        isas = [program.isa] if targets is None else targets  # type: ignore[attr-defined]
        tensors |= native_tensors(graph, tensors, program.precision, isas)
    elif targets:
        raise ArgumentError("targets are instruction sets of CPUs, so only a CPU program takes them")
    stored = {"device": program.device, "precision": program.precision, "graph": document}
    hyb_file.write(destination, hyb_file.Contents(stored, tensors))


def load(
    path: PathLike,
    device: str | None,
    isa: str | None,
    threads: int | None,
    precision: str | None,
    trust: bool,
) -> Program:
    if not isinstance(trust, bool):  # the text "false", from a setting, must not count as consent
        raise ArgumentError(f"trust: expected True or False, got {trust!r}")
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(hyb_file.read, as_path(path))
        if device != "gpu":
            importlib.import_module("hybrid.runtime.cpu.stored_code")  # takes as long as reading 100 MB
    try:
        stored, tensors = reading.result()
        match stored:
            case {"device": "cpu" | "gpu" as saved_device, "precision": str(saved_precision), "graph": document}:
                graph = read_graph(document, tensors)
            case _:
                raise FormatError("its program lacks a device, a precision or a graph")
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from None
    device = saved_device if device is None else str(device)
    if device == "auto":
        from hybrid.runtime.gpu.choice import gpu_gains

        if gpu_gains(graph, {}, precision or "float32"):
            device, isa, threads = "gpu", None, None
        else:
            device = "cpu"
    if precision is None:  # the narrow ones belong to one device each
        precision = saved_precision if device == saved_device else "float32"
    if not trust or device != "cpu":
        return Program._compile(graph, device=device, isa=isa, threads=threads, precision=precision)
    from hybrid.runtime.cpu.stored_code import trusted_program

    return trusted_program(graph, tensors, isa, threads, precision)
