"""What the commands print. Results go to standard output, and progress to standard error."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hybrid.ir.base.text import printable


def report(options: argparse.Namespace, result: Mapping[str, Any], rows: Iterable[tuple[str, object]]) -> None:
    """Prints `result` for `--json`, and otherwise the rows, each a label and a value."""
    if options.json:
        print(json.dumps(result, allow_nan=False), flush=True)
        return
    shown = [(printable(label), printable(value)) for label, value in rows]
    width = max(len(label) for label, _ in shown)
    print("\n".join(f"{label:{width}}  {value}" for label, value in shown), flush=True)


def note(options: argparse.Namespace, message: object) -> None:
    print(f"hybrid {options.command}: {printable(message)}", file=sys.stderr)


def json_number(value: float) -> float | str:
    """The numbers that JSON lacks become strings, spelled as the server spells them."""
    return value if math.isfinite(value) else json.dumps(float(value))


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """A spinner with the elapsed time, if someone is watching."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as display:
        display.add_task(printable(doing), total=None)
        yield
