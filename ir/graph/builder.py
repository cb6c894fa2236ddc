"""Building graphs node by node, with types inferred and equal nodes shared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import Array, DType, Number, int64, scalar_array
from hybrid.ir.base.errors import ArgumentError, Error
from hybrid.ir.base.sizes import Sym
from hybrid.ir.base.types import Condition, TensorType, condition_sink
from hybrid.ir.graph.interpreter import walk
from hybrid.ir.graph.members import Member
from hybrid.ir.graph.nodes import Graph, Node, Origin, State, ancestors, regions_of
from hybrid.ir.graph.ports import dims_in
from hybrid.ir.graph.provenance import Ledger
from hybrid.ir.graph.weights import Weight, as_weight
from hybrid.ir.ops.primitives import OPERATIONS

# A rule looks at a new node, and gives a replacement of the same type or None. If it has `roots`, it sees
# only the operations in them.
Rule: TypeAlias = Callable[[Node], Node | None]

_SHARED_CONSTANT_BYTES = 1024
_active: ContextVar[Builder] = ContextVar("builder")


class Builder:
    """Collects one graph. Each node that it makes is offered to `rules` first."""

    def __init__(self, rules: Sequence[Rule] = ()) -> None:
        self.rules = rules
        self._rules_by_op: dict[str, list[Rule]] = {}
        self.origin = Origin()
        self.parameters: list[Node] = []
        self.conditions: dict[Condition, str] = {}
        self.use_counts: Counter[Node] = Counter()
        self.recent: list[Node] = []  # the nodes made since `rewrite` last emptied it
        self._made: dict[object, Node] = {}
        self._order: dict[Node, int] = {}
        self._values: list[object] = []  # of constants, alive so that their ids stay their own
        self._definers: dict[str, Node] = {}

    @contextmanager
    def active(self) -> Iterator[Builder]:
        """Sends `emit`, and the conditions that type rules find, to this builder."""
        tokens = _active.set(self), condition_sink.set(self._note_condition)
        try:
            yield self
        finally:
            _active.reset(tokens[0])
            condition_sink.reset(tokens[1])

    def _note_condition(self, condition: Condition, message: str) -> None:
        self.conditions.setdefault(condition, f"{message} (at {self.origin})" if any(self.origin) else message)

    def parameter(self, name: str, type: TensorType) -> Node:
        node = Node("input", (), {"name": name}, type)
        self.parameters.append(node)
        return node

    def add(self, op: str, inputs: tuple[Node, ...], attrs: Mapping[str, Any], type: TensorType | None = None) -> Node:
        key = _constant_key(attrs["value"]) if op == "constant" else (op, inputs, attribute_key(attrs))
        if key not in self._made:
            if op == "constant":
                self._values.append(attrs["value"])
                attrs = {"value": as_weight(attrs["value"])}
            node = Node(op, inputs, attrs, type or infer(op, [operand.type for operand in inputs], attrs), self.origin)
            self._order[node] = len(self._order)
            self.recent.append(node)
            if "dims" in attrs:
                self._definers.update(dict.fromkeys(node.defines, node))
            self._made[key] = next(filter(None, (rule(node) for rule in self._rules_for(op))), node)
        return self._made[key]

    def _rules_for(self, op: str) -> list[Rule]:
        if op not in self._rules_by_op:
            self._rules_by_op[op] = [rule for rule in self.rules if op in getattr(rule, "roots", (op,))]
        return self._rules_by_op[op]

    @property
    def size(self) -> int:
        """How many nodes have been made."""
        return len(self._order)

    def position(self, node: Node) -> int:
        """When a node was made; inputs come before all."""
        return self._order.get(node, -1)

    def needed(self, results: Sequence[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
        """The results, their operands, and what defines the dimensions of these and of the conditions, as made."""
        found: dict[Node, None] = {}
        new, dims = ancestors(results, stop), set(dims_in(tuple(self.conditions)) if self._definers else ())
        while True:
            found.update(dict.fromkeys(new))
            dims.update(*(node.dims for node in new if self._definers))
            definers = [node for name, node in self._definers.items() if name in dims and node not in found]
            if not definers:
                return sorted(found, key=self.position)
            new = ancestors(definers, lambda node: node in found or stop(node))

    def finish(
        self, results: Sequence[Node], names: Sequence[str] | None = None, states: Sequence[State] = ()
    ) -> Graph:
        """The graph of all that the results need, in the order of making."""
        names = names or ["output" if len(results) == 1 else f"output{n}" for n in range(len(results))]
        if len(names) != len(results) or len(set(names)) != len(names):
            raise ArgumentError(f"expected {len(results)} distinct output names, got {list(names)}")
        needed = [node for node in self.needed(results) if node.op != "input"]
        parameters = tuple(self.parameters)
        return Graph(parameters, tuple(results), tuple(names), (*parameters, *needed), self.conditions, tuple(states))


def attribute_key(attrs: Mapping[str, Any]) -> tuple[object, ...]:
    """Equal only for attributes that mean the same. Python's own equality takes -0.0 for 0.0, and True for 1."""
    return tuple([(name, _exact(attrs[name])) for name in sorted(attrs)])


def _exact(value: Any) -> object:
    if isinstance(value, tuple):
        return tuple([each if type(each) is int else _exact(each) for each in value])
    return repr(value) if isinstance(value, (bool, float, np.floating)) else value


def _constant_key(value: Array | Weight) -> object:
    if value.nbytes <= _SHARED_CONSTANT_BYTES and not isinstance(value, Member):
        return value.dtype, value.shape, np.asarray(value).tobytes()
    return id(value)


def infer(op: str, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> TensorType:
    try:
        return OPERATIONS[op].infer(*types, **attrs)
    except Error as error:
        raise type(error)(f"{op}: {error}") from None


def emit(op: str, *operands: Node | Number | Sym, **attrs: Any) -> Node:
    """Adds a node to the active builder. Numbers and sizes take the type of the last node among the operands."""
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    inputs = tuple(each if isinstance(each, Node) else scalar(each, nodes[-1].dtype) for each in operands)
    return _active.get().add(op, inputs, attrs)


def constant(value: Any) -> Node:
    return emit("constant", value=value if isinstance(value, Weight) else np.asarray(value))


def scalar(value: Number | Sym, dtype: DType) -> Node:
    if not isinstance(value, Sym):
        return constant(scalar_array(value, dtype))
    size = emit("size", value=value)
    return size if dtype is int64 else emit("cast", size, dtype=dtype)


def uses(node: Node) -> int:
    """During `rewrite`: how many nodes and outputs of the original graph read this value."""
    return _active.get().use_counts[node]


def used_once(node: Node) -> bool:
    return uses(node) <= 1


def inline(graph: Graph, operands: Sequence[Node]) -> list[Node]:
    """Copies a graph into the active builder, with `operands` for its parameters."""
    builder = _active.get()
    return walk(graph, operands, lambda node, inputs: builder.add(node.op, tuple(inputs), node.attrs))


def clone(
    graph: Graph, builder: Builder, copy: Callable[[Node, tuple[Node, ...]], Node], dropped: Container[Node] = ()
) -> Graph:
    """Builds a graph anew from `copy(node, operands)` of its nodes, and of the parameters that are `dropped`."""
    builder.parameters = [node for node in graph.parameters if node not in dropped]
    builder.conditions = dict(graph.conditions)
    copies = {node: node for node in builder.parameters}
    with builder.active():
        for node in graph.nodes:
            if node not in copies:
                builder.origin = node.origin
                copies[node] = copy(node, tuple(copies[operand] for operand in node.inputs))
    return builder.finish([copies[node] for node in graph.results], graph.output_names, graph.states)


def rewrite(graph: Graph, rules: Sequence[Rule], constants: Mapping[Node, Node] | None = None) -> Graph:
    """Rebuilds a graph through `rules` in one sweep, which also drops repeated and dead nodes.

    The parameters in `constants` give way to those.
    """
    builder, ledger, known = Builder(rules), Ledger(), constants or {}

    def copy(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = known.get(old, old)
        attrs, unchanged = node.attrs, all(a.type == b.type for a, b in zip(inputs, node.inputs, strict=True))
        if node.op in ("if", "while"):
            inputs, attrs = _rewrite_regions(inputs, attrs, rules)
        new = builder.add(node.op, inputs, attrs, node.type if unchanged else None)
        builder.use_counts[new] += graph.use_counts[old] - (new in inputs)
        ledger.note(node, builder.recent, new)
        builder.recent.clear()
        return new

    rewritten = clone(graph, builder, copy, known)
    ledger.settle(rewritten)
    return rewritten


def _rewrite_regions(
    operands: tuple[Node, ...], attrs: Mapping[str, Any], rules: Sequence[Rule]
) -> tuple[tuple[Node, ...], Mapping[str, Any]]:
    """Constants move into the regions that take them, where rules can see them for what they are."""
    kept, regions = list(operands[:1] if "then" in attrs else ()), {}
    for name, graph, given in regions_of(operands, attrs):
        pairs = list(zip(graph.parameters, given, strict=True))
        constants = {inside: x for inside, x in pairs[attrs.get("carried", 0) :] if x.op == "constant"}
        regions[name] = rewrite(graph, rules, constants)
        kept += [x for inside, x in pairs if inside not in constants]
    return tuple(kept), {**attrs, **regions}
