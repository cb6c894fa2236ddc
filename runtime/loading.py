"""From a `.hyb` file to something that runs, by way of the cache where that has the file's program."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, FormatError
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.base.digests import LOWER_PACKAGES
from hybrid.runtime.base.files import PathLike, as_path
from hybrid.runtime.cpu.executable import LinkedExecutable
from hybrid.runtime.kept_programs import LateGraph, Source, find_program, keep_program
from hybrid.runtime.model_copies import ITSELF, Copy, Original

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph

_KEEPING_DELAY_SECONDS = 1.0


def load(
    path: PathLike, device: str | None, isa: str | None, threads: int | None, precision: str | None, trust: bool
) -> tuple[Graph | LateGraph, Executable, Mapping[str, Array]]:
    """Reads what `Program.load` describes."""
    if not isinstance(trust, bool):  # the text "false", from a setting, must not count as consent
        raise ArgumentError(f"trust: expected True or False, got {trust!r}")
    model, device = str(as_path(path).absolute()), None if device is None else str(device)
    if device not in (None, "cpu"):
        return _read(path, device, isa, threads, precision, trust)
    # With `trust` in the key, code that came out of a file never serves a load that does not trust it.
    source_in = partial(Source, reading=("hyb", device, precision, trust), packages=LOWER_PACKAGES)
    given = Options("cpu", isa, threads)
    if (copy := Copy.of(model)) and (found := find_program(source_in(copy), given, partial(_graph, copy, trust))):
        return found
    source = source_in(Original(model))
    graph, executable, state = _read(path, device, isa, threads, precision, trust)
    if not trust:
        keep_program(source, given, graph, executable, state)
    elif isinstance(executable, LinkedExecutable):  # otherwise there was a warning, which each load should give
        _later(partial(keep_program, source, given, graph, executable, state))
    return graph, executable, state


def _read(
    path: PathLike, device: str | None, isa: str | None, threads: int | None, precision: str | None, trust: bool
) -> tuple[Graph, Executable, dict[str, Array]]:
    from concurrent.futures import ThreadPoolExecutor

    from hybrid.runtime import hyb_file

    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(hyb_file.read, as_path(path))
        from hybrid.runtime.saving import restored  # takes as long as reading 100 MB
    try:
        return restored(reading.result(), device, isa, threads, precision, trust)
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from None


def _graph(copy: Copy, trust: bool, options: Options) -> Graph:
    from hybrid.runtime.pipeline import held_graph
    from hybrid.runtime.saving import graph_in

    graph = graph_in(copy.contents()[ITSELF])
    return graph if trust else held_graph(graph, options)


def _later(work: Callable[[], None]) -> None:
    """After a second, or as the process ends. A trusted file starts quickly, and its first call should not wait."""

    def wait_and_work() -> None:
        threading.main_thread().join(_KEEPING_DELAY_SECONDS)
        work()

    with suppress(RuntimeError):  # Python starts no thread once it has begun to exit
        threading.Thread(target=wait_and_work).start()
