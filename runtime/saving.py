"""`Program.save` and `Program.load`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from hybrid.ir.errors import ArgumentError, UnsupportedError
from hybrid.runtime import hyb_file
from hybrid.runtime.program import Program


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, got {type(path).__name__}")
    return Path(path)


def save(program: Program, path: str | os.PathLike[str], targets: Sequence[str] | None) -> None:
    destination = _path(path)
    if program._updates:
        raise UnsupportedError("a training step's program cannot be saved; hybrid.save stores its model and optimizer")
    code: dict[str, bytes] = {}
    if program.device == "cpu":
        from hybrid.runtime.cpu import stored_code  # loads LLVM

        code = stored_code.code_of(program, targets)
    elif targets:
        raise ArgumentError("targets are instruction sets of CPUs, so only a CPU program takes them")
    hyb_file.write(destination, hyb_file.Contents(program._graph, program.device, program.precision, code))


def load(
    path: str | os.PathLike[str],
    device: str | None,
    isa: str | None,
    threads: int | None,
    precision: str | None,
    trust: bool,
) -> Program:
    if not isinstance(trust, bool):  # the text "false", from a setting, must not count as consent
        raise ArgumentError(f"trust: expected True or False, got {trust!r}")
    contents = hyb_file.read(_path(path))
    options = {"device": device or contents.device, "threads": threads, "precision": precision or contents.precision}
    if not trust or options["device"] == "gpu":
        return Program._compile(contents.graph, isa=isa, **options)
    from hybrid.runtime.cpu import stored_code

    with stored_code.trusting(contents.code, isa) as stored_isa:
        return Program._compile(contents.graph, isa=stored_isa, **options)
