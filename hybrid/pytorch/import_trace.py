"""The trace that an FX graph runs under."""

from __future__ import annotations

from collections.abc import Callable

from hybrid.core import dispatch
from hybrid.core.capture import Trace
from hybrid.core.generator import split_key
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.ir.graph.state import OLD
from hybrid.tensors import Tensor


class ImportTrace(Trace):
    """The first random draw adds a key to the inputs, and `key` is the one for the next call."""

    key: Tensor | None = None

    def feed(self, source: Callable[[], Array], type: TensorType, what: str, undo: Callable[[], None]) -> Node:
        if self.key is None:
            self.key = dispatch.from_node(self.builder.parameter(OLD + RANDOM_KEY, type))
        drawn, self.key = split_key(self.key)
        return drawn
