"""Bounds on computed indices, which show that a gather over a flattened batch keeps each row to itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hybrid.ir.base.dtypes import int64
from hybrid.ir.base.sizes import Atom, Size, leaves, nonnegative, of_atom, var
from hybrid.ir.graph.nodes import Node, ancestors
from hybrid.ir.passes.patterns import literal


class _Range(NamedTuple):
    low: Size
    high: Size


def drop_wrapping(node: Node) -> Node | None:
    """Indexing counts a negative index from the end, which offsets made of positions have no need of."""
    if node.op != "where":
        return None
    condition, _, index = node.inputs
    test = condition.inputs[0] if condition.op == "and" else condition
    wraps = test.op == "lt" and test.inputs[0] is index and literal(test.inputs[1]) == 0
    return index if wraps and index.type == node.type and _never_negative(index) else None


def _never_negative(index: Node) -> bool:
    def keeps_sign(node: Node) -> bool:
        return node.kind == "view" or node.op in ("add", "mul")

    def counts(node: Node) -> bool:
        if node.op == "size":
            return nonnegative(node.attrs["value"])
        return node.op == "iota" or ((value := literal(node)) is not None and value >= 0)

    return all(keeps_sign(node) or counts(node) for node in ancestors([index], stop=lambda node: not keeps_sign(node)))


class Indices:
    """A value is *numbered* if it is a multiple of its own row's number, plus a bounded part that is free of it."""

    def __init__(self, rows: Atom, plain: Callable[[Size], Size]) -> None:
        """`plain` gives each dimension that has several names one of them."""
        self._count, self._row, self._plain = of_atom(rows), var("row", of_atom(rows)), plain
        self._ranges: dict[Node, _Range] = {}

    def is_numbered(self, node: Node) -> bool:
        return node in self._ranges and self._row in leaves(self._ranges[node].low)

    def stays_in_row(self, index: Node, run: Size) -> bool:
        """Whether a numbered index picks from its own row, where each row has `run` consecutive positions."""
        low, high = (bound - of_atom(self._row) * run for bound in self._ranges[index])
        return self._row not in leaves(low) and nonnegative(low) and nonnegative(run - 1 - high)

    def note(self, node: Node) -> None:
        if node.dtype is int64 and (found := self._range(node)):
            self._ranges[node] = found

    def _range(self, node: Node) -> _Range | None:
        match node.op, [self._ranges.get(operand) for operand in node.inputs]:
            case "constant", _ if (value := literal(node)) is not None:
                return _Range(int(value), int(value))
            case "size", _:
                return _Range(self._plain(node.attrs["value"]), self._plain(node.attrs["value"]))
            case "iota", _:
                length = self._plain(node.attrs["length"])
                return (
                    _Range(of_atom(self._row), of_atom(self._row)) if length == self._count else _Range(0, length - 1)
                )
            case "reshape" | "permute" | "broadcast" | "copy", [same]:
                return same
            case "bounded", [given]:
                last = self._plain(node.attrs["limit"]) - 1
                if given and self.is_numbered(node.inputs[0]):  # a check that might fail would depend on the row
                    return given if nonnegative(given.low) and nonnegative(last - given.high) else None
                return _Range(0, last)
            case "add", [_Range() as a, _Range() as b]:
                return _Range(a.low + b.low, a.high + b.high)
            case "mul", [_Range() as a, _Range() as b]:
                for scaled, (factor, highest) in ((a, b), (b, a)):
                    if factor == highest and nonnegative(factor) and self._row not in leaves(factor):
                        return _Range(scaled.low * factor, scaled.high * factor)
        return None
