"""Options that several commands share."""

from __future__ import annotations

import argparse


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
