"""Which of a model's stored tensors are parameters, and which are buffers. ONNX itself does not say."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from hybrid.ir.graph.members import Member, Role
from hybrid.ir.graph.nodes import Graph
from hybrid.onnx.element_types import DTYPES
from hybrid.onnx.model import Block
from hybrid.onnx.weights import TensorProto

_FLOAT_TYPES = {code for code, dtype in DTYPES.items() if dtype.is_floating_point}


@dataclass(eq=False)
class Initializer:
    name: str
    tensor: TensorProto
    role: Role

    @cached_property
    def member(self) -> Member:
        return Member(self.tensor.value.read(), (self.name,), self.role)


def initializers(block: Block) -> dict[str, Initializer]:
    """The floating-point ones. A single number is an exporter's constant, unless it is named as a layer's."""
    statistics = {name for call in block.calls if call.operator == "BatchNormalization" for name in call.inputs[3:5]}
    found = {}
    for name, tensor in block.weights.items():
        last = name.rpartition(".")[2]
        role: Role = "buffer" if name in statistics or last in ("running_mean", "running_var") else "parameter"
        if tensor.element_type in _FLOAT_TYPES and (
            role == "buffer" or last in ("weight", "bias") or math.prod(tensor.shape) > 1
        ):
            found[name] = Initializer(name, tensor, role)
    return found


def members_in(graph: Graph, candidates: Iterable[Initializer]) -> tuple[Member, ...]:
    """Those that the graph reads. Others only gave sizes or settings, such as the scales of a Resize."""
    weights = (node.weight for node in graph.all_nodes() if node.op == "constant")
    read = {weight.names[0]: weight for weight in weights if isinstance(weight, Member)}
    return tuple(read[each.name] for each in candidates if each.name in read)
