"""A graph and its options to a `.hyb` file, and back to something that runs."""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, FormatError, UnsupportedError
from hybrid.ir.formats import read_graph, stripped, write_graph
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.state import initial_state
from hybrid.runtime import hyb_file
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.base.files import PathLike, as_path
from hybrid.runtime.pipeline import compile_graph, held_graph, with_device


def save(
    graph: Graph, options: Options, path: PathLike, targets: Sequence[str] | None, state: Mapping[str, Array]
) -> None:
    """Writes what `Program.save` describes."""
    destination = as_path(path)
    if len(graph.states) > len(state):
        raise UnsupportedError("a training step's program cannot be saved; hybrid.save stores its model and optimizer")
    document, tensors = write_graph(stripped(graph))
    try:
        graph = read_graph(json.loads(json.dumps(document)), tensors)  # exactly what loading will get
    except FormatError as error:
        raise UnsupportedError(f"the graph is past what a saved program can hold: {error}") from None
    if options.device == "cpu":
        from hybrid.runtime.cpu.stored_code import native_tensors  # loads LLVM

        isas = [str(options.isa)] if targets is None else targets
        tensors |= native_tensors(graph, options, isas)
    elif targets:
        raise ArgumentError("targets are instruction sets of CPUs, so only a CPU program takes them")
    for number, (name, initial) in enumerate(initial_state(graph).items()):
        if state[name].tobytes() != initial.tobytes():
            tensors[f"state.{number}"] = state[name]
    stored = {"device": options.device, "precision": options.precision, "graph": document}
    hyb_file.write(destination, hyb_file.Contents(stored, tensors))


def load(
    path: PathLike,
    device: str | None,
    isa: str | None,
    threads: int | None,
    precision: str | None,
    trust: bool,
) -> tuple[Graph, Executable, dict[str, Array]]:
    """Reads what `Program.load` describes."""
    if not isinstance(trust, bool):  # the text "false", from a setting, must not count as consent
        raise ArgumentError(f"trust: expected True or False, got {trust!r}")
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(hyb_file.read, as_path(path))
        if device != "gpu":
            importlib.import_module("hybrid.runtime.cpu.stored_code")  # takes as long as reading 100 MB
    try:
        stored, tensors = reading.result()
        match stored:
            case {"device": "cpu" | "gpu" as saved_device, "precision": str(saved_precision), "graph": document}:
                graph = read_graph(document, tensors)
                state = _present_state(graph, tensors)
            case _:
                raise FormatError("its program lacks a device, a precision or a graph")
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from None
    options = Options(saved_device if device is None else str(device), isa, threads, precision or "float32")
    options = with_device(options, graph, {})
    if precision is None and options.device == saved_device:  # the narrow ones belong to one device each
        options = options._replace(precision=saved_precision)
    elif precision is not None:
        options = options._replace(precision=precision)
    for name in [name for name in tensors if name.startswith("weight.")]:
        del tensors[name]  # the graph has them, and lets each go once it is packed
    if not trust or options.device != "cpu":
        graph = held_graph(graph, options)
        return graph, compile_graph(graph, options), state
    from hybrid.runtime.cpu.stored_code import trusted_executable

    return graph, trusted_executable(graph, tensors, options), state


def _present_state(graph: Graph, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """A value that is not stored is the initial one."""
    state = {}
    for number, (name, initial) in enumerate(initial_state(graph).items()):
        value = tensors.get(f"state.{number}", initial)
        if (value.dtype, value.shape) != (initial.dtype, initial.shape):
            raise FormatError(f"the value of its state {name!r} has another type or shape than the initial one")
        state[name] = value.view("uint8") != 0 if value.dtype == bool else value  # generated code relies on 0 and 1
    return state
