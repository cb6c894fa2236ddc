"""The programs of model files, kept in the cache so that the next process needs neither the graph nor the compiler."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.ports import Outline
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.base.digests import ALL_PACKAGES
from hybrid.runtime.base.files import PathLike
from hybrid.runtime.cpu import cache as disk
from hybrid.runtime.cpu import kept
from hybrid.runtime.cpu.executable import CpuExecutable, LinkedExecutable
from hybrid.runtime.cpu.host import checked_threads, host_target
from hybrid.runtime.model_copies import Copy, Original
from hybrid.runtime.pipeline import compile_graph, held_graph

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph


class Source(NamedTuple):
    """All that decides a graph: its files, and how they were read."""

    files: Copy | Original
    reading: object
    note: Any = None  # what the reader wants to know next time, before any options are
    packages: Sequence[str] = ALL_PACKAGES  # of ours, whose code reads and compiles it

    def note_key(self) -> disk.Key:
        return disk.key_of((self.files.model, self.reading), self.files.digests, packages=self.packages)

    def key(self, options: Options) -> disk.Key:
        """The options are as they were given. What the machine adds to them counts too."""
        machine = host_target(options.isa), checked_threads(options.threads)
        name = self.files.model, self.reading, options._replace(threads=None), machine
        return disk.key_of(name, self.files.digests, packages=self.packages)


def source_of(path: PathLike, reading: object) -> Source:
    """It has a note if a program was kept for it, and then its graph is sure to be read from its copy.

    Otherwise the files are the user's, which must be read after this call.
    """
    model = str(Path(os.fsdecode(path)).absolute())
    if (copy := Copy.of(model)) and (entry := disk.read(Source(copy, reading).note_key())):
        return Source(copy, reading, pickle.loads(entry.note))
    return Source(Original(model), reading)


class LateGraph:
    """A graph that is read only if something needs more than its outline."""

    def __init__(self, outline: Outline, read: Callable[[], Graph]) -> None:
        self.outline, self._read, self._lock = outline, read, threading.Lock()
        self._graph: Graph | None = None

    def __call__(self) -> Graph:
        with self._lock:
            self._graph = self._graph or self._read()
            return self._graph


def outline(graph: Graph | LateGraph) -> Outline:
    if isinstance(graph, LateGraph):
        return graph.outline
    from hybrid.ir.graph.state import outline_of  # with the builder, which a kept program does not need

    return outline_of(graph)


def compiled_or_found(graph: Graph, options: Options) -> tuple[Graph | LateGraph, Executable]:
    """A graph that a model file gave goes through the cache."""
    source = sources.get(graph) if options.device == "cpu" else None
    if source and (found := find_program(source, options, partial(held_graph, graph))):
        return found[:2]
    graph = held_graph(graph, options)
    executable = compile_graph(graph, options)
    if source:
        keep_program(source, options, graph, executable, {})
    return graph, executable


def find_program(
    source: Source, given: Options, read: Callable[[Options], Graph]
) -> tuple[LateGraph, Executable, Mapping[str, Array]] | None:
    """What `keep_program` was given. `read` gives the graph again, for the options that the program has."""
    if isinstance(source.files, Original) and not source.files.looks_unchanged():
        return None  # its digests may not be those of what was read
    if not (found := kept.find(source.key(given))):
        return None
    linked, (ports, options, scheduled_threads, passes, state) = found
    graph = LateGraph(ports, lambda: read(options))
    executable = LinkedExecutable(graph, options, scheduled_threads, linked)
    executable.passes = passes
    return graph, executable, state


def keep_program(
    source: Source, given: Options, graph: Graph, executable: Executable, state: Mapping[str, Array]
) -> None:
    """Only a CPU program is kept, and only with a copy of its files."""
    if not isinstance(executable, CpuExecutable):
        return
    linked = executable.runner.linked
    if source.files.keep(sum(block.nbytes for block in linked.blocks)):
        details = outline(graph), executable.options, executable.scheduled_threads, executable.passes, state
        kept.keep(source.key(given._replace(threads=linked.threads)), linked, details)  # the default may have changed
        if source.note is not None:
            disk.write(source.note_key(), pickle.dumps(source.note))


# The graphs that are just what a model file gave.
sources: WeakKeyDictionary[Graph, Source] = WeakKeyDictionary()
