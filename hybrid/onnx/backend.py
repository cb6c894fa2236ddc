"""ONNX's standard back-end interface, over the CPU compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from hybrid.compiler.compiling import compile
from hybrid.compiler.program import Program
from hybrid.ir.base.errors import ArgumentError, DeviceError, UnsupportedError
from hybrid.ir.graph.nodes import ancestors
from hybrid.onnx import standard
from hybrid.onnx.declarations import port_dtype
from hybrid.onnx.known import NotKnownError
from hybrid.onnx.model import Model, parse_model
from hybrid.onnx.specialising import as_declared, inputs_to_fix, is_setting, specialised
from hybrid.onnx.survey import check_supported
from hybrid.ops.creation import to_array

_KEPT_PROGRAMS = 16


class Backend(base.Backend):
    """Runs a `ModelProto` on the CPU, as `onnx.backend.base.Backend` describes."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether it runs on that device: only "CPU"."""
        return device in ("CPU", "CPU:0")

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """ONNX's test runner passes its own settings as `kwargs`; none concerns the back end."""
        if not cls.supports_device(device):
            raise DeviceError(f"the back end runs on 'CPU', not on {device!r}")
        if not isinstance(model, onnx.ModelProto):
            raise ArgumentError(f"expected an onnx.ModelProto, got {type(model).__name__}")
        return PreparedModel(parse_model(model.SerializeToString()))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`inputs` has an array for each input that the node names. `opset_version` defaults to the newest."""
        names = [name for name in node.input if name]
        arrays = {name: to_array(value) for name, value in zip(names, _in_order(inputs, names), strict=True)}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=n) for n in node.output if n])
        opset = helper.make_opsetid("", kwargs.get("opset_version", standard.NEWEST_OPSET))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(arrays)


class PreparedModel(base.BackendRep):
    """Compiles for the shapes that it is given, and for the values of inputs that decide a shape or an axis."""

    def __init__(self, model: Model) -> None:
        check_supported(model)
        for declared in (*model.inputs, *model.graph.outputs):
            if declared.kind not in ("tensor", ""):
                raise UnsupportedError(f"{declared.name!r} is of the kind {declared.kind}; the back end takes tensors")
        self._model = model
        self._deciding: frozenset[str] = frozenset()
        self._program = lru_cache(_KEPT_PROGRAMS)(self._compiled)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for a list of arrays or a mapping from names to them."""
        declared = self._model.inputs
        values = _in_order(inputs, [each.name for each in declared])
        arrays = {each.name: as_declared(_decoded(value), each) for each, value in zip(declared, values, strict=True)}
        while True:
            deciding = self._deciding
            key = tuple((name, x.shape, x.tobytes() if name in deciding else None) for name, x in arrays.items())
            try:
                program = self._program(key)
                break
            except UnsupportedError as error:
                if (wanted := inputs_to_fix(error, arrays)) <= deciding:
                    raise
                self._deciding = deciding | wanted
        results = program(*(x for name, x in arrays.items() if name not in deciding))
        outputs = base.namedtupledict("Outputs", [port.name for port in program.outputs])
        return outputs(*results) if isinstance(results, tuple) else outputs(results)

    def _compiled(self, key: tuple[tuple[str, tuple[int, ...], bytes | None], ...]) -> Program:
        values = {
            name: np.frombuffer(content, port_dtype(declared).numpy).reshape(shape)
            for declared, (name, shape, content) in zip(self._model.inputs, key, strict=True)
            if content is not None
        }
        graph = specialised(self._model, {}, {name: shape for name, shape, _ in key}, values)
        for node in graph.defined.values():  # a size that is fixed is faster, and broadcasts if it is 1
            inputs = [each for each in ancestors(node.inputs[:1]) if each.op == "input"]
            if node.op != "while" and inputs and all(is_setting(each.type) for each in inputs):
                raise NotKnownError("a shape depends on a setting", (each.attrs["name"] for each in inputs))
        return compile(graph)


def _in_order(inputs: Any, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise ArgumentError(f"expected the inputs {list(names)}, got {list(inputs)}")
        return [inputs[name] for name in names]
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise ArgumentError(f"expected the {len(names)} inputs {list(names)}, got {len(values)}")
    return values


def _decoded(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
