"""Inputs and outputs as NumPy's files."""

from __future__ import annotations

import argparse
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import hybrid
from hybrid.cli.arguments import add_sizes, named_file
from hybrid.compiler.program import Program
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, FormatError
from hybrid.runtime.base.files import replacing
from hybrid.runtime.base.inputs import host_input


def add_inputs(parser: argparse.ArgumentParser) -> None:
    help = "an .npz file with arrays by name, or .npy files: in the model's order, or each as NAME=FILE"
    parser.add_argument("inputs", nargs="*", metavar="input", help=help)


def add_optional_inputs(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    add_sizes(parser, "a dynamic dimension's size in the made-up inputs; may be repeated")


def given_or_made_up(program: Program, options: argparse.Namespace) -> list[Array]:
    """With the options of `add_optional_inputs`."""
    if not options.inputs:
        return list(hybrid.inspect.example_inputs(program, dict(options.sizes)).values())
    if options.sizes:
        raise ArgumentError("input files have their own sizes, so --size does not go with them")
    return read_inputs(program, options.inputs)


def read_inputs(program: Program, arguments: Sequence[str]) -> list[Array]:
    """In the program's order and types."""
    positional: list[Array] = []
    named: dict[str, Array] = {}
    for name, path in map(named_file, arguments):
        arrays = _read(path)
        if name and len(arrays) != 1:
            raise ArgumentError(f"{path}: expected one array for the input {name!r}, got {len(arrays)}")
        for key, array in arrays.items():
            if not name and re.fullmatch(r"|arr_\d+", key) and all(port.name != key for port in program.inputs):
                positional.append(array)  # `np.savez` gives such names to arrays that have none
            elif named.setdefault(name or key, array) is not array:
                raise ArgumentError(f"the input {name or key!r} is given twice")
    return list(map(host_input, program.inputs, program._in_order(positional, named)))


def _read(path: Path) -> dict[str, Array]:
    with path.open("rb") as stream:
        if not stream.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise FormatError(f"{path} is no .npy or .npz file")
        stream.seek(0)
        try:
            loaded = np.load(stream, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # NumPy passes on those of its zip, zlib and header parsers
            raise FormatError(f"{path} cannot be read: {error}") from None


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    with replacing(path) as stream:
        if path.suffix.lower() == ".npy":
            np.save(stream, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(stream, "w") as archive:  # `np.savez` would take an output named "file" for its option
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
