"""Options that several commands share."""

from __future__ import annotations

import argparse
from pathlib import Path

from hybrid.ir.errors import ArgumentError


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 63:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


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


def check_destination(path: Path, *suffixes: str) -> None:
    """Refuses a file to write before the long work, and not after it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ArgumentError(f"{path}: expected a name that ends in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"{path}: expected a file's name in a folder that exists")
