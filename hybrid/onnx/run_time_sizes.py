"""Operands that decide a shape, and that a program may have to read as it runs.

A shape is often only partly data, as in `[batch, k, 4]`. What is known of it at import stays known.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from hybrid.core.dispatch import from_node, scalar_tensor, value_of
from hybrid.ir.base.dtypes import Array, int64
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.sizes import Shape, Size
from hybrid.ir.graph.nodes import Node
from hybrid.onnx import shape_arithmetic
from hybrid.onnx.known import check_length, formula_of, import_trace, simplified, sizes_of, small_constant
from hybrid.onnx.limits import MAX_LIST
from hybrid.ops.promotion import converted
from hybrid.ops.selection import size_of
from hybrid.ops.shapes import strided, view
from hybrid.tensors import Tensor

# Unlike a `Fixed` operand, it may depend on data. Only how many integers it has must be known at import.
Counts: TypeAlias = Tensor | Sequence[Any] | int

_SEARCH_DEPTH = 12


@dataclass(frozen=True)
class Unknown:
    """An element of a tensor, plus a constant."""

    node: Node
    position: int
    offset: int = 0


Entry: TypeAlias = Size | Unknown


def entries_of(operand: Counts) -> list[Entry]:
    if not isinstance(operand, Tensor) or operand.dtype.is_floating_point or formula_of(operand) is not None:
        return list(sizes_of(operand))
    check_length(operand)
    entries = _entries(value_of(operand), _SEARCH_DEPTH, {})
    return [each if isinstance(each, Unknown) else simplified(each) for each in entries.flat]


def entry_of(operand: Counts) -> Entry:
    entries = entries_of(operand)
    if len(entries) != 1:
        raise ShapeError(f"expected one integer, got {len(entries)}")
    return entries[0]


def reals_of(operand: Tensor) -> list[float | Tensor]:
    """Each element as a number if it is known at import, and otherwise as a tensor without axes."""
    if (constant := small_constant(operand)) is not None:
        return [float(each) for each in constant.flat]
    check_length(operand)
    flat = view(operand, operand._type.numel)

    def real(position: int, entry: Any) -> float | Tensor:
        match entry:
            case shape_arithmetic.Ratio(int(numerator), int(denominator)):
                return float(np.float32(numerator / denominator))
            case shape_arithmetic.Ratio(numerator, denominator) if numerator == denominator:
                return 1.0
        return view(strided(flat, 0, position, 1), ())

    return [real(*each) for each in enumerate(_entries(value_of(operand), _SEARCH_DEPTH, {}).flat)]


def counts_of(operand: Counts) -> Shape:
    """Sizes. A negative one among the data is an error of the call."""
    return tuple(map(as_count, entries_of(operand)))


def as_count(entry: Entry) -> Size:
    return size_of(as_scalar(entry)) if isinstance(entry, Unknown) else entry


def as_scalar(entry: Entry) -> Tensor:
    if not isinstance(entry, Unknown):
        return scalar_tensor(entry, int64)
    flat = view(from_node(entry.node), entry.node.type.numel)
    element = converted(view(strided(flat, 0, entry.position, 1), ()), int64)
    return element + entry.offset if entry.offset else element


def _entries(node: Node, depth: int, seen: dict[Node, Array]) -> Array:
    if node not in seen:
        formula = import_trace().formula(node)
        seen[node] = _partly_known(node, depth, seen) if formula is None else formula
    return seen[node]


def _partly_known(node: Node, depth: int, seen: dict[Node, Array]) -> Array:
    shape: Any = node.shape
    own = np.array([Unknown(node, position) for position in range(np.prod(shape, dtype=int))], object).reshape(shape)
    followed = node.kind in ("pointwise", "view", "assemble") or node.op == "take"
    if not depth or not followed or not all(map(_is_short_list, node.inputs)):
        return own
    operands = [_entries(operand, depth - 1, seen) for operand in node.inputs]
    if node.kind == "pointwise":
        return shape_arithmetic.each(lambda *elements: _element(node, *elements), own, *operands)
    with suppress(shape_arithmetic.NoFormula):
        return shape_arithmetic.run(node, operands)
    return own


def _is_short_list(node: Node) -> bool:
    return isinstance(count := node.type.numel, int) and count <= MAX_LIST


def _element(node: Node, own: Unknown, *operands: Entry) -> Any:
    match node.op, operands:
        case "cast", (Unknown() as x,) if node.dtype is int64 and not x.node.dtype.is_floating_point:
            return x
        case "add", (Unknown() as x, int(step)) | (int(step), Unknown() as x) if node.dtype is int64:
            return replace(x, offset=x.offset + step) if abs(x.offset + step) <= MAX_LIST else own
        case _ if not any(isinstance(each, Unknown) for each in operands):
            with suppress(shape_arithmetic.NoFormula):
                return shape_arithmetic.run(node, [np.array(each, object) for each in operands]).item()
    return own
