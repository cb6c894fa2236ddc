"""A graph and its options to a `.hyb` file, and back to something that runs."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence

from hybrid.codegen.cpu.targets import ISAS
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, FormatError, UnsupportedError
from hybrid.ir.formats import read_graph, stripped, write_graph
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.state import initial_state
from hybrid.runtime import hyb_file
from hybrid.runtime.base.backend import Executable, Options
from hybrid.runtime.base.files import PathLike, as_path
from hybrid.runtime.cpu.trusted import trusted_executable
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
        from hybrid.runtime.cpu.stored_code import native_tensors  # with the whole compiler

        isas = [str(options.isa)] if targets is None else targets
        tensors |= native_tensors(graph, options, isas)
    elif targets:
        raise ArgumentError("targets are instruction sets of CPUs, so only a CPU program takes them")
    for number, (name, initial) in enumerate(initial_state(graph).items()):
        if state[name].tobytes() != initial.tobytes():
            tensors[f"state.{number}"] = state[name]
    stored = {"device": options.device, "precision": options.precision, "graph": document}
    hyb_file.write(destination, hyb_file.Contents(stored, tensors))


def restored(
    contents: hyb_file.Contents,
    device: str | None,
    isa: str | None,
    threads: int | None,
    precision: str | None,
    trust: bool,
) -> tuple[Graph, Executable, dict[str, Array]]:
    """What `Program.load` describes, from a file's contents."""
    stored, tensors = contents
    match stored:
        case {"device": "cpu" | "gpu" as saved_device, "precision": str(saved_precision), "graph": document}:
            graph = read_graph(document, tensors)
            state = _present_state(graph, tensors)
        case _:
            raise FormatError("its program lacks a device, a precision or a graph")
    options = Options(saved_device if device is None else device, isa, threads)
    options = with_device(options if precision is None else options._replace(precision=precision), graph, {})
    if precision is None and options.device == saved_device:  # the narrow ones belong to one device each
        options = options._replace(precision=saved_precision)
    for name in [name for name in tensors if name.startswith("weight.")]:
        del tensors[name]  # the graph has them, and lets each go once it is packed
    if (wants_code := trust and options.device == "cpu") and (
        stored_code := trusted_executable(graph, tensors, options)
    ):
        return graph, stored_code, state
    graph = held_graph(graph, options)
    executable = compile_graph(graph, options)
    if wants_code:
        held = ", ".join(each for each in ISAS if any(name.startswith(f"code.{each}.") for name in tensors))
        warnings.warn(
            f"the file has no machine code from this release of hybrid for {executable.options.isa} and "
            f"{options.precision} on this system (it has code for {held or 'no target'}), so its graph was compiled",
            stacklevel=5,
        )
    return graph, executable, state


def graph_in(content: memoryview) -> Graph:
    """Of a file that has loaded before."""
    stored, tensors = hyb_file.read_again(content)
    return read_graph(stored["graph"], tensors)


def _present_state(graph: Graph, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """A value that is not stored is the initial one."""
    state = {}
    for number, (name, initial) in enumerate(initial_state(graph).items()):
        value = tensors.get(f"state.{number}", initial)
        if (value.dtype, value.shape) != (initial.dtype, initial.shape):
            raise FormatError(f"the value of its state {name!r} has another type or shape than the initial one")
        state[name] = value.view("uint8") != 0 if value.dtype == bool else value  # generated code relies on 0 and 1
    return state
