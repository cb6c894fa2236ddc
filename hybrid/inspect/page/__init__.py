"""The report: one HTML file that needs no network."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from hybrid.compiler.program import Program
from hybrid.inspect.inputs import call_of, executable_of, graph_of
from hybrid.inspect.page.content import content_of
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.runtime.base.files import replacing

MAX_NODES = 100_000
_SCRIPTS = (
    *("common", "items", "focus", "geometry", "viewport", "graph", "table"),
    *("charts", "roofline", "memory", "views", "details", "search", "choice", "main"),
)


def report(program: Program, path: str | os.PathLike[str], /, *inputs: Any, title: str = "", **named: Any) -> None:
    """Writes one HTML file with the graph, the kernels and their code, their times for these inputs, and the memory.

    Without inputs it uses `example_inputs`. The title defaults to the file's stem. It needs the `inspect` extra.
    """
    executable_of(program)
    if not isinstance(title, str):
        raise ArgumentError(f"title: expected text, got {type(title).__name__}")
    if (count := len(list(graph_of(program).all_nodes()))) > MAX_NODES:
        raise UnsupportedError(f"a report holds at most {MAX_NODES:,} nodes, and the graph has {count:,}")
    arrays, dims, _ = call_of(program, inputs, named)
    with replacing(path) as stream:
        content = content_of(program, arrays, dims, title or Path(path).stem)
        folder = files(__package__)
        script = "\n".join(folder.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
        page = Template(folder.joinpath("page.html").read_text("utf-8")).substitute(
            style=folder.joinpath("page.css").read_text("utf-8"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            # Names reach the page only here, where nothing but "<" could end the data.
            content=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        )
        stream.write(page.encode())
