"""What a model's file says of itself and of its inputs and outputs."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.ir.base.dtypes import DType, string
from hybrid.ir.base.errors import UnsupportedError
from hybrid.onnx.element_types import STRING, dtype_of


class Declared(NamedTuple):
    """A graph's input or output. A size is a count, a name or None; so is a shape of unknown rank None.

    The element type and the shape are those of the innermost tensors, and `spelling` reads "seq(tensor(float))".
    """

    name: str
    kind: str
    element_type: int
    shape: tuple[int | str | None, ...] | None
    spelling: str = ""

    @property
    def is_sequence(self) -> bool:
        return self.spelling.removeprefix("optional(").startswith("seq(")

    @property
    def sizes(self) -> list[int | str | None]:
        """With None for all that converters write for a dimension without a name."""
        return [None if size in (-1, "?", "*", "None", "-1") else size for size in self.shape or ()]


class About(NamedTuple):
    """What a model says about itself."""

    producer: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    metadata: dict[str, str]


class Summary(NamedTuple):
    """All that a session tells of its model. Old exporters list the weights as inputs too."""

    inputs: list[Declared]
    initialised: frozenset[str]  # the inputs that have a weight of their name
    outputs: list[Declared]
    ir_version: int
    about: About


def item_name(sequence: str, position: int) -> str:
    return f"{sequence}.{position}"


def lengths_name(sequence: str) -> str:
    return f"{sequence}.lengths"


def port_dtype(declared: Declared) -> DType:
    """Of a tensor, of a sequence's items, or of a map's values."""
    if declared.element_type == STRING and declared.kind in ("tensor", "optional") and not declared.is_sequence:
        return string
    if declared.spelling.count("seq(") + declared.spelling.count("map(") > 1 or not declared.element_type:
        kind = declared.spelling if declared.element_type else declared.kind or "value without a type"
        raise UnsupportedError(f"the input {declared.name!r} is of the kind {kind}, which is not supported")
    return dtype_of(declared.element_type)
