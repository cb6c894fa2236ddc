"""The proof that rows are independent.

Each value either has nothing to do with the batch, or has one axis along which every element belongs to one row.
An operation keeps that property if it neither mixes elements along that axis nor uses the count of rows. A
row's number may only be used to find that same row. Whatever is not proved counts as dependent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from hybrid.ir.base.sizes import Atom, Shape, Size, Sym, as_atom, leaves, of_atom, product, substitute
from hybrid.ir.graph.builder import rewrite
from hybrid.ir.graph.nodes import Graph, Node
from hybrid.ir.graph.ports import map_sizes
from hybrid.ir.passes.expansion import expand_composite
from hybrid.ir.passes.rows.indices import Indices, drop_wrapping


class Batch(NamedTuple):
    """The dimensions that count rows, and the axis that has them in each input and output."""

    names: frozenset[str]
    input_axes: tuple[int, ...]
    output_axes: tuple[int | None, ...]  # None for an output that is the same for every row


class _Rows(NamedTuple):
    """Position `i` along `axis` belongs to row `i // run % rows`, as after merging the batch with other axes."""

    axis: int
    run: Size = 1


_Layout: TypeAlias = _Rows | None


class _Dependent(Exception):
    pass


def independent_batch(graph: Graph) -> Batch | str:
    """The first dimension of the first input whose rows are independent, or why there is none."""
    if graph.states:
        return "it keeps state"
    graph = rewrite(graph, [expand_composite, drop_wrapping])
    aliases = _equal_dims(graph)
    reasons = []
    for size in graph.parameters[0].shape if graph.parameters else ():
        if rows := as_atom(substitute(size, aliases)):
            try:
                return _Proof(rows, aliases).batch(graph)
            except _Dependent as reason:
                reasons.append(str(reason))
    return reasons[0] if reasons else "its first input has no dynamic dimension"


def _equal_dims(graph: Graph) -> dict[Atom, Size]:
    """Some exporters name the batch differently in each input; every call checks that they are equal."""
    aliases: dict[Atom, Size] = {}
    for size, relation in graph.conditions:
        difference = substitute(size, aliases)
        if relation == "==" and len(pair := sorted(leaves(difference))) == 2:
            kept, dropped = map(of_atom, pair)
            if difference in (kept - dropped, dropped - kept):
                aliases = {old: substitute(new, {pair[1]: kept}) for old, new in aliases.items()} | {pair[1]: kept}
    return aliases


def _need(condition: bool) -> None:
    if not condition:
        raise _Dependent


def _exact_quotient(size: Size, divisor: Size) -> Size:
    _need(size // divisor * divisor == size != 0)
    return size // divisor


class _Proof:
    def __init__(self, rows: Atom, aliases: Mapping[Atom, Size]) -> None:
        self.rows, self.count, self.aliases = rows, of_atom(rows), aliases
        self.indices = Indices(rows, self._plain)
        self.several: dict[Node, list[_Layout]] = {}  # for the results of branches and loops

    def batch(self, graph: Graph) -> Batch:
        inputs = []
        for port, node in zip(graph.inputs, graph.parameters, strict=True):
            if len(axes := self._axes(node)) != 1:
                raise _Dependent(f"the input {port.name!r} does not have the dimension {self.count} once")
            inputs.append(axes[0])
        outputs = self._results(graph, [_Rows(axis) for axis in inputs])
        for port, node, layout in zip(graph.outputs, graph.results, outputs, strict=True):
            if layout and self._shape(node)[layout.axis] != self.count:
                raise _Dependent(f"the output {port.name!r} has no axis of {self.count} alone")
        names = [self.rows, *(alias for alias, size in self.aliases.items() if size == self.count)]
        return Batch(frozenset(each.args[0] for each in names), tuple(inputs), tuple(x and x.axis for x in outputs))

    def _plain(self, size: Size) -> Size:
        return substitute(size, self.aliases) if self.aliases else size

    def _shape(self, node: Node) -> Shape:
        return tuple(map(self._plain, node.shape))

    def _axes(self, node: Node) -> list[int]:
        return [axis for axis, size in enumerate(self._shape(node)) if self.rows in leaves(size)]

    def _results(self, graph: Graph, inputs: Sequence[_Layout]) -> list[_Layout]:
        layouts = dict(zip(graph.parameters, inputs, strict=True))
        for node, layout in layouts.items():
            self._check_shape(node, layout)
        for node in graph.nodes[len(inputs) :]:
            try:
                self.indices.note(node)
                layouts[node] = self._layout(node, [layouts[operand] for operand in node.inputs])
                _need(node not in graph.results or not self.indices.is_numbered(node))
                self._check_shape(node, layouts[node])
            except _Dependent:
                place = f" at {node.origin}" if any(node.origin) else ""
                raise _Dependent(f"{node.op}{place} may depend on other rows along {self.count}") from None
        return [layouts[node] for node in graph.results]

    def _check_attributes(self, node: Node) -> None:
        """The count of rows may shape a result, but never enter a value or an offset."""
        used: list[Sym] = []
        map_sizes(tuple(value for name, value in node.attrs.items() if name not in ("shape", "shapes")), used.append)
        _need(all(self.rows not in leaves(self._plain(size)) for size in used))

    def _check_shape(self, node: Node, layout: _Layout) -> None:
        _need(self._axes(node) == ([layout.axis] if layout else []))
        if layout:
            repeats = _exact_quotient(self._shape(node)[layout.axis], self.count * layout.run)
            _need(self.rows not in leaves(repeats) | leaves(layout.run))

    def _layout(self, node: Node, operands: Sequence[_Layout]) -> _Layout:
        """`_check_shape` follows, and refuses a result whose shape has the rows elsewhere or has lost them."""
        attrs, first = node.attrs, operands[0] if operands else None
        if node.op == "result":
            return self.several[node.inputs[0]][int(attrs["index"])]
        if not self.indices.is_numbered(node):
            self._check_attributes(node)
            if any(map(self.indices.is_numbered, node.inputs)):
                return self._own_row(node, operands)
        elif node.op == "iota":
            return _Rows(0)
        if node.op in ("if", "while"):
            self.several[node] = self._branch(node, operands) if node.op == "if" else self._loop(node, operands)
            return None
        if not any(operands):
            if node.op == "broadcast" and (axes := self._axes(node)):  # all rows are alike, so any order will do
                return _Rows(axes[0], _exact_quotient(self._shape(node)[axes[0]], self.count))
            return None
        if node.kind == "pointwise" or node.op == "broadcast":
            return self._aligned(node, operands)
        if node.op == "matmul":
            return self._matmul(node, operands)
        if node.op == "take" and not first and operands[1]:
            return operands[1]._replace(axis=attrs["axis"] + operands[1].axis)
        if first is None:
            raise _Dependent
        match node.op:
            case "reshape":
                return self._reshape(node, first)
            case "permute":
                return first._replace(axis=attrs["order"].index(first.axis))
            case "slice" | "place":
                _need((attrs["starts"][first.axis], attrs["steps"][first.axis]) == (0, 1))
                return self._aligned(node, operands)
            case "concat" | "cumsum" | "argsort":
                _need(attrs["axis"] != first.axis)
                return self._aligned(node, operands)
            case "sum" | "prod" | "max" | "min":
                _need(first.axis not in attrs["axes"])
                return first
            case "conv":
                _need(first.axis == 0 and not operands[1])
                return first
            case "window" | "take":
                _need(attrs["axis"] != first.axis and not any(operands[1:]))
                return _beside(first, attrs["axis"], len(node.shape) - len(node.inputs[0].shape))
            case "scatter":
                updated = _beside(first, attrs["axis"], len(node.inputs[1].shape) - 1)
                _need(attrs["axis"] != first.axis and list(operands[1:]) == [None, updated])
                _need(self._shape(node.inputs[2])[updated.axis] == self._shape(node)[first.axis])
                return first
        raise _Dependent

    def _aligned(self, node: Node, operands: Sequence[_Layout]) -> _Rows:
        """Operands meet element by element: each has the rows in the same place, or stretches over them."""
        shape, pairs = self._shape(node), list(zip(node.inputs, operands, strict=True))
        found = {rows._replace(axis=rows.axis + len(shape) - len(x.shape)) for x, rows in pairs if rows}
        _need(len(found) == 1)
        (result,) = found
        for x, rows in pairs:
            if (axis := result.axis - len(shape) + len(x.shape)) >= 0:
                stretches = not rows and node.op not in ("place", "concat")
                _need(self._shape(x)[axis] == (1 if stretches else shape[result.axis]))
        return result

    def _own_row(self, node: Node, operands: Sequence[_Layout]) -> _Rows:
        """The one use of a row's number: to take elements of that row."""
        _need(node.op == "take" and not self.indices.is_numbered(node.inputs[0]))
        (source, index), axis = operands, node.attrs["axis"]
        if not (source and index and source.axis == axis):
            raise _Dependent
        _need(self._shape(node.inputs[0])[axis] == self.count * source.run)
        _need(self.indices.stays_in_row(node.inputs[1], source.run))
        return index._replace(axis=axis + index.axis)

    def _reshape(self, node: Node, rows: _Rows) -> _Rows:
        """Rows keep their distance in row-major order."""
        _need(len(axes := self._axes(node)) == 1)
        source, shape = self._shape(node.inputs[0]), self._shape(node)
        distance = rows.run * product(source[rows.axis + 1 :])
        return _Rows(axes[0], _exact_quotient(distance, product(shape[axes[0] + 1 :])))

    def _matmul(self, node: Node, operands: Sequence[_Layout]) -> _Rows:
        (a, b), (left, right), rank = node.inputs, operands, len(node.shape)
        if left and left.axis >= len(a.shape) - 2:
            _need(left.axis == len(a.shape) - 2 and not right)
            return left._replace(axis=rank - 2)
        if right and right.axis >= len(b.shape) - 2:
            _need(right.axis == len(b.shape) - 1 and not left)
            return right._replace(axis=rank - 1)
        return self._aligned(node, operands)

    def _branch(self, node: Node, operands: Sequence[_Layout]) -> list[_Layout]:
        """All rows go the same way, so none of them may have a say in it."""
        given = dict(zip(node.inputs, operands, strict=True))
        then, otherwise = (self._results(graph, [given[x] for x in inputs]) for _, graph, inputs in node.regions)
        _need(operands[0] is None and then == otherwise)
        return then

    def _loop(self, node: Node, operands: Sequence[_Layout]) -> list[_Layout]:
        """A test has no axis for rows, so the proof of the body refuses one that depends on them."""
        carried, results = node.attrs["carried"], self._results(node.attrs["body"], operands)
        _need(results[:carried] == list(operands[:carried]))
        return [*results[:carried], *(row and row._replace(axis=row.axis + 1) for row in results[carried:])]


def _beside(rows: _Rows, axis: int, added: int) -> _Rows:
    """Where the rows are once another axis has grown into `1 + added` axes."""
    return rows._replace(axis=rows.axis + added) if rows.axis > axis else rows
