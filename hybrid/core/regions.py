"""Tracing the inside of a branch or a loop into a graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hybrid.core.capture import Trace, active_trace, user_line
from hybrid.core.storage import Storage, ViewStep
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import TraceError
from hybrid.ir.base.ranges import Ranges
from hybrid.ir.base.sizes import Size
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder, emit, infer
from hybrid.ir.graph.nodes import Graph, Node, Origin, ancestors

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class RegionTrace(Trace):
    """It reads the tensors around it through the trace that it is in, and changes only those that it made."""

    def __init__(self, outer: Trace, turn: Size | None = None) -> None:
        super().__init__()
        self._turn = turn
        self.outer, self.modules, self._module_paths = outer, outer.modules, outer._module_paths
        self.numbers, self.sizes_read = outer.numbers, dict(outer.sizes_read)
        self._sent_to_gpu, self.stops = outer._sent_to_gpu, outer.stops
        self.builder.rules, self._ranges = outer.builder.rules, Ranges(outer.ranges)
        self._fixed: dict[Node, bool] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with _within(self):
            yield
        if self.rebound:
            raise TraceError(f"{user_line()}: a branch or a loop cannot assign the data of a tensor from outside")

    def place(self) -> Origin:
        return self.origin or self.outer.place()

    def check_request(self, attrs: Mapping[str, Any]) -> None:
        self.outer.check_request(attrs)

    def constant_value(self, node: Node) -> Array | None:
        return self.outer.constant_value(node)

    def root(self, tensor: Tensor) -> tuple[Node, ViewStep | None]:
        if tensor._storage.owner is self:
            return tensor._storage.data, None
        with _within(self.outer):
            return self.outer.root(tensor)

    def write(self, storage: Storage, node: Node) -> None:
        if storage.owner is not self or storage.data in self.builder.parameters:
            raise TraceError(
                f"{user_line()}: a branch or a loop changes a tensor in place that it did not make; "
                "change a clone, and return that"
            )
        storage.data = node

    def feed(self, source: Any, type: TensorType, what: str, undo: Callable[[], None]) -> Node:
        """All that a graph for inference is fed is the key of a draw. Each turn of a loop makes its own of that."""
        with _within(self.outer):
            key = self.outer.feed(source, type, what, undo)
        if self._turn is None:
            return key
        return emit("xor", key, emit("random_bits", emit("add", key, self._turn), count=4, dtype=key.dtype))

    def settle(self, storage: Storage) -> None:
        if self.constant_value(storage.data) is None:
            raise TraceError(f"{user_line()}: this tensor was made inside a branch or a loop, which must return it")
        super().settle(storage)

    def close(
        self, parameters: Sequence[Node], results: Sequence[Node], changing: Sequence[str] | None = None
    ) -> tuple[Graph, list[Node]]:
        """The region's graph, and the outer nodes for the parameters that it has after the given ones.

        A loop names the dimensions that are `changing`. What is the same in all its turns, and cannot fail, is
        computed before it. What follows from constants alone always is.
        """
        own = self.builder.needed(results, stop=lambda node: self.builder.position(node) < 0)
        moved = self._move_out([node for node in own if self.builder.position(node) >= 0], set(parameters), changing)
        captured: dict[Node, Node] = {}
        with Builder().active() as builder:
            builder.conditions = self.builder.conditions
            copies = {node: builder.parameter(node.attrs["name"], node.type) for node in parameters}

            def inside(node: Node) -> Node:
                if node in copies:
                    return copies[node]
                if self._is_cheap(node, is_own=node in moved):
                    return copied(node)
                outer = moved.get(node, node)
                if outer not in captured:
                    captured[outer] = builder.parameter(f"outer{len(captured)}", outer.type)
                return captured[outer]

            def copied(node: Node) -> Node:
                operands = tuple(map(inside, node.inputs))
                builder.origin = node.origin
                copies[node] = builder.add(node.op, operands, node.attrs, node.type)
                return copies[node]

            for node in own:
                if self.builder.position(node) >= 0 and node not in moved:
                    copied(node)
            return builder.finish(list(map(inside, results))), list(captured)

    def _move_out(self, nodes: Sequence[Node], staying: set[Node], changing: Sequence[str] | None) -> dict[Node, Node]:
        moved: dict[Node, Node] = {}
        dims, builder = set(changing or ()), self.outer.builder
        for node in nodes:
            steady = staying.isdisjoint(node.inputs) and dims.isdisjoint(node.dims) and node.kind != "control"
            if steady and (self._is_fixed(node) or (changing is not None and _cannot_fail(node))):
                builder.origin = node.origin
                moved[node] = builder.add(node.op, tuple(moved.get(x, x) for x in node.inputs), node.attrs, node.type)
            else:
                staying.add(node)
                dims.update(node.defines)
        return moved

    def _is_fixed(self, node: Node) -> bool:
        """Whether no input and no dimension sways it."""
        for each in ancestors([node], stop=self._fixed.__contains__):
            if each not in self._fixed:
                self._fixed[each] = each.op != "input" and not each.dims and all(map(self._fixed.get, each.inputs))
        return self._fixed[node]

    def _is_cheap(self, node: Node, is_own: bool) -> bool:
        """Whether to make it again inside, where its readers can compute it in passing, and not to store it."""
        if node.op == "constant":
            return node.type.numel == 1
        is_view = node.op == "broadcast" or (node.kind == "view" and not self._is_fixed(node))
        return is_own and (is_view or node.kind == "source")


@contextmanager
def _within(trace: Trace) -> Iterator[None]:
    token = active_trace.set(trace)
    try:
        with trace.builder.active():
            yield
    finally:
        active_trace.reset(token)


def _cannot_fail(node: Node) -> bool:
    with Builder().active() as builder:
        infer(node.op, [operand.type for operand in node.inputs], node.attrs)
    return not builder.conditions and node.op not in ("take", "scatter", "bounded")
