"""Collects the nodes of one ONNX graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from hybrid.ir.base.dtypes import Array, DType, Number, scalar_array
from hybrid.ir.base.sizes import Atom, Shape, Size, as_atom, nonnegative, terms_of
from hybrid.ir.base.types import Condition
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.onnx.element_types import CODES

Name: TypeAlias = str

OPSET = 20


@dataclass
class Shared:
    """What the main graph and the regions in it have in common."""

    fresh_names: Iterator[Name]
    dims: dict[str, tuple[Name, int | None]]  # the tensor and the axis that give each dimension, or its scalar
    weights: dict[Name, Array] = field(default_factory=dict)
    weight_names: dict[object, Name] = field(default_factory=dict)
    opset: int = OPSET

    @classmethod
    def of(cls, graph: Graph) -> Shared:
        taken = {port.name for port in (*graph.inputs, *graph.outputs)}
        dims: dict[str, tuple[Name, int | None]] = {
            atom.args[0]: (port.name, axis)
            for port in reversed(graph.inputs)
            for axis, size in enumerate(port.shape)
            if (atom := as_atom(size))
        }
        return cls((name for number in itertools.count() if (name := f"v{number}") not in taken), dims)


class Writer:
    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.values: dict[Node, Name] = {}
        self.results: dict[Node, list[Name]] = {}  # of the nodes that have several
        self.label = ""  # what the nodes now being written are called
        self._nodes: list[tuple[onnx.NodeProto, set[Name]]] = []
        self._made: dict[object, Name] = {}
        self._transposes: dict[Name, tuple[Name, Sequence[int]]] = {}
        self._reshapes: dict[Name, tuple[Name, Shape]] = {}

    def __getitem__(self, node: Node) -> Name:
        return self.values[node]

    def op(self, operator: str, *inputs: Name, **attributes: Any) -> Name:
        """A node with one output. Equal nodes are written once."""
        key = (operator, inputs, repr(attributes))
        if key not in self._made:
            (self._made[key],) = self.node(operator, inputs, self.names(1), attributes)
        return self._made[key]

    def names(self, count: int) -> list[Name]:
        return list(itertools.islice(self.shared.fresh_names, count))

    def node(
        self, operator: str, inputs: Sequence[Name], outputs: list[Name], attributes: dict[str, Any]
    ) -> list[Name]:
        name = f"{self.label}/{operator}_{outputs[0]}"
        node = helper.make_node(operator, inputs, outputs, name, **attributes)
        self._nodes.append((node, _reads(node)))
        return outputs

    def needed_nodes(self, outputs: Sequence[Name]) -> tuple[list[onnx.NodeProto], set[Name]]:
        """The nodes that the outputs depend on, and all the names that those read."""
        needed, kept = set(outputs), []
        for node, reads in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed |= reads
        return kept[::-1], needed

    def constant(self, value: Array) -> Name:
        key = (value.dtype, value.shape, value.tobytes()) if value.size <= 32 else id(value)
        if key not in self.shared.weight_names:
            (name,) = self.names(1)
            self.shared.weight_names[key], self.shared.weights[name] = name, value
        return self.shared.weight_names[key]

    def scalar(self, value: Number, dtype: DType) -> Name:
        return self.constant(scalar_array(value, dtype))

    def cast(self, x: Name, dtype: DType) -> Name:
        return self.op("Cast", x, to=CODES[dtype])

    def transposed(self, x: Name, order: Sequence[int]) -> Name:
        """Merges with a transposition before it, which is how channels-last convolutions come out channels-first."""
        if x in self._transposes:
            x, earlier = self._transposes[x]
            order = [earlier[axis] for axis in order]
        if list(order) == sorted(order):
            return x
        result = self.op("Transpose", x, perm=list(order))
        self._transposes[result] = (x, order)
        return result

    def reshaped(self, x: Name, old: Shape, new: Shape) -> Name:
        x, old = self._reshapes.get(x, (x, old))
        if old == new:
            return x
        result = self.op("Reshape", x, self.sizes(new), allowzero=1)
        self._reshapes[result] = (x, old)
        return result

    def sizes(self, sizes: Sequence[Size]) -> Name:
        """A vector of int64."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        if len(sizes) > 1:
            return self.op("Concat", *(self.sizes([size]) for size in sizes), axis=0)
        terms = (
            reduce(lambda a, b: self.op("Mul", a, b), [*map(self._atom, atoms), *self._coefficient(factor, atoms)])
            for atoms, factor in terms_of(sizes[0])
        )
        return reduce(lambda a, b: self.op("Add", a, b), terms)

    def size(self, size: Size) -> Name:
        """A scalar of int64."""
        return (
            self.constant(np.array(size, np.int64)) if isinstance(size, int) else self.op("Squeeze", self.sizes([size]))
        )

    def count_to(self, size: Size) -> Name:
        return self.op("Range", self.size(0), self.size(size), self.size(1))

    def checked(self, results: Sequence[Name], conditions: Mapping[Condition, str]) -> list[Name]:
        """ONNX has no assertion, so a condition that fails is an index out of range, in a Gather that results need."""
        one, label = self.sizes([1]), self.label
        for (size, relation), message in conditions.items():
            self.label, value = "", self.sizes([size])
            excess = self.op("Abs", value if relation == "==" else self.op("Min", value, self.sizes([0])))
            self.label = message.replace("/", " ")  # a runtime's error names the node
            one = self.op("Gather", one, excess)
        self.label = label
        if not conditions:
            return list(results)
        return [self.op("Reshape", x, self.op("Mul", self.op("Shape", x), one), allowzero=1) for x in results]

    def _coefficient(self, factor: int, atoms: Sequence[Atom]) -> list[Name]:
        return [] if factor == 1 and atoms else [self.sizes([factor])]

    def _atom(self, atom: Atom) -> Name:
        if atom.kind == "dim":
            name, axis = self.shared.dims[atom.args[0]]
            if axis is None:
                return self.op("Unsqueeze", name, self.sizes([0]))
            return self.op("Shape", name, start=axis, end=axis + 1)
        operands = [self.sizes([each]) for each in atom.args]
        if atom.kind != "//":
            return self.op(atom.kind.title(), *operands)
        (numerator, divisor), one = operands, self.sizes([1])
        if not isinstance(atom.args[1], int):  # dividing by an empty size gives 0
            numerator, divisor = self.op("Mul", numerator, self.op("Min", divisor, one)), self.op("Max", divisor, one)
        if not nonnegative(atom.args[0]):  # Div rounds towards zero
            below_zero = self.op("Min", self.op("Max", numerator, self.sizes([-1])), self.sizes([0]))
            numerator = self.op("Add", numerator, self.op("Mul", below_zero, self.op("Sub", divisor, one)))
        return self.op("Div", numerator, divisor)


def _reads(node: onnx.NodeProto) -> set[Name]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return set(node.input).union(*map(_reads, inner))


def value_info(name: Name, dtype: DType, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, CODES[dtype], list(map(_spelled, shape)))


def _spelled(size: Size) -> int | str:
    atom = as_atom(size)
    return size if isinstance(size, int) else atom.args[0] if atom and atom.kind == "dim" else str(size)
