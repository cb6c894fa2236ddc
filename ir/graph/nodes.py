"""The graph: immutable, typed nodes in an order where operands come first."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.ir.base.dtypes import Array, DType
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.sizes import Shape
from hybrid.ir.base.text import printable, without_folders
from hybrid.ir.base.types import Condition, TensorType
from hybrid.ir.graph import drawing, export
from hybrid.ir.graph.interface import Interface
from hybrid.ir.graph.members import Member
from hybrid.ir.graph.ports import Port, dims_in
from hybrid.ir.graph.weights import Weight
from hybrid.ir.ops.primitives import OPERATIONS, Kind

if TYPE_CHECKING:
    import networkx

_MAX_NOTEBOOK_NODES = 1000


class Origin(NamedTuple):
    """Where a node came from: `file:line` or an ONNX node's name, and the path of its module."""

    source: str = ""
    module: str = ""

    def __str__(self) -> str:
        return printable(" ".join(filter(None, self)))

    def without_folders(self) -> Origin:
        """As files, exports and reports name it."""
        return Origin(without_folders(self.source), self.module)


class Lineage(NamedTuple):
    """What a node that a rewrite made has to do with the graph as traced."""

    sources: tuple[Node, ...]  # the traced operations whose work it does; it was made for the last
    equals: Node | None  # a traced node that has this node's value,
    after: tuple[Node, ...]  # once these reshapes and permutations are applied to it


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """One operation and the value that it gives. Nodes compare by identity."""

    op: str
    inputs: tuple[Node, ...]
    attrs: Mapping[str, Any]
    type: TensorType
    origin: Origin = field(default_factory=Origin)
    lineage: Lineage | None = None

    @property
    def sources(self) -> tuple[Node, ...]:
        """The operations of the traced graph whose work this node does."""
        return self.lineage.sources if self.lineage else (self,)

    @property
    def composite(self) -> Node | None:
        """The traced composite, such as a softmax, that this node is a part of."""
        return next((source for source in self.sources[-1:] if source.kind == "composite"), None)

    @property
    def principal(self) -> Node:
        """The one of its sources that it most resembles: the convolution, and not the norm folded into it."""
        alike = (source for source in reversed(self.sources) if source.op == self.op)
        return self.composite or next(alike, self.sources[-1] if self.sources else self)

    @property
    def label(self) -> str:
        """The operation as the model spelled it: the `exp` inside a softmax says "softmax"."""
        if self.op == "attend":
            return "attention"
        if self.op == "place" and self.inputs[0].op == "broadcast" and not self.composite:
            return "pad"
        return self.composite.op if self.composite and self.kind != "contraction" else self.op

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def weight(self) -> Weight:
        """Of a constant."""
        weight: Weight = self.attrs["value"]
        return weight

    @property
    def kind(self) -> Kind:
        """Inputs, and the buffers that a plan adds, are sources too."""
        return OPERATIONS[self.op].kind if self.op in OPERATIONS else "source"

    @property
    def regions(self) -> tuple[Region, ...]:
        """The graphs inside a branch or a loop."""
        return regions_of(self.inputs, self.attrs) if self.op in ("if", "while") else ()

    @property
    def defines(self) -> tuple[str, ...]:
        """The dimensions that it sets for the nodes after it."""
        if self.kind != "control":
            return ()
        return (*self.attrs.get("dims", ()), *filter(None, [self.attrs.get("turns")]))

    @property
    def dims(self) -> frozenset[str]:
        """The dimensions that its attributes and regions take from outside."""
        used = dims_in(tuple(self.attrs.values()))
        if not (regions := self.regions):
            return used
        return used.union(*(each.graph.dims for each in regions)) - {*self.defines, self.attrs.get("counter")}

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"


class Region(NamedTuple):
    """A graph inside a node: the attribute that holds it, and the node's operands for its parameters."""

    name: str
    graph: Graph
    operands: tuple[Node, ...]


def regions_of(operands: tuple[Node, ...], attrs: Mapping[str, Any]) -> tuple[Region, ...]:
    if "body" in attrs:
        return (Region("body", attrs["body"], operands),)
    split = 1 + len(attrs["then"].parameters)
    return Region("then", attrs["then"], operands[1:split]), Region("otherwise", attrs["otherwise"], operands[split:])


class State(NamedTuple):
    """An input, by position, that takes the value of an output when a call has succeeded.

    With an `initial` value the program keeps the state itself. Without one, it is an array of the caller's.
    """

    input: int
    output: int
    initial: Array | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model's operations and weights, as `hybrid.trace` and `hybrid.onnx.load` give them. Print it, or compile it.

    `conditions` maps what each call must check to its error message.
    """

    parameters: tuple[Node, ...]
    results: tuple[Node, ...]
    output_names: tuple[str, ...]
    nodes: tuple[Node, ...]
    conditions: Mapping[Condition, str] = field(default_factory=dict)
    states: tuple[State, ...] = ()
    interface: Interface = field(default_factory=Interface)
    members: tuple[Member, ...] = ()  # the model's parameters and buffers, used or not
    marked: Graph | None = None  # the same with the places where gradients stop, if it has any

    def __post_init__(self) -> None:
        for state in self.states:
            if self.results[state.output].type != self.parameters[state.input].type:
                raise ShapeError(f"{self.outputs[state.output]} cannot update {self.inputs[state.input]}")

    def updating(self, updates: Mapping[int, int]) -> Graph:
        """With each output that `updates` maps to an input written into the caller's array for it."""
        return replace(self, states=tuple(State(position, output) for output, position in updates.items()))

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The `name`, `dtype` and `shape` of each input."""
        return tuple(Port(node.attrs["name"], *node.type) for node in self.parameters)

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The `name`, `dtype` and `shape` of each output."""
        return tuple(Port(name, *node.type) for name, node in zip(self.output_names, self.results, strict=True))

    @cached_property
    def use_counts(self) -> Counter[Node]:
        """How many nodes and outputs read each node."""
        return Counter([*self.results, *(operand for node in self.nodes for operand in set(node.inputs))])

    @cached_property
    def defined(self) -> dict[str, Node]:
        """The dimensions that its own nodes define, in their order."""
        return {name: node for node in self.nodes for name in node.defines}

    @cached_property
    def dims(self) -> frozenset[str]:
        """The dimensions that it takes from its inputs' shapes or, as a region, from outside."""
        sizes = (*(node.shape for node in self.parameters), *(condition.size for condition in self.conditions))
        return dims_in(sizes).union(*(node.dims for node in self.nodes)).difference(self.defined)

    @cached_property
    def conditions_after(self) -> dict[Node | None, dict[Condition, str]]:
        """The conditions by the node that defines the last of their dimensions. Those under None need none."""
        order = {name: number for number, name in enumerate(self.defined)}
        grouped: dict[Node | None, dict[Condition, str]] = {None: {}} | {node: {} for node in self.defined.values()}
        for condition, message in self.conditions.items():
            names = dims_in(condition.size).intersection(order) if order else ()
            grouped[self.defined[max(names, key=order.__getitem__)] if names else None][condition] = message
        return grouped

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, each followed by those in its regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.graph.all_nodes()

    def __copy__(self) -> Graph:
        return replace(self)

    def __deepcopy__(self, memo: object) -> Graph:
        return replace(self)  # nodes never change, so copies share them

    def __reduce__(self) -> Any:
        """A pickle must lose private data, whichever modules happen to be loaded. So this one call goes upward."""
        return import_module("hybrid.ir.formats.stripping").pickled(self)

    def to_networkx(self) -> networkx.MultiDiGraph[int]:
        """Nodes are numbered as when printed, and an edge's key is the operand's position."""
        return export.to_networkx(self)

    def to_json(self) -> str:
        """The structure, types and origins, without the weights."""
        return json.dumps(export.as_data(self), allow_nan=False)

    def to_dot(self) -> str:
        """The graph as text for Graphviz."""
        return drawing.to_dot(self)

    def to_svg(self) -> str:
        """The graph as a picture. It needs the `inspect` extra."""
        return drawing.to_svg(self)

    def _repr_svg_(self) -> str | None:
        """A notebook draws a small graph if Graphviz is installed, and otherwise prints it."""
        return self.to_svg() if len(list(self.all_nodes())) <= _MAX_NOTEBOOK_NODES and find_spec("pygraphviz") else None

    def __repr__(self) -> str:
        return export.to_text(self)


def ancestors(results: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The results and all that they depend on, operands first. The search ends at nodes that `stop` accepts."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    pending = [(node, False) for node in reversed(list(results))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if not stop(node):
                pending += [(operand, False) for operand in reversed(node.inputs)]
    return ordered
