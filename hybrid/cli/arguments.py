"""Options that several commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path

from hybrid.ir.base.errors import ArgumentError
from hybrid.model_files import files_of


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 63:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def named_file(text: str) -> tuple[str | None, Path]:
    """`NAME=FILE`, or a file alone, whose own name may have a `=` in it."""
    name, _, path = ("", "", text) if os.path.exists(text) or "=" not in text else text.partition("=")
    return name or None, Path(path)


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=COUNT, as in batch=1, got {text!r}")
    return name, count(size)


def add_sizes(parser: argparse.ArgumentParser, help: str) -> None:
    """`dict(options.sizes)` then maps dimensions to their sizes."""
    parser.add_argument(
        "--size", dest="sizes", type=_named_size, action="append", default=[], metavar="NAME=COUNT", help=help
    )


def _named_shape(text: str) -> tuple[str, list[int | str]]:
    name, _, shape = text.rpartition("=")
    sizes = [size.strip() for size in shape.split(",") if size]
    if not name or not all(size.isdecimal() or size.isidentifier() for size in sizes):  # -1 would become a name
        raise argparse.ArgumentTypeError(f"expected counts and names, as in image=batch,3,224,224, got {text!r}")
    return name, [int(size) if size.isdecimal() else size for size in sizes]


def add_fixed_sizes(parser: argparse.ArgumentParser) -> None:
    add_sizes(parser, "fix a dynamic dimension of an .onnx or .pt2 model; may be repeated")
    parser.add_argument(
        "--shape",
        dest="shapes",
        type=_named_shape,
        action="append",
        default=[],
        metavar="INPUT=SIZES",
        help="an input's whole shape, of counts and names, as in image=batch,3,224,224; may be repeated",
    )


def add_cpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--isa", help="the CPU's instruction set, as `hybrid info` lists them (default: the best)")
    parser.add_argument("--threads", type=count, metavar="COUNT", help="default: the cores that the process may use")


def check_destination(path: Path, *suffixes: str) -> None:
    """Refuses a file to write before the long work, and not after it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ArgumentError(f"{path}: expected a name that ends in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"{path}: expected a file's name in a folder that exists")


def check_nothing_is_lost(destinations: Sequence[Path], model: Path, inputs: Iterable[str] = ()) -> None:
    """Refuses to write over a file that the command reads, under any of its names, or to write one file twice."""
    for first, second in combinations(destinations, 2):
        if _is_same_file(first, second):
            raise ArgumentError(f"{first} and {second} are one file, so one result would overwrite the other")
    for destination in filter(os.path.exists, destinations):
        for source in (*files_of(model), *(named_file(each)[1] for each in inputs)):
            if _is_same_file(destination, source):
                raise ArgumentError(f"writing {destination} would overwrite the input {source}; name another file")


def _is_same_file(a: Path, b: Path) -> bool:
    both_exist = os.path.exists(a) and os.path.exists(b)
    return a.samefile(b) if both_exist else os.path.realpath(a) == os.path.realpath(b)
