"""Runs Graphviz, in a process of its own.

pygraphviz's Linux wheels bring a second libxcb. In a process that has loaded it, looking for a GPU crashes.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from hybrid.ir.base.errors import UnsupportedError

_MAX_SECONDS = 120
_SCRIPT = """
import json, sys, pygraphviz
graphs = (pygraphviz.AGraph(string=source) for source in json.load(sys.stdin))
json.dump([graph.draw(format=sys.argv[1], prog="dot").decode() for graph in graphs], sys.stdout)
"""


def require(module: str) -> None:
    if find_spec(module) is None:
        raise UnsupportedError(f"this needs {module}, which comes with hybrid's `inspect` extra")


def render(sources: Sequence[str], format: str) -> list[str]:
    """Lays out each DOT text, and gives it in one of Graphviz's formats."""
    import subprocess  # takes as long to import as the graph does

    require("pygraphviz")
    command = [sys.executable, "-P", "-c", _SCRIPT, format]  # -P: a json.py beside the model is not imported
    try:
        done = subprocess.run(command, input=json.dumps(sources).encode(), capture_output=True, timeout=_MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise UnsupportedError(f"Graphviz did not lay the graph out within {_MAX_SECONDS} s") from None
    if done.returncode:
        raise UnsupportedError(f"Graphviz failed ({done.returncode}): {done.stderr.decode(errors='replace')[-300:]}")
    drawings: list[str] = json.loads(done.stdout)
    return drawings
