"""`save`: a graph as an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import helper, numpy_helper

from hybrid.core.nests import NESTS
from hybrid.ir.base.dtypes import Array, as_dtype
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.ir.base.version import __version__
from hybrid.ir.formats import stripped
from hybrid.ir.graph.builder import rewrite
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.state import initial_state, without_state
from hybrid.onnx.element_types import CODES
from hybrid.onnx.writing import portable
from hybrid.onnx.writing.regions import translate
from hybrid.onnx.writing.writer import Name, Shared, Writer, value_info
from hybrid.runtime.base.files import replacing

MAX_INLINE_BYTES = 1900 << 20  # of weights in the model's own file, which Protocol Buffers limits to 2 GiB
_SMALL_BYTES = 1024  # shapes and axes stay inside, where shape inference can read them
_ALIGNMENT = 1 << 16  # lets a runtime map external data on every system


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes a graph as an ONNX file, whole or not at all. Weights past 1.9 GB go to `<path>.data` beside it.

    >>> hy.onnx.save(hy.trace(nn.ReLU(), hy.ones(2)), "model.onnx")
    >>> hy.compile(hy.onnx.load("model.onnx"))([-1.0, 3.0]).tolist()
    [0.0, 3.0]
    """
    if not isinstance(graph, Graph):
        raise ArgumentError(f"expected a graph, as hybrid.trace makes of a model, got {type(graph).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path to write to, got {type(path).__name__}")
    if graph.interface.string_ports:
        raise UnsupportedError("a graph that takes or gives strings can be saved only as a program, in a .hyb file")
    if (stateless := without_state(graph)) is None:
        raise UnsupportedError(
            f"an ONNX file keeps no state, and the outputs depend on some of {list(initial_state(graph))}; "
            "save a .hyb file, or take those as inputs and return their new values"
        )
    model, weights = _model_without_weights(stateless)
    helper.set_model_props(model, {key: text for key, text in graph.interface.metadata.items() if key != NESTS})
    with ExitStack() as files:
        model_file = files.enter_context(replacing(path))
        data_path = Path(f"{path}.data")
        external = sum(array.nbytes for array in weights.values()) > MAX_INLINE_BYTES
        data_file = files.enter_context(replacing(data_path)) if external else None
        for name, array in weights.items():
            if data_file and array.nbytes > _SMALL_BYTES:
                model.graph.initializer.append(_stored_beside(name, array, data_file, data_path.name))
            else:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        model_file.write(model.SerializeToString())


def _model_without_weights(graph: Graph) -> tuple[onnx.ModelProto, Mapping[Name, Array]]:
    graph = stripped(graph)
    writer, names = Writer(Shared.of(graph)), [port.name for port in graph.inputs]
    if "" in (*names, *graph.output_names):
        raise ArgumentError("ONNX needs a name for each input and output")
    results = translate(writer, rewrite(graph, portable.RULES), names)
    writer.label = ""
    results = writer.checked(results, graph.conditions)
    for result, name in zip(results, graph.output_names, strict=True):
        if result != name:
            if name in names:
                raise ArgumentError(f"in ONNX an input and an output cannot both be called {name!r}")
            writer.node("Identity", [result], [name], {})
    nodes, needed = writer.needed_nodes(graph.output_names)
    inputs, outputs = ([value_info(*port) for port in ports] for ports in (graph.inputs, graph.outputs))
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "main", inputs, outputs),
        opset_imports=[helper.make_opsetid("", writer.shared.opset)],
        producer_name="hybrid",
        producer_version=__version__,
    )
    return model, {name: array for name, array in writer.shared.weights.items() if name in needed}


def _stored_beside(name: Name, array: Array, data_file: BinaryIO, location: str) -> onnx.TensorProto:
    data_file.write(bytes(-data_file.tell() % _ALIGNMENT))
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=CODES[as_dtype(array.dtype)])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", data_file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    data_file.write(array.tobytes())
    return tensor
