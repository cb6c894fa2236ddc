"""What a session tells about its model."""

from __future__ import annotations

from dataclasses import dataclass

from hybrid.ir.graph.ports import Port
from hybrid.onnx.declarations import Declared
from hybrid.onnx.element_types import CODES, STRING, tensor_type_name


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A size is a count, a name or None, and `type` reads as "tensor(float)" does."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """The descriptive fields of the model's file."""

    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


def described(declared: Declared, inferred: Port | None = None) -> NodeArg:
    """What the file leaves open of an output comes from the compiled program, where that knows it."""
    spelling, shape = declared.spelling, list(declared.shape or ()) if "seq" not in declared.spelling else []
    shape = [None if isinstance(size, int) and size < 0 else size for size in shape]
    if inferred and declared.kind in ("tensor", ""):
        spelling = tensor_type_name(CODES.get(inferred.dtype, STRING))
        known = [size if isinstance(size, int) else None for size in inferred.shape]
        given = shape if len(shape) == len(known) else [None] * len(known)
        shape = [old if new is None else new for old, new in zip(given, known, strict=True)]
    return NodeArg(declared.name, spelling, shape)
